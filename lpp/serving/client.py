"""Sends chats to a running server at given times, and measures its answers."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from lpp.errors import UserError
from lpp.serving.call import Call
from lpp.serving.events import Events, Tally
from lpp.serving.protocol import CHAT
from lpp.serving.upstream import UNREACHABLE

_SILENCE_S = 3600


async def send_all(
    url: str, bodies: Sequence[dict[str, Any]], times: Sequence[float], key: str | None = None
) -> list[tuple[Call, float]]:
    """Each call, and when it ended. None waits for another, so a slow server gets no respite."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        try:
            async with session.get(f"{url}/v1/models", allow_redirects=False) as listed:
                listed.raise_for_status()
                model = (await listed.json(content_type=None))["data"][0]["id"]
        except (*UNREACHABLE, LookupError, TypeError, ValueError) as error:
            cause = getattr(error, "status", None) or type(error).__name__
            raise UserError(f"{url} lists no model ({cause}); a key goes in LPP_API_KEY") from None
        began, tasks = time.monotonic(), []
        for id, (body, offset) in enumerate(zip(bodies, times, strict=True)):
            await asyncio.sleep(began + offset - time.monotonic())
            call = Call(id, CHAT, b"", {"model": model} | body, lambda _: None)
            tasks.append(asyncio.create_task(_send(session, url, call)))
        return await asyncio.gather(*tasks)


async def _send(session: aiohttp.ClientSession, url: str, call: Call) -> tuple[Call, float]:
    tally, events = Tally(call), Events()
    try:
        async with session.post(url + CHAT, json=call.body, allow_redirects=False) as answer:
            if answer.status == 200 and not call.streamed:
                tally.document(await answer.read())
            elif answer.status == 200:
                async for data in answer.content.iter_any():
                    call.first_token = call.first_token or time.monotonic()
                    for event in events.add(data):
                        tally.event(event)
    except UNREACHABLE:
        call.finish_reason = "error"
    if not tally.has_reason:
        call.finish_reason = "error"
    return call, time.monotonic()
