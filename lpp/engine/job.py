"""Feeds the loop from a stream of requests, and keeps it going through faults."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from lpp.data.records import Prompt
from lpp.engine.backends import Backend
from lpp.engine.cost import Work
from lpp.engine.loop import Loop
from lpp.errors import UserError, one_line
from lpp.scheduling import BlockPool, Limits, Policy, Request, SamplingParams
from lpp.scheduling.blocks import BLOCK_SIZE
from lpp.settings import digest

log = logging.getLogger(__name__)


def make_request(id: int, tokens: list[int], params: SamplingParams, key: object = None) -> Request:
    """A request whose draws follow from the seed and `key`, which is its id unless given."""
    seed = secrets.randbits(64) if params.seed is None else params.seed
    stream = int(digest(seed, id if key is None else key)[:16], 16)
    return Request(id, list(tokens), params.max_tokens, params, stream)


def encoded_request(
    id: int,
    prompt: Prompt,
    encode: Callable[[Prompt], list[int]],
    params: SamplingParams,
    key: object = None,
) -> Request:
    """Like `make_request`; a prompt that cannot be encoded gives a request in error."""
    try:
        return make_request(id, encode(prompt), params, key)
    except Exception as error:  # whatever one prompt raises must not stop the others
        return Request(id, [], 0, params, error=one_line(error))


@dataclass
class Memory:
    """A KV cache, and the loop whose keys it now holds."""

    tokens: int
    user: Loop | None = None


@dataclass
class Job:
    """A policy on a backend, fed from a stream of requests."""

    policy: Policy
    backend: Backend
    limits: Limits
    memory: Memory
    context: int | None = None
    vocab_size: int | None = None
    shared_context: int | None = None  # a request that may grow past this must run alone
    work: Work = field(default_factory=Work)
    seconds: float = 0.0
    largest_batch: int = 0  # the most rows in a step so far

    def run(self, requests: Iterable[Request], window: int | None = None) -> Iterator[Request]:
        """Yield each request as it finishes, holding at most `window` unanswered ones."""
        source, unanswered = iter(requests), dict[int, Request]()
        loop, began, limits = self._start([]), self.backend.now(), self.limits
        while True:
            for request in self._arrivals(source, window, unanswered):
                if request.finish_reason:
                    yield request
                else:
                    loop.policy.add(request)
            if not unanswered:
                return
            if self.memory.user is not loop:  # another job ran while this one was suspended
                loop = self._start(unanswered.values())
            try:
                finished = loop.step()
            except MemoryError:
                if self.limits == Limits(1, 1):  # then it is this request that is too large
                    self.limits = limits
                    yield _too_large(unanswered.pop(loop.policy.running[0].id))
                else:
                    self._shrink(len(loop.policy.running))
                loop = self._start(unanswered.values())
                continue
            self.work, self.seconds = loop.work, self.backend.now() - began
            self.largest_batch = max(self.largest_batch, loop.rows)
            for request in finished:
                yield unanswered.pop(request.id)

    def _arrivals(
        self, source: Iterator[Request], window: int | None, unanswered: dict[int, Request]
    ) -> Iterator[Request]:
        while fresh := list(islice(source, None if window is None else window - len(unanswered))):
            for request in fresh:
                request.error = request.error or self._fit(request)
                if request.error:
                    request.finish_reason = "error"
                elif request.id in unanswered:
                    raise UserError(f"two prompts have the index {request.id}; each needs its own")
                else:
                    unanswered[request.id] = request
                yield request

    def _fit(self, request: Request) -> str | None:
        """Lower the request's limit to what the context and the cache can hold, or say why not."""
        size = request.prompt_len
        if not size:
            return "the prompt is empty"
        if (
            self.vocab_size
            and not 0 <= min(request.tokens) <= max(request.tokens) < self.vocab_size
        ):
            return f"the prompt has a token id outside the model's 0 to {self.vocab_size - 1}"
        budget = self.memory.tokens // BLOCK_SIZE * BLOCK_SIZE
        for name, room in (("the model's context", self.context), ("the KV budget", budget)):
            if room is not None and size + request.limit > room:
                request.short_of_memory = room != self.context
                if size >= room:
                    return f"the prompt has {size} tokens, and {name} holds {room} with the answer"
                request.limit = room - size
        request.alone = size + request.limit > (self.shared_context or inf)
        return None

    def _start(self, unanswered: Iterable[Request]) -> Loop:
        loop = Loop(self.policy, self.backend, BlockPool(self.memory.tokens), self.limits)
        loop.work, self.memory.user = self.work, loop
        for request in unanswered:
            if request.blocks or request.generated:
                request.restart()
            loop.policy.add(request)
        return loop

    def _shrink(self, rows: int) -> None:
        rows = min(rows, self.limits.rows)
        self.limits = Limits(max(1, rows // 2), max(1, self.limits.tokens // 2))
        log.warning("Out of memory; going on with at most %d rows a step", self.limits.rows)


def _too_large(request: Request) -> Request:
    request.finish_reason, request.length, request.short_of_memory = "error", 0, True
    request.error = f"out of memory with this prompt of {request.prompt_len} tokens alone"
    return request
