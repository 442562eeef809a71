"""Makes requests, and drives a core through a sequence of them."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import inf

from lpp.data.records import Prompt
from lpp.engine.core import Core, Steppable
from lpp.errors import one_line
from lpp.scheduling import Request, SamplingParams
from lpp.settings import digest

STALL_S = 0.25  # a caller that has been idle for this long is waiting for requests to arrive
_REFILL = 0.75  # of the window; topping it up in chunks lets a predictor work in batches


def idle_clock() -> float:
    """It advances while this process waits, and not while it computes."""
    return time.monotonic() - time.process_time()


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
        request = make_request(id, encode(prompt), params, key)
    except Exception as error:  # whatever one prompt raises must not stop the others
        return Request(id, [], 0, params, error=one_line(error))
    request.prompt = prompt
    return request


def answers(
    core: Steppable,
    requests: Iterable[Request],
    length: Callable[[int], int | None] = lambda _: None,
    window: int | None = None,
) -> Iterator[Request]:
    """Yield each request as it finishes, holding at most `window` unanswered ones.

    `length` gives `replay` and `simulate` the response length for a request's id.
    """
    source, unanswered, most = iter(requests), dict[int, Request](), window or inf
    may_stall, exhausted = not isinstance(requests, list), False
    try:
        while unanswered or not exhausted:
            filling = not exhausted and len(unanswered) <= _REFILL * most
            began = idle_clock()
            while filling:
                if exhausted := (request := next(source, None)) is None:
                    break
                assert request
                core.add(request, length(request.id))
                unanswered[request.id] = request
                stalled = may_stall and idle_clock() - began > STALL_S
                filling = len(unanswered) < most and not stalled
            for delta in core.step():
                if delta.finish_reason:
                    yield unanswered.pop(delta.id)
    finally:
        for id in unanswered:
            core.abort(id)


def at_times(
    core: Core, requests: Sequence[Request], times: Sequence[float],
    length: Callable[[int], int | None] = lambda _: None,
) -> None:  # fmt: skip
    """Answer requests that arrive so many seconds from now. One that comes during a step waits."""
    began = core.now()
    for request, offset in zip(requests, times, strict=True):
        due = request.arrival_time = began + offset
        # All that are due by now go in together, as they would from a server's front end.
        while len(core) and core.now() < due:
            core.step(until=due)
        core.backend.wait(due)
        core.add(request, length(request.id))
    while len(core):
        core.step()
