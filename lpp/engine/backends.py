"""The three backends: what a step does, and when a response ends."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from math import ceil, inf

from lpp.engine.cost import CostModel, Shape, Work
from lpp.scheduling import Request, Step

# Runs a step, and returns the next token of each of its sampled requests.
Forward = Callable[[Step], list[int]]


class Backend(ABC):
    """A response ends at the length that came with it, on the host's clock, unless overridden."""

    def __init__(self) -> None:
        self._lengths: dict[int, int] = {}

    def now(self) -> float:
        return time.monotonic()

    def wait(self, until: float) -> None:
        time.sleep(max(0, until - self.now()))

    def add(self, request: Request, length: int | None) -> None:
        if length is not None:
            self._lengths[request.id] = length

    def remove(self, request: Request) -> None:
        self._lengths.pop(request.id, None)

    @abstractmethod
    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        """A token for each sampled request, to be appended once for each step of the work."""

    def stops(self, request: Request) -> bool:
        """Whether the response ends with its latest token."""
        return request.generated >= self._lengths.get(request.id, inf)

    def is_end(self, request: Request, token: int) -> bool:
        """Whether `token` ends the response, and so is no part of its text."""
        return False


class Replay(Backend):
    """Real forward passes; a response ends at its recorded length."""

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        return self._forward(step), Work.of(step)


class Live(Replay):
    """Real forward passes; a response ends when the model ends it."""

    def __init__(self, forward: Forward, eos: Collection[int]) -> None:
        super().__init__(forward)
        self._eos = eos

    def stops(self, request: Request) -> bool:
        return self.is_end(request, request.tokens[-1])

    def is_end(self, request: Request, token: int) -> bool:
        params = request.params
        return (token in self._eos and not params.ignore_eos) or token in params.stop_token_ids


class Simulate(Backend):
    """A cost model advances the clock, over many identical decode steps at once."""

    def __init__(self, cost: CostModel) -> None:
        super().__init__()
        self._cost, self._clock = cost, 0.0
        self._pace = inf  # of the latest step

    def now(self) -> float:
        return self._clock

    def wait(self, until: float) -> None:
        self._clock = max(self._clock, until)

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        work = Work.of(step, self._repeats(step, until - self._clock))
        seconds = self._seconds(step, work)
        self._clock, self._pace = self._clock + seconds, seconds / work.steps
        return [0] * (work.samples // work.steps), work

    def _repeats(self, step: Step, gap: float) -> int:
        """Until a response ends, and while no request can have arrived as the repeat begins."""
        if step.horizon == 1 or (gap < inf and gap <= self._pace):
            return 1
        repeats, lengths = step.horizon, self._lengths
        for request in step.requests:
            if not (generated := request.generated) or request.pending > 1:
                return 1
            if not request.finish_reason:
                length = lengths.get(request.id, request.limit)
                repeats = min(repeats, length - generated, request.limit - generated)
        if gap < inf and self._pace:
            repeats = max(1, min(repeats, ceil(gap / self._pace)))
            # Steps grow slower, so the mean over this guess bounds the time of any fewer.
            repeats = min(
                repeats, ceil(gap * repeats / self._seconds(step, Work.of(step, repeats)))
            )
        return max(1, repeats)

    def _seconds(self, step: Step, work: Work) -> float:
        rows, chunks = len(step.requests), []
        if work.tokens > rows * work.steps:
            pairs = zip(step.requests, step.counts, strict=True)
            chunks = [(count, request.computed + count) for request, count in pairs if count > 1]
        return self._cost.step_seconds(work, Shape(rows, step.kv_tokens, chunks))


class Watcher(Backend):
    """A backend around another. A subclass overrides `run` to see each step."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def now(self) -> float:
        return self.backend.now()

    def wait(self, until: float) -> None:
        self.backend.wait(until)

    def add(self, request: Request, length: int | None) -> None:
        self.backend.add(request, length)

    def remove(self, request: Request) -> None:
        self.backend.remove(request)

    def stops(self, request: Request) -> bool:
        return self.backend.stops(request)

    def is_end(self, request: Request, token: int) -> bool:
        return self.backend.is_end(request, token)
