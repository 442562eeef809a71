"""The `lpp` policy: the longest first for a batch job, and the least latency for a stream."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from lpp.scheduling.continuous import Continuous
from lpp.scheduling.gittins import Gittins
from lpp.scheduling.orders import Order
from lpp.scheduling.request import Request
from lpp.settings import Count, settings

_PREFIX = 64  # tokens worth grouping for; prompts that share fewer merely start alike
_GROUPED = 4096  # arrivals after which groups begin anew, so that none can go first for ever
_TURN = 32  # tokens between changes of a key, so that two requests do not swap at every step
_DOUBT = 0.5  # how far it leans towards the limit, so that one which only looks short is found out
_CAUTION = 0.97  # a job ends with its last response, so a small chance of a long one matters


@dataclass(slots=True)
class _Group:
    place: float  # that of the first request with its prefix
    size: int = 0


class _Known(NamedTuple):
    basis: object  # what the key was computed from
    groups: list[_Group]
    key: tuple[float, ...]


@settings
class LongestFirst(Order):
    """For a batch job. Requests that share a prefix run together, while it is still cached.

    A response that may run to the limit starts up to `reach` places early, so that the batch stays
    full as the job drains. Among the last `reach` requests, one with less left to do pauses with
    its KV for one with more. That shows which are long, even with no predictor.
    """

    uses_forecasts: ClassVar[bool] = True
    needs_forecasts: ClassVar[bool] = False

    preemptive: bool = True
    reach: Count = 2048

    def start(self) -> None:
        self._groups: dict[int, _Group] = {}  # by a prefix's hash
        self._known: dict[Request, _Known] = {}
        self._epoch = 0

    def key(self, request: Request, now: float) -> tuple[float, ...]:
        forecast, limit = request.forecast, request.limit
        done = request.generated - request.generated % _TURN
        if not (known := self._known.get(request)) or known.basis != (done, forecast):
            left = forecast.remaining(done, _CAUTION) if forecast else limit
            left = (1 - _DOUBT) * min(left, limit - done) + _DOUBT * (limit - done)
            place = request.ticket - self.reach * left / limit
            # Once no other has come to share a prefix, it must not hide the request's own place.
            groups = (
                [g for g in known.groups if g.size > 1] if known else self._join(request, place)
            )
            key = *(group.place for group in groups), place
            known = self._known[request] = _Known((done, forecast), groups, key)
        return known.key

    def may_preempt(self, waiting: Request, lossless: bool) -> bool:
        return lossless and len(self._known) <= self.reach

    def observe(self, finished: Request) -> None:
        self._known.pop(finished, None)

    def _join(self, request: Request, place: float) -> list[_Group]:
        """The group of each of its prefixes, the shortest first."""
        if (epoch := request.ticket // _GROUPED) != self._epoch:
            self._groups, self._epoch = {}, epoch
        prefix, groups = 0, []
        for end in range(_PREFIX, request.prompt_len + 1, _PREFIX):
            prefix = hash((prefix, *request.tokens[end - _PREFIX : end]))
            groups.append(self._groups.setdefault(prefix, _Group(place)))
            groups[-1].size += 1
        return groups


@settings
class StreamsFirst(Order):
    """Requests that someone is reading go ahead of a batch job's, each kind in its own order."""

    uses_forecasts: ClassVar[bool] = True
    needs_forecasts: ClassVar[bool] = False

    preemptive: bool = True
    streams: Order = field(default_factory=Gittins)
    batch: Order = field(default_factory=LongestFirst)

    def start(self) -> None:
        self._own = {True: self.streams.started(), False: self.batch.started()}

    def key(self, request: Request, now: float) -> tuple[bool, Any]:
        return not request.streamed, self._own[request.streamed].key(request, now)

    def may_preempt(self, waiting: Request, lossless: bool) -> bool:
        return self._own[waiting.streamed].may_preempt(waiting, lossless)

    def observe(self, finished: Request) -> None:
        self._own[finished.streamed].observe(finished)


@settings
class LengthAware(Continuous):
    order: Order = field(default_factory=StreamsFirst)
