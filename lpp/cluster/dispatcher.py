"""One queue in front of many replicas: an order says who goes next, and a router says where."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import cast

from lpp.cluster.baselines import CacheAware, LeastOutstanding, LMetric, RoundRobin
from lpp.cluster.marginal import MarginalCost
from lpp.cluster.preble import Preble, PrebleLength
from lpp.cluster.profile import MistralA6000
from lpp.cluster.router import Report, Router
from lpp.data.records import Messages
from lpp.scheduling import ArrivalOrder, Gittins, Order, Request

Among = tuple[int, ...] | None  # the replicas that may take a request, if not all

ROUTERS: dict[str, Router] = {
    "lpp": MarginalCost(),
    "round_robin": RoundRobin(),
    "least_outstanding": LeastOutstanding(),
    "sglang": CacheAware(balance_abs=32, balance_rel=1.1),
    "lmetric": LMetric(),
    "preble": Preble(imbalance=1.2),
    "preble_length": PrebleLength(imbalance=1.2),
}
# For servers with slots. A request holds one until it ends, and its prompt takes little of that.
# More patience than this lowers the mean further, but raises p99 by over 30% on training rows.
ORDERS: dict[str, Order] = {
    "lpp": Gittins(preemptive=False, patience=55, prefill_cost=0.03, context_cost=0),
    "arrival": ArrivalOrder(),
}
_KV_TOKENS = 1 << 18  # taken for the cache of a server that does not say
_ROUTED_BYTES = 1 << 17  # of a prompt's start


class Dispatcher:
    """It has no clock and does no I/O, so the same one serves real replicas and simulated ones.

    slots: how many requests each replica is given at once. The rest wait here.
    """

    def __init__(
        self, order: Order, router: Router, slots: Sequence[float], kv_tokens: int = _KV_TOKENS
    ) -> None:
        self.slots, self.queues = list(slots), dict[Among, deque[Request]]()
        self.router = router.started(len(slots), kv_tokens, MistralA6000())
        self._order, self._queue_of = order.started(), dict[Request, deque[Request]]()
        self._paces = [_Pace() for _ in slots]

    def add(self, request: Request, now: float, among: Among = None, again: bool = False) -> None:
        """`again`: a replica has lost it, and it keeps its place."""
        queue = self._queue_of[request] = self.queues.setdefault(among, deque())
        (self._order.insert if again else self._order.add)(queue, request, now)

    def withdraw(self, request: Request) -> None:
        """One that is still waiting."""
        self._queue_of.pop(request).remove(request)
        self._order.observe(request)

    def free(self, among: Among) -> list[int]:
        router = self.router
        open = (
            replica for replica in router.up if router.outstanding[replica] < self.slots[replica]
        )
        return [replica for replica in open if among is None or replica in among]

    def dispatch(self, now: float) -> Iterator[tuple[int, Request]]:
        """Each request that there is a slot for, with its replica."""
        stale = self._order.ages
        while ready := [
            (q, free) for among, q in self.queues.items() if q and (free := self.free(among))
        ]:
            for queue, _ in ready if stale else ():
                ranked, stale = self._order.ranked(queue, now), False
                queue.clear()
                queue.extend(ranked)
            queue, free = min(ready, key=lambda pair: pair[0][0].rank)
            del self._queue_of[request := queue.popleft()]
            yield self.router.route(request, now, free), request

    def observe(self, report: Report) -> None:
        for id, _ in report.finished:
            self._order.observe(self.router.flights[id].request)
        self.router.observe(report)

    def started(self, request: Request, now: float) -> None:
        """With `finished`, for a server that reports nothing but its answers."""
        self._report(self.router.flights[request.id].replica, now, [request.id], [])

    def finished(self, request: Request, length: int, now: float) -> None:
        flight = self.router.flights[request.id]
        self._paces[flight.replica].learn(length, now - flight.sent)
        self._report(flight.replica, now, [], [(request.id, min(length, request.limit))])

    def set_up(self, replica: int, up: bool) -> None:
        self.router.up[:] = sorted(
            {*self.router.up, replica} if up else {*self.router.up} - {replica}
        )

    def lose(self, replica: int, now: float) -> None:
        """It has died, and its requests wait again."""
        for request in self.router.remove(replica, now):
            self.add(request, now, again=True)

    def _report(
        self, replica: int, now: float, started: list[int], finished: list[tuple[int, int]]
    ) -> None:
        free = max(0, self.router.kv_tokens - self.router.tree.pinned[replica])
        self.observe(Report(replica, now, self._paces[replica].steps(now), free, started, finished))


class _Pace:
    """Estimates a server's decode steps from how fast its answers have come."""

    def __init__(self) -> None:
        self._tokens, self._seconds, self._steps = 30.0, 1.0, 0.0
        self._time: float | None = None

    def learn(self, tokens: int, seconds: float) -> None:
        self._tokens, self._seconds = 0.98 * self._tokens + tokens, 0.98 * self._seconds + seconds

    def steps(self, now: float) -> int:
        self._steps += (now - (self._time or now)) * self._tokens / max(1e-9, self._seconds)
        self._time = now
        return int(self._steps)


def text_tokens(chat: Messages) -> list[int]:
    """Four bytes stand for a token, so that prefixes match with no tokenizer."""
    text = "".join(f"{message['role']}\n{message['content'][:_ROUTED_BYTES]}\n" for message in chat)
    data = text[:_ROUTED_BYTES].encode(errors="replace")[:_ROUTED_BYTES]
    # Routers only slice and compare them, and a list would take ten times the memory.
    return cast(list[int], array("I", data + b"\0" * (4 - len(data) % 4)))
