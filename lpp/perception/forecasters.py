"""The ways in which a predictor gives a core's requests their forecasts."""

import logging
import time
from collections.abc import Mapping

from lpp.engine import Engine, Work
from lpp.engine.backends import Backend, Watcher
from lpp.engine.forecaster import Forecaster
from lpp.errors import one_line
from lpp.perception.predictor import Predictor
from lpp.scheduling import Forecast, Policy, Request, Step

log = logging.getLogger(__name__)

_CHUNK = 1024  # prompts predicted at a time


def forecaster_for(
    predictor: Predictor | None, policy: Policy, prefilling: Engine | None = None
) -> Forecaster:
    """`prefilling` is the engine that will really compute the prompts, if it is in this process."""
    if not (predictor and policy.uses_forecasts):
        return Forecaster()
    # A model with a shared context may take several passes for a step, which cannot be read as one.
    readable = prefilling and not prefilling.capacity().shared_context
    if prefilling and readable and policy.waits_for_prefill and predictor.tail_read(prefilling):
        return FromPrefill(predictor)
    return OnArrival(predictor)


class OnArrival(Forecaster):
    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def annotate(self, requests: list[Request]) -> None:
        began, predictor = time.perf_counter(), self._predictor
        for start in range(0, len(requests), _CHUNK):
            chunk = requests[start : start + _CHUNK]
            made = predictor.predict_each([request.prompt or request.tokens for request in chunk])
            for request, forecast in zip(chunk, made, strict=True):
                if isinstance(forecast, Exception):
                    log.warning("%s failed on a prompt: %s", predictor.name, one_line(forecast))
                    forecast = Forecast.point(None, predictor.limit)
                request.forecast = forecast
        self.seconds += time.perf_counter() - began


class FromPrefill(Forecaster):
    """A forecast comes with the first token, so that no prompt is computed twice."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def watching(self, backend: Backend) -> Backend:
        return self._predictor.prefill_reader(backend, self._spent)

    def _spent(self, seconds: float) -> None:
        self.seconds += seconds


class Simulated(Forecaster):
    """Forecasts that were made beforehand, by request id. Each holds the clock up by its price.

    With a `tail`, they come as `FromPrefill`'s do, after that many tokens have been read.
    """

    def __init__(self, forecasts: Mapping[int, Forecast], price_s: float, tail: int = 0) -> None:
        self._forecasts, self._price_s, self._tail = forecasts, price_s, tail

    def watching(self, backend: Backend) -> Backend:
        self._backend = backend
        return _Late(backend, self._forecasts) if self._tail else backend

    def annotate(self, requests: list[Request]) -> None:
        for request in requests:
            if self._tail:
                request.observed = self._tail
            else:
                request.forecast = self._forecasts[request.id]
        self.seconds += (seconds := self._price_s * len(requests))
        self._backend.wait(self._backend.now() + seconds)


class _Late(Watcher):
    def __init__(self, backend: Backend, forecasts: Mapping[int, Forecast]) -> None:
        super().__init__(backend)
        self._forecasts = forecasts

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        for request in step.sampled():
            request.forecast = self._forecasts[request.id]
        return self.backend.run(step, until)
