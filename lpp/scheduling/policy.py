"""The interface between the loop and a way of batching."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import ClassVar

from lpp.errors import UserError
from lpp.scheduling.blocks import BlockPool, Copy
from lpp.scheduling.request import Request


@dataclass(frozen=True)
class Limits:
    """The most that the device should be given in one step."""

    rows: int = 256
    tokens: int = 2048


@dataclass(slots=True)
class Step:
    """One forward pass: `counts[i]` tokens of `requests[i]`, after those already computed."""

    requests: list[Request] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    # How often the policy would repeat this step if no response ended. Only simulation uses it.
    horizon: int = 1

    def add(self, request: Request, count: int) -> None:
        self.requests.append(request)
        self.counts.append(count)

    def sampled(self) -> list[Request]:
        """The requests that get a new token; the others are in the middle of a prefill."""
        return [r for r, n in zip(self.requests, self.counts, strict=True) if n == r.pending]


class Policy(ABC):
    """A subclass's fields are its settings; `start` sets up its state for one job."""

    uses_forecasts: ClassVar[bool] = False
    needs_forecasts: ClassVar[bool] = True  # if it uses them, it cannot run without
    waits_for_prefill: ClassVar[bool] = False  # a forecast may come as late as the first token

    def start(self, pool: BlockPool, limits: Limits) -> None:
        self.pool = pool
        self.limits = limits
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def check_without_forecasts(self, cure: str) -> None:
        """Refuse to run with none, if it cannot. `cure` tells the user how to supply them."""
        if self.uses_forecasts and self.needs_forecasts:
            raise UserError(f"the policy {type(self).__name__} needs predicted lengths; {cure}")

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    @abstractmethod
    def schedule(self) -> Step:
        """Choose the next step and book its blocks. Called only while a request is unanswered."""

    @abstractmethod
    def update(self) -> list[Request]:
        """After a step: release the requests that are done, and return them."""
