"""`+exp=paper`: the main paper's Tables 1 to 6, the routing comparison, and their figures."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from lpp.data.datasets import VICUNA, WILD, wild_queries
from lpp.data.sources import locate
from lpp.engine.spec import BackendName
from lpp.errors import UserError
from lpp.experiments import paper_figures as figures
from lpp.experiments.advance import AdvanceStudy
from lpp.experiments.cases import Cases
from lpp.experiments.config import AnyPredictor
from lpp.experiments.perception import scores
from lpp.experiments.routing import Routing
from lpp.experiments.run import Run
from lpp.experiments.scheduling import Bench, Case, sweep_backend
from lpp.perception import Predictor
from lpp.reporting import paper as layout
from lpp.reporting import routing
from lpp.reporting.results import Chart
from lpp.reporting.tables import Table
from lpp.settings import Count, settings

Sizes = Annotated[list[Count], Field(min_length=1)]

_NO_MODEL = "it needs the model's own weights, which this run does not load"


@settings
class Reproduction(Routing):
    """It has the settings of `+exp=routing`, and these.

    methods: the paper's other predictors, for Tables 3 and 4; `predictor=` is its main one.
    baselines: further rows of Table 3.
    probe: what the lpp policy schedules on.
    stand_in, probe_stand_in: replace `predictor=` and `probe` where the model cannot read prompts.
    """

    methods: dict[str, AnyPredictor]
    baselines: dict[str, AnyPredictor]
    probe: AnyPredictor
    stand_in: AnyPredictor
    probe_stand_in: AnyPredictor
    advance: AdvanceStudy
    repeats: Count
    batch_sizes: Sizes
    group_sizes: Sizes

    def run(self, run: Run) -> None:
        for part in _Parts(self, run).all():
            run.report(part)
        rows = self.rows(run)
        run.report(layout.routing(routing.results(rows)), routing.chart(rows))


class _Parts:
    def __init__(self, experiment: Reproduction, run: Run) -> None:
        self.experiment, self.run, config = experiment, run, run.config
        # Simulating Vicuna must work on any machine, and random weights perceive nothing.
        simulated = config.backend == "simulate" and config.model.name == VICUNA
        self.no_model = simulated or bool(config.model.random_config)
        self.predictor = (
            config.predictor if self._can_run(config.predictor) else experiment.stand_in
        )
        probe = experiment.probe if self._can_run(experiment.probe) else experiment.probe_stand_in
        self.methods = {name: p for name, p in experiment.methods.items() if self._can_run(p)}
        self.cases = Cases(config, self.predictor, probe)

    def _can_run(self, predictor: Predictor) -> bool:
        return not (self.no_model and predictor.reads_with_model and predictor.reader is None)

    def _bench(self, backend: BackendName | None) -> Bench:
        return Bench(self.run, backend, self.cases.vanilla.policy, self.experiment.repeats)

    def all(self) -> Iterator[Table | Chart]:
        yield from self._perception()
        yield from self._scheduling()

    def _perception(self) -> Iterator[Table | Chart]:
        if self.no_model:
            yield from (layout.skipped(name, _NO_MODEL) for name in ("table1", "table2"))
        else:
            yield from layout.advance(*self.experiment.advance.tables(self.run))
        own, probe = {self.predictor.name: self.predictor}, self.cases.probe
        if own.setdefault(probe.name, probe) != probe:
            own[f"{probe.name}_for_lpp"] = probe
        rows, charts = scores(self.run, self.experiment.baselines | self.methods | own)
        yield layout.perception(rows)
        yield from charts

    def _scheduling(self) -> Iterator[Table | Chart]:
        experiment, cases, config = self.experiment, self.cases, self.run.config
        sweeps, real = self._bench(sweep_backend(config)), self._bench(config.backend)
        compared = [
            cases.vanilla,
            *cases.oracles(),
            *cases.by_predictor(self.methods),
            *cases.targets(),
        ]
        by_predictor = sweeps.rows(compared)
        yield layout.scheduling("table4", by_predictor)
        yield layout.scheduling("table5", sweeps.rows(cases.switches()))
        yield self._wild(sweeps, compared)
        yield layout.scheduling("policies", real.rows(cases.policies()))
        _, paper, continuous, lpp, *_ = cases.policies()
        after = sweeps.rows([continuous, *cases.lpp_by_predictor()])
        yield layout.scheduling("after_continuous", after)

        yield figures.lengths(sweeps)
        yield figures.batch_size(sweeps, self._replayed(sweeps), paper, experiment.batch_sizes)
        yield figures.group_size(sweeps, cases.groups(experiment.group_sizes, len(sweeps.queries)))
        yield figures.step_time(self._replayed(real))
        if (overhead := figures.overhead([*by_predictor, *sweeps.rows([lpp])])).data["shares"]:
            yield overhead
        yield figures.timeline(self._bench("simulate"), cases.policies())

    def _replayed(self, bench: Bench) -> Bench:
        return self._bench("replay") if bench.backend == "live" else bench

    def _wild(self, bench: Bench, compared: Sequence[Case]) -> Table:
        """As in the paper, the predictors are not trained again for these prompts."""
        config = self.run.config
        if self.no_model or self.run.lengths_model != config.model.name:
            why = "its prompts have no recorded lengths, and only Vicuna-7B could give them"
            return layout.skipped("table6", why)
        if not (config.scale.fetch_wild or locate(WILD).is_file()):
            return layout.skipped(
                "table6", f"it needs {WILD}; scale.fetch_wild=true downloads that"
            )
        try:
            queries = wild_queries()[: len(bench.queries)]
        except UserError as error:
            return layout.skipped("table6", str(error))
        return layout.scheduling("table6", bench.on(queries, "wild").rows(compared))
