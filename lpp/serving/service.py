"""What answers behind the front end: our engine, or the user's servers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from lpp.serving.call import Call
from lpp.serving.protocol import ApiError

MAX_BUFFERED = 1 << 20  # bytes of a stream that a client may fall behind by


@dataclass(frozen=True)
class Patience:
    queue: int  # requests that may wait
    wait_s: float  # for a place
    stall_s: float  # for more of a stream that has begun


class Service(ABC):
    routes: tuple[str, ...]  # that generate, and are queued
    waiting = running = 0

    def __init__(self, patience: Patience) -> None:
        self.patience = patience

    async def start(self) -> None:  # noqa: B027
        """Called on the event loop, before any request."""

    @abstractmethod
    async def close(self) -> None: ...

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    async def generate(self, http: web.Request, call: Call) -> web.StreamResponse:
        """Answer it, and note on `call` how that went. Cancelling this stops the generation."""

    @abstractmethod
    async def models(self, http: web.Request) -> dict[str, Any]: ...

    async def other(self, http: web.Request, raw: bytes) -> web.StreamResponse:
        raise ApiError(404, "not_found", f"lpp does not serve {http.method} {http.path:.100}")

    def by_upstream(self) -> dict[str, list[float]]:
        return {}

    def queue_is_full(self) -> ApiError:
        return ApiError(429, "queue_full", f"{self.patience.queue} requests are waiting already", 1)

    def waited_too_long(self) -> ApiError:
        return ApiError(
            429, "queue_timeout", f"no place came free in {self.patience.wait_s:g} s", 5
        )


class Stream:
    """Events for a client. Sending never waits, so a slow reader holds up no generation.

    Its headers go out with the first event. Until then, an error can still have its own status.
    """

    def __init__(self, http: web.Request, headers: Mapping[str, str] | None = None) -> None:
        self._http = http
        self.response = web.StreamResponse(headers=headers or {"Content-Type": "text/event-stream"})
        self.response.headers.setdefault("Cache-Control", "no-cache")

    async def send(self, events: bytes) -> None:
        if not (transport := self._http.transport):
            raise ConnectionResetError
        if transport.get_write_buffer_size() > MAX_BUFFERED:
            transport.abort()
            raise ConnectionResetError
        if not self.response.prepared:
            transport.set_write_buffer_limits(1 << 30)
            await self.response.prepare(self._http)
        await self.response.write(events)

    async def fail(self, error: ApiError, call: Call) -> web.StreamResponse:
        if not self.response.prepared:
            raise error
        call.finish_reason = "error"
        await self.send(error.event(call.route))
        return self.response
