"""The core that every interface drives: `add`, `abort` and `step`."""

import copy
import logging
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

from lpp.engine.backends import Backend
from lpp.engine.capacity import Capacity
from lpp.engine.cost import Work
from lpp.engine.detokenizer import Detokenizer, detokenized
from lpp.engine.forecaster import Forecaster
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import Limits, Policy, Request, Step
from lpp.scheduling.request import FinishReason
from lpp.scheduling.sampling import Logprobs

log = logging.getLogger(__name__)

_SHRUNK_STEPS = 1024  # after running out of memory, until full steps are tried again


@dataclass(slots=True)
class Delta:
    """What is new in a response. Its last delta, and only that, has a finish reason.

    A request that is not streamed gets an empty one at its first token, and the rest at its end.
    """

    id: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] = field(default_factory=list)  # of the new tokens, if asked for
    sample: int = 0  # which of a prompt's `n` it belongs to; a `Handle` sets it


class Steppable(Protocol):
    """A core, or what stands in for one: replicas on Ray, or one thread's view of a shared core."""

    def add(self, request: Request, length: int | None = None) -> None: ...

    def abort(self, id: int) -> None: ...

    def step(self) -> list[Delta]: ...


class Core:
    """A policy on a backend. It takes requests at any time, and is used by one thread at a time."""

    def __init__(
        self,
        policy: Policy,
        backend: Backend,
        capacity: Capacity,
        tokenizer: Tokenizer | None = None,
        forecaster: Forecaster | None = None,
    ) -> None:
        """With no `tokenizer`, there is no text, and so there are no stop strings."""
        self._settings, self.capacity, self._tokenizer = policy, capacity, tokenizer
        self.forecaster = forecaster or Forecaster()
        self.backend = self.forecaster.watching(backend)
        self.now = self.backend.now
        self.work, self.largest_batch, self._shrunk_until = Work(), 0, 0
        self._requests: dict[int, Request] = {}
        self.clear()

    def __len__(self) -> int:
        """The requests whose last delta is still to come."""
        return len(self._requests)

    def add(self, request: Request, length: int | None = None) -> None:
        """`length` is where `replay` and `simulate` end it. Only the backend is told."""
        assert request.id not in self._requests, "each unanswered request needs its own id"
        self.backend.add(request, length)
        self._requests[request.id] = request
        if request.arrival_time is None:
            request.arrival_time = self.now()
        if error := request.error or self.capacity.fit(request):
            request.finish("error", error)
        elif request.generated >= request.limit or (
            request.generated and self.backend.stops(request)
        ):
            # Another replica had streamed it to its end, and died before it said so.
            request.finish("stop" if self.backend.stops(request) else "length")
        if request.finish_reason:
            self._unreported[request] = None
        else:
            self._arrived[request] = None

    def abort(self, id: int) -> None:
        """Its KV is free at once, and the next step gives its last delta."""
        if (request := self._requests.get(id)) and request not in self._unreported:
            request.finish("abort")
            self._withdraw(request)

    def step(self, until: float = inf) -> list[Delta]:
        """One forward pass. Simulation makes as many as it can that begin before `until`."""
        deltas: dict[Request, Delta] = {}
        try:
            if self._arrived:
                self._enqueue()
            if not self._unreported and self._requests:  # a refusal or an abort is reported at once
                self._run(self.policy.schedule(self._step_limits()), until, deltas)
            if self._unreported:
                self._report(deltas)
        except BaseException:
            self.clear()  # it may have stopped anywhere, so nothing in the cache can be trusted
            raise
        return list(deltas.values())

    def clear(self) -> None:
        """Forget every request, and the prefix cache."""
        while self._requests:
            self.backend.remove(self._requests.popitem()[1])
        self.pool, self._limits = self.capacity.pool(), self.capacity.limits
        self.policy = copy.copy(self._settings)  # the caller's object stays mere settings
        self.policy.start(self.pool, self.now)
        self._arrived: dict[Request, None] = {}  # the policy has yet to get them
        self._unreported: dict[Request, None] = {}  # their last deltas have yet to go out
        self._texts: dict[Request, Detokenizer] = {}
        self._scoring: list[Request] = []

    def _step_limits(self) -> Limits:
        """While prompts are scored, every token has logits, and there is room for so many rows'."""
        limits = self._limits
        self._scoring = [r for r in self._scoring if r.scoring and not r.finish_reason]
        return Limits(limits.rows, min(limits.rows, limits.tokens)) if self._scoring else limits

    def _enqueue(self) -> None:
        arrived, self._arrived = list(self._arrived), {}
        self.forecaster.annotate(arrived)
        self._scoring += [request for request in arrived if request.scoring]
        for request in arrived:
            self.policy.add(request)

    def _withdraw(self, request: Request) -> None:
        self._unreported[request] = None
        if request in self._arrived:
            del self._arrived[request]
        else:
            self.policy.remove(request)
            # A static batch may have been waiting for it alone.
            self._unreported |= dict.fromkeys(self.policy.update(0))

    def _run(self, step: Step, until: float, deltas: dict[Request, Delta]) -> None:
        pool = self.pool
        step.kv_tokens = (pool.capacity - pool.free) * pool.block_size
        try:
            tokens, work = self.backend.run(step, until)
        except MemoryError:
            self._shrink(step)
            return
        self.work += work
        if self._limits is not self.capacity.limits and self.work.steps >= self._shrunk_until:
            self._limits = self.capacity.limits  # what did not fit has likely gone by now
        self.largest_batch = max(self.largest_batch, len(step.requests))
        sampled, stops, more = iter(tokens), self.backend.stops, work.steps - 1
        for request, count in zip(step.requests, step.counts, strict=True):
            if more:  # a simulated step was repeated
                pool.extend(request, count := work.steps)
            request.computed += count
            if request.computed < len(request.tokens):
                continue
            request.tokens += [next(sampled)] * work.steps
            if request.finish_reason:  # a static batch computes it all the same
                continue
            if request.first_token_time is None:
                request.first_token_time, deltas[request] = self.now(), Delta(request.id)
            stopped = stops(request)
            if request.streamed or request.params.stop:
                stopped = self._read(request, work.steps, stopped, deltas)
            if stopped or request.generated >= request.limit:
                request.finish("stop" if stopped else "length")
        self._unreported |= dict.fromkeys(self.policy.update(work.steps))

    def _read(
        self, request: Request, count: int, stopped: bool, deltas: dict[Request, Delta]
    ) -> bool:
        """Turn its `count` new tokens into text, and say whether the response has stopped."""
        text = ""
        if self._tokenizer:
            if request not in self._texts or request.generated == 1:  # it may have started again
                reader = self._texts[request] = Detokenizer(
                    self._tokenizer, request.params.stop, request.params.min_tokens
                )
                for token in request.tokens[request.prompt_len : -1]:  # from another replica
                    reader.add(token)
            reader = self._texts[request]
            if not self.backend.is_end(request, request.tokens[-1]):
                text = reader.add(request.tokens[-1])
            if stopped or request.generated >= request.limit:
                text += reader.finish()
            stopped = stopped or reader.stopped
        if request.streamed:
            request.text += text
            deltas[request] = Delta(
                request.id, request.tokens[-count:], text, None, request.logprobs[-1:]
            )
        return stopped

    def _report(self, deltas: dict[Request, Delta]) -> None:
        ended, self._unreported = self._unreported, {}
        for request in ended:
            del self._requests[request.id]
            request.finish_time = self.now()
            delta = deltas.setdefault(request, Delta(request.id))
            delta.finish_reason = request.finish_reason
            if (reader := self._texts.pop(request, None)) and request.streamed:
                request.text += (held := reader.finish())  # an abort finds some still held back
                delta.text += held
            if not request.streamed:
                delta.token_ids, delta.logprobs = (
                    request.response,
                    request.logprobs[: request.length],
                )
                delta.text = request.text = self._text(request, delta.token_ids)
            self.backend.remove(request)

    def _text(self, request: Request, tokens: list[int]) -> str:
        if not (self._tokenizer and tokens):
            return ""
        ended = self.backend.is_end(request, tokens[-1])
        params, kept = request.params, tokens[:-1] if ended else tokens
        return detokenized(self._tokenizer, kept, params.stop, params.min_tokens)

    def _shrink(self, step: Step) -> None:
        """After running out of memory. Requests that were decoding keep their tokens and KV."""
        rows, tokens = min(len(self.policy.running), self._limits.rows), self._limits.tokens
        for request in self.pool.retract():
            self.policy.requeue(request)
        if self._limits != Limits(1, 1):
            self._shrunk_until = self.work.steps + _SHRUNK_STEPS
            self._limits = Limits(max(1, rows // 2), max(1, tokens // 2))
            log.warning("Out of memory; going on with at most %d rows a step", self._limits.rows)
            return
        (request,), self._limits = step.requests, self.capacity.limits
        request.short_of_memory = True
        request.finish(
            "error", f"out of memory with this prompt of {request.prompt_len} tokens alone"
        )
        self._withdraw(request)
