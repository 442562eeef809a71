"""Stage 3: answer the evaluation prompts under a policy, and measure it as the paper does."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median, median_low
from typing import Any, NamedTuple

from tqdm import tqdm

from lpp.data.records import TEMPERATURES, Query
from lpp.engine import Core, Work, answers
from lpp.engine.backends import Backend
from lpp.engine.forecaster import Forecaster
from lpp.engine.spec import BackendName
from lpp.errors import UserError
from lpp.experiments.config import Config
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.model.tokenizer import approximate_tokens
from lpp.perception import Predictor
from lpp.perception.forecasters import Simulated, forecaster_for
from lpp.perception.metrics import kendall_tau
from lpp.perception.oracle import Oracle
from lpp.reporting import layouts, published
from lpp.reporting.tables import Row, Table
from lpp.scheduling import Forecast, Policy, Request
from lpp.settings import digest


@dataclass(frozen=True)
class Case:
    """One row to measure."""

    name: str
    policy: Policy
    predictor: Predictor | None = None
    labels: Row = field(default_factory=dict)  # columns that describe it
    max_rows: int | None = None  # in a step, if fewer than the engine would take
    kv_tokens: int | None = None  # likewise

    @property
    def source(self) -> Predictor | None:
        """The predictor, if the policy uses one."""
        return self.predictor if self.policy.uses_forecasts else None


class Served(NamedTuple):
    requests: list[Request]
    core: Core
    seconds: float  # with prediction


class Bench:
    """The evaluation prompts on one backend. Speed-ups are over `baseline` on the same.

    Each repeat after the first takes the prompts in another order, and a row has the medians.
    """

    def __init__(
        self, run: Run, backend: BackendName | None, baseline: Policy, repeats: int = 1
    ) -> None:
        config = run.config
        # Another model's recorded lengths can only be replayed.
        self.backend = backend or ("live" if run.lengths_model == config.model.name else "replay")
        self.run, self.baseline, self.repeats = run, baseline, repeats
        self._forecasts: dict[str, tuple[list[Forecast], float]] = {}
        limit = None if self.backend == "simulate" else config.scale.live_limit
        self.prompts, self._source = (
            run.data.scheduled[: config.data.limit or limit],
            config.data.title,
        )
        if config.seed:
            random.Random(config.seed).shuffle(self.prompts)

    def on(self, queries: Sequence[Query], source: str | None = None) -> "Bench":
        """The same bench, on other prompts."""
        other = Bench(self.run, self.backend, self.baseline, self.repeats)
        other.prompts, other._source = list(queries), source or self._source
        other._forecasts = self._forecasts
        return other

    @cached_property
    def queries(self) -> list[Query]:
        """The prompts, with the lengths that the backend needs."""
        return self.prompts if self.backend == "live" else self.run.sampler.label(self.prompts)

    @cached_property
    def _digest(self) -> str:
        return digest(self.queries)

    def plan(self, plan: Plan, cases: Sequence[Case] | None = None) -> None:
        """What `rows` needs for `cases`; with none, only what the prompts do."""
        config = plan.config
        plan.label([] if self.backend == "live" else self.prompts)
        one_length = all(len(query.lengths) == 1 for query in self.prompts)
        plan.read("seed")
        plan.read("temperature", only_if=self.backend != "simulate" or not one_length)
        plan.read("scale.simulate_sweeps", only_if=not config.backend)
        plan.read("backend", only_if=self.backend == config.backend)
        plan.read("scale.live_limit", only_if=self.backend != "simulate" and not config.data.limit)
        if self.backend != "live" and not one_length:
            self._recorded_at()
        if self.backend == "simulate":
            plan.read(
                "engine.cost", "engine.kv_tokens", "engine.max_rows", "engine.max_step_tokens"
            )
        else:
            plan.load(config.model)
            plan.read("sample_seed")
        for case in [Case("vanilla", self.baseline), *cases] if cases else []:
            self.plan_case(plan, case)
            work = digest(self._source, case.policy, case.source, case.max_rows)
            plan.rows[self.backend, len(self.prompts)] |= {
                f"{work} {r}" for r in range(self.repeats)
            }

    def plan_case(self, plan: Plan, case: Case) -> None:
        if not case.predictor:
            case.policy.check_without_forecasts("choose a predictor")
        plan.read("policy", only_if=case.policy is plan.config.policy)
        if case.source:
            plan.predict(case.source)
        if isinstance(case.source, Oracle) and self.backend == "live":
            self._recorded_at()
            plan.label_afresh(self.prompts)

    @property
    def setting(self) -> Row:
        data = f"{len(self.queries):,} prompts of {self._source}"
        return self.run.setting(self.backend) | {"data": data, "repeats": self.repeats}

    def table(self, name: str, title: str, cases: Sequence[Case], note: str = "") -> Table:
        rows = self.rows(cases)
        if self.run.config.data.is_paper:
            rows = published.beside(rows, published.SCHEDULING)
        return Table(name, title, layouts.SCHEDULING, rows, note)

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        # Repeats are interleaved, so that a slow spell of the machine falls on every row alike.
        cases, repeats = [Case("vanilla", self.baseline), *cases], range(self.repeats)
        baseline, *measured = zip(
            *([self._cached(c, r) for c in cases] for r in repeats), strict=True
        )
        return [self._row(*pair, baseline) for pair in zip(cases[1:], measured, strict=True)]

    def _row(self, case: Case, runs: Sequence[Row], baseline: Sequence[Row]) -> Row:
        runs = [
            run | {"speedup": run["samples_per_s"] / plain["samples_per_s"]}
            for run, plain in zip(runs, baseline, strict=True)
        ]
        row = {"name": case.name, "predictor": case.source and case.source.name, **case.labels}
        for key in runs[0]:
            values = [run[key] for run in runs]
            row[key] = median(values) if isinstance(values[0], float) else median_low(values)
            if key in ("samples_per_s", "speedup") and min(values) < max(values):
                row[f"{key}_range"] = [min(values), max(values)]
        faults = {key: row[key] or None for key in layouts.BLANK_IF_ZERO}
        return row | faults | self.setting

    def recall(self, what: object, case: Case, measure: Callable[[], Any]) -> Any:
        """`measure()` of `case` on these prompts, through the run's cache."""
        trained = case.source and self.run.predictors.version(case.source)
        work = case.policy, case.source, trained, case.max_rows, case.kv_tokens
        inputs = (what, self.backend, self._digest, work, self._facts())
        return self.run.measured(inputs, measure, real=self.backend != "simulate")

    def _facts(self) -> Row:
        return {} if self.backend == "simulate" else self.run.engine.facts()

    def _cached(self, case: Case, repeat: int) -> Row:
        return self.recall(repeat, case, lambda: self._measure(case, repeat))

    def _measure(self, case: Case, repeat: int) -> Row:
        answered, core, seconds = self.serve(case, repeat)
        return {
            "n": len(answered),
            "samples_per_s": len(answered) / seconds,
            "avg_length": fmean(r.generated for r in answered),
            "effective_token_ratio": sum(r.length for r in answered)
            / sum(r.generated for r in answered),
            "recompute_ratio": fmean(r.recomputed for r in answered),
            "decode_steps": core.work.steps,
            "largest_batch": core.largest_batch,
            "split_ratio": fmean(r.split for r in answered),
            "predict_s": core.forecaster.seconds,
            "unusable_predictions": sum(not r.forecast.usable for r in answered if r.forecast),
            **({} if isinstance(case.source, Oracle | None) else self._accuracy(answered)),
            **(self._as_recorded(answered) if self.backend == "live" else {}),
            **self._facts(),
        }

    def _as_recorded(self, answered: list[Request]) -> Row:
        """The share of live answers that have the length which replay and simulation would give."""
        sampler = self.run.sampler
        if self.run.config.temperature not in TEMPERATURES or sampler.unsampled(self.queries):
            return {}
        recorded = self.lengths(sampler.label(self.queries))
        return {"as_recorded": fmean(r.length == recorded[r.id] for r in answered)}

    def _accuracy(self, answered: list[Request]) -> Row:
        """Of the forecasts that were scheduled on, where the lengths are recorded."""
        forecast = [(r.forecast, self.queries[r.id].lengths) for r in answered]
        if self.backend == "live" or not (pairs := [(f.length, max(n)) for f, n in forecast if f]):
            return {}
        predicted, longest = zip(*pairs, strict=True)
        error = fmean(abs(a - b) for a, b in pairs)
        return {"error": error, "kendall_tau": kendall_tau(predicted, longest)}

    def serve(
        self, case: Case, repeat: int = 0, watch: Callable[[Backend], Backend] = lambda same: same
    ) -> Served:
        """Answer the prompts once, on the backend that `watch` makes of the bench's own."""
        core, requests = self.core(case, watch), self.requests()
        if repeat:
            random.Random(f"{self.run.config.seed} {repeat}").shuffle(requests)
        began, quiet = core.now(), self.backend == "simulate"
        done = answers(core, requests, self.length)
        done = tqdm(done, case.name, len(requests), False, unit="answer", disable=quiet)
        if not (answered := [request for request in done if not request.error]):
            raise UserError("the model could answer none of the prompts")
        return Served(answered, core, core.now() - began)

    def core(self, case: Case, watch: Callable[[Backend], Backend] = lambda same: same) -> Core:
        """Loaded and warm, with an empty cache, for requests that are numbered as `queries` are."""
        engine, predictor = self.run.engine, self._predictor(case)
        if self.backend == "simulate":
            forecaster = self._simulated(case, predictor) if predictor else Forecaster()
        else:
            self._warm_up(predictor)
            forecaster = forecaster_for(predictor, case.policy, engine)
        capacity = engine.capacity(self.backend)
        rows = min(capacity.limits.rows, case.max_rows or capacity.limits.rows)
        capacity = replace(capacity, limits=replace(capacity.limits, rows=rows))
        if case.kv_tokens and case.kv_tokens < capacity.kv_tokens:
            capacity = replace(capacity, kv_tokens=case.kv_tokens, idle_tokens=None)
        return engine.core(case.policy, self.backend, forecaster, capacity=capacity, watch=watch)

    def requests(self, ids: Sequence[int] | None = None) -> list[Request]:
        run = self.run
        encode = approximate_tokens if self.backend == "simulate" else run.engine.tokenizer.encode
        return [
            run.sampler.request(i, self.queries[i].prompt, encode, run.config.temperature)
            for i in (range(len(self.queries)) if ids is None else ids)
        ]

    def length(self, id: int) -> int | None:
        """For the backend: where the response to a request ends, unless it is live."""
        return None if self.backend == "live" else self.lengths([self.queries[id]])[0]

    def lengths(self, queries: list[Query]) -> list[int]:
        # A log or a finished output has one length, whatever the temperature.
        return [q.lengths[self._recorded_at() if len(q.lengths) > 1 else 0] for q in queries]

    def _recorded_at(self) -> int:
        if (temperature := self.run.config.temperature) not in TEMPERATURES:
            raise UserError(f"temperature: lengths are recorded only at {TEMPERATURES}")
        return TEMPERATURES.index(temperature)

    def _predictor(self, case: Case) -> Predictor | None:
        predictor = case.source and self.run.predictors.ready(case.source)
        if isinstance(predictor, Oracle):
            queries = self.queries
            if self.backend == "live":
                queries = self.run.own_sampler.label([Query(query.prompt) for query in queries])
            predictor.reveal(queries, self.lengths(queries))
        return predictor

    def _warm_up(self, predictor: Predictor | None) -> None:
        """Loading and compiling belong to no row."""
        if predictor:
            predictor.warm_up()
        requests = self.requests(range(min(4, len(self.queries))))
        list(answers(self.run.engine.core(backend="replay"), requests, lambda _: 4))

    def _simulated(self, case: Case, predictor: Predictor) -> Forecaster:
        """Real forecasts, at the cost model's price for making them."""
        cost = self.run.config.engine.cost
        assert cost
        if (key := digest(case.source, self._digest)) not in self._forecasts:
            predictor.work = Work()
            forecasts = predictor.predict([query.prompt for query in self.queries])
            seconds = cost.seconds(predictor.work)
            # The configured model stands for the cost model's own; any other is priced by its size.
            if predictor.engine is not self.run.engine or not predictor.reads_with_model:
                size = predictor.parameters()
                seconds *= size / cost.parameters if size and cost.parameters else 1
            self._forecasts[key] = forecasts, seconds
        forecasts, seconds = self._forecasts[key]
        tail = predictor.tail_read(self.run.engine) if case.policy.waits_for_prefill else 0
        # A head that reads the prefill is smaller than the model, and is priced as one token.
        price_s = cost.seconds(Work(tokens=1)) if tail else seconds / len(forecasts)
        return Simulated(dict(enumerate(forecasts)), price_s, tail)


def sweep_backend(config: Config) -> BackendName | None:
    """For tables of many rows, which a laptop would take too long to run."""
    return config.backend or ("simulate" if config.scale.simulate_sweeps else None)
