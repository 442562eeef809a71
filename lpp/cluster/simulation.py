"""A cluster on a simulated clock. Each replica is the engine's own core on `Simulate`."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, isnan, nan
from operator import attrgetter

from lpp.cluster.router import Report, Router
from lpp.cluster.workloads import Arrival
from lpp.engine import Capacity, Core, CostModel
from lpp.engine.backends import Simulate
from lpp.gc_tuning import seldom_collected
from lpp.scheduling import Limits, Policy, Request
from lpp.scheduling.blocks import BLOCK_SIZE
from lpp.settings import Count, NonNegative, settings


@dataclass(slots=True)
class Outcome:
    """What became of one arrival. One that no replica could hold is never routed."""

    arrival: Arrival
    replica: int = -1
    first_token: float = nan
    finished: float = nan
    cached: int = 0  # prompt tokens
    preempted: bool = False
    predict_s: float = 0.0  # charged for its forecast, if the router asked for one
    decision_s: float = 0.0  # on the host's clock, which the simulated one never follows


@settings
class Cluster:
    """Identical replicas behind one router.

    kv_tokens: for each replica, when it is not the cost model's.
    route_s: the delay that routing adds to every request.
    """

    cost: CostModel
    replicas: Count = 8
    kv_tokens: Count | None = None
    block_size: Count = BLOCK_SIZE
    max_rows: Count = 512
    max_step_tokens: Count = 2048
    route_s: NonNegative = 0.001

    @property
    def capacity(self) -> int:
        return (self.kv_tokens or self.cost.kv_tokens) // self.block_size * self.block_size

    @seldom_collected()
    def run(self, arrivals: Sequence[Arrival], router: Router, queue: Policy) -> list[Outcome]:
        """Serve `arrivals`, which are in order of time, until the last has finished."""
        outcomes = [Outcome(arrival) for arrival in arrivals]
        replicas = [_Replica(i, self, queue) for i in range(self.replicas)]
        router = router.started(self.replicas, self.capacity, self.cost)
        for id, arrival in enumerate(arrivals):
            if arrival.size + arrival.length > self.capacity:
                continue
            now = arrival.time + self.route_s
            reports = [report for replica in replicas for report in replica.advance(now)]
            for report in sorted(reports, key=attrgetter("time")):
                router.observe(report)
            request = Request(id, arrival.tokens(), arrival.limit)
            if router.wants_forecast(arrival.predict_s):
                request.forecast, outcomes[id].predict_s = arrival.forecast, arrival.predict_s
            began = time.perf_counter()
            chosen = outcomes[id].replica = router.route(request, now)
            outcomes[id].decision_s = time.perf_counter() - began
            replicas[chosen].take(request, outcomes[id], now)
        for replica in replicas:
            replica.advance(inf)
        return outcomes


class _Replica:
    def __init__(self, index: int, cluster: Cluster, queue: Policy) -> None:
        limits = Limits(cluster.max_rows, cluster.max_step_tokens)
        capacity = Capacity(cluster.capacity, limits, block_size=cluster.block_size)
        self._index, self._core = index, Core(queue, Simulate(cluster.cost), capacity)
        self._reports = deque[Report]()
        self._requests: dict[int, tuple[Request, Outcome]] = {}

    def take(self, request: Request, outcome: Outcome, now: float) -> None:
        """The predictor shares the GPU, so its time holds up the whole replica."""
        self._core.backend.wait(max(self._core.now(), now) + outcome.predict_s)
        self._core.add(request, outcome.arrival.length)
        self._requests[request.id] = request, outcome

    def advance(self, until: float) -> list[Report]:
        """Run every step that begins before `until`, and report those that have ended by then."""
        while self._requests and self._core.now() < until:
            self._step(until)
        due = []
        while self._reports and self._reports[0].time <= until:
            due.append(self._reports.popleft())
        return due

    def _step(self, until: float) -> None:
        core, started, finished = self._core, [], []
        for delta in core.step(until):
            request, outcome = self._requests[delta.id]
            if isnan(outcome.first_token):
                outcome.first_token, outcome.cached = core.now(), request.cached
                started.append(delta.id)
            if delta.finish_reason:
                outcome.finished, outcome.preempted = core.now(), request.recomputed
                finished.append((delta.id, self._requests.pop(delta.id)[0].length))
        free = core.pool.free * core.pool.block_size
        self._reports.append(
            Report(self._index, core.now(), core.work.steps, free, started, finished)
        )
