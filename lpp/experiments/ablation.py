"""`+exp=ablation`: the paper's scheduling tables, with continuous batching beside them."""

from dataclasses import replace

from lpp.experiments.cases import Cases
from lpp.experiments.config import AnyPredictor, Experiment
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, sweep_backend
from lpp.reporting.layouts import TITLES
from lpp.settings import Count, settings


@settings
class Ablation(Experiment):
    probe: AnyPredictor  # what the lpp policy schedules on
    group_sizes: list[Count]

    def run(self, run: Run) -> None:
        config = run.config
        cases = Cases(config, config.predictor, self.probe)
        bench, note = Bench(run, config.backend, cases.vanilla.policy), "Speeds include prediction."
        run.report(bench.table("headline", "Policies", cases.policies(), note))

        if (backend := sweep_backend(config)) != config.backend:
            bench = Bench(run, backend, cases.vanilla.policy)
            again = [replace(case, name=f"{case.name}_simulated") for case in cases.policies()]
            run.report(bench.table("headline_simulated", "Policies", again))
        predicts = f"What {config.predictor.name} predicts: the paper's Table 4"
        for name, title, rows in (
            ("targets", predicts, [*cases.oracles(), *cases.targets()]),
            ("switches", TITLES["table5"], cases.switches()),
            ("groups", "Group size", cases.groups(self.group_sizes, len(bench.queries))),
            ("lpp", "What a predictor adds to lpp", cases.lpp_by_predictor()),
        ):
            run.report(bench.table(name, title, rows))
