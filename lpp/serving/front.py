"""The HTTP front end: who may call, what a body may be, and the routes."""

import asyncio
import hmac
import ipaddress
import json
import logging
import time
import traceback
from contextlib import suppress
from itertools import count
from typing import Any, NoReturn

import numpy as np
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lpp.data.json_text import deeper_than
from lpp.data.text_files import MAX_DEPTH
from lpp.serving.call import Call, limit_of
from lpp.serving.lengths import Lengths
from lpp.serving.metrics import Metrics
from lpp.serving.protocol import ApiError
from lpp.serving.service import Service
from lpp.serving.traffic_log import TrafficLog

log = logging.getLogger(__name__)

MAX_BODY = 32 << 20
MAX_HELD = 1 << 30  # bytes of bodies, in all the requests that wait or run
_BODY_S = 60  # to send it in
_MODELS, _LENGTHS = "/v1/models", "/v1/lengths"


class Front:
    def __init__(
        self, service: Service, lengths: Lengths, key: str | None, on_loopback: bool,
        traffic: TrafficLog | None = None,
    ) -> None:  # fmt: skip
        self.service, self.lengths, self._traffic = service, lengths, traffic
        self._key, self._on_loopback = key and key.encode(), on_loopback
        self._metrics, self._ids = Metrics(service, lengths), count()
        self._open, self._held, self._draining, self._idle = 0, 0, False, asyncio.Event()

    async def handle(self, http: web.Request) -> web.StreamResponse:
        self._open += 1
        try:
            return await self._route(http)
        except ApiError as error:
            refusal = error
        except ConnectionError:  # the client has left
            return web.Response(status=499)
        except Exception as error:  # its message may quote a prompt, so only its place is logged
            place = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, place)
            refusal = ApiError(500, "internal_error", "lpp failed on this request")
        finally:
            self._open -= 1
            if self._draining and not self._open:
                self._idle.set()
        self._metrics.refused(refusal.code)
        headers = {"Retry-After": str(refusal.retry_after_s)} if refusal.retry_after_s else None
        return web.json_response(refusal.body, status=refusal.status, headers=headers)

    async def drain(self) -> None:
        """Refuse new requests, and wait for those that were accepted."""
        self._draining = True
        if self._open:
            await self._idle.wait()

    async def close(self) -> None:
        self.lengths.close()
        if self._traffic:
            self._traffic.close()
        await self.service.close()

    async def _route(self, http: web.Request) -> web.StreamResponse:
        method, path = http.method, http.path
        if not self._key:
            self._refuse_browsers(http)
        if self._draining:
            raise ApiError(503, "shutting_down", "the server is shutting down", retry_after_s=1)
        if path == "/health" and method in ("GET", "HEAD"):
            if not self.service.ready:
                raise ApiError(503, "upstream_down", "no server is up", retry_after_s=1)
            return web.json_response({"status": "ok"})
        if path == "/metrics" and method == "GET":
            return web.Response(
                body=self._metrics.text(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            )
        self._check_key(http)
        if method == "GET" and (path == _MODELS or path.startswith(f"{_MODELS}/")):
            return web.json_response(await self._models(http, path[len(_MODELS) + 1 :]))
        raw = await _read(http)
        if path not in (*self.service.routes, _LENGTHS):
            return await self.service.other(http, raw)
        if method != "POST":
            raise ApiError(405, "method_not_allowed", f"{path} takes POST")
        call = Call(next(self._ids), path, raw, _parsed(raw), self.lengths.began)
        return await (self._estimate(call) if path == _LENGTHS else self._generate(http, call))

    async def _generate(self, http: web.Request, call: Call) -> web.StreamResponse:
        self._held += len(call.raw)
        try:
            if self._held > MAX_HELD:
                raise ApiError(429, "queue_full", "the requests here fill lpp's memory", 1)
            call.forecast = await self.lengths.forecast(call)
            return await self.service.generate(http, call)
        except ApiError:
            call.finish_reason = "error"
            raise
        finally:
            self._held -= len(call.raw)
            # After the answer has gone out, so that the client does not wait for it.
            asyncio.get_running_loop().call_soon(self._record, call, time.monotonic())

    def _record(self, call: Call, now: float) -> None:
        self.lengths.ended(call)
        self._metrics.ended(call, now)
        if self._traffic:
            self._traffic.write(call, now)

    async def _estimate(self, call: Call) -> web.Response:
        if not any(message["content"] for message in call.chat):
            raise ApiError(400, "invalid_request", "the body needs messages or a prompt")
        forecast, limit = await self.lengths.forecast(call, queued=False), limit_of(call.body)
        assert forecast
        lengths = np.append(0, np.geomspace(1, limit, 200))
        mean = float(np.trapezoid(survival := forecast.survival(lengths), lengths))
        median, high = np.interp([0.5, 0.9], 1 - survival, lengths).tolist()
        return web.json_response(
            {"median": round(median), "mean": max(1, round(mean)), "p90": round(high)}
        )

    async def _models(self, http: web.Request, name: str) -> Any:
        listed = await self.service.models(http)
        if not name:
            return listed
        if found := [model for model in listed.get("data", ()) if model.get("id") == name]:
            return found[0]
        raise ApiError(404, "model_not_found", "there is no such model")

    def _check_key(self, http: web.Request) -> None:
        scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else http.headers.get("X-Api-Key", "")
        if self._key and not hmac.compare_digest(given.encode(errors="replace"), self._key):
            raise ApiError(401, "invalid_api_key", "the API key is missing or wrong")

    def _refuse_browsers(self, http: web.Request) -> None:
        """A page's requests name its origin. One that rebinds a name to this machine sends that."""
        from_page = "Origin" in http.headers or http.headers.get("Sec-Fetch-Site", "none") != "none"
        host = http.headers.get("Host", "localhost")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if from_page or (self._on_loopback and not is_loopback(name)):
            message = "with no --api-key, lpp answers no web page, and only at its own address"
            raise ApiError(403, "forbidden_origin", message)


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "localhost"):
        return True
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


async def _read(http: web.Request) -> bytes:
    too_large = ApiError(413, "body_too_large", f"a body may have at most {MAX_BODY >> 20} MiB")
    if (http.content_length or 0) > MAX_BODY:
        raise too_large
    if http.headers.get("Expect", "").lower() == "100-continue" and http.transport:
        http.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # curl waits a second for this
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_S):
            while data := await http.content.readany():
                body += data
                if len(body) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, "body_timeout", f"the body took over {_BODY_S} s to come") from None
    except web.RequestPayloadError:
        raise ApiError(400, "invalid_request", "the body cannot be decoded") from None
    return bytes(body)


def _parsed(raw: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, "body_too_deep", f"a body may be nested at most {MAX_DEPTH} deep")
    try:
        body = json.loads(raw, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "the body must be a JSON object")
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and deeper_than(body, MAX_DEPTH):
        raise too_deep
    return body


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")
