"""The queue in front of the user's servers: the dispatcher on an event loop."""

import asyncio
import time
from contextlib import suppress

import aiohttp

from lpp.cluster.dispatcher import Dispatcher, text_tokens
from lpp.cluster.router import Router
from lpp.scheduling import Order, Request
from lpp.serving.call import Call, limit_of
from lpp.serving.protocol import ApiError
from lpp.serving.upstream import Upstream

_CHECK_S, _DOWN_CHECK_S, _GAUGE_S = 5.0, 0.5, 0.2


class Fleet:
    def __init__(self, upstreams: list[Upstream], order: Order, router: Router) -> None:
        self.upstreams = upstreams
        self.dispatcher = Dispatcher(order, router, [upstream.slots for upstream in upstreams])
        for i in range(len(upstreams)):
            self.dispatcher.set_up(i, False)  # until it has said how much it can run
        self._waiting: dict[Request, asyncio.Future[int | None]] = {}
        self._suspected = [asyncio.Event() for _ in upstreams]

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def start(self, session: aiohttp.ClientSession) -> None:
        # A server that is slow to answer does not hold up the start.
        first = [asyncio.create_task(self._check(session, i)) for i in range(len(self.upstreams))]
        self._tasks = [
            asyncio.create_task(self._watch(session, *each)) for each in enumerate(first)
        ]
        await asyncio.wait(first, timeout=0.5)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def serving(self, model: object) -> tuple[int, ...]:
        """The servers that list `model`. If none does, any may be asked, and may say no itself."""
        listing = (
            i for i, u in enumerate(self.upstreams) if isinstance(model, str) and model in u.models
        )
        return tuple(listing) or tuple(range(len(self.upstreams)))

    def usable(self, among: tuple[int, ...]) -> tuple[int, ...]:
        """Those that are not known to be down."""
        return tuple(i for i in among if self.upstreams[i].healthy is not False)

    def request(self, call: Call) -> Request:
        return Request(call.id, text_tokens(call.chat), limit_of(call.body), forecast=call.forecast)

    async def acquire(self, request: Request, among: tuple[int, ...], again: bool) -> int:
        """Wait for a place on one of `among`. It is the request's until `release`."""
        if not self.usable(among):
            raise all_down()
        turn = self._waiting[request] = asyncio.get_running_loop().create_future()
        self.dispatcher.add(request, time.monotonic(), among, again)
        self._dispatch()
        try:
            upstream = await turn
        except asyncio.CancelledError:
            if self._waiting.pop(request, None):
                self.dispatcher.withdraw(request)
            elif request.id in self.dispatcher.router.flights:
                self.release(request, 0)
            raise
        if upstream is None:
            raise all_down()
        return upstream

    def release(self, request: Request, length: int) -> None:
        self.dispatcher.finished(request, length, time.monotonic())
        self._dispatch()

    def suspect(self, upstream: int) -> None:
        """It has dropped a request, and gets no other until it has been seen to be up."""
        self.dispatcher.set_up(upstream, False)
        self._suspected[upstream].set()

    def _dispatch(self) -> None:
        # A turn that is cancelled is released by its own task, which has yet to run.
        for upstream, request in self.dispatcher.dispatch(time.monotonic()):
            if not (turn := self._waiting.pop(request)).done():
                turn.set_result(upstream)

    async def _watch(
        self, session: aiohttp.ClientSession, i: int, first: asyncio.Task[None]
    ) -> None:
        await first
        upstream, checked = self.upstreams[i], time.monotonic()
        while True:
            pause = _CHECK_S if upstream.healthy else _DOWN_CHECK_S
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._suspected[i].wait(), _GAUGE_S if upstream.adapts else pause
                )
            if self._suspected[i].is_set() or time.monotonic() - checked >= pause - 0.01:
                await self._check(session, i)
                checked = time.monotonic()
            elif upstream.adapts and (given := self.dispatcher.router.outstanding[i]):
                await upstream.adapt(session, given)
                self.dispatcher.slots[i] = upstream.slots
                self._dispatch()

    async def _check(self, session: aiohttp.ClientSession, i: int) -> None:
        self._suspected[i].clear()
        await (upstream := self.upstreams[i]).check(session)
        self.dispatcher.slots[i] = upstream.slots
        self.dispatcher.set_up(i, bool(upstream.healthy))
        for among, queue in list(self.dispatcher.queues.items()):
            while queue and among and not self.usable(among):
                self.dispatcher.withdraw(request := queue[0])
                if not (turn := self._waiting.pop(request)).done():
                    turn.set_result(None)
        self._dispatch()


def all_down() -> ApiError:
    return ApiError(503, "upstream_down", "no server that has this model is up", retry_after_s=1)
