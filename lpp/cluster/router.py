"""The interface between a cluster and a way of placing requests, simulated or real."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from lpp.cluster.tree import Node, PrefixTree
from lpp.engine import CostModel
from lpp.scheduling import Request


class Report(NamedTuple):
    """What a replica tells the router about the steps since its last report."""

    replica: int
    time: float
    steps: int  # so far in all
    free: int  # KV tokens that no request holds
    started: Sequence[int]  # ids of the requests that got their first token
    finished: Sequence[tuple[int, int]]  # ids, and the lengths of their responses


@dataclass(slots=True, eq=False)
class Flight:
    """A request, from when it is routed until it has finished."""

    request: Request
    sent: float
    leaf: Node
    replica: int = -1
    missed: int = 0  # prompt tokens that its replica did not have
    first_token: float | None = None


class Router(ABC):
    """A subclass's fields are its settings; `start` sets up its state for one cluster.

    It needs only `choose`. The `on_` methods are there for a router that keeps books of its own.
    """

    uses_forecasts: ClassVar[bool] = False

    def started(self, replicas: int, kv_tokens: int, cost: CostModel) -> Self:
        """A copy with running state, so that this one stays mere settings."""
        router = copy.copy(self)
        router.start(replicas, kv_tokens, cost)
        return router

    def start(self, replicas: int, kv_tokens: int, cost: CostModel) -> None:
        self.kv_tokens, self.cost = kv_tokens, cost
        self.up = list(range(replicas))
        self.alive = self.up  # those that can take the request which is being placed
        self.tree = PrefixTree(replicas)
        self.flights: dict[int, Flight] = {}
        self.outstanding = [0] * replicas
        self.unfilled = [0] * replicas  # prompt tokens that are sent and not yet prefilled
        self.unused = [kv_tokens] * replicas  # KV tokens that it can fill without evicting
        self._turn = 0

    @abstractmethod
    def choose(self, flight: Flight, cached: list[int]) -> int:
        """One of `alive`, given how much of the prompt each replica has cached."""

    def wants_forecast(self, price_s: float) -> bool:
        """Whether the next request's forecast is worth this much of a replica's time."""
        return True

    def on_sent(self, flight: Flight) -> None:  # noqa: B027
        """`flight` has been given its replica."""

    def on_report(self, report: Report) -> None:  # noqa: B027
        """Called before the requests that finished leave `flights`."""

    def route(self, request: Request, now: float, among: list[int] | None = None) -> int:
        flight = Flight(request, now, self.tree.insert(request.tokens))
        cached, self.alive = self.tree.cached(flight.leaf), among or self.up
        if among:
            cached = [count if replica in among else 0 for replica, count in enumerate(cached)]
        replica = flight.replica = (
            among[0] if among and len(among) == 1 else self.choose(flight, cached)
        )
        flight.missed = request.prompt_len - cached[replica]
        self.flights[request.id] = flight
        self.outstanding[replica] += 1
        self.unfilled[replica] += flight.missed
        self.tree.hold(flight.leaf, replica)
        self.on_sent(flight)
        return replica

    def observe(self, report: Report) -> None:
        replica = report.replica
        for id in report.started:
            self.flights[id].first_token = report.time
            self.unfilled[replica] -= self.flights[id].missed
        self.on_report(report)
        for id, length in report.finished:
            flight = self.flights.pop(id)
            self.outstanding[replica] -= 1
            if flight.first_token is None:  # refused, or lost with its replica
                self.unfilled[replica] -= flight.missed
            self.tree.release(flight.leaf, replica, length)
        self.tree.trim(replica, report.free)
        self.unused[replica] = max(0, report.free - self.tree.idle[replica])

    def remove(self, replica: int, now: float) -> list[Request]:
        """Forget a replica that has died, and return the requests that it took with it."""
        lost = [flight.request for flight in self.flights.values() if flight.replica == replica]
        self.observe(Report(replica, now, 0, 0, (), [(request.id, 0) for request in lost]))
        self.up.remove(replica)
        return lost

    def least(self, cost: Callable[[int], float], among: Sequence[int] | None = None) -> int:
        """The cheapest replica. Ties take turns, so that an idle cluster fills evenly."""
        replicas = self.alive if among is None else among
        costs = list(map(cost, replicas))
        lowest = min(costs)
        tied = [replica for replica, c in zip(replicas, costs, strict=True) if c == lowest]
        self._turn += len(tied) > 1
        return tied[self._turn % len(tied)]

    def holders(self, cached: list[int]) -> list[int]:
        """The replicas with the longest match."""
        longest = max(cached)
        return [replica for replica in self.alive if cached[replica] == longest]
