"""Stage 3: answer the evaluation prompts under a policy, and measure it as the paper does."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tqdm import tqdm

from lpp.data.records import TEMPERATURES, Query
from lpp.engine import Job, Work
from lpp.engine.backends import LateForecasts
from lpp.engine.spec import BackendName
from lpp.engine.tokenizer import approximate_tokens
from lpp.errors import UserError
from lpp.experiments.config import Experiment
from lpp.experiments.run import Run
from lpp.perception import Predictor
from lpp.perception.oracle import Oracle
from lpp.reporting import published
from lpp.reporting.tables import Column, Row, Table
from lpp.scheduling import Continuous, Forecast, Policy, Request, Vanilla
from lpp.settings import digest, settings

log = logging.getLogger(__name__)

_TITLES = {"fcr": "FCR", "vbs": "VBS"}
COLUMNS = [
    Column("samples_per_s", "Samples/s", ".2f"),
    Column("speedup", "Speed-up", ".2f"),
    Column("avg_length", "Avg. length", ".0f"),
    Column("effective_token_ratio", "Effective", ".1%"),
    Column("recompute_ratio", "Recomputed", ".1%"),
    Column("decode_steps", "Steps", "d"),
    Column("predict_s", "Predict s", ".2f"),
    Column("unusable_predictions", "No number", "d"),
    Column("published_speedup", "Published speed-up", ".2f"),
]


@dataclass(frozen=True)
class Case:
    """One row to measure."""

    name: str
    policy: Policy
    predictor: Predictor | None = None
    labels: Row = field(default_factory=dict)  # columns that describe it


class Bench:
    """The evaluation prompts on one backend. Speed-ups are over `baseline` on the same."""

    def __init__(self, run: Run, backend: BackendName | None, baseline: Policy) -> None:
        config = run.config
        # Another model's recorded lengths can only be replayed.
        self._own_lengths = run.lengths_model == config.model.name
        self.backend = backend or ("live" if self._own_lengths else "replay")
        self.run, self.baseline = run, baseline
        limit = None if self.backend == "simulate" else config.scale.live_limit
        self.queries = run.eval_queries(for_scheduling=True)[: config.data.limit or limit]
        if self.backend != "live":
            self.queries = run.sampler.label(self.queries)
        self._forecasts: dict[str, tuple[list[Forecast], float]] = {}

    def report(self, name: str, title: str, cases: Sequence[Case], note: str = "") -> None:
        rows = [self.row(case) for case in cases]
        if self.run.config.data.is_paper:
            for row, case in zip(rows, cases, strict=True):
                # The paper gave true lengths to one row only.
                if isinstance(case.predictor, Oracle) == (case.name == "oracle"):
                    row["published_speedup"] = published.SPEEDUP.get(case.name)
        labels = [
            Column(key, _TITLES.get(key, key.replace("_", " ").capitalize()))
            for key in cases[-1].labels
        ]
        columns = [Column("name", "Name"), *labels, *COLUMNS]
        self.run.report(Table(name, f"{title} ({self.describe()})", columns, rows, note))

    def describe(self) -> str:
        config = self.run.config
        if self.backend == "simulate" and config.engine.cost:
            return f"simulated: {len(self.queries)} prompts, {config.engine.cost.origin}"
        how = "live" if self.backend == "live" else "replayed"
        return f"{how}: {len(self.queries)} prompts, {config.model.name}"

    def row(self, case: Case) -> Row:
        row, baseline = self._cached(case), self._cached(Case("vanilla", self.baseline))
        speedup = row["samples_per_s"] / baseline["samples_per_s"]
        return {
            "name": case.name,
            "backend": self.backend,
            **case.labels,
            **row,
            "speedup": speedup,
        }

    def _cached(self, case: Case) -> Row:
        predictor = case.predictor if case.policy.uses_forecasts else None
        trained = self.run.predictor_version(predictor) if predictor else None
        inputs = (self.backend, self.queries, case.policy, predictor, trained)
        real = self.backend != "simulate"
        return self.run.measured(
            inputs, lambda: self._measure(case.name, case.policy, predictor), real
        )

    def _measure(self, name: str, policy: Policy, settings: Predictor | None) -> Row:
        engine, simulated = self.run.engine, self.backend == "simulate"
        predictor = self._predictor(settings) if settings else None
        lengths = None if self.backend == "live" else dict(enumerate(self.lengths(self.queries)))
        requests = self._requests()
        if not simulated:
            self._warm_up(predictor)
        job = engine.job(policy, self.backend, lengths)

        predict_s = 0.0
        if predictor and simulated:
            predict_s = self._simulate_forecasts(predictor, job, requests)
        elif predictor:
            predictor.predict_s = 0.0
            pairs = zip((query.prompt for query in self.queries), requests, strict=True)
            requests = predictor.forecasting(job, engine, pairs)  # type: ignore[assignment]
        done = tqdm(
            job.run(requests),
            name,
            len(self.queries),
            unit="answer",
            leave=False,
            disable=simulated,
        )
        if not (answered := [request for request in done if not request.error]):
            raise UserError("the model could answer none of the prompts")
        seconds = job.seconds + predict_s  # a real job's own time includes its forecasts
        return {
            "n": len(answered),
            "samples_per_s": len(answered) / seconds,
            "avg_length": fmean(r.generated for r in answered),
            "effective_token_ratio": sum(r.length for r in answered)
            / sum(r.generated for r in answered),
            "recompute_ratio": fmean(r.recomputed for r in answered),
            "decode_steps": job.work.steps,
            "predict_s": predictor.predict_s if predictor and not simulated else predict_s,
            "unusable_predictions": sum(not r.forecast.usable for r in answered if r.forecast)
            or None,
        }

    def _requests(self) -> list[Request]:
        run = self.run
        encode = approximate_tokens if self.backend == "simulate" else run.engine.tokenizer.encode
        return [
            run.sampler.request(i, query.prompt, encode, run.config.temperature)
            for i, query in enumerate(self.queries)
        ]

    def lengths(self, queries: list[Query]) -> list[int]:
        temperature = self.run.config.temperature
        if len(queries[0].lengths) == 1:  # a finished output file
            return [query.lengths[0] for query in queries]
        if temperature not in TEMPERATURES:
            raise UserError(f"temperature: lengths are recorded only at {TEMPERATURES}")
        return [query.lengths[TEMPERATURES.index(temperature)] for query in queries]

    def _predictor(self, settings: Predictor) -> Predictor:
        predictor = self.run.predictor(settings)
        if isinstance(predictor, Oracle):
            queries = self.queries
            if self.backend == "live":
                fresh = queries if self._own_lengths else [Query(q.prompt) for q in queries]
                queries = self.run.sampler.label(fresh)
            predictor.reveal(queries, self.lengths(queries))
        return predictor

    def _warm_up(self, predictor: Predictor | None) -> None:
        """Loading and compiling belong to no row."""
        if predictor:
            predictor.warm_up()
        requests = self._requests()[:4]
        lengths = {request.id: 4 for request in requests}
        list(self.run.engine.job(Continuous(), "replay", lengths).run(requests))

    def _simulate_forecasts(self, predictor: Predictor, job: Job, requests: list[Request]) -> float:
        """Give the requests real forecasts, and return the cost model's price for making them."""
        cost = self.run.config.engine.cost
        assert cost
        if (key := digest(predictor)) not in self._forecasts:
            predictor.work = Work()
            forecasts = predictor.predict([query.prompt for query in self.queries])
            seconds = cost.seconds(predictor.work)
            # The configured model stands for the cost model's own; any other is priced by its size.
            if predictor.engine is not self.run.engine or not predictor.reads_with_model:
                size = predictor.parameters()
                seconds *= size / cost.parameters if size and cost.parameters else 1
            self._forecasts[key] = forecasts, seconds
        forecasts, seconds = self._forecasts[key]
        if tail := predictor.tail_read(job, self.run.engine):
            job.backend = LateForecasts(job.backend, forecasts)
            seconds = cost.seconds(Work(tokens=len(requests)))  # its head is smaller than the model
        for request, forecast in zip(requests, forecasts, strict=True):
            request.forecast, request.observed = (None, tail) if tail else (forecast, 1)
        return seconds


@settings
class Comparison(Experiment):
    """`bench_schedule.py` with no experiment: the configured policy against vanilla batches."""

    def run(self, run: Run) -> None:
        config = run.config
        cases = [
            Case("vanilla", Vanilla()),
            Case(config.policy_name, config.policy, config.predictor),
        ]
        Bench(run, config.backend, Vanilla()).report("scheduling", "Scheduling", cases)
