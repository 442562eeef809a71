"""Routers that know nothing of response lengths."""

from pydantic import NonNegativeInt

from lpp.cluster.router import Flight, Router
from lpp.settings import Positive, Share, settings


@settings
class RoundRobin(Router):
    def choose(self, flight: Flight, cached: list[int]) -> int:
        return self.least(lambda _: 0)


@settings
class LeastOutstanding(Router):
    def choose(self, flight: Flight, cached: list[int]) -> int:
        return self.least(self.outstanding.__getitem__)


@settings
class CacheAware(Router):
    """SGLang's rule: the longest match, unless it is short or the loads are too far apart.

    The defaults are its launcher's. Loads are too far apart when both their difference and their
    ratio exceed the `balance_` settings.
    """

    threshold: Share = 0.3
    balance_abs: NonNegativeInt = 64
    balance_rel: Positive = 1.5

    def choose(self, flight: Flight, cached: list[int]) -> int:
        loads = [self.outstanding[replica] for replica in self.alive]
        low, high = min(loads), max(loads)
        uneven = high - low > self.balance_abs and high > self.balance_rel * low
        follow = not uneven and max(cached) > self.threshold * flight.request.prompt_len
        return self.least(self.outstanding.__getitem__, self.holders(cached) if follow else None)


@settings
class LMetric(Router):
    """The least product of prefill tokens and batch size (arXiv 2603.15202).

    queued: count the prefill that a replica has yet to do, besides this request's.
    """

    queued: bool = True

    def choose(self, flight: Flight, cached: list[int]) -> int:
        def score(replica: int) -> int:
            prefill = max(1, flight.request.prompt_len - cached[replica])
            prefill += self.unfilled[replica] if self.queued else 0
            return prefill * (self.outstanding[replica] + 1)

        return self.least(score)
