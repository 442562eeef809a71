"""Continuous batching (Orca, vLLM): a finished row is replaced at once, in arrival order."""

from lpp.scheduling.policy import Policy, Step
from lpp.scheduling.request import Request
from lpp.settings import settings


@settings
class Continuous(Policy):
    """Long prompts are prefilled in chunks. When memory runs out, the newest request gives up its
    blocks and later recomputes them."""

    def schedule(self) -> Step:
        step, budget = Step(), self.limits.tokens
        i = 0
        while budget and (i < len(self.running) or self._admit()):
            request = self.running[i]
            count = min(request.pending, budget)
            if self.pool.extend(request, count):
                step.add(request, count)
                budget -= count
                i += 1
            else:
                self._make_room()
        if budget == self.limits.tokens - len(self.running) and self.running[-1].pending == 1:
            step.horizon = self.pool.free // len(self.running) * self.pool.block_size + 1
        step.copies = self.pool.take_copies()
        return step

    def update(self) -> list[Request]:
        finished = [request for request in self.running if request.finish_reason]
        if finished:
            self.running = [request for request in self.running if not request.finish_reason]
            for request in finished:
                self.pool.release(request)
        return finished

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.rows:
            return False
        # A spare block for each running row keeps the newcomer from being preempted at once.
        if not self.pool.admit(self.waiting[0], spare=len(self.running)):
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self) -> None:
        request = self.running.pop()
        self.pool.release(request)
        request.recomputed = True
        self.waiting.appendleft(request)
