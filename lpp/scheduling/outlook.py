"""What to expect of unfinished requests, from their forecasts and the job's lengths so far."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lpp.scheduling.request import Request

Floats = NDArray[np.float64]

# Lengths at which survival, the chance that a response is longer, is tabulated.
GRID: Floats = np.concatenate([np.linspace(0, 496, 32), np.geomspace(512, 2**24, 110)])

DOUBT = 0.03  # the chance given to a forecast's being of no use, so that none is ever trusted fully
CAUTION = 12  # how far urgency leans from the mean remainder towards the worst case


class Outlook:
    def __init__(self) -> None:
        self._ended = np.zeros(len(GRID))  # responses that stopped in each cell of the grid
        self._reached = np.zeros(len(GRID))  # finished responses whose last cell each was
        self._prior = 1 / (1 + (GRID / 200) ** 2)
        self._curves: dict[Request, Floats] = {}

    def finish(self, request: Request) -> None:
        cell = GRID.searchsorted(request.length) - 1
        self._reached[cell] += 1
        self._ended[cell] += request.finish_reason == "stop"
        self._curves.pop(request, None)

    def learn(self, unfinished: Sequence[Request]) -> None:
        """Kaplan-Meier: counting only finished responses would favour the short ones."""
        cells = GRID.searchsorted([r.generated for r in unfinished], side="right") - 1
        passed = np.bincount(cells[cells > 0] - 1, minlength=len(GRID))
        at_risk = (self._reached + passed)[::-1].cumsum()[::-1]
        hazard = (self._ended + 1) / (at_risk + 12)  # with no evidence, 1 in 12 ends in each cell
        self._prior = np.concatenate([[1], (1 - hazard[:-1]).cumprod()]) + 1e-12

    def urgency(self, requests: Sequence[Request]) -> Floats:
        """In tokens, t log(E[exp(remainder / t)] / E[remainder]): harm of delay over cost to run.

        A job ends with its last response, so a small chance of a long one matters. A quantile
        would either ignore that chance or see nothing else. Dividing by the mean starts requests
        that look short early too, which exposes those that are not.
        """
        survival, generated, limit = self._tabulate(requests)
        ends = GRID[1 : survival.shape[1] + 1]
        mass = -np.diff(survival, append=0) * (ends > generated)
        mass /= mass.sum(1, keepdims=True)
        left, scale = np.maximum(1, np.minimum(ends, limit) - generated), limit / CAUTION
        weight, cost = (mass * np.exp(left / scale)).sum(1), (mass * left).sum(1)
        return scale[:, 0] * np.log(weight / cost)

    def growth(self, requests: Sequence[Request], held: Sequence[int], steps: Floats) -> Floats:
        """For each request, the expected change in its KV tokens after each of `steps` more steps.

        It has then either grown by that many tokens, or ended and freed those that it `held`.
        """
        survival, generated, limit = self._tabulate(requests)
        cell = np.interp(generated + np.append(0, steps), GRID, np.arange(len(GRID)))
        low = np.minimum(cell.astype(int), survival.shape[1] - 2)
        below, above = (np.take_along_axis(survival, low + i, 1) for i in (0, 1))
        alive = below + (above - below) * np.minimum(1, cell - low)
        alive = alive[:, 1:] / alive[:, :1] * (generated + steps < limit)
        return alive * steps - (1 - alive) * np.array(held)[:, None]

    def _tabulate(self, requests: Sequence[Request]) -> tuple[Floats, Floats, Floats]:
        """Survival on the grid up to the limit, and columns of the tokens so far and the limits."""
        generated, limit = np.array([(r.generated, r.limit) for r in requests], float).T[:, :, None]
        cells = max(2, GRID.searchsorted(limit.max()))
        prior = self._prior[:cells]
        survival = np.tile(prior, (len(requests), 1))
        if known := [i for i, r in enumerate(requests) if r.forecast and r.forecast.usable]:
            curves = np.array([self._curve(requests[i]) for i in known])[:, :cells]
            survival[known] = (1 - DOUBT) * curves + DOUBT * prior
        return survival, generated, limit

    def _curve(self, request: Request) -> Floats:
        if request not in self._curves:
            assert request.forecast
            self._curves[request] = request.forecast.survival(GRID)
        return self._curves[request]
