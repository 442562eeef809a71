"""Static batches: every row is computed, finished or not, until its whole batch has ended."""

from collections import deque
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

    def start(self, pool: BlockPool, limits: Limits) -> None:
        super().start(pool, limits)
        self.failed: list[Request] = []  # rows that a cap cut off
        self._planned: deque[StaticBatch] = deque()
        self._cap: int | None = None

    def plan(self) -> list[StaticBatch]:
        """The next batches to run."""
        return [StaticBatch(self.take(self.batch_size))]

    def take(self, count: int) -> list[Request]:
        return [self.waiting.popleft() for _ in range(min(count, len(self.waiting)))]

    def schedule(self) -> Step:
        if not self.running:
            self._open_batch()
        step = self._prefill() or self._decode()
        step.copies = self.pool.take_copies()
        return step

    def update(self) -> list[Request]:
        if any(not r.finish_reason and self._room(r) for r in self.running):
            return []
        batch, self.running = self.running, []
        for request in batch:
            self.pool.release(request)
            if not request.finish_reason:
                request.restart()
                self.failed.append(request)
        return [request for request in batch if request.finish_reason]

    def _open_batch(self) -> None:
        """Take as much of the next planned batch as is sure to fit in memory."""
        if not self._planned:
            self._planned.extend(self.plan())
        requests, self._cap = self._planned.popleft()
        free = self.pool.free
        for request in requests[: self.limits.rows]:
            # One block more, for the source of a copied prefix.
            free -= self.pool.blocks_for(request.prompt_len + self._room(request)) + 1
            if free < 0 and self.running:
                break
            self.running.append(request)
        if rest := requests[len(self.running) :]:
            self._planned.appendleft(StaticBatch(rest, self._cap))
            for request in requests:
                request.split = True

    def _prefill(self) -> Step | None:
        step, budget = Step(), self.limits.tokens
        for request in self.running:
            if budget and not request.generated:
                if not request.blocks:
                    self.pool.admit(request)
                count = min(request.pending, budget)
                self.pool.extend(request, count)
                step.add(request, count)
                budget -= count
        return step if step.requests else None

    def _decode(self) -> Step:
        rows = [request for request in self.running if self._room(request)]
        for request in rows:
            self.pool.extend(request, 1)
        return Step(rows, [1] * len(rows), horizon=min(map(self._room, rows)))

    def _room(self, request: Request) -> int:
        """Tokens that the row may still generate in this batch."""
        return min(request.limit, self._cap or request.limit) - request.generated
