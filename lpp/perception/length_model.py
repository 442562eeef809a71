"""A distribution over lengths that is learned one answer at a time, from the latest few thousand.

A ridge regression scores a prompt by its answer's expected rank. It is solved by dual coordinate
ascent, which can take an old answer out again exactly. A discrete hazard model then turns the
score into a distribution. That is fitted to scores from before their answers were seen, so it is
calibrated, and an answer that was cut counts only for the cells that it is known to have passed.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from lpp.atomic import staged
from lpp.errors import UserError
from lpp.perception.features import SIZE, Features
from lpp.scheduling import Forecast

Floats = NDArray[np.float64]

FORMAT, FILE = 1, "lengths.safetensors"
WINDOW = 4096  # answers that are remembered
EDGES = np.concatenate([[0], 2 ** np.arange(2, 17.1, 0.5)])
_CELLS = len(EDGES) - 1
_RIDGE = 1.0
_SWEEP = 16  # remembered answers that are fitted again with each new one
_AVERAGE, _AVERAGE_RATE = 8, 0.2  # answers between updates of the averaged weights, and their rate
_REFIT = 16  # answers between fits of the hazards
_CALIBRATED_ON = 2048  # the latest answers, which count for less as they age
_RECENT = 256  # answers on which it must rank better than chance to be trusted
_TRUSTED_Z = 3.0
_PRIOR = np.array([-1.5, 0, 0])  # with no evidence, a response ends in a cell 1 time in 5
_PRIOR_WEIGHT = np.diag([0.2, 2, 20])
_STORED = ("weights", "averaged", "hazards", "lengths", "scores", "duals", "cut")


class LengthModel:
    def __init__(self) -> None:
        self.seen, self.trusted = 0, False
        self.weights = np.zeros(SIZE, np.float32)
        # Each step jolts every score, so forecasts use a moving average of the weights.
        self.averaged = np.zeros(SIZE, np.float32)
        self.hazards = np.tile(_PRIOR, (_CELLS, 1))  # for each cell, a polynomial in the score
        self.rows: list[Features] = []
        # For each remembered answer, in a ring.
        self.lengths, self.scores, self.duals = np.zeros((3, WINDOW))
        self.cut = np.zeros(WINDOW, bool)
        self._ranks = np.linspace(0, 1, _CELLS + 1)  # the share of answers within each edge
        self._rng = np.random.default_rng(0)

    def forecast(self, row: Features) -> Forecast:
        """Until it is trusted, all get the same one, which is marked as unusable."""
        cdf = self._ranks
        if self.trusted:
            cdf = _cdf(_logistic(self.hazards @ _powers(_dot(self.averaged, row))))
        median = float(np.interp(0.5, cdf, EDGES))
        return Forecast(max(1, round(median)), EDGES, cdf, usable=self.trusted)

    def learn(self, row: Features, length: int, cut: bool) -> None:
        at = self.seen % WINDOW
        self.lengths[at], self.cut[at], self.scores[at] = length, cut, _dot(self.averaged, row)
        if at < len(self.rows):
            self._move(at, -self.duals[at])
        self.rows[at : at + 1], self.seen = [row], self.seen + 1
        if self.seen % _REFIT == 0:
            self._refit()
        # Mostly recent ones, since the others are nearly fitted already.
        ages = len(self.rows) * self._rng.random(_SWEEP) ** 2
        chosen = np.append(at, (at - ages.astype(int)) % len(self.rows))
        for i, target in zip(chosen.tolist(), self._targets(chosen).tolist(), strict=True):
            values = self.rows[i].values
            error = target - _dot(self.weights, self.rows[i]) - _RIDGE * self.duals[i]
            self._move(i, error / (_RIDGE + float(values @ values)))
        if self.seen % _AVERAGE == 0:
            self.averaged -= self.weights  # in place, since a copy would take longer than the rest
            self.averaged *= 1 - _AVERAGE_RATE
            self.averaged += self.weights

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in _STORED}
        arrays["header"] = np.array([FORMAT, self.seen, *(len(row.indices) for row in self.rows)])
        for i, (name, kind) in enumerate((("indices", np.int32), ("values", np.float32))):
            arrays[name] = np.concatenate([np.empty(0, kind), *(row[i] for row in self.rows)])
        with staged(path) as draft:
            save_file(arrays, draft)

    @classmethod
    def load(cls, path: Path) -> "LengthModel":
        model, arrays = cls(), load_file(path)
        version, model.seen, *sizes = arrays["header"].tolist()
        if version != FORMAT:
            raise UserError(f"{path} has the format {version}, which needs a newer lpp")
        for name in _STORED:
            getattr(model, name)[:] = arrays[name]
        parts = (
            np.split(arrays[name], np.cumsum(sizes, dtype=int))[:-1] for name in Features._fields
        )
        model.rows = list(map(Features, *parts))
        if model.seen >= _REFIT:
            model._refit()
        return model

    def _refit(self) -> None:
        """One Newton step for each cell's hazard, from where the last left it."""
        ages = np.arange(min(self.seen, _CALIBRATED_ON))
        latest = (self.seen - 1 - ages) % WINDOW
        weights, powers = np.exp(-3 * ages / _CALIBRATED_ON), _powers(self.scores[latest])
        cells = EDGES.searchsorted(self.lengths[latest]).clip(1, _CELLS + 1) - 1
        reached = np.arange(used := min(_CELLS, cells.max() + 1))[:, None]
        ended = ((cells == reached) & ~self.cut[latest]) * weights
        at_risk = (cells > reached) * weights + ended

        chance = _logistic(self.hazards[:used] @ powers)
        pull = (self.hazards[:used] - _PRIOR) @ _PRIOR_WEIGHT
        products = (powers[:, None] * powers).reshape(9, -1).T
        curvature = ((at_risk * chance * (1 - chance)) @ products).reshape(-1, 3, 3)
        slope = (ended - at_risk * chance) @ powers.T - pull
        step = np.linalg.solve(curvature + _PRIOR_WEIGHT, slope[..., None])[..., 0]
        self.hazards[:used] += step / np.maximum(1, abs(step).max(1, keepdims=True))
        self.hazards[used:] = _PRIOR

        overall = np.full(_CELLS, usual := _logistic(_PRIOR[0]))
        overall[:used] = (ended.sum(1) + 0.1 * usual) / (at_risk.sum(1) + 0.1)
        self._ranks = _cdf(overall)
        scores, targets = (
            v - v.mean() for v in (self.scores[latest[:_RECENT]], self._targets(latest[:_RECENT]))
        )
        spread = (scores @ scores * (targets @ targets) / len(scores)) ** 0.5
        self.trusted = bool(scores @ targets > _TRUSTED_Z * spread)

    def _targets(self, rows: NDArray[np.intp]) -> Floats:
        """Their ranks, around 0. One that was cut lies halfway between its bound and the top."""
        ranks = np.interp(self.lengths[rows], EDGES, self._ranks)
        return np.where(self.cut[rows], (1 + ranks) / 2, ranks) - 0.5

    def _move(self, at: int, step: float) -> None:
        indices, values = self.rows[at]
        self.duals[at] += step
        self.weights.put(indices, self.weights.take(indices) + float(step) * values)


def _dot(weights: NDArray[np.float32], row: Features) -> float:
    return float(weights.take(row.indices) @ row.values)


def _powers(scores: Floats | float) -> Floats:
    x = 4 * np.clip(scores, -0.6, 0.6)  # about a standard deviation to the unit
    return np.array([x**0, x, x * x])


def _logistic(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def _cdf(hazards: Floats) -> Floats:
    return np.append(0, 1 - (1 - hazards).cumprod())
