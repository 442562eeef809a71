"""The workloads of `+exp=routing`: their arrivals for a rate and a seed, and their forecasts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import FilePath, NonNegativeInt

from lpp.cluster.errors import SHIPPED, ErrorTable
from lpp.cluster.workloads import Arrival, Runs, behind_prefixes, replayed
from lpp.data.records import Query
from lpp.data.traces import read_trace
from lpp.engine import CostModel
from lpp.errors import UserError
from lpp.experiments.plan import Plan
from lpp.experiments.run import Run
from lpp.experiments.serving.forecasts import forecasts, recorded_lengths
from lpp.model.tokenizer import approximate_tokens
from lpp.perception import Predictor
from lpp.scheduling import Forecast
from lpp.scheduling.blocks import BLOCK_SIZE
from lpp.settings import Count, Positive, Share, digest, settings

_READ_TOKENS = 512  # the most of a prompt that a predictor reads


class Workload(ABC):
    """A subclass's fields are its settings."""

    name: str
    block_size: int  # of the KV cache
    rates: ClassVar[tuple[float, ...]] = ()  # to run by default; none: up to saturation
    seeds: ClassVar[int] = 1

    def plan(self, plan: Plan, predictors: Sequence[Predictor]) -> None:  # noqa: B027
        """What it needs, if the routers' forecasts are to come from `predictors`."""

    def start(self, run: Run) -> None:  # noqa: B027
        """Read whatever it is made from."""

    @abstractmethod
    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        """The same for every router."""

    @abstractmethod
    def predicted(
        self, rate: float, seed: int, predictor: Predictor, cost: CostModel
    ) -> list[Arrival]:
        """`arrivals`, with realistic forecasts and their price."""

    @abstractmethod
    def lengths_from(self, predictor: Predictor) -> str:
        """Says in a result row where those forecasts came from."""

    @abstractmethod
    def inputs(self, predictor: Predictor | None) -> Any:
        """What its results depend on besides its settings."""


@settings
class Textless(Workload):
    """With no text to read, forecasts are true lengths times errors drawn from a real predictor's.

    reader_share: that predictor's parameters as a share of the served model's.
    """

    errors: FilePath | None = None
    reader_share: Share = 0.0031

    def plan(self, plan: Plan, predictors: Sequence[Predictor]) -> None:
        own = "experiment.trace" if isinstance(self, Trace) else "experiment.workload"
        plan.read(f"{own}.errors", f"{own}.reader_share", only_if=predictors)

    def start(self, run: Run) -> None:
        self._table = ErrorTable.read(self.errors or SHIPPED)

    def predicted(
        self, rate: float, seed: int, predictor: Predictor, cost: CostModel
    ) -> list[Arrival]:
        arrivals = self.arrivals(rate, seed)
        lengths = self._table.predict(
            [a.length for a in arrivals], np.random.default_rng([seed, 1])
        )
        return [
            _with_forecast(
                arrival, Forecast(min(length, arrival.limit)), arrival.size, self.reader_share, cost
            )
            for arrival, length in zip(arrivals, lengths, strict=True)
        ]

    def lengths_from(self, predictor: Predictor) -> str:
        return f"resampled {self._table.predictor} errors"

    def inputs(self, predictor: Predictor | None) -> Any:
        return predictor and self._table


@settings
class Paper(Textless):
    """Arango et al.'s: few long prefixes, a short unique part, and lengths drawn from `lengths`."""

    rates: ClassVar[tuple[float, ...]] = (64, 128)
    seeds: ClassVar[int] = 10

    name: str = "paper"
    block_size: Count = 32
    seconds: Positive = 30.0
    prefixes: Count = 10
    prefix_tokens: Count = 1900
    unique_tokens: Count = 80
    lengths: tuple[Count, ...] = (1, 300)

    def __post_init__(self) -> None:
        if not self.lengths:
            raise ValueError("lengths must not be empty")

    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        rng, count = np.random.default_rng(seed), _count(rate, self.seconds)
        suffixes = [[(i, self.unique_tokens)] for i in range(count)]
        lengths = rng.choice(self.lengths, count).tolist()
        shape = self.prefixes, self.prefix_tokens
        return behind_prefixes(suffixes, lengths, max(self.lengths), *shape, rate, rng)


@settings
class Trace(Textless):
    """Seed k replays the k-th stretch of `requests` rows, or all of them if that is None."""

    requests: Count | None = None

    def load(self, path: Path) -> None:
        self._rows, self.name = read_trace(path), path.stem
        # Larger blocks simulate faster, and waste little beside prompts this long.
        self.block_size = 256 if self._rows[0].hashes else 32
        self._limit = max(1, *(row.output for row in self._rows))
        self._digest = digest(self._rows)

    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        size = min(self.requests or len(self._rows), len(self._rows))
        start = seed % (len(self._rows) // size) * size
        return replayed(self._rows[start : start + size], rate, self._limit)

    def inputs(self, predictor: Predictor | None) -> Any:
        return super().inputs(predictor), self._digest


@settings
class Prompts(Workload):
    """The evaluation prompts of `data=`, with their recorded lengths.

    prefix_tokens: of the shared prefixes that are put before them. The default is the routing
        paper's 1,900 for our data sets, and none for the user's, whose prompts run as they are.
    reader_shares: each predictor's parameters as a share of the served model's; 1 if not given.
    """

    rates: ClassVar[tuple[float, ...]] = (100, 130, 160, 175)

    name: str = "alpaca"
    block_size: Count = BLOCK_SIZE
    seconds: Positive = 120.0
    prefixes: Count = 10
    prefix_tokens: NonNegativeInt | None = None
    reader_shares: dict[str, Share] = field(default_factory=dict)

    def plan(self, plan: Plan, predictors: Sequence[Predictor]) -> None:
        plan.label(plan.run.data.scheduled)
        plan.read("experiment.workload.prefixes", only_if=self._prefix_size(plan.run))
        plan.read("experiment.workload.reader_shares", only_if=predictors)
        for predictor in predictors:
            plan.predict(predictor)

    def _prefix_size(self, run: Run) -> int:
        default = 0 if run.config.data.is_users else Paper.prefix_tokens
        return default if self.prefix_tokens is None else self.prefix_tokens

    def start(self, run: Run) -> None:
        self._prefix = self._prefix_size(run)
        if run.config.data.is_users and self.name == Prompts.name:
            self.name = run.config.data.title
        self._run, self._limit = run, run.max_tokens
        self._queries = run.sampler.label(run.data.scheduled)
        self._lengths = recorded_lengths(run, self._queries)
        self._suffixes = [_suffix(query, self._prefix > 0) for query in self._queries]
        self._forecasts: dict[str, tuple[list[Forecast], float]] = {}
        self._digest = digest(self._queries)

    def arrivals(self, rate: float, seed: int) -> list[Arrival]:
        order = self._order(rate, seed)
        suffixes, lengths = [self._suffixes[i] for i in order], [self._lengths[i] for i in order]
        shape, rng = (self.prefixes, self._prefix), np.random.default_rng([seed, 1])
        return behind_prefixes(suffixes, lengths, self._limit, *shape, rate, rng)

    def predicted(
        self, rate: float, seed: int, predictor: Predictor, cost: CostModel
    ) -> list[Arrival]:
        if (key := digest(predictor)) not in self._forecasts:
            self._forecasts[key] = forecasts(self._run, predictor, self._queries)
        each, passes = self._forecasts[key]
        share = passes * self.reader_shares.get(predictor.name, 1.0)
        pairs = zip(self.arrivals(rate, seed), self._order(rate, seed), strict=True)
        return [_with_forecast(a, each[i], len(self._suffixes[i]), share, cost) for a, i in pairs]

    def lengths_from(self, predictor: Predictor) -> str:
        return predictor.name

    def inputs(self, predictor: Predictor | None) -> Any:
        return self._digest, predictor and self._run.predictors.version(predictor)

    def _order(self, rate: float, seed: int) -> Sequence[int]:
        """Each prompt comes once before any comes again."""
        order = np.random.default_rng(seed).permutation(len(self._queries))
        return np.resize(order, _count(rate, self.seconds)).tolist()


def _suffix(query: Query, prefixed: bool) -> Runs:
    """A shared prefix stands in for the part of the chat template that comes first."""
    before = len(approximate_tokens("")) - 5 if prefixed else 0
    return [(token, 1) for token in approximate_tokens(query.prompt)[before:]]


def _count(rate: float, seconds: float) -> int:
    if not 1 <= round(rate * seconds) <= 10_000_000:
        raise UserError(f"{rate:g} requests/s for {seconds:g} s must make 1 to 10 million requests")
    return round(rate * seconds)


def _with_forecast(
    arrival: Arrival, forecast: Forecast, size: int, share: float, cost: CostModel
) -> Arrival:
    tokens = min(size, _READ_TOKENS)
    seconds = share * cost.prefill_seconds(tokens, tokens)
    return replace(arrival, forecast=forecast, predict_s=seconds)
