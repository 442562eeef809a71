"""What the Python API gives back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from threading import Condition
from typing import Any, NamedTuple

from lpp.engine import Delta
from lpp.engine.messages import MessageReader
from lpp.engine.shared import SharedCore
from lpp.engine.tools import Tools
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import Forecast, Request
from lpp.scheduling.request import FinishReason
from lpp.scheduling.sampling import Logprobs


@dataclass(frozen=True, slots=True)
class Sample:
    """One answer to a prompt; vLLM's `CompletionOutput`."""

    index: int
    text: str
    token_ids: list[int]  # with the end-of-sequence token, if the model wrote one
    finish_reason: FinishReason
    logprobs: list[Logprobs] | None = None  # for each token
    reasoning: str = ""  # these two are a chat's
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(at[id].logprob for id, at in zip(self.token_ids, self.logprobs, strict=True))


@dataclass(frozen=True, slots=True)
class Output:
    """Its text and tokens are its first sample's. Its times are `time.monotonic()`'s, or the
    simulated clock's."""

    index: int  # of its prompt
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    error: str | None = None
    forecast: Forecast | None = field(default=None, compare=False)  # what it was scheduled on
    short_of_memory: bool = field(default=False, compare=False)  # which cut or refused it
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed
    arrival_time: float | None = field(default=None, compare=False)
    first_token_time: float | None = field(default=None, compare=False)
    finish_time: float | None = field(default=None, compare=False)
    outputs: list[Sample] = field(default_factory=list, repr=False)
    prompt_token_ids: list[int] = field(default_factory=list, compare=False, repr=False)
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, repr=False)

    @property
    def logprobs(self) -> list[Logprobs] | None:
        return self.outputs[0].logprobs

    @property
    def reasoning(self) -> str:
        return self.outputs[0].reasoning

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.outputs[0].tool_calls


class Group(NamedTuple):
    """The requests for a prompt's samples, whose prefill the prefix cache makes one."""

    prompt_index: int
    requests: list[Request]
    tokenizer: Tokenizer | None = None
    tools: Tools | None = None

    def reader(self, request: Request) -> MessageReader:
        return MessageReader(self.tokenizer, request, self.tools)

    def output(self) -> Output:
        """Once all have finished. If one has failed, that is the prompt's error."""
        requests, first = self.requests, self.requests[0]
        failed = next((request for request in requests if request.error), None)
        samples = [self._sample(i, failed or request) for i, request in enumerate(requests)]
        scored = first.params.prompt_logprobs is not None and not failed
        return Output(
            self.prompt_index,
            samples[0].text,
            samples[0].token_ids,
            samples[0].finish_reason,
            first.prompt_len,
            failed.error if failed else None,
            first.forecast,
            any(r.short_of_memory and r.finish_reason in ("length", "error") for r in requests),
            first.cached if first.length else 0,
            first.arrival_time,
            first.first_token_time,
            max(request.finish_time or 0.0 for request in requests),
            samples,
            first.tokens[: first.prompt_len],
            [None, *first.prompt_logprobs] if scored else None,
        )

    def _sample(self, index: int, request: Request) -> Sample:
        assert request.finish_reason
        tokens = request.response
        message = self.reader(request).read(tokens, request.text, finished=True)
        logprobs = None if request.params.logprobs is None else request.logprobs[: len(tokens)]
        return Sample(
            index, message.content, tokens, request.finish_reason, logprobs, message.reasoning,
            message.tool_calls,
        )  # fmt: skip


class Handle:
    """A prompt in progress. Iterating gives its deltas from the first, as they come."""

    def __init__(self, core: SharedCore, group: Group, length: int | None) -> None:
        self._core, self._group = core, group
        self._samples = {request.id: i for i, request in enumerate(group.requests)}
        self._deltas: list[Delta] = []
        self._unfinished = len(group.requests)
        self._error: Exception | None = None
        self._news = Condition()
        for request in group.requests:
            core.add(request, length, self._receive)

    def __iter__(self) -> Iterator[Delta]:
        seen = 0
        while True:
            with self._news:
                while seen == len(self._deltas):
                    if self._error:
                        raise self._error
                    if not self._unfinished:
                        return
                    self._news.wait()
            yield self._deltas[seen]
            seen += 1

    def done(self) -> bool:
        return bool(self._error or not self._unfinished)

    def result(self, timeout: float | None = None) -> Output:
        """Wait for its end. After `timeout` seconds it raises `TimeoutError`, and goes on."""
        with self._news:
            if not self._news.wait_for(self.done, timeout):
                raise TimeoutError(f"the answer was not finished within {timeout} s")
        if self._error:
            raise self._error
        return self._group.output()

    def cancel(self) -> None:
        """Unless it has ended, it ends before the next step, with the finish reason `abort`."""
        for id in self._samples:
            self._core.abort(id)

    def _receive(self, news: list[Delta] | Exception) -> None:
        with self._news:
            if isinstance(news, Exception):
                self._error = news
            else:
                self._deltas += [replace(d, sample=self._samples[d.id]) for d in news]
                self._unfinished -= sum(delta.finish_reason is not None for delta in news)
            self._news.notify_all()
