"""One of the user's servers: whether it is up, its models, and how much it can run at once."""

import asyncio
import json
import logging
import re
from contextlib import suppress
from math import inf
from typing import Any

import aiohttp
from yarl import URL

from lpp.errors import UserError

log = logging.getLogger(__name__)

# What aiohttp raises when a server cannot be reached, or goes away.
UNREACHABLE = (aiohttp.ClientError, TimeoutError)
# vLLM's, SGLang's and llama-server's gauge of the requests that wait.
_WAITING = re.compile(
    rb"^(?:vllm:num_requests_waiting|sglang[:_]num_queue_reqs|llamacpp:requests_deferred)"
    rb"(?:\{.*\})? +([\d.]+(?:[eE]\+?\d)?)",
    re.MULTILINE,
)
_PROBE = aiohttp.ClientTimeout(total=5, sock_connect=2)
_FAILURES = 3
_MOST_READ = 8 << 20


def address(given: str, option: str = "--upstream") -> str:
    """With or without `/v1`."""
    with suppress(ValueError):
        url = URL(given)
        extras = url.user or url.password or url.query_string or url.fragment
        if url.scheme in ("http", "https") and url.host and not extras:
            return str(url).rstrip("/").removesuffix("/v1")
    raise UserError(f"{option} must be like http://host:8000, with no password or query")


class Upstream:
    def __init__(self, url: str, slots: int | None, key: str | None) -> None:
        self.url, self._given = url, slots
        self.auth = {"Authorization": f"Bearer {key}"} if key else {}
        self.slots: float = slots or inf
        self.healthy: bool | None = None  # until it is first asked
        self.models: set[str] = set()
        self.is_llama_cpp = self.adapts = self._identified = False
        self._failures = 0  # of the latest checks, in a row
        self._waited = 0  # by its gauge, at the last reading

    async def check(self, session: aiohttp.ClientSession) -> None:
        """Any answer but a server error shows that it is up, even one that refuses our key."""
        try:
            self.note_models(_parsed(await self._get(session, "/v1/models")))
        except UNREACHABLE as error:
            # A busy server may be slow, or fail now and then. A dead one refuses to connect.
            slow = not isinstance(error, aiohttp.ClientError)
            refused = isinstance(error, aiohttp.ClientConnectorError)
            self._failures += _FAILURES if refused or not self.healthy else not slow
        else:
            self._failures = 0
        if self._failures >= _FAILURES:
            if self.healthy is not False:
                log.warning("%s is down; it will be used as soon as it answers", self.url)
            self.healthy = self._identified = False
            return
        if not self._identified:
            with suppress(*UNREACHABLE):
                await self._identify(session)
                self._identified = True
                log.info("%s is up; %s", self.url, self._described())
        self.healthy = True

    def note_models(self, listed: Any) -> None:
        with suppress(KeyError, TypeError):
            self.models = {str(model["id"]) for model in listed["data"]}

    async def adapt(self, session: aiohttp.ClientSession, given: int) -> None:
        """Keep about one request waiting there, so that its batch is full. It has `given` now."""
        with suppress(*UNREACHABLE):
            waiting = await self._gauge(session) or 0
            # One that is seen only once may just have been between two steps.
            lasting, self._waited = min(waiting, self._waited), waiting
            if lasting:
                self.slots = min(self.slots, max(1, given - lasting + 1))
            elif not waiting and given >= self.slots:
                self.slots += 1 + self.slots // 8

    async def _identify(self, session: aiohttp.ClientSession) -> None:
        counted = _total(_parsed(await self._get(session, "/props")), "total_slots")
        self.is_llama_cpp = bool(counted)
        if self._given:
            return
        if not counted:
            loads = _parsed(await self._get(session, "/v1/loads"))
            counted = _total(loads, "max_running_requests")
        self.slots = counted or inf
        self.adapts = not counted and await self._gauge(session) is not None

    def _described(self) -> str:
        if self.slots < inf:
            return f"it is given {self.slots} requests at once"
        if self.adapts:
            return "what it is given at once follows its gauge of waiting requests"
        key = "" if self.models else "; it lists no model, so it may need --upstream-key"
        return f"it does not say how much it can run, so --slots is needed for any gain{key}"

    async def _gauge(self, session: aiohttp.ClientSession) -> int | None:
        found = _WAITING.findall(await self._get(session, "/metrics"))
        return round(sum(map(float, found))) if found else None

    async def _get(self, session: aiohttp.ClientSession, path: str) -> bytes:
        """Empty if it has no such route, or refuses."""
        options: dict[str, Any] = {
            "headers": self.auth,
            "timeout": _PROBE,
            "allow_redirects": False,
        }
        async with session.get(self.url + path, **options) as response:
            if response.status in (500, 502, 503, 504):
                response.raise_for_status()
            try:
                body = await response.content.readexactly(_MOST_READ)
            except asyncio.IncompleteReadError as whole:
                body = whole.partial
            return body if response.status == 200 else b""


def _parsed(body: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(body)


def _total(value: Any, key: str) -> int:
    """The number under `key`, summed where there is one for each rank."""
    if isinstance(value, list):
        return sum(_total(item, key) for item in value)
    if not isinstance(value, dict):
        return 0
    if type(value.get(key)) is int:
        return max(0, value[key])
    return next(filter(None, (_total(item, key) for item in value.values())), 0)
