"""What the Python API gives back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Condition

from lpp.engine import Delta
from lpp.engine.shared import SharedCore
from lpp.scheduling import Forecast, Request
from lpp.scheduling.request import FinishReason


@dataclass(frozen=True, slots=True)
class Output:
    """Its times are `time.monotonic()`'s, or the simulated clock's."""

    index: int  # of its prompt
    text: str
    token_ids: list[int]  # with the end-of-sequence token, if the model wrote one
    finish_reason: FinishReason
    prompt_tokens: int
    error: str | None = None
    forecast: Forecast | None = field(default=None, compare=False)  # what it was scheduled on
    short_of_memory: bool = field(default=False, compare=False)  # which cut or refused it
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed
    arrival_time: float | None = field(default=None, compare=False)
    first_token_time: float | None = field(default=None, compare=False)
    finish_time: float | None = field(default=None, compare=False)

    @classmethod
    def of(cls, request: Request, index: int = 0) -> "Output":
        assert request.finish_reason
        return cls(
            index,
            request.text,
            request.response,
            request.finish_reason,
            request.prompt_len,
            request.error,
            request.forecast,
            request.short_of_memory and request.finish_reason in ("length", "error"),
            request.cached if request.length else 0,
            request.arrival_time,
            request.first_token_time,
            request.finish_time,
        )


class Handle:
    """A request in progress. Iterating gives its deltas from the first, as they come."""

    def __init__(self, core: SharedCore, request: Request, length: int | None) -> None:
        self._core, self._request = core, request
        self._deltas: list[Delta] = []
        self._error: Exception | None = None
        self._news = Condition()
        core.add(request, length, self._receive)

    def __iter__(self) -> Iterator[Delta]:
        seen = 0
        while not (seen and self._deltas[seen - 1].finish_reason):
            with self._news:
                while seen == len(self._deltas):
                    if self._error:
                        raise self._error
                    self._news.wait()
            yield self._deltas[seen]
            seen += 1

    def done(self) -> bool:
        return bool(self._error or (self._deltas and self._deltas[-1].finish_reason))

    def result(self, timeout: float | None = None) -> Output:
        """Wait for its end. After `timeout` seconds it raises `TimeoutError`, and goes on."""
        with self._news:
            if not self._news.wait_for(self.done, timeout):
                raise TimeoutError(f"the answer was not finished within {timeout} s")
        if self._error:
            raise self._error
        return Output.of(self._request)

    def cancel(self) -> None:
        """Unless it has ended, it ends before the next step, with the finish reason `abort`."""
        self._core.abort(self._request.id)

    def _receive(self, news: list[Delta] | Exception) -> None:
        with self._news:
            if isinstance(news, Exception):
                self._error = news
            else:
                self._deltas += news
            self._news.notify_all()
