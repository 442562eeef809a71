"""The scheduler: continuous batching (Orca, vLLM), in whichever order it is given."""

from collections import deque
from collections.abc import Callable
from dataclasses import field

from lpp.scheduling.blocks import BlockPool
from lpp.scheduling.orders import ArrivalOrder, Order
from lpp.scheduling.policy import Limits, Policy, Step
from lpp.scheduling.request import Request
from lpp.settings import settings

# A block is left free for each running row, so that a newcomer is not preempted at once. So many
# rows get a second one: a small batch frees blocks seldom, and a large one cannot spare them.
_SECOND_SPARES = 64
_QUANTUM = 8  # steps between rankings, so that computing keys costs little beside them


@settings
class Continuous(Policy):
    """A finished row is replaced at once, and long prompts are prefilled in chunks.

    The first in line is admitted as soon as its tokens fit. When memory runs out, the last in line
    is preempted. Its KV stays in the prefix cache, so it later recomputes only what was evicted.
    """

    order: Order = field(default_factory=ArrivalOrder)

    @property
    def uses_forecasts(self) -> bool:
        return self.order.uses_forecasts

    @property
    def needs_forecasts(self) -> bool:
        # A subclass that sets `uses_forecasts` itself reads them in its own methods.
        return self.order.needs_forecasts or not self.order.uses_forecasts

    @property
    def waits_for_prefill(self) -> bool:
        return self.order.preemptive and not self.needs_forecasts

    def start(self, pool: BlockPool, now: Callable[[], float]) -> None:
        super().start(pool, now)
        self._order = self.order.started()
        self._until_ranking = 0

    def add(self, request: Request) -> None:
        if self._order.uses_forecasts:  # then it weighs the work, which a cached prefix lessens
            request.cached = self.pool.cached(request)
        self._order.add(self.waiting, request, self.now())

    def remove(self, request: Request) -> None:
        super().remove(request)
        self._order.observe(request)

    def requeue(self, request: Request) -> None:
        self.running.remove(request)
        if self._order.preemptive:
            self._order.insert(self.waiting, request, self.now())
        else:
            request.rank = ()  # it has had its turn, and so keeps the front
            self.waiting.appendleft(request)

    def schedule(self, limits: Limits) -> Step:
        contested = self._rank()
        step, budget, running = Step(), limits.tokens, self.running
        while budget and (i := len(step.requests)) < limits.rows:
            if i == len(running):
                if not self._admit(limits):
                    break
            elif contested and self.waiting and self.waiting[0].rank < running[i].rank:
                contested = self._displace(i, limits)
                if i == len(running):
                    break
            count = min(running[i].pending, budget)
            if self.pool.extend(running[i], count):
                step.add(running[i], count)
                budget -= count
            else:
                self._preempt()
        if budget == limits.tokens - len(running):  # every row decodes
            step.horizon = self.pool.free // len(running) * self.pool.block_size + 1
            if self.waiting and (self._order.preemptive or self._order.ages):
                step.horizon = min(step.horizon, max(1, self._until_ranking))
        step.copies = self.pool.end_step()
        return step

    def update(self, steps: int) -> list[Request]:
        self._until_ranking -= steps
        finished = [request for request in self.running if request.finish_reason]
        for request in finished:
            self.remove(request)
        return finished

    def _rank(self) -> bool:
        """Bring the keys up to date, and say whether a waiting request outranks a running one."""
        order = self._order
        if self.waiting and self._until_ranking <= 0:
            self._until_ranking = _QUANTUM
            if order.ages:
                self.waiting = deque(order.ranked(self.waiting, self.now()))
            if order.preemptive:
                self.running = order.ranked(self.running, self.now())
        contest = order.preemptive and self.waiting and self.running
        return bool(contest and self.waiting[0].rank < self.running[-1].rank)

    def _admit(self, limits: Limits) -> bool:
        if not self.waiting or (rows := len(self.running)) >= limits.rows:
            return False
        if not self.pool.admit(self.waiting[0], spare=rows + min(rows, _SECOND_SPARES)):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _displace(self, place: int, limits: Limits) -> bool:
        """Run the first in line at `place`, preempting those behind it if need be."""
        while not self._admit(limits):
            first, pool = self.waiting[0], self.pool
            # Half of the memory is left for the running requests to grow into.
            lossless = pool.unclaimed - pool.blocks_for(len(first.tokens)) > pool.capacity // 2
            if place == len(self.running) or not self._order.may_preempt(first, lossless):
                return False
            self._preempt()
        self.running.insert(place, self.running.pop())
        return True

    def _preempt(self) -> None:
        self.pool.release(self.running[-1], paused=True)
        self.requeue(self.running[-1])
