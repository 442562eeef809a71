"""`+exp=ablation`: the paper's scheduling tables, with continuous batching beside them."""

from collections.abc import Iterator
from dataclasses import field, replace

from lpp.experiments.config import AnyPredictor
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, sweep_backend
from lpp.experiments.scheduling.cases import Cases
from lpp.experiments.scheduling.tables import Part, Tables
from lpp.reporting.layouts import TITLES
from lpp.settings import Count, settings

_ROUNDING = (
    "In half precision a live answer can end elsewhere than the recorded one, and one that runs on "
    "holds its whole static batch; backend=replay runs the very steps that are simulated."
)
_BASELINES = (
    "constant shows what FCR and VBS gain with no prediction. An error is against the longest "
    "recorded response."
)


@settings
class Ablation(Tables):
    probe: AnyPredictor  # what the lpp policy schedules on
    group_sizes: list[Count]
    others: dict[str, AnyPredictor] = field(default_factory=dict)  # rows beside `predictor=`

    def parts(self, run: Run) -> Iterator[Part]:
        config = run.config
        cases = Cases(config, self.probe)
        bench = Bench(run, config.backend, cases.vanilla.policy, self.repeats)
        yield Part(bench, "headline", "Policies", cases.policies(), "Speeds include prediction.")

        if (backend := sweep_backend(config)) != config.backend:
            bench = Bench(run, backend, cases.vanilla.policy, self.repeats)
            again = [replace(case, name=f"{case.name}_simulated") for case in cases.policies()]
            yield Part(bench, "headline_simulated", "Policies", again, _ROUNDING)
        others, prompts = cases.beside(self.others), len(bench.prompts)
        predictors = cases.by_predictor(others | cases.beside({cases.probe.name: cases.probe}))
        compared = [*predictors, *cases.targets(), *cases.oracles()]
        yield Part(bench, "targets", TITLES["table4"], compared, _BASELINES)
        yield Part(bench, "switches", TITLES["table5"], cases.switches())
        yield Part(bench, "groups", "Group size", cases.groups(self.group_sizes, prompts))
        baselines = {name: p for name, p in others.items() if not p.reads_with_model}
        after = cases.after_continuous(baselines, prompts)
        yield Part(bench, "lpp", "What a predictor adds to lpp", after)
