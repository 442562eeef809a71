"""The three backends: what a step does, and when a response ends."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from lpp.engine.cost import CostModel, Work
from lpp.engine.detokenizer import Detokenizer
from lpp.engine.tokenizer import Tokenizer
from lpp.scheduling import Forecast, Request, Step

# Runs a step, and returns the next token of each of its sampled requests.
Forward = Callable[[Step], list[int]]


class Backend(Protocol):
    def now(self) -> float:
        """Seconds on this backend's clock."""

    def run(self, step: Step) -> tuple[list[int], Work]:
        """A token for each sampled request, to be appended once for each step of the work."""

    def stops(self, request: Request) -> bool:
        """Whether the response ends with its latest token."""


class _Real:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def now(self) -> float:
        return time.perf_counter()

    def run(self, step: Step) -> tuple[list[int], Work]:
        return self._forward(step), Work.of(step)


class _Recorded:
    _lengths: Mapping[int, int]

    def stops(self, request: Request) -> bool:
        return request.generated >= self._lengths[request.id]


class Live(_Real):
    """Real forward passes; a response ends when the model or a stop string ends it."""

    def __init__(self, forward: Forward, eos: Collection[int], tokenizer: Tokenizer) -> None:
        super().__init__(forward)
        self._eos, self._tokenizer = eos, tokenizer
        self._texts: dict[Request, Detokenizer] = {}  # of running requests that have stop strings

    def stops(self, request: Request) -> bool:
        text, params = self._texts.pop(request, None), request.params
        if request.tokens[-1] in self._eos and not params.ignore_eos:
            return True
        if not params.stop:
            return False
        if not text or request.generated == 1:  # it may have been started again
            text = Detokenizer(self._tokenizer, params.stop)
        text.add(request.tokens[-1])
        if request.generated >= request.limit:
            text.finish()
        elif not text.stopped:
            self._texts[request] = text
        return text.stopped


class Replay(_Real, _Recorded):
    """Real forward passes; a response ends at the length recorded for its request id."""

    def __init__(self, forward: Forward, lengths: Mapping[int, int]) -> None:
        super().__init__(forward)
        self._lengths = lengths


class Simulate(_Recorded):
    """A cost model advances the clock, over many identical decode steps at once."""

    def __init__(self, cost: CostModel, lengths: Mapping[int, int]) -> None:
        self._cost, self._lengths = cost, lengths
        self.clock = 0.0

    def now(self) -> float:
        return self.clock

    def run(self, step: Step) -> tuple[list[int], Work]:
        repeats = self._horizon(step)
        if repeats > 1:
            unfinished = (r for r in step.requests if not r.finish_reason)
            left = (min(self._lengths[r.id], r.limit) - r.generated for r in unfinished)
            repeats = max(1, min(repeats, *left))
        work = Work.of(step, repeats)
        self.clock += self._seconds(step, work)
        return [0] * (work.samples // repeats), work

    def _horizon(self, step: Step) -> int:
        return step.horizon

    def _seconds(self, step: Step, work: Work) -> float:
        return self._cost.seconds(work)


class LateForecasts:
    """Simulates a predictor that reads the prefill: a forecast arrives with the first token."""

    def __init__(self, backend: Backend, forecasts: Sequence[Forecast]) -> None:
        self._backend, self._forecasts = backend, forecasts
        self.now, self.stops = backend.now, backend.stops

    def run(self, step: Step) -> tuple[list[int], Work]:
        for request in step.sampled():
            request.forecast = self._forecasts[request.id]
        return self._backend.run(step)
