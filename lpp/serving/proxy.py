"""Passes requests on to the user's servers, each when its turn comes."""

import asyncio
import json
import re
import socket
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from lpp.scheduling import Request
from lpp.serving.call import Call
from lpp.serving.events import Events, Tally, joined
from lpp.serving.fleet import Fleet, all_down
from lpp.serving.protocol import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ApiError
from lpp.serving.service import Patience, Service, Stream
from lpp.serving.upstream import UNREACHABLE

# Inference that is not queued. Anything else could administer a server, and is refused.
_PASSED = re.compile(
    r"POST /v1/(embeddings|rerank|reranking|score|classify|pooling|moderations|tokenize|detokenize"
    r"|messages/count_tokens|responses/input_tokens|audio/(speech|transcriptions|translations)"
    r"|images/(generations|edits))"
    r"|(GET|DELETE|POST) /v1/responses/(?P<response>[\w-]+)(/cancel|/input_items)?",
    re.ASCII,
)
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r]+\r\n){0,4}\r\n([^\r]*)')
_OF_ONE_HOP = frozenset({
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "te", "trailer",
    "transfer-encoding", "upgrade", "host", "expect", "content-length", "content-encoding",
    "accept-encoding", "date",
})  # fmt: skip
_KEYS = ("Authorization", "X-Api-Key")
# With these, llama-server's stream holds other things than its whole answer does.
_NOT_JOINED = ("logprobs", "top_logprobs", "n_probs", "verbose", "return_progress", "echo")
_KEPT_OPEN_S = 3  # vLLM and llama-server close an idle connection after 5
_REMEMBERED = 10_000  # stored responses, each of which only one server has


class _Lost(Exception):
    """The server went away before the client was sent anything."""


class Proxy(Service):
    routes = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)

    def __init__(self, fleet: Fleet, patience: Patience, pass_keys: bool) -> None:
        """`pass_keys`: lpp has no key of its own, so a client's is meant for the servers."""
        super().__init__(patience)
        self._fleet, self._pass_keys, self._turn = fleet, pass_keys, 0
        self._homes = OrderedDict[str, int]()

    async def start(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_KEPT_OPEN_S, socket_factory=_socket
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=5),  # a long answer is silent until it ends
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept-Encoding", "User-Agent"),
        )
        await self._fleet.start(self._session)

    async def close(self) -> None:
        self._fleet.close()
        await self._session.close()

    @property
    def ready(self) -> bool:
        return any(upstream.healthy for upstream in self._fleet.upstreams)

    @property
    def waiting(self) -> int:  # type: ignore[override]
        return self._fleet.waiting

    @property
    def running(self) -> int:  # type: ignore[override]
        return len(self._fleet.dispatcher.router.flights)

    def by_upstream(self) -> dict[str, list[float]]:
        dispatcher = self._fleet.dispatcher
        up = [float(bool(upstream.healthy)) for upstream in self._fleet.upstreams]
        return {"up": up, "slots": dispatcher.slots, "running": [*dispatcher.router.outstanding]}

    async def generate(self, http: web.Request, call: Call) -> web.StreamResponse:
        fleet = self._fleet
        among = self._home(call.body.get("previous_response_id")) or fleet.serving(
            call.body.get("model")
        )
        if self.waiting >= self.patience.queue and not fleet.dispatcher.free(among):
            raise self.queue_is_full()
        request = fleet.request(call)
        for again in (False, True):
            try:
                async with asyncio.timeout(self.patience.wait_s):
                    call.upstream = await fleet.acquire(request, among, again)
            except TimeoutError:
                raise self.waited_too_long() from None
            call.dispatch()
            try:
                return await self._relay(http, call, request, call.upstream)
            except _Lost:
                fleet.suspect(call.upstream)
                call.length, call.finish_reason = 0, "abort"
                among = fleet.usable(tuple(i for i in among if i != call.upstream)) or among
            finally:
                fleet.release(request, call.length)
        raise ApiError(502, "upstream_failed", "the server dropped this request twice")

    async def _relay(
        self, http: web.Request, call: Call, request: Request, i: int
    ) -> web.StreamResponse:
        body, is_llama_cpp = call.body, self._fleet.upstreams[i].is_llama_cpp
        classic = call.route in (CHAT, COMPLETIONS)
        # llama-server goes on with an unstreamed answer after its client has left.
        rejoin = classic and is_llama_cpp and _can_be_joined(body)
        # Its streams give their length unasked.
        options = body.get("stream_options") or {}
        hide_usage = (
            classic
            and call.streamed
            and not (is_llama_cpp or call.wants_usage)
            and isinstance(options, dict)
        )
        raw = call.raw
        if rejoin or hide_usage:
            options = {**(options if hide_usage else {}), "include_usage": True}
            raw = json.dumps(body | {"stream": True, "stream_options": options}).encode()
        tally = Tally(call, hide_usage)
        if not (streaming := rejoin or call.streamed):  # then nothing shows before its end
            self._fleet.dispatcher.started(request, time.monotonic())
        try:
            async with await self._send(http, i, raw) as answer:
                if streaming:
                    self._fleet.dispatcher.started(request, time.monotonic())
                if answer.status != 200 or answer.content_type != "text/event-stream":
                    tally.document(whole := await answer.read())
                    tally.end()
                    if answer.status != 200:
                        call.finish_reason = "error"
                    return _whole(answer, whole)
                if rejoin:
                    return await self._rejoined(answer, tally)
                return await self._streamed(
                    Stream(http, _passed(answer.headers)), answer, tally, call
                )
        except UNREACHABLE:
            raise _Lost from None
        finally:
            if tally.response_id and isinstance(tally.response_id, str):
                self._homes[tally.response_id] = i
                if len(self._homes) > _REMEMBERED:
                    self._homes.popitem(last=False)

    async def _streamed(
        self, stream: Stream, answer: aiohttp.ClientResponse, tally: Tally, call: Call
    ) -> web.StreamResponse:
        events, stalled, silence_s = Events(), False, None
        while True:
            try:
                # Before its first token, a server may be queueing or reading a long prompt.
                async with asyncio.timeout(self.patience.stall_s if call.length else silence_s):
                    data = await answer.content.readany()
            except UNREACHABLE as error:
                stalled = not isinstance(error, aiohttp.ClientError)
                break
            whole = events.add(data) if data else [bytes(events.rest)] * (b"[DONE]" in events.rest)
            if passed := b"".join(map(tally.event, whole)):
                call.first_token = call.first_token or time.monotonic()
                silence_s = self.patience.stall_s + self.patience.wait_s
                try:
                    await stream.send(passed)
                except ConnectionError:  # the client's, which must not be taken for the server's
                    return stream.response
            if not data:
                tally.ended |= tally.has_reason  # some servers send nothing after the last chunk
                break
        if not stream.response.prepared:
            raise _Lost
        if tally.ended:
            return stream.response
        if not stalled and call.upstream is not None:
            self._fleet.suspect(call.upstream)
        cause = "fell silent" if stalled else "broke off"
        error_event = ApiError(502, "upstream_failed", f"the server {cause} in this answer")
        with suppress(ConnectionError):
            await stream.fail(error_event, call)
        return stream.response

    async def _rejoined(self, answer: aiohttp.ClientResponse, tally: Tally) -> web.Response:
        events, chunks = Events(), []
        async for data in answer.content.iter_any():
            for event in events.add(data):
                tally.event(event)
                chunks += [tally.chunk] if tally.chunk else []
        if not (tally.ended and chunks):
            raise _Lost
        headers = _passed(answer.headers)
        del headers["Content-Type"]
        if error := chunks[-1].get("error"):
            code = error.get("code") if isinstance(error, dict) else None
            status = code if isinstance(code, int) and 400 <= code < 600 else 500
            return web.json_response(chunks[-1], status=status, headers=headers)
        return web.json_response(joined(chunks), headers=headers)

    async def models(self, http: web.Request) -> dict[str, Any]:
        """Each server's own entries, whole. A model that several have is listed once."""

        async def listed(i: int) -> Any:
            with suppress(*UNREACHABLE, ValueError):
                async with (
                    asyncio.timeout(10),
                    await self._send(http, i, None, "/v1/models") as answer,
                ):
                    if answer.status != 200:
                        return answer.status
                    # A client's key may show what lpp's own checks are refused.
                    fleet.upstreams[i].note_models(own := await answer.json(content_type=None))
                    return own

        fleet, merged = self._fleet, dict[str, Any]()
        answers = await asyncio.gather(*map(listed, fleet.usable(fleet.serving(None))))
        for answer in (each for each in answers if isinstance(each, dict)):
            for key, value in answer.items():
                known = merged.setdefault(key, value)
                if known is not value and isinstance(known, list) and isinstance(value, list):
                    known += [model for model in value if _name(model) not in map(_name, known)]
        if merged:
            return merged
        if 401 in answers or 403 in answers:
            raise ApiError(401, "invalid_api_key", "the servers refuse this key")
        raise ApiError(503, "upstream_down", "no server lists its models", retry_after_s=1)

    async def other(self, http: web.Request, raw: bytes) -> web.StreamResponse:
        if not (route := _PASSED.fullmatch(f"{http.method} {http.path}")):
            return await super().other(http, raw)
        model, self._turn = None, self._turn + 1
        if field := _FORM_MODEL.search(raw):
            model = field[1].decode(errors="replace")
        with suppress(ValueError, AttributeError, RecursionError):
            model = json.loads(raw).get("model")
        among = self._fleet.usable(self._home(route["response"]) or self._fleet.serving(model))
        for turn in range(self._turn, self._turn + min(2, len(among))):
            try:
                async with await self._send(http, i := among[turn % len(among)], raw) as answer:
                    if answer.content_length is not None or answer.status != 200:
                        return _whole(answer, await answer.read())
                    return await _copied(answer, http)
            except UNREACHABLE:
                self._fleet.suspect(i)
        raise all_down()

    async def _send(
        self, http: web.Request, i: int, body: bytes | None, path: str | None = None
    ) -> aiohttp.ClientResponse:
        """The path is one of our own routes, so a request has no say in the host."""
        upstream, headers = self._fleet.upstreams[i], _passed(http.headers)
        if upstream.auth or not self._pass_keys:
            for name in _KEYS:
                headers.popall(name, None)
        headers.update(upstream.auth)
        query = f"?{query}" if (query := http.rel_url.raw_query_string) else ""
        url = URL(f"{upstream.url}{path or http.path}{query}", encoded=True)
        return await self._session.request(
            http.method, url, data=body or None, headers=headers, allow_redirects=False
        )

    def _home(self, response_id: object) -> tuple[int, ...]:
        known = isinstance(response_id, str) and response_id in self._homes
        return (self._homes[str(response_id)],) if known else ()


def _whole(answer: aiohttp.ClientResponse, body: bytes) -> web.Response:
    if 300 <= answer.status < 400:
        raise ApiError(502, "upstream_failed", "the server redirects, and lpp follows no redirect")
    return web.Response(body=body, status=answer.status, headers=_passed(answer.headers))


async def _copied(answer: aiohttp.ClientResponse, http: web.Request) -> web.StreamResponse:
    """At the client's pace, since it holds no slot."""
    response = web.StreamResponse(headers=_passed(answer.headers))
    try:
        await response.prepare(http)
        async for data in answer.content.iter_any():
            await response.write(data)
    except UNREACHABLE:
        if http.transport:
            http.transport.abort()  # so that the client sees it cut short
    return response


def _passed(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """A server's permission for web pages is not lpp's to give."""
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if (lower := name.lower()) not in _OF_ONE_HOP and not lower.startswith("access-control-")
    )


def _can_be_joined(body: dict[str, Any]) -> bool:
    one = body.get("n") in (None, 1) and body.get("n_cmpl") in (None, 1)
    one = one and isinstance(body.get("prompt", ""), str) and body.get("stream") in (None, False)
    return one and all(body.get(key) is None or body[key] is False for key in _NOT_JOINED)


def _name(model: Any) -> Any:
    return model.get("id") or model.get("name") if isinstance(model, dict) else model


def _socket(address: Any) -> socket.socket:
    """Keep-alive probes tell a machine that has gone from a server that is only silent."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, option):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return made
