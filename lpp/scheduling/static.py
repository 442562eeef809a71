"""Static batches: every row is computed, finished or not, until its whole batch has ended."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lpp.scheduling.blocks import BlockPool
from lpp.scheduling.policy import Limits, Policy, Step
from lpp.scheduling.request import Request
from lpp.settings import Count, settings


class StaticBatch(NamedTuple):
    requests: list[Request]
    cap: int | None = None  # stop after this many tokens, even if some rows are unfinished


@settings
class Vanilla(Policy):
    """Batches in arrival order. Subclasses form other batches by overriding `plan`."""

    batch_size: Count = 16

    def start(self, pool: BlockPool, now: Callable[[], float]) -> None:
        super().start(pool, now)
        self.failed: list[Request] = []  # rows that a cap cut off
        self._planned: deque[StaticBatch] = deque()
        self._cap: int | None = None

    def plan(self) -> list[StaticBatch]:
        """The next batches to run."""
        return [StaticBatch(self.take(self.batch_size))]

    def take(self, count: int) -> list[Request]:
        return [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]

    def remove(self, request: Request) -> None:
        for held in (self.failed, *(batch.requests for batch in self._planned)):
            if request in held:
                held.remove(request)
                self._planned = deque(batch for batch in self._planned if batch.requests)
                return
        super().remove(request)

    def schedule(self, limits: Limits) -> Step:
        if not self.running:
            self._open_batch(limits)
        # The limit can fall within a batch, when memory runs out.
        if len(rows := [r for r in self.running if self._room(r) > 0]) > limits.rows:
            rows = [request for request in rows if not request.finish_reason][: limits.rows]
        step = self._prefill(rows, limits.tokens) or self._decode(rows)
        step.copies = self.pool.end_step()
        return step

    def update(self, steps: int) -> list[Request]:
        if any(not r.finish_reason and self._room(r) > 0 for r in self.running):
            return []
        batch, self.running = self.running, []
        for request in batch:
            self.pool.release(request)
            if not request.finish_reason:
                request.restart()
                self.failed.append(request)
        return [request for request in batch if request.finish_reason]

    def _open_batch(self, limits: Limits) -> None:
        """Take as much of the next planned batch as is sure to fit in memory."""
        if not self._planned:
            self._planned.extend(self.plan())
        requests, self._cap = self._planned.popleft()
        free = self.pool.free
        for request in requests[: limits.rows]:
            # One block more, for the source of a copied prefix.
            free -= self.pool.blocks_for(len(request.tokens) + self._room(request)) + 1
            if free < 0 and self.running:
                break
            self.running.append(request)
        if rest := requests[len(self.running) :]:
            self._planned.appendleft(StaticBatch(rest, self._cap))
            for request in requests:
                request.split = True

    def _prefill(self, rows: list[Request], budget: int) -> Step | None:
        step = Step()
        for request in rows:
            if budget and (request.pending > 1 or not request.generated):
                if not request.blocks:
                    self.pool.admit(request)
                count = min(request.pending, budget)
                self.pool.extend(request, count)
                step.add(request, count)
                budget -= count
        return step if step.requests else None

    def _decode(self, rows: list[Request]) -> Step:
        for request in rows:
            self.pool.extend(request, 1)
        return Step(rows, [1] * len(rows), horizon=min(map(self._room, rows)))

    def _room(self, request: Request) -> int:
        """Tokens that the row may still generate in this batch."""
        return min(request.limit, self._cap or request.limit) - request.generated
