"""Preble's E2 scheduler (Srivatsa et al., 2024), and Arango et al.'s change to it (2025)."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import ClassVar, Literal, NamedTuple

from lpp.cluster.router import Flight, Report, Router
from lpp.cluster.tree import Node
from lpp.engine import CostModel
from lpp.scheduling import Request
from lpp.settings import Positive, Share, settings

_FIRST_TPOT_S, _TPOT_SAMPLES, _FIRST_LENGTH = 0.15, 200, 45
_HIT_WINDOW_S, _WARM_UP_PER_REPLICA = 30.0, 50


@dataclass(eq=False)
class _Prefix:
    """The window's books on the requests whose prompts are mostly one node, their anchor."""

    anchor: Node
    owners: set[int] = field(default_factory=set)
    placed: bool = False  # by rebalancing, which overrides where it happens to be cached
    requests: int = 0
    prefill_s: float = 0.0
    in_flight: Counter[int] = field(default_factory=Counter)
    ttfts: dict[int, deque[tuple[float, float]]] = field(default_factory=lambda: defaultdict(deque))


class _Entry(NamedTuple):
    time: float
    prefix: _Prefix
    prefill_s: float


class _Recent:
    """The ratio of two sums over the last `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._entries = seconds, deque[tuple[float, int, int]]()
        self._above = self._below = 0

    def add(self, time: float, above: int, below: int = 1) -> None:
        self._entries.append((time, above, below))
        self._above, self._below = self._above + above, self._below + below
        self._forget(time)

    def ratio(self, now: float, default: float) -> float:
        self._forget(now)
        return self._above / self._below if self._below else default

    def _forget(self, now: float) -> None:
        while self._entries and self._entries[0][0] < now - self._seconds:
            _, above, below = self._entries.popleft()
            self._above, self._below = self._above - above, self._below - below


@settings
class Preble(Router):
    """Exploit a long match, or else explore; and move or copy prefixes to even out the load.

    A replica's load is its recent prefill time, plus the decode time of its requests in flight.

    expected: the length charged for each of those: the recent `mean`, as published, or the
        request's `limit`, as in the released code.
    decode_heavy: exploring takes a replica with this hit ratio whatever its load; None: never.
    imbalance: the ratio of loads at which to rebalance.
    """

    window_s: Positive = 180.0
    expected: Literal["mean", "limit"] = "mean"
    decode_heavy: Share | None = 0.7
    imbalance: Positive = 1.5

    def start(self, replicas: int, kv_tokens: int, cost: CostModel) -> None:
        super().start(replicas, kv_tokens, cost)
        self._window = deque[_Entry]()
        self._prefixes: dict[Node, _Prefix] = {}
        self._booked: dict[int, tuple[_Prefix, float]] = {}  # with its expected length
        self._prefill_s, self._lengths = [0.0] * replicas, [0.0] * replicas
        self._tpots = [deque([_FIRST_TPOT_S], _TPOT_SAMPLES) for _ in range(replicas)]
        self._tpot = [_FIRST_TPOT_S] * replicas
        self._hits = [_Recent(_HIT_WINDOW_S) for _ in range(replicas)]
        self._outputs = _Recent(self.window_s)
        self._warm_up = _WARM_UP_PER_REPLICA * replicas

    def length(self, request: Request, now: float) -> float:
        if self.expected == "limit":
            return request.limit
        return self._outputs.ratio(now, _FIRST_LENGTH)

    def load(self, replica: int) -> float:
        return self._prefill_s[replica] + self._lengths[replica] * self._tpot[replica]

    def choose(self, flight: Flight, cached: list[int]) -> int:
        size, candidates = flight.request.prompt_len, self.alive
        if size - max(cached) < max(cached):
            prefix = self._prefixes.get(_anchor(flight.leaf))
            owners = sorted(prefix.owners.intersection(self.alive)) if prefix else []
            candidates = owners if prefix and prefix.placed and owners else self.holders(cached)
        elif self.decode_heavy is not None:
            hits = {replica: self._hits[replica].ratio(flight.sent, 0) for replica in self.alive}
            if max(hits.values()) >= self.decode_heavy:
                return max(hits, key=hits.__getitem__)

        def cost(replica: int) -> float:
            missed = size - cached[replica]
            added = self.cost.prefill_seconds(max(1, missed), size)
            return self.load(replica) + self._eviction_s(replica, missed) + added

        return self.least(cost, candidates)

    def on_sent(self, flight: Flight) -> None:
        request, replica, now = flight.request, flight.replica, flight.sent
        anchor = _anchor(flight.leaf)
        prefix = self._prefixes.setdefault(anchor, _Prefix(anchor))
        seconds = self.cost.prefill_seconds(max(1, flight.missed), request.prompt_len)
        self._window.append(_Entry(now, prefix, seconds))
        self._book(prefix, 1, seconds, prefix.owners | {replica})
        self._booked[request.id] = prefix, (length := self.length(request, now))
        self._lengths[replica] += length
        prefix.in_flight[replica] += 1

        while self._window[0].time < now - self.window_s:
            _, old, seconds = self._window.popleft()
            self._book(old, -1, -seconds, old.owners)
            if not old.requests:
                del self._prefixes[old.anchor]
        self._warm_up -= 1
        if self._warm_up <= 0:
            self._rebalance()

    def on_report(self, report: Report) -> None:
        replica, now = report.replica, report.time
        for id in report.started:
            flight = self.flights[id]
            size = flight.request.prompt_len
            self._hits[replica].add(now, size - flight.missed, size)
            ttfts = self._booked[id][0].ttfts[replica]
            ttfts.append((now, now - flight.sent))
            while ttfts[0][0] < now - self.window_s:
                ttfts.popleft()
        for id, length in report.finished:
            prefix, expected = self._booked.pop(id)
            prefix.in_flight[replica] -= 1
            self._lengths[replica] -= expected
            if length:
                self._outputs.add(now, length)
            if length > 1 and (first := self.flights[id].first_token) is not None:
                self._tpots[replica].append((now - first) / (length - 1))
                self._tpot[replica] = median(self._tpots[replica])

    def _book(self, prefix: _Prefix, requests: int, seconds: float, owners: set[int]) -> None:
        """Change a prefix's books. Its owners share its prefill time equally."""
        for replica in prefix.owners:
            self._prefill_s[replica] -= prefix.prefill_s / len(prefix.owners)
        prefix.requests, prefix.prefill_s = prefix.requests + requests, prefix.prefill_s + seconds
        prefix.owners = owners
        for replica in owners:
            self._prefill_s[replica] += prefix.prefill_s / len(owners)

    def _eviction_s(self, replica: int, missed: int) -> float:
        """The time to recompute what `missed` new tokens would evict, by how much it is used."""
        short, seconds = missed - self.unused[replica], 0.0
        for node in self.tree.victims(replica) if short > 0 else ():
            if prefix := self._prefixes.get(node):
                use = prefix.requests / len(prefix.owners) / (len(self._window) / len(self.up))
                seconds += min(1, use) * self.cost.prefill_seconds(len(node.tokens), node.end)
            if (short := short - len(node.tokens)) <= 0:
                break
        return seconds

    def _rebalance(self) -> None:
        loads = {replica: self.load(replica) for replica in self.up}
        if max(loads.values()) <= self.imbalance * min(loads.values()):
            return
        shared = [prefix for prefix in self._prefixes.values() if prefix.requests > 1]
        for heavy in sorted(loads, key=loads.__getitem__, reverse=True):
            light = min(loads, key=loads.__getitem__)
            each = (loads[heavy] - self._prefill_s[heavy]) / max(1, self.outstanding[heavy])
            shares = {
                prefix: prefix.prefill_s / len(prefix.owners) + each * prefix.in_flight[heavy]
                for prefix in shared
                if heavy in prefix.owners and light not in prefix.owners
            }
            for prefix, share in sorted(shares.items(), key=lambda item: item[1]):
                if loads[heavy] <= self.imbalance * loads[light]:
                    break
                if len(shares) > 1 and loads[heavy] - share >= loads[light] + share:
                    self._book(prefix, 0, 0, prefix.owners - {heavy} | {light})
                elif _doubled(prefix.ttfts[heavy]):
                    self._book(prefix, 0, 0, prefix.owners | {light})
                    prefix.ttfts[heavy].clear()
                    share /= 2
                else:
                    continue
                prefix.placed = True
                loads[heavy], loads[light] = loads[heavy] - share, loads[light] + share


@settings
class PrebleLength(Preble):
    """Each request in flight is charged its own predicted length."""

    uses_forecasts: ClassVar[bool] = True

    def length(self, request: Request, now: float) -> float:
        return request.forecast.length if request.forecast else super().length(request, now)


def _anchor(leaf: Node) -> Node:
    """The deepest node that is longer than all above it."""
    return next(node for node in leaf.upward() if len(node.tokens) > node.start)


def _doubled(ttfts: deque[tuple[float, float]]) -> bool:
    """Whether first tokens took twice as long in the later half of the time on record."""
    middle = (ttfts[0][0] + ttfts[-1][0]) / 2 if ttfts else 0.0
    earlier = [ttft for time, ttft in ttfts if time <= middle]
    later = [ttft for time, ttft in ttfts if time > middle]
    return bool(later) and fmean(later) >= 2 * fmean(earlier)
