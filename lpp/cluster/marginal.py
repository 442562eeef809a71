"""Our router: send a request where it adds the least latency, its own and everyone else's."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from lpp.cluster import prices
from lpp.cluster.router import Flight, Report, Router
from lpp.engine import CostModel
from lpp.settings import NonNegative, Share, settings

_FIRST_LENGTH = 128.0
_NOT_STARTED = np.inf


@settings
class MarginalCost(Router):
    """The added latency has three parts, all in the units of `prices`.

    Prefill: the request waits for the prefill ahead of it, and its own holds up the others.
    Decode: it and each other request read each other's keys for as long as both run.
    Memory: once the predicted KV demand nears the capacity, requests queue for it.

    prefixes: without it, every cache is taken to be empty.
    prefill_sharers, memory_sharers: how many requests split the prefill, and the memory, of a new
        copy of a prefix, for each one in flight that the copy would have.
    least_remainder: a response is expected to go on for at least this share of its tokens so far.
    backlog_weight: the weight of prefill that is still ahead, which holds up later arrivals too.
    memory_threshold: the share of the KV capacity from which predicted demand has a price.
    waiting_weight, holding_weight: of its own wait for memory, and of others' for what it holds.
    cheap_s: a forecast that costs more than this is asked for only while memory is short. Until
        requests queue, it saves less time than it takes.
    """

    uses_forecasts: ClassVar[bool] = True

    prefixes: bool = True
    prefill_sharers: NonNegative = 1.0
    memory_sharers: NonNegative = 0.1
    least_remainder: Share = 0.3
    backlog_weight: NonNegative = 2.0
    memory_threshold: NonNegative = 0.7
    waiting_weight: NonNegative = 1.0
    holding_weight: NonNegative = 2.0
    cheap_s: NonNegative = 0.0005

    def start(self, replicas: int, kv_tokens: int, cost: CostModel) -> None:
        super().start(replicas, kv_tokens, cost)
        self._steps = np.zeros(replicas)
        # A column for each request in flight, so that a decision is a few array operations.
        self._ids: list[int] = []
        self._column: dict[int, int] = {}
        self._books = np.zeros((4, 256))  # replica, prompt size, predicted length, first step
        self._mean_length, self._demand = _FIRST_LENGTH, 0.0

    def wants_forecast(self, price_s: float) -> bool:
        return price_s <= self.cheap_s or self._demand >= 1

    def choose(self, flight: Flight, cached: list[int]) -> int:
        size, length = flight.request.prompt_len, self._length(flight)
        where, sizes, lengths, began = self._books[:, : len(self._ids)]
        replica = where.astype(np.intp)

        def total(values: NDArray[np.float64]) -> NDArray[np.float64]:
            return np.bincount(replica, values, len(cached)).astype(float)

        generated = np.maximum(self._steps[replica] - began, 0)
        left = np.maximum(lengths - generated, self.least_remainder * generated)
        others, ahead = np.array(self.outstanding), np.array(self.unfilled)
        demand = (self.tree.pinned + total(generated + left / 2)) / self.kv_tokens
        self._demand = float(demand.sum()) / len(self.up)
        prefill, held = self._added(flight, self._demand)

        added = self.backlog_weight * ahead + prefill * (1 + others)
        keys = sizes + generated
        added += prices.KEY * total((keys + size) * np.minimum(left, length))

        share = (held + length / 2) / self.kv_tokens
        pressure = np.maximum(demand + share - self.memory_threshold, 0)
        steps = self.waiting_weight * pressure * length
        steps += (
            self.holding_weight
            * np.minimum(pressure, 1)
            * share
            * others
            * max(length, self._mean_length)
        )
        added += steps * (prices.STEP + prices.KEY * keys.sum() / len(self.up))
        return self.least(added.tolist().__getitem__)

    def on_sent(self, flight: Flight) -> None:
        request, column = flight.request, len(self._ids)
        if column == self._books.shape[1]:
            self._books = np.hstack([self._books, self._books])
        entry = flight.replica, request.prompt_len, self._length(flight), _NOT_STARTED
        self._books[:, column], self._column[request.id] = entry, column
        self._ids.append(request.id)

    def on_report(self, report: Report) -> None:
        self._steps[report.replica] = report.steps
        for id in report.started:
            self._books[3, self._column[id]] = report.steps
        for id, length in report.finished:
            column, last = self._column.pop(id), self._ids.pop()
            if last != id:
                self._books[:, column] = self._books[:, len(self._ids)]
                self._ids[column], self._column[last] = last, column
            if length:
                self._mean_length += (length - self._mean_length) / 200

    def _length(self, flight: Flight) -> float:
        request = flight.request
        length = request.forecast.quantile(0.5) if request.forecast else self._mean_length
        return min(length, request.limit)

    def _added(self, flight: Flight, demand: float) -> NDArray[np.float64]:
        """On each replica, the request's share of new prefill, and of the KV of its prompt."""
        running = 1 / max(1, demand)  # the share of the requests in flight that memory admits
        # In a full cache, a copy is evicted before many have used it.
        sharing = max(self.memory_sharers, self.prefill_sharers * max(0, 1 - demand) ** 2)
        prefill, held = [0.0] * len(self._steps), [0.0] * len(self._steps)
        base_prefill = base_held = 0.0
        for node in flight.leaf.upward():
            holders = node.holders if self.prefixes else {}
            each, tokens = running * sum(holders.values()) / (len(holders) + 1), len(node.tokens)
            price = prices.prefill(node.start, node.end) / (1 + sharing * each)
            sharers = 1 + self.memory_sharers * each
            base_prefill, base_held = base_prefill + price, base_held + tokens / sharers
            for replica, users in holders.items():
                prefill[replica] -= price
                held[replica] += tokens / max(sharers, 1 + running * users) - tokens / sharers
        return np.array([prefill, held]) + np.array([[base_prefill], [base_held]])
