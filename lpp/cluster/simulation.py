"""A cluster on a simulated clock. Each replica is the engine's own loop on `Simulate`."""

import copy
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf, nan
from operator import attrgetter

from lpp.cluster.router import Report, Router
from lpp.cluster.workloads import Arrival
from lpp.engine import CostModel, Work
from lpp.engine.backends import Simulate
from lpp.engine.cost import Shape
from lpp.engine.loop import Loop
from lpp.garbage import seldom_collected
from lpp.scheduling import BlockPool, Limits, Policy, Request, Step
from lpp.scheduling.blocks import BLOCK_SIZE
from lpp.settings import Count, NonNegative, settings


@dataclass(slots=True)
class Outcome:
    """What became of one arrival. One that no replica could hold is never routed."""

    arrival: Arrival
    replica: int = -1
    first_token: float = nan
    finished: float = nan
    prefilled: int = 0  # prompt tokens computed before its first token; the rest were cached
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
        lengths = {id: arrival.length for id, arrival in enumerate(arrivals)}
        replicas = [_Replica(i, self, queue, lengths, outcomes) for i in range(self.replicas)]
        router = copy.copy(router)  # the caller's object stays mere settings
        router.start(self.replicas, self.capacity, self.cost)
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
            replicas[chosen].take(request, now, outcomes[id].predict_s)
        for replica in replicas:
            replica.advance(inf)
        return outcomes


class _Replica(Simulate):
    """A loop, and the backend that it runs on."""

    def __init__(
        self,
        index: int,
        cluster: Cluster,
        queue: Policy,
        lengths: dict[int, int],
        outcomes: list[Outcome],
    ) -> None:
        super().__init__(cluster.cost, lengths)
        self._index, self._outcomes = index, outcomes
        self._pool = BlockPool(cluster.capacity, cluster.block_size, keep_idle=cluster.capacity)
        limits = Limits(cluster.max_rows, cluster.max_step_tokens)
        self._loop = Loop(queue, self, self._pool, limits)
        self._reports = deque[Report]()
        self._started: list[int] = []
        self._unanswered, self._free, self._until, self._pace = 0, 0, 0.0, inf

    def take(self, request: Request, now: float, predict_s: float) -> None:
        """The predictor shares the GPU, so its time holds up the whole replica."""
        self.clock = max(self.clock, now) + predict_s
        self._unanswered += 1
        self._loop.policy.add(request)

    def advance(self, until: float) -> list[Report]:
        """Run every step that begins before `until`, and report those that have ended by then."""
        self._until = until
        while self._unanswered and self.clock < until:
            self._step()
        due = []
        while self._reports and self._reports[0].time <= until:
            due.append(self._reports.popleft())
        return due

    def _step(self) -> None:
        self._started, finished = [], []
        for request in self._loop.step():
            outcome = self._outcomes[request.id]
            outcome.finished, outcome.preempted = self.clock, request.recomputed
            finished.append((request.id, request.length))
        for id in self._started:
            self._outcomes[id].first_token = self.clock
        self._unanswered -= len(finished)
        steps, free = self._loop.work.steps, self._free * self._pool.block_size
        self._reports.append(Report(self._index, self.clock, steps, free, self._started, finished))

    def run(self, step: Step) -> tuple[list[int], Work]:
        for i in [i for i, r in enumerate(step.requests) if len(r.tokens) == r.prompt_len]:
            request, count = step.requests[i], step.counts[i]
            self._outcomes[request.id].prefilled += count
            if count == request.pending:
                self._started.append(request.id)
        began = self.clock
        tokens, work = super().run(step)
        self._pace = (self.clock - began) / work.steps
        if work.steps > 1:  # the repeats take blocks too, and evict what single steps would
            for request in step.requests:
                self._pool.extend(request, work.steps)
        self._free = self._pool.free
        return tokens, work

    def _horizon(self, step: Step) -> int:
        """Repeat a step only while no request can have arrived before the repeat begins."""
        gap = self._until - self.clock
        if gap == inf and not self._started:
            return step.horizon
        if self._started or step.horizon == 1 or gap <= self._pace:
            return 1
        guess = min(step.horizon, ceil(gap / self._pace))
        # Steps grow slower, so the mean over the guess bounds the time of any fewer.
        return min(guess, ceil(gap * guess / self._seconds(step, Work.of(step, guess))))

    def _seconds(self, step: Step, work: Work) -> float:
        rows, pool, chunks = len(step.requests), self._pool, []
        if work.tokens > rows * work.steps:
            pairs = zip(step.requests, step.counts, strict=True)
            chunks = [(count, request.computed + count) for request, count in pairs if count > 1]
        distinct = (pool.capacity - pool.free) * pool.block_size
        return self._cost.step_seconds(work, Shape(rows, distinct, chunks))
