"""`+exp=online`: requests arrive at one engine over time, and each order's latency is measured."""

import logging
import re
from collections.abc import Iterator
from dataclasses import field, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field
from tqdm import tqdm

from lpp.cluster.metrics import highest_rate, latencies
from lpp.cluster.workloads import arrival_times
from lpp.data.records import Query
from lpp.data.timed_logs import read_log
from lpp.engine.job import at_times
from lpp.errors import UserError
from lpp.experiments.config import AnyOrder, AnyPredictor
from lpp.experiments.environment import code_version
from lpp.experiments.experiment import Experiment
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.scheduling.bench import Bench, Case
from lpp.perception.oracle import Oracle
from lpp.reporting import online as reporting
from lpp.reporting.replicates import means, paired
from lpp.reporting.tables import Row
from lpp.scheduling import Continuous
from lpp.settings import Count, Positive, digest, settings

log = logging.getLogger(__name__)

Arrivals = Literal["burst", "poisson", "bursty", "log"]
Numbers = Annotated[list[Positive], Field(min_length=1)]

BASELINE, OURS = "arrival", "lpp"


class _Load(NamedTuple):
    arrivals: Arrivals
    kv_tokens: int | None
    rate: float | None = None  # a burst has none, and a log has its own


@settings
class Latency(Experiment):
    """`conf/exp/online.yaml` describes the settings. `predictors` adds a row of `lpp` for each."""

    orders: dict[str, AnyOrder]
    arrivals: Annotated[list[Arrivals], Field(min_length=1)]
    kv_tokens: Annotated[list[Count | None], Field(min_length=1)]
    burst: Count
    requests: Count
    variation: Positive
    loads: Numbers
    rates: Numbers | None
    target_s: Positive
    seeds: Count
    predictors: dict[str, AnyPredictor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not {BASELINE, OURS} <= self.orders.keys():
            raise ValueError(f"orders must have {BASELINE} and {OURS}")

    def plan(self, plan: Plan) -> None:
        trials, rated = _Trials(self, plan.run), {"poisson", "bursty"} & set(self.arrivals)
        if "log" in self.arrivals:
            trials.read_times()
        trials.bench.plan(plan)
        for case in trials.cases:
            trials.bench.plan_case(plan, case)
        plan.read("order", "policy")
        plan.reads |= dict.fromkeys(("scale.live_limit", "scale.simulate_sweeps"), False)
        plan.read("experiment.burst", only_if="burst" in self.arrivals)
        plan.read("experiment.variation", only_if="bursty" in self.arrivals)
        plan.read("experiment.loads", only_if=rated and not self.rates)
        plan.read("experiment.seeds", only_if=set(self.arrivals) != {"log"})
        plan.read(
            *(f"experiment.{key}" for key in ("requests", "rates", "target_s")), only_if=rated
        )
        names = ", ".join(case.name for case in trials.cases)
        plan.other.append(f"serve arrivals ({', '.join(self.arrivals)}) in the orders {names}")

    def run(self, run: Run) -> None:
        trials, curves = _Trials(self, run), []
        for arrivals, kv_tokens in product(
            dict.fromkeys(self.arrivals), dict.fromkeys(self.kv_tokens)
        ):
            rows = [row for load in trials.loads(arrivals, kv_tokens) for row in trials.rows(load)]
            if arrivals in ("poisson", "bursty"):
                curves += rows
                for row in rows:
                    curve = [
                        (r["rate"], r["mean_latency_s"]) for r in rows if r["name"] == row["name"]
                    ]
                    row["highest_rate"] = highest_rate(curve, self.target_s)
            run.report(reporting.table(rows, self.target_s))
        if curves:
            run.report(reporting.chart(curves))


class _Trials:
    """Every order meets the same requests at the same times, seed by seed."""

    def __init__(self, experiment: Latency, run: Run) -> None:
        self.experiment, self.run, config = experiment, run, run.config
        bench = Bench(run, config.backend or "simulate", Continuous())
        needed = max(experiment.burst, experiment.requests) * experiment.seeds
        self.bench = bench.on(run.data.scheduled[: config.data.limit or needed])
        self.cases = list(self._cases())

    def _cases(self) -> Iterator[Case]:
        config, orders = self.run.config, dict(self.experiment.orders)
        if config.order:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", type(config.order).__name__).lower()
            orders[f"{name}_own" if name in orders else name] = config.order
        for name, order in orders.items():
            yield Case(name, Continuous(order=order), config.predictor)
        if config.policy != Continuous():
            yield Case(f"policy_{config.policy_name}", config.policy, config.predictor)
        for name, predictor in (self.experiment.predictors | {"oracle": Oracle()}).items():
            yield Case(f"{OURS}_{name}", Continuous(order=orders[OURS]), predictor)

    def read_times(self) -> tuple[list[Query], list[float]]:
        """The whole log, in order of time."""
        data = self.run.config.data
        if not data.path:
            raise UserError("experiment.arrivals: log needs your own log, as data.path=")
        rows = list(read_log(data.path, data.column))
        if untimed := sum(row.time is None for row in rows):
            raise UserError(f"{data.path}: {untimed} rows have no timestamp, which log needs")
        rows.sort(key=lambda row: row.time or 0)
        times = [(row.time or 0) - (rows[0].time or 0) for row in rows]
        return [Query(row.prompt, (row.length,)) for row in rows], times

    def loads(self, arrivals: Arrivals, kv_tokens: int | None) -> list[_Load]:
        if arrivals in ("burst", "log"):
            return [_Load(arrivals, kv_tokens)]
        if not (rates := self.experiment.rates):
            flood = self._figures(
                Case(BASELINE, Continuous()), _Load("poisson", kv_tokens, 1e6), self.run.config.seed
            )
            saturation = flood["requests"] / flood["duration_s"]
            log.info("Arrival order saturates at about %.3g requests/s", saturation)
            rates = [float(f"{load * saturation:.2g}") for load in self.experiment.loads]
        return [_Load(arrivals, kv_tokens, rate) for rate in sorted(set(rates))]

    def rows(self, load: _Load) -> list[Row]:
        first, runs = self.run.config.seed, {case.name: list[Row]() for case in self.cases}
        seeds = range(first, first + (1 if load.arrivals == "log" else self.experiment.seeds))
        # Seed by seed, so that a slow spell of the machine falls on every order alike.
        for seed, case in tqdm(
            list(product(seeds, self.cases)), load.arrivals, leave=False, disable=None
        ):
            runs[case.name].append(self._figures(case, load, seed))
        capacity = self.run.engine.capacity(self.bench.backend).kv_tokens
        setting = self.bench.setting | {"repeats": None, "seeds": len(seeds), **load._asdict()}
        setting["kv_tokens"] = min(capacity, load.kv_tokens or capacity)
        return [
            {"name": case.name, "predictor": case.source and case.source.name}
            | means(runs[case.name])
            | paired(runs[case.name], runs[BASELINE], reporting.COMPARED, BASELINE)
            | setting
            for case in self.cases
        ]

    def _figures(self, case: Case, load: _Load, seed: int) -> Row:
        bench, experiment, rng = self.bench, self.experiment, np.random.default_rng(seed)
        scored = None
        if load.arrivals == "log":
            queries, times = self.read_times()
            bench, ids = bench.on(queries), list(range(len(queries)))
            held_out = {digest(query.prompt) for query in self.run.data.eval}
            scored = [i for i in ids if digest(queries[i].prompt) in held_out]
            if not scored:
                raise UserError("every row with a length is needed for training; give a longer log")
        else:
            count = experiment.requests if load.rate else experiment.burst
            ids = rng.permutation(len(bench.queries))[:count].tolist()
            variation = experiment.variation if load.arrivals == "bursty" else 1
            times = (
                arrival_times(len(ids), load.rate, variation, rng) if load.rate else [0] * len(ids)
            )
        case = replace(case, kv_tokens=load.kv_tokens)
        code = code_version(getattr(case.policy, "order", None), case.source)
        measure = partial(_measure, bench, case, ids, times, scored)
        return bench.recall(("online", ids, times, code), case, measure)


def _measure(
    bench: Bench, case: Case, ids: list[int], times: list[float], scored: list[int] | None
) -> Row:
    """`scored` has the places of the requests that count, if not all do."""
    core, requests = bench.core(case), bench.requests(ids)
    at_times(core, requests, times, bench.length)
    counted = requests if scored is None else [requests[i] for i in scored]
    if not (done := [request for request in counted if not request.error]):
        raise UserError(f"the engine could answer none of the requests: {counted[0].error}")
    sent, first, end, length = np.array(
        [(r.arrival_time, r.first_token_time, r.finish_time, r.length) for r in done], float
    ).T
    return latencies(sent, first, end, length) | {
        "requests": len(counted),
        "completed": len(done),
        "duration_s": float(end.max() - sent.min()),
        "preempted_ratio": fmean(request.recomputed for request in done),
        "predict_s": core.forecaster.seconds / len(requests),
    }
