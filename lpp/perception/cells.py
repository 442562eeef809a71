"""Distributions over cells of length: the labels that teach them, and the forecasts they give."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lpp.data.records import Query
from lpp.perception.metrics import coverage
from lpp.scheduling import Forecast

KINDS = ("one", "max", "mean")  # a distribution for one response, and one for each target
_LEVELS = (0, 0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.96, 1)  # where quantiles are calibrated
_SMOOTHING = 0.8  # a label's spread in the square root of its length, at a limit of 512

Floats = NDArray[np.float64]
# For each kind, the share of labels that really lay within each of its quantiles at `_LEVELS`.
Calibration = dict[str, list[float]]


class Cells:
    """`count` cells up to `limit`, and one more for the responses that were cut there.

    Cells widen with length, as errors do: their edges follow a power, `growth`.
    """

    def __init__(self, limit: int, count: int, growth: float) -> None:
        self.limit, self.edges = limit, limit * np.linspace(0, 1, count + 1) ** growth

    def labels(self, query: Query) -> Floats:
        """[kinds, cells]. A length is smoothed over nearby cells; one at the limit is censored."""
        from scipy.special import ndtr

        lengths = np.array([*query.lengths, max(query.lengths), fmean(query.lengths)])[:, None]
        spread = _SMOOTHING * (self.limit / 512) ** 0.5
        below = ndtr((self.edges[1:] ** 0.5 - lengths**0.5) / spread)
        below[:, -1] = 1
        mass = np.diff(below * (lengths < self.limit), prepend=0, append=1)
        return np.stack([mass[:-2].mean(0), mass[-2], mass[-1]])

    def calibration(self, mass: Floats, queries: Sequence[Query]) -> Calibration:
        """From [rows, kinds, cells] of probabilities, for queries that were not trained on."""
        cdfs, inner = _cdfs(mass), np.array(_LEVELS[1:-1])
        labels = [(q.lengths, [max(q.lengths)], [fmean(q.lengths)]) for q in queries]
        trust = len(queries) / (len(queries) + 50)  # a handful of rows should move little
        covered = {}
        for i, kind in enumerate(KINDS):
            forecasts = [Forecast(1, self.edges, cdf) for cdf in cdfs[:, i]]
            shares = coverage(forecasts, [row[i] for row in labels], self.limit, inner.tolist())
            covered[kind] = [0, *(inner + trust * (shares - inner)).round(4).tolist(), 1]
        return covered

    def forecasts(
        self, mass: Floats, target: str, calibration: Calibration | None = None
    ) -> list[Forecast]:
        """From [rows, kinds, cells] of probabilities. `length` is the median of `target`."""
        kinds = list(_cdfs(mass).swapaxes(0, 1))
        if calibration:
            kinds = [np.interp(kinds[i], _LEVELS, calibration[k]) for i, k in enumerate(KINDS)]
        forecasts = []
        for one, longest, mean in zip(*kinds, strict=True):
            median = np.interp(0.5, longest if target == "max" else mean, self.edges)
            forecasts.append(Forecast(max(1, round(median)), self.edges, one, longest))
        return forecasts


def _cdfs(mass: Floats) -> Floats:
    """At each edge."""
    return np.pad(mass.cumsum(2)[..., :-1].clip(max=1), ((0, 0), (0, 0), (1, 0)))
