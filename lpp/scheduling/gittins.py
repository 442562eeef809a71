"""The `lpp` order for requests that arrive over time: the least expected latency."""

from bisect import bisect_right
from math import log
from typing import ClassVar

import numpy as np

from lpp.scheduling.forecast import Forecast
from lpp.scheduling.orders import Order
from lpp.scheduling.request import Request
from lpp.settings import NonNegative, settings

# Lengths at which a forecast is read. Each cell is a fifth wider than the last, as errors are.
_GRID = [0, *(8 * 1.2 ** np.arange(80)).round().tolist()]
# Stands for a missing forecast. A little of it is mixed into each, so that none is fully trusted.
_TYPICAL_LENGTH, _DOUBT = 200, 0.02


@settings
class Gittins(Order):
    """Ranks by the Gittins index: the least expected work for each response that gets finished.

    That minimises mean latency when lengths are known only as distributions. A response that is
    likely to end soon is tried first, and gives way if it runs on. Where nothing can be preempted,
    the index is the expected work of the whole response.

    patience: a request lets this many later ones go first for each doubling of its index over
        theirs. So none is overtaken by more than `patience * log2(its work at the limit)`.
    prefill_cost, context_cost: the work of a prompt token, and what each token of context adds to
        the work of a generated one, by the keys that are read and the memory that is held.
    """

    uses_forecasts: ClassVar[bool] = True
    needs_forecasts: ClassVar[bool] = False

    preemptive: bool = True
    patience: NonNegative = 200.0
    prefill_cost: NonNegative = 1.0
    context_cost: NonNegative = 1 / 200

    def start(self) -> None:
        # An index is kept for as long as what it was computed from stays the same.
        self._known: dict[Request, tuple[tuple[int, int, Forecast | None], float]] = {}

    def key(self, request: Request, now: float) -> float:
        cell = bisect_right(_GRID, request.generated) - 1
        prefill = request.pending - 1 if request.blocks else len(request.tokens) - request.cached
        state, known = (cell, prefill, request.forecast), self._known.get(request)
        if not known or known[0] != state:
            known = self._known[request] = (
                state,
                log(max(1, self._index(request, cell, prefill)), 2),
            )
        return request.ticket + self.patience * known[1]

    def observe(self, finished: Request) -> None:
        self._known.pop(finished, None)

    def _index(self, request: Request, cell: int, prefill: int) -> float:
        if request.forecast and not request.forecast.usable:
            return _TYPICAL_LENGTH  # a predictor that knows nothing leaves the order of arrival
        lengths = np.array([*_GRID[cell : bisect_right(_GRID, request.limit - 1)], request.limit])
        alive = 1 / (1 + (lengths / _TYPICAL_LENGTH) ** 1.5)
        if request.forecast:
            alive = _DOUBT * alive + (1 - _DOUBT) * request.forecast.survival(lengths)
        alive /= alive[0]
        rate = alive * (1 + self.context_cost * (request.prompt_len - request.cached + lengths))
        work = (
            self.prefill_cost * prefill + (np.diff(lengths) * (rate[1:] + rate[:-1]) / 2).cumsum()
        )
        if not self.preemptive:
            return float(work[-1])
        # It may be given up at any length. At the limit it has surely ended.
        return float((work[:-1] / np.maximum(1 - alive[1:-1], 1e-9)).min(initial=work[-1]))
