"""`+exp=routing`: routers against each other on a simulated cluster, over rates and seeds."""

import logging
from collections.abc import Iterable
from dataclasses import field, replace
from statistics import fmean
from typing import Annotated, Literal

from joblib import Parallel, cpu_count, delayed
from pydantic import Field
from tqdm import tqdm

from lpp.cluster import Cluster, LeastOutstanding, Router
from lpp.cluster.metrics import highest_rate, simulated
from lpp.engine import CostModel
from lpp.errors import UserError
from lpp.experiments.config import AnyPolicy, AnyPredictor, Built
from lpp.experiments.environment import code_version
from lpp.experiments.experiment import Experiment
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.serving.workloads import Paper, Trace, Workload
from lpp.perception import Predictor
from lpp.reporting import published
from lpp.reporting import routing as reporting
from lpp.reporting.console import show
from lpp.reporting.replicates import interval, means
from lpp.reporting.tables import Row
from lpp.scheduling import Continuous, Forecast
from lpp.settings import Count, Positive, settings

log = logging.getLogger(__name__)

Rates = Annotated[list[Positive], Field(min_length=1)]
Runs = list[dict[str, float]]  # one for each seed
Trial = tuple["Contender", Predictor | None, int]  # with its seed

BASELINE = "preble"
_COMPARED = ("mean_latency_s", "p99_latency_s", "mean_latency_per_token_s")
_FLOOD = 1e4  # requests/s


@settings
class Contender:
    """One row: a router, its replicas' queue, and what they are told of response lengths."""

    router: Annotated[Router, Built]
    queue: AnyPolicy = field(default_factory=Continuous)
    lengths: Literal["none", "predicted", "oracle"] = "none"


@settings
class Routing(Experiment):
    """`conf/exp/routing.yaml` describes the settings."""

    routers: Annotated[dict[str, Contender], Field(min_length=1)]
    cost: Annotated[CostModel, Built]
    replicas: Count
    kv_tokens: Count | None
    workload: Annotated[Workload, Built]
    trace: Trace
    rates: Rates | None
    loads: Rates
    seeds: Count | None
    target_s: Positive | None
    overload: Positive | None
    predictors: dict[str, AnyPredictor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, contender in self.routers.items():
            if (contender.lengths == "oracle") != name.endswith("_oracle"):
                raise ValueError(f"{name}: a name ends in _oracle if and only if its lengths do")
            if not isinstance(contender.queue, Continuous):
                raise ValueError(f"{name}: a replica's queue must batch continuously")
            if contender.lengths == "none":
                contender.queue.check_without_forecasts(f"set routers.{name}.lengths=predicted")
        if self.overload and not (self.target_s and BASELINE in self.routers):
            raise ValueError(f"overload needs target_s and the router {BASELINE}, or must be null")

    def plan(self, plan: Plan) -> None:
        if plan.config.backend not in (None, "simulate"):
            raise UserError("backend: routing is simulated; lpp generate --replicas runs real ones")
        plan.read("backend")
        self.plan_rows(plan)

    def plan_rows(self, plan: Plan) -> None:
        trace = plan.config.trace
        workload = self.trace if trace else self.workload
        plan.read("seed", "trace")
        plan.read("experiment.workload" if trace else "experiment.trace", only_if=False)
        plan.read("experiment.loads", only_if=not (self.rates or workload.rates))
        workload.plan(plan, [p for name in self.routers if (p := self.predictor(name, plan.run))])
        plan.other.append(f"simulate {', '.join(self.routers)} on {self.replicas} replicas")

    def predictor(self, router: str, run: Run) -> Predictor | None:
        if self.routers[router].lengths != "predicted":
            return None
        return self.predictors.get(router, run.config.predictor)

    def run(self, run: Run) -> None:
        rows = self.rows(run)
        run.report(reporting.results(rows), reporting.chart(rows))
        for table in reporting.comparisons(rows, self.target_s):
            show(table)

    def rows(self, run: Run) -> list[Row]:
        sweep = _Sweep(self, run)
        rates = self.rates or sweep.workload.rates or sweep.rates_up_to_saturation()
        rows = [row for rate in sorted(set(rates)) for row in sweep.rows(rate)]
        if self.overload:
            if not (held := self._held(rows, BASELINE)):
                raise UserError(f"{BASELINE} misses target_s at every rate; add a lower one")
            if (rate := _rounded(self.overload * held, 3)) not in rates:
                rows += sweep.rows(rate)
        for row in rows:
            row["highest_rate"] = self._held(rows, row["name"])
        setting = {
            "model": self.cost.origin.partition(" on ")[0],
            "hardware": f"{self.replicas} replicas of a cost model of {self.cost.origin}",
            "data": f"the workload {sweep.workload.name}",
            "repeats": len(sweep.seeds),
        }
        return [row | setting for row in rows]

    def _held(self, rows: list[Row], name: str) -> float | None:
        curve = [(row["rate"], row["mean_latency_s"]) for row in rows if row["name"] == name]
        return highest_rate(curve, self.target_s) if self.target_s else None


class _Sweep:
    def __init__(self, experiment: Routing, run: Run) -> None:
        self.experiment, self.run, self.workload = experiment, run, experiment.workload
        if run.config.trace:
            self.workload = experiment.trace
            self.workload.load(run.config.trace)
        self.workload.start(run)
        first = run.config.seed
        self.seeds = range(first, first + (experiment.seeds or self.workload.seeds))
        self.cluster = Cluster(
            cost=experiment.cost,
            replicas=experiment.replicas,
            kv_tokens=experiment.kv_tokens,
            block_size=self.workload.block_size,
        )

    def rates_up_to_saturation(self) -> list[float]:
        """Saturation is the rate at which a plain router finishes requests sent all at once."""
        (flooded,) = self._runs(
            [(Contender(router=LeastOutstanding()), None, self.seeds[0])], _FLOOD
        )
        log.info("The cluster saturates at about %.3g requests/s", flooded["throughput"])
        return [_rounded(load * flooded["throughput"], 2) for load in self.experiment.loads]

    def rows(self, rate: float) -> list[Row]:
        routers = self.experiment.routers
        trials = [(routers[name], self._predictor(name), s) for name in routers for s in self.seeds]
        figures = iter(self._runs(trials, rate))
        runs = {name: [next(figures) for _ in self.seeds] for name in routers}
        return [self._row(name, rate, runs) for name in routers]

    def _row(self, name: str, rate: float, runs: dict[str, Runs]) -> Row:
        contender, own = self.experiment.routers[name], runs[name]
        predictor = self._predictor(name)
        lengths = self.workload.lengths_from(predictor) if predictor else contender.lengths
        row: Row = {"name": name, "workload": self.workload.name, "rate": rate}
        row |= {"backend": "simulate", "lengths": lengths, "seeds": len(own)}
        row |= means(own)
        if BASELINE in runs and name != BASELINE:
            for key in _COMPARED:
                row |= _change(f"{key}_vs_{BASELINE}", key, own, runs[BASELINE])
        rivals = [other for other in runs if not other.startswith("lpp") and "_oracle" not in other]
        if name.startswith("lpp") and rivals:
            best = min(rivals, key=lambda other: fmean(f["mean_latency_s"] for f in runs[other]))
            row |= {
                "best_other": best,
                **_change("vs_best_other", "mean_latency_s", own, runs[best]),
            }
        as_published = self.workload == Paper() and self.cluster.replicas == 8
        if as_published and name.startswith("preble_length"):
            row["published_vs_preble"] = published.ROUTING.get(rate)
        return row

    def _predictor(self, name: str) -> Predictor | None:
        return self.experiment.predictor(name, self.run)

    def _runs(self, trials: list[Trial], rate: float) -> Runs:
        """Those that are not in the cache are simulated on all the cores."""

        def simulate(missing: list[int]) -> Iterable[dict[str, float]]:
            tasks = (self._task(rate, *trials[i]) for i in missing)
            done = Parallel(min(cpu_count(), len(missing)), return_as="generator")(tasks)
            return tqdm(done, f"{rate:g} requests/s", len(missing), False, unit="run", disable=None)

        inputs = [self._inputs(rate, *trial) for trial in trials]
        return self.run.measured_together(inputs, simulate, real=False)

    def _inputs(
        self, rate: float, contender: Contender, predictor: Predictor | None, seed: int
    ) -> object:
        # The user's own router or queue is outside the package's code version.
        code = code_version(contender.router, contender.queue, self.workload, self.cluster.cost)
        shared = self.cluster, self.workload, self.workload.inputs(predictor)
        return *shared, contender, code, rate, seed

    def _task(
        self, rate: float, contender: Contender, predictor: Predictor | None, seed: int
    ) -> object:
        if predictor:
            arrivals = self.workload.predicted(rate, seed, predictor, self.cluster.cost)
        else:
            arrivals = self.workload.arrivals(rate, seed)
        if contender.lengths == "oracle":
            arrivals = [replace(each, forecast=Forecast(each.length)) for each in arrivals]
        return delayed(simulated)(self.cluster, arrivals, contender.router, contender.queue)


def _change(name: str, key: str, own: Runs, other: Runs) -> Row:
    """The relative change, seed by seed, since both met the same requests."""
    changes = [a[key] / b[key] - 1 for a, b in zip(own, other, strict=True)]
    return {name: fmean(changes), f"{name}_ci": interval(changes)}


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
