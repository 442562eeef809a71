"""Listens, and stops when it is told to."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil
from aiohttp import web

from lpp.errors import UserError
from lpp.serving.front import Front

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WRITES_S = 0.5


def bound(host: str, port: int) -> socket.socket:
    """Taken before a model loads, so that a port in use is refused at once."""
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        made = socket.socket(family)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind(place)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}") from error
    return made


@asynccontextmanager
async def listening(front: Front, listener: socket.socket) -> AsyncIterator[str]:
    """Serves until it is left, and gives its address."""
    # aiohttp's own log would quote a malformed request, which may hold a key.
    silent = logging.Logger("aiohttp", logging.CRITICAL + 1)
    server = web.Server(front.handle, handler_cancellation=True, access_log=None, logger=silent)  # type: ignore[arg-type]
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_WRITES_S)
    await front.service.start()
    try:
        await runner.setup()
        await (site := web.SockSite(runner, listener, backlog=_BACKLOG)).start()
        yield site.name
    finally:
        await runner.cleanup()
        await asyncio.sleep(0)  # the last calls are recorded
        await front.close()


async def serve(front: Front, listener: socket.socket) -> None:
    """The first SIGTERM or Ctrl-C finishes what was accepted, and a second one does not wait."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[None]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    with suppress(AttributeError, OSError, ValueError):  # a stream takes two descriptors
        most = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
        psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most, most))
    async with listening(front, listener) as address:
        log.info("Listening on %s", address)
        await signals.get()
        log.info("Finishing the requests that were accepted; signal again to stop at once")
        ways = [asyncio.create_task(way) for way in (front.drain(), signals.get())]
        for task in (await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
