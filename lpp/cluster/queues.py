"""The orders in which a replica can admit its waiting requests, besides that of arrival."""

from bisect import insort
from collections import deque
from math import ceil, inf
from typing import Annotated, ClassVar

from pydantic import Field

from lpp.cluster import prices
from lpp.cluster.tree import Node, PrefixTree
from lpp.scheduling import BlockPool, Continuous, Limits, Request, Step
from lpp.settings import Count, NonNegative, settings

_LEAST_WAIT = 30  # times its own work, so that a huge prompt's deadline holds up no small ones


@settings
class HitRatioGroups(Continuous):
    """Preble's local queue. Requests are grouped by the share of their prompt that is cached.

    Each step serves one group, in turn, and group k (from 1) may admit `quota * k` requests.
    """

    groups: Count = 10
    quota: Count = 10

    def start(self, pool: BlockPool, limits: Limits) -> None:
        super().start(pool, limits)
        self._groups = [deque[Request]() for _ in range(self.groups)]
        self._turn = 0

    def add(self, request: Request) -> None:
        self._group(request).append(request)

    def schedule(self) -> Step:
        self._allowed: int | None = None  # until this step's group is chosen
        return super().schedule()

    def _admit(self) -> bool:
        if self._allowed is not None:
            self._allowed -= 1
            return self._allowed >= 0 and super()._admit()
        self._allowed = 0
        for _ in self._groups:
            self._turn = (self._turn - 1) % self.groups
            self.waiting = self._groups[self._turn]
            if super()._admit():
                self._allowed = self.quota * (self._turn + 1) - 1
                return True
        return False

    def _make_room(self) -> None:
        self.waiting = self._group(self.running[-1])
        super()._make_room()

    def _group(self, request: Request) -> deque[Request]:
        ratio = self.pool.cached(request) / request.prompt_len
        return self._groups[max(0, ceil(self.groups * ratio) - 1)]


@settings
class ShortestFirst(Continuous):
    """The least predicted work first, with ageing, so that no request waits for ever.

    The earliest due is admitted first, on a clock that counts the work that has arrived.

    patience: a request of mean work is due after this many more like it. The wait grows with the
        cube of the work, which puts the delay on the few requests that take the most room.
    deadline: none is due later than would let it finish in this multiple of the time that a
        response of its limit takes. Longer responses set the tail, and have the least slack.
    """

    uses_forecasts: ClassVar[bool] = True
    needs_forecasts: ClassVar[bool] = False

    patience: NonNegative = 300.0
    deadline: Annotated[float, Field(ge=1)] = 1.5

    def start(self, pool: BlockPool, limits: Limits) -> None:
        super().start(pool, limits)
        self._arrived, self._count = 0.0, 0
        self._due: dict[int, float] = {}
        # Unlike the pool, it also knows the prefixes that waiting requests are about to bring.
        self._tree = PrefixTree(1)
        self._leaves: dict[int, Node] = {}

    def add(self, request: Request) -> None:
        leaf = self._leaves[request.id] = self._tree.insert(request.tokens)
        work = self._work(request, self._tree.cached(leaf)[0])
        self._tree.hold(leaf, 0)
        self._arrived, self._count = self._arrived + work, self._count + 1
        mean = self._arrived / self._count
        wait = min(
            self.patience * mean * (work / mean) ** 3, max(self._slack(request), _LEAST_WAIT * work)
        )
        self._due[request.id] = self._arrived - work + wait
        # A preempted request is no longer due, and so keeps its place at the front.
        insort(self.waiting, request, key=lambda r: self._due.get(r.id, -inf))

    def update(self) -> list[Request]:
        finished = super().update()
        for request in finished:
            self._tree.release(self._leaves.pop(request.id), 0)
        self._tree.trim(0, self.pool.free * self.pool.block_size)
        return finished

    def _admit(self) -> bool:
        if admitted := super()._admit():
            self._due.pop(self.running[-1].id, None)
        return admitted

    def _slack(self, request: Request) -> float:
        step = prices.STEP + prices.KEY * sum([r.computed for r in self.running])
        return step * (self.deadline * request.limit - _length(request, 0.9))

    def _work(self, request: Request, cached: int) -> float:
        """Its prefill, and for each decoded token its keys and its memory's share of a step."""
        size = request.prompt_len
        length = _length(request, 0.5)
        memory = (size - cached + length / 2) / (self.pool.capacity * self.pool.block_size)
        each = prices.KEY * (size + length / 2) + prices.STEP * memory
        return prices.prefill(cached, size) + length * each


def _length(request: Request, q: float) -> float:
    """With no forecast, any length up to the limit is as likely as any other."""
    forecast = request.forecast
    return min(request.limit, forecast.quantile(q)) if forecast else q * request.limit
