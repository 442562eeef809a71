"""The one loop that every policy and backend shares: schedule, run, update."""

import copy

from lpp.engine.backends import Backend
from lpp.engine.cost import Work
from lpp.scheduling import BlockPool, Limits, Policy, Request, Step


class Loop:
    def __init__(self, policy: Policy, backend: Backend, pool: BlockPool, limits: Limits) -> None:
        self.policy = copy.copy(policy)  # the caller's object stays mere settings
        self.policy.start(pool, limits)
        self.backend = backend
        self.work = Work()
        self.rows = 0  # in the latest step

    def step(self) -> list[Request]:
        """Run one step, and return the requests that it completed."""
        step = self.policy.schedule()
        tokens, work = self.backend.run(step)
        self._record(step, tokens, work)
        return self.policy.update()

    def _record(self, step: Step, tokens: list[int], work: Work) -> None:
        self.work, self.rows = self.work + work, len(step.requests)
        sampled = iter(tokens)
        for request, count in zip(step.requests, step.counts, strict=True):
            request.computed += count
            if request.computed < len(request.tokens):
                continue
            request.tokens += [next(sampled)] * work.steps
            request.computed += work.steps - 1
            if request.finish_reason:
                continue
            if self.backend.stops(request):
                request.finish_reason, request.length = "stop", request.generated
            elif request.generated >= request.limit:
                request.finish_reason, request.length = "length", request.generated
