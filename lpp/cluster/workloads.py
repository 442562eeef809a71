"""Requests with arrival times: synthetic ones behind shared prefixes, or those of a trace."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpp.data.traces import HASH_BLOCK, TraceRow
from lpp.scheduling import Forecast

# A prompt as runs of one token: (token, count). An hour of Mooncake is 145 million tokens.
Runs = list[tuple[int, int]]

_COMMON = 3  # tokens with which all the shared prefixes begin


@dataclass(frozen=True, slots=True)
class Arrival:
    time: float
    runs: Runs
    length: int  # of the response; only the backend and an oracle may read it
    limit: int
    forecast: Forecast | None = None
    predict_s: float = 0.0  # the price of the forecast

    @property
    def size(self) -> int:
        return sum([count for _, count in self.runs])

    def tokens(self) -> list[int]:
        tokens: list[int] = []
        for token, count in self.runs:
            tokens += [token] * count
        return tokens


def behind_prefixes(
    suffixes: Sequence[Runs],
    lengths: Sequence[int],
    limit: int,
    prefixes: int,
    prefix_tokens: int,
    rate: float,
    rng: np.random.Generator,
) -> list[Arrival]:
    """Poisson arrivals, each one of `suffixes` after one of the equally frequent prefixes."""
    count, common = len(suffixes), min(_COMMON, prefix_tokens)
    times = arrival_times(count, rate, 1, rng)
    chosen = rng.permutation(np.arange(count) % prefixes).tolist()
    return [
        Arrival(time, [(-1, common), (-2 - prefix, prefix_tokens - common), *suffix], length, limit)
        for time, prefix, suffix, length in zip(times, chosen, suffixes, lengths, strict=True)
    ]


def arrival_times(
    count: int, rate: float, variation: float, rng: np.random.Generator
) -> list[float]:
    """From 0. The gaps have this coefficient of variation: 1 is Poisson, and more is burstier."""
    gaps = rng.gamma(variation**-2, variation**2 / rate, count)
    return (np.cumsum(gaps) - gaps[0]).tolist()


def replayed(rows: Sequence[TraceRow], rate: float, limit: int) -> list[Arrival]:
    """The rows with their times scaled to a mean of `rate` a second."""
    span = rows[-1].time - rows[0].time
    scale = len(rows) / rate / span if span else 0.0
    return [
        Arrival((row.time - rows[0].time) * scale, _runs(row, i), max(1, row.output), limit)
        for i, row in enumerate(rows)
    ]


def _runs(row: TraceRow, index: int) -> Runs:
    starts = range(0, row.input, HASH_BLOCK)
    runs = [
        (id, min(HASH_BLOCK, row.input - at)) for id, at in zip(row.hashes, starts, strict=False)
    ]
    # Whatever has no hash is shared with no other prompt.
    rest = max(1, row.input) - len(runs) * HASH_BLOCK
    return [*runs, (-1 - index, rest)] if rest > 0 else runs
