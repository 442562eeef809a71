"""The `lpp` policy: continuous batching that plans on how long responses will be."""

from collections import deque
from typing import ClassVar

import numpy as np

from lpp.scheduling.blocks import BlockPool
from lpp.scheduling.continuous import Continuous
from lpp.scheduling.outlook import Floats, Outlook
from lpp.scheduling.policy import Limits, Step
from lpp.scheduling.prefixes import grouped_by_prefix
from lpp.scheduling.request import Request
from lpp.settings import Count, Share, settings

_SORTED = 1024  # arrivals that are grouped by prefix at a time
_AHEAD = np.array(
    [8.0, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
)  # steps that memory is planned


@settings
class LengthAware(Continuous):
    """While the job is long, any order keeps the batch full, so requests run as they came,
    but together with those that share a prefix.

    Its last `lookahead` batches decide how it ends. There the most urgent requests run, and the
    rest are paused with their KV, in at most `paused_share` of the budget. A request with no
    forecast yet looks urgent, which is what prefills it ahead for a predictor that reads the
    prefill. Throughout, a request is admitted only if the expected KV of all that run will fit.
    """

    uses_forecasts: ClassVar[bool] = True
    needs_forecasts: ClassVar[bool] = False
    waits_for_prefill: ClassVar[bool] = True

    lookahead: Count = 6
    paused_share: Share = 0.6
    quantum: Count = 8  # steps between rankings

    def start(self, pool: BlockPool, limits: Limits) -> None:
        super().start(pool, limits)
        self._queue: deque[Request] = deque()  # grouped by prefix
        self._ready: deque[Request] = deque()  # next to run, paused or new; the most urgent first
        self._outlook = Outlook()
        self._arrived: dict[Request, int] = {}
        self._cached: dict[Request, int] = {}  # prompt tokens that it shares, and will not free
        self._clock = self._ranked_at = 0  # in steps
        self._rank_now = True
        self._full = False  # memory refused a request, and nothing has changed since
        self._growth: Floats | None = None  # expected, of the running requests, at `_AHEAD`

    def add(self, request: Request) -> None:
        super().add(request)
        self._arrived[request] = self._clock

    def schedule(self) -> Step:
        self._growth = None
        if self._rank_now or self._clock >= self._ranked_at + self.quantum:
            self._rank()
        step = super().schedule()
        if self._ready or self._queue or self.waiting:
            step.horizon = min(step.horizon, self._ranked_at + self.quantum - self._clock)
        self._witness = step.requests[0], step.requests[0].generated
        self._unread = [r for r in step.requests if not r.generated and r.forecast is None]
        return step

    def update(self) -> list[Request]:
        witness, generated = self._witness  # simulation may have run the step many times
        self._clock += max(1, witness.generated - generated)
        self._rank_now = any(request.forecast for request in self._unread)
        finished = super().update()
        for request in finished:
            self._outlook.finish(request)
            del self._arrived[request], self._cached[request]
            self._full = False
        return finished

    def _rank(self) -> None:
        """Order the requests in play, and pause running ones in favour of more urgent ones."""
        self._ranked_at, self._full = self._clock, False
        self._outlook.learn([*self.running, *self._ready])
        batch = len(self.running) if self._is_tight() else self.limits.rows
        if len(self.waiting) + len(self._queue) + len(self._ready) <= self.lookahead * batch:
            while request := self._next_in_line():
                self._ready.append(request)
        if not self._ready:
            return
        requests = [*self.running, *self._ready]
        # A step of waiting is worth a token of urgency, so later arrivals cannot starve anyone.
        score = self._outlook.urgency(requests) - [self._arrived[r] for r in requests]
        ranked = [requests[i] for i in np.argsort(-score, kind="stable")]
        running = set(self.running)
        self._ready = deque(r for r in ranked if r not in running)
        stay = [r for r in ranked if r in running]
        wanted = [r for r in ranked[: self.limits.rows] if r not in running]
        for _ in range(self._displaceable(wanted, stay)):
            running.remove(stay.pop())
        # Last come a prefill, to take the tokens left over, and what is cheapest to preempt.
        self.running = sorted(stay, key=lambda request: (request.pending > 1, -request.generated))
        self._ready = deque(r for r in ranked if r not in running)

    def _displaceable(self, wanted: list[Request], running: list[Request]) -> int:
        """How many of the least urgent running requests should make way for `wanted` ones."""
        vacant = self.limits.rows - len(running)
        if len(wanted) <= vacant:
            return 0
        size = self.pool.block_size
        paused = sum(r.computed - self._cached[r] for r in self._ready if r.blocks)
        room = self.paused_share * self.pool.capacity * size - paused
        slack = self._slack(2.0)
        tokens, count = self.limits.tokens - self.limits.rows, -vacant
        for request in wanted:
            if not request.blocks:
                # Starting one more request holds its KV, as well as that of the one it pauses.
                tokens -= request.pending - self.pool.cached(request)
                room -= len(request.tokens) + 4 * size
                slack -= len(request.tokens) + 4 * size
                if min(room, slack) < 0:
                    break
            count += 1
            if tokens <= 0:
                break
        return max(0, count)

    def _admit(self) -> bool:
        if len(self.running) >= self.limits.rows:
            return False
        if not self._ready and (request := self._next_in_line()):
            self._ready.append(request)
        if self._ready and not self._ready[0].blocks and not self._full:
            self._full = not self._start(self._ready[0])
        # If a new request does not fit, a paused one still can go on, and free memory.
        if request := next((r for r in self._ready if r.blocks), None):
            self._ready.remove(request)
            self.running.append(request)
            self._cached.setdefault(request, request.computed)
            if self._growth is not None:
                self._growth += self._expected([request])
        return request is not None

    def _start(self, request: Request) -> bool:
        """Give `request` its blocks if all that run are expected to fit from now on."""
        need = len(request.tokens) - self.pool.cached(request)
        if self.running and self._is_tight(need):
            own = self._outlook.growth([request], [need], _AHEAD)[0]
            if self._slack(1.0, own) < need:
                return False
        return self.pool.admit(request, spare=len(self.running))

    def _is_tight(self, need: int = 0) -> bool:
        """Whether the running requests could at all fill the memory within the planned steps."""
        return len(self.running) * _AHEAD[-1] + need > self.pool.free * self.pool.block_size

    def _slack(self, margin: float, extra: Floats | float = 0.0) -> float:
        """Tokens expected to be free at the fullest moment ahead, less `margin` deviations."""
        if self._growth is None:
            self._growth = self._expected(self.running)
        deviation = np.sqrt(len(self.running)) * np.minimum(_AHEAD, 32)
        peak = (self._growth + extra + margin * deviation).max()
        return self.pool.free * self.pool.block_size - max(0.0, peak)

    def _expected(self, requests: list[Request]) -> Floats:
        if not requests:
            return np.zeros(len(_AHEAD))
        held = [len(r.tokens) - self._cached[r] for r in requests]
        return self._outlook.growth(requests, held, _AHEAD).sum(0)

    def _next_in_line(self) -> Request | None:
        if not self._queue:
            arrivals = [self.waiting.popleft() for _ in range(min(_SORTED, len(self.waiting)))]
            self._queue.extend(grouped_by_prefix(arrivals))
        return self._queue.popleft() if self._queue else None

    def _make_room(self) -> None:
        """Drop the KV that is cheapest to recompute: a paused request's before a running one's."""
        paused = [request for request in self._ready if request.blocks]
        victim = min(paused, key=lambda r: r.computed, default=None) or self.running.pop()
        if not paused:
            self._ready.appendleft(victim)
        self.pool.release(victim)
        victim.recomputed = self._full = True
        self._growth = None
