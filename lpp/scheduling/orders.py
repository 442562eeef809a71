"""Who goes first. An order knows nothing of blocks, so it serves any queue of requests."""

import copy
from abc import ABC, abstractmethod
from bisect import insort
from collections import deque
from operator import attrgetter
from typing import Any, ClassVar, Self

from lpp.scheduling.request import Request
from lpp.settings import Count, Positive, settings

by_rank = attrgetter("rank")
_NEAR = 4096


@settings
class Order(ABC):
    """A subclass's fields are its settings. It needs only `key`.

    preemptive: a waiting request takes the place of a running one whose key is greater.
    """

    uses_forecasts: ClassVar[bool] = False
    needs_forecasts: ClassVar[bool] = True  # if it uses them, it cannot run without
    ages: ClassVar[bool] = False  # a key changes while its request waits

    preemptive: bool = False

    @abstractmethod
    def key(self, request: Request, now: float) -> Any:
        """The least goes first, and equal ones go in order of arrival."""

    def start(self) -> None:  # noqa: B027
        """Set up whatever it keeps while it runs."""

    def observe(self, finished: Request) -> None:  # noqa: B027
        """A request has left, answered or not."""

    def may_preempt(self, waiting: Request, lossless: bool) -> bool:
        """`lossless`: there is room for the running request to keep its KV meanwhile."""
        return True

    def started(self) -> Self:
        """A copy with running state, so that this one stays mere settings."""
        order = copy.copy(self)
        order._arrivals = 0
        order.start()
        return order

    def add(self, queue: deque[Request], request: Request, now: float) -> None:
        """Put a new arrival in its place."""
        self._arrivals: int
        request.ticket, self._arrivals = self._arrivals, self._arrivals + 1
        self.insert(queue, request, now)

    def insert(self, queue: deque[Request], request: Request, now: float) -> None:
        request.rank = self.key(request, now), request.ticket
        if queue and request.rank < queue[-1].rank:
            # A deque is slow to index in its middle, and a newcomer seldom goes far.
            near = max(0, len(queue) - _NEAR)
            insort(queue, request, near if queue[near].rank < request.rank else 0, key=by_rank)
        else:
            queue.append(request)

    def ranked(self, requests: "deque[Request] | list[Request]", now: float) -> list[Request]:
        """Sorted on keys that are computed afresh."""
        for request in requests:
            request.rank = self.key(request, now), request.ticket
        return sorted(requests, key=by_rank)


@settings
class ArrivalOrder(Order):
    """First come, first served."""

    def key(self, request: Request, now: float) -> int:
        return 0


@settings
class ShortestPrompt(Order):
    preemptive: bool = True

    def key(self, request: Request, now: float) -> int:
        return request.prompt_len


@settings
class LeastServed(Order):
    """A multi-level feedback queue, which needs no predictor.

    A request drops a level after `quantum` tokens, and again whenever its tokens have doubled.
    """

    preemptive: bool = True
    quantum: Count = 512

    def key(self, request: Request, now: float) -> int:
        return (request.generated // self.quantum).bit_length()


@settings
class ShortestPredicted(Order):
    """The least predicted length first, with the starvation guard of vllm-ltr (Fu et al., 2024).

    A request that has got no token for `patience_s` goes ahead of all others for `quantum` tokens.
    """

    uses_forecasts: ClassVar[bool] = True
    ages: ClassVar[bool] = True

    preemptive: bool = True
    patience_s: Positive = 300.0
    quantum: Count = 64

    def start(self) -> None:
        self._progress: dict[Request, tuple[int, float]] = {}  # its tokens, and since when
        self._boosted: dict[Request, int] = {}  # up to this many tokens

    def key(self, request: Request, now: float) -> tuple[bool, int]:
        generated, since = self._progress.setdefault(request, (request.generated, now))
        if generated != request.generated:
            self._progress[request] = request.generated, now
        elif now - since > self.patience_s:
            self._boosted[request] = generated + self.quantum
        length = request.forecast.length if request.forecast else request.limit
        return request.generated >= self._boosted.get(request, 0), length

    def observe(self, finished: Request) -> None:
        self._progress.pop(finished, None)
        self._boosted.pop(finished, None)
