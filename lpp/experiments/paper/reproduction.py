"""`+exp=paper`: the main paper's Tables 1 to 6, the routing comparison, and their figures."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from lpp.data.datasets import WILD, wild_queries
from lpp.data.sources import locate
from lpp.engine.spec import BackendName
from lpp.errors import UserError
from lpp.experiments.config import AnyPredictor
from lpp.experiments.paper import figures
from lpp.experiments.perception.advance import AdvanceStudy
from lpp.experiments.perception.scores import plan_scores, scores
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case, sweep_backend
from lpp.experiments.scheduling.cases import Cases
from lpp.experiments.serving.routing import Routing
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
    """

    methods: dict[str, AnyPredictor]
    baselines: dict[str, AnyPredictor]
    probe: AnyPredictor
    advance: AdvanceStudy
    repeats: Count
    batch_sizes: Sizes
    group_sizes: Sizes

    def plan(self, plan: Plan) -> None:
        _Parts(self, plan.run).plan(plan)
        self.plan_rows(plan)

    def run(self, run: Run) -> None:
        for part in _Parts(self, run).all():
            run.report(part)
        rows = self.rows(run)
        run.report(layout.routing(routing.results(rows)), routing.chart(rows))


class _Parts:
    def __init__(self, experiment: Reproduction, run: Run) -> None:
        self.experiment, self.run, config = experiment, run, run.config
        # Random weights perceive nothing.
        self.no_model = config.simulates_vicuna or bool(config.model.random_config)
        cases = self.cases = Cases(config, experiment.probe, self.no_model)
        self.sweeps, self.real = self._bench(sweep_backend(config)), self._bench(config.backend)
        methods, prompts = cases.beside(experiment.methods), len(self.sweeps.prompts)
        self.compared = [
            cases.vanilla,
            *cases.oracles(),
            *cases.by_predictor(methods),
            *cases.targets(),
        ]
        self.after = cases.after_continuous(experiment.baselines, prompts)
        self.groups = cases.groups(experiment.group_sizes, prompts)
        self.scored = cases.with_own(experiment.baselines | methods)

    def _bench(self, backend: BackendName | None) -> Bench:
        return Bench(self.run, backend, self.cases.vanilla.policy, self.experiment.repeats)

    def plan(self, plan: Plan) -> None:
        plan.read("experiment.advance", only_if=not self.no_model)
        if not self.no_model:
            self.experiment.advance.plan(plan)
        plan_scores(plan, self.scored)
        self.sweeps.plan(plan, [*self.compared, *self.cases.switches(), *self.after, *self.groups])
        self.real.plan(plan, self.cases.policies())
        self._bench("simulate").plan(plan)
        plan.read("scale.fetch_wild")
        plan.other.append("make Table 6 if it can, and the figures, with further runs")

    def all(self) -> Iterator[Table | Chart]:
        yield from self._perception()
        yield from self._scheduling()

    def _perception(self) -> Iterator[Table | Chart]:
        if self.no_model:
            yield from (layout.skipped(name, _NO_MODEL) for name in ("table1", "table2"))
        else:
            yield from layout.advance(*self.experiment.advance.tables(self.run))
        rows, charts = scores(self.run, self.scored, self.experiment.repeats)
        yield layout.perception(rows)
        yield from charts

    def _scheduling(self) -> Iterator[Table | Chart]:
        experiment, cases, sweeps, real = self.experiment, self.cases, self.sweeps, self.real
        by_predictor = sweeps.rows(self.compared)
        yield layout.scheduling("table4", by_predictor)
        yield layout.scheduling("table5", sweeps.rows(cases.switches()))
        yield self._wild(sweeps, self.compared)
        yield layout.scheduling("policies", real.rows(cases.policies()))
        _, paper, _, lpp, *_ = cases.policies()
        yield layout.scheduling("after_continuous", sweeps.rows(self.after))

        yield figures.lengths(sweeps)
        yield figures.batch_size(sweeps, self._replayed(sweeps), paper, experiment.batch_sizes)
        yield figures.group_size(sweeps, self.groups)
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
