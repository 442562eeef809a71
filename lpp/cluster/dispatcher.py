"""One queue in front of many replicas: an order says who goes next, and a router says where."""

from collections import deque
from collections.abc import Iterator, Sequence

from lpp.cluster.profile import MistralA6000
from lpp.cluster.router import Report, Router
from lpp.scheduling import Order, Request


class Dispatcher:
    """It has no clock and does no I/O, so the same one serves real replicas and simulated ones.

    slots: how many requests each replica is given at once. The rest wait here.
    """

    def __init__(
        self, order: Order, router: Router, slots: Sequence[float], kv_tokens: int
    ) -> None:
        self.slots, self.waiting = list(slots), deque[Request]()
        self.router = router.started(len(slots), kv_tokens, MistralA6000())
        self._order = order.started()

    def add(self, request: Request, now: float) -> None:
        self._order.add(self.waiting, request, now)

    def withdraw(self, request: Request) -> None:
        """One that is still waiting."""
        self.waiting.remove(request)
        self._order.observe(request)

    def dispatch(self, now: float) -> Iterator[tuple[int, Request]]:
        """Each request that there is a slot for, with its replica."""
        router = self.router
        while self.waiting:
            if not (free := [r for r in router.up if router.outstanding[r] < self.slots[r]]):
                return
            if self._order.ages:
                self.waiting = deque(self._order.ranked(self.waiting, now))
            request = self.waiting.popleft()
            yield router.route(request, now, free), request

    def observe(self, report: Report) -> None:
        for id, _ in report.finished:
            self._order.observe(self.router.flights[id].request)
        self.router.observe(report)

    def lose(self, replica: int, now: float) -> None:
        """It has died, and its requests wait again."""
        for request in self.router.remove(replica, now):
            self._order.insert(self.waiting, request, now)
