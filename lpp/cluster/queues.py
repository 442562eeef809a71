"""The queues that the routers' replicas keep, besides that of arrival."""

from collections import deque
from collections.abc import Callable
from dataclasses import field
from math import ceil

from lpp.scheduling import (
    ArrivalOrder,
    BlockPool,
    Continuous,
    Gittins,
    Limits,
    Order,
    Request,
    Step,
)
from lpp.settings import Count, settings


@settings
class HitRatioGroups(Continuous):
    """Preble's local queue. Requests are grouped by the share of their prompt that is cached.

    Each step serves one group, in turn, and group k (from 1) may admit `quota * k` requests.
    """

    groups: Count = 10
    quota: Count = 10

    def __post_init__(self) -> None:
        if self.order != ArrivalOrder():
            raise ValueError("order: within a group, requests go in order of arrival")

    def start(self, pool: BlockPool, now: Callable[[], float]) -> None:
        super().start(pool, now)
        self._groups = [deque[Request]() for _ in range(self.groups)]
        self._turn = 0
        self._allowed: int | None = None  # in this step, once its group is chosen

    def add(self, request: Request) -> None:
        self._group(request).append(request)

    def remove(self, request: Request) -> None:
        if not request.blocks:
            self.waiting = next(group for group in self._groups if request in group)
        super().remove(request)

    def requeue(self, request: Request) -> None:
        self.waiting = self._group(request)
        super().requeue(request)

    def schedule(self, limits: Limits) -> Step:
        self._allowed = None
        return super().schedule(limits)

    def _admit(self, limits: Limits) -> bool:
        if self._allowed is not None:
            self._allowed -= 1
            return self._allowed >= 0 and super()._admit(limits)
        self._allowed = 0
        for _ in self._groups:
            self._turn = (self._turn - 1) % self.groups
            self.waiting = self._groups[self._turn]
            if super()._admit(limits):
                self._allowed = self.quota * (self._turn + 1) - 1
                return True
        return False

    def _group(self, request: Request) -> deque[Request]:
        ratio = min(1, self.pool.cached(request) / request.prompt_len)
        return self._groups[max(0, ceil(self.groups * ratio) - 1)]


@settings
class ShortestFirst(Continuous):
    """The `lpp` router's queue: the least expected work first."""

    order: Order = field(default_factory=Gittins)
