"""The interface between the core and a way of batching."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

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
    kv_tokens: int = 0  # held by all requests, with shared ones counted once

    def add(self, request: Request, count: int) -> None:
        self.requests.append(request)
        self.counts.append(count)

    def sampled(self) -> list[Request]:
        """The requests that get a new token; the others are in the middle of a prefill."""
        return [r for r, n in zip(self.requests, self.counts, strict=True) if n == r.pending]

    def scored(self) -> list[tuple[Request, range]]:
        """The positions whose logits give `prompt_logprobs`, each for the token after it."""
        return [
            (r, range(r.computed, min(r.computed + n, r.prompt_len - 1)))
            for r, n in zip(self.requests, self.counts, strict=True)
            if r.scoring
        ]


class Policy(ABC):
    """A subclass's fields are its settings. The core takes a copy, and `start`s that."""

    @property
    def uses_forecasts(self) -> bool:
        return False

    @property
    def needs_forecasts(self) -> bool:
        """If it uses them, whether it cannot run without."""
        return True

    @property
    def waits_for_prefill(self) -> bool:
        """Whether a forecast may come as late as the first token."""
        return False

    def start(self, pool: BlockPool, now: Callable[[], float]) -> None:
        self.pool, self.now = pool, now
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def check_without_forecasts(self, cure: str) -> None:
        """Refuse to run with none, if it cannot. `cure` tells the user how to supply them."""
        if self.uses_forecasts and self.needs_forecasts:
            raise UserError(f"the policy {type(self).__name__} needs predicted lengths; {cure}")

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Take it out at once, whether it runs or waits."""
        (self.running if request in self.running else self.waiting).remove(request)
        self.pool.release(request)

    def requeue(self, request: Request) -> None:  # noqa: B027
        """A running request has lost its blocks."""

    @abstractmethod
    def schedule(self, limits: Limits) -> Step:
        """Choose the next step and book its blocks. Called only while a request is unanswered."""

    @abstractmethod
    def update(self, steps: int) -> list[Request]:
        """After so many steps: release the requests that are done, and return them."""
