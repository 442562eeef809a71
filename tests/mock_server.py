"""An OpenAI-like server whose answers and faults a test or a benchmark chooses."""

import asyncio
import json
from contextlib import nullcontext

from aiohttp import web


def sse(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def chunk(text="", reason=None, **more):
    return sse(
        {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}], **more}
    )


class Mock:
    """An answer has `lengths[prompt]` tokens, or 3. `routes` replace its handlers, by path."""

    def __init__(self, slots=None, token_s=0.0, lengths=None, models=("m",), routes=None):
        self.slots = asyncio.Semaphore(slots) if slots else nullcontext()
        self.token_s, self.lengths, self.models = token_s, lengths or {}, models
        self.routes, self.port = routes or {}, 0
        self.seen, self.headers, self.record = [], [], True
        self.open = self.running = self.most_open = self.abandoned = 0
        self.gate = asyncio.Event()  # answers wait while it is closed
        self.gate.set()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        """As if it were killed."""
        for connection in self._runner.server.connections if self._runner.sites else ():
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()

    async def _handle(self, http):
        if self.record:
            self.headers.append((http.path, http.headers))
        if http.path in self.routes:
            return await self.routes[http.path](http)
        if http.path == "/v1/models":
            return web.json_response(
                {"object": "list", "data": [{"id": m, "max_model_len": 9} for m in self.models]}
            )
        if http.path == "/health":
            return web.Response()
        if http.method != "POST":
            return web.Response(status=404)
        body = json.loads(await http.content.read())
        self.seen += [body] * self.record
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            async with self.slots:
                self.running += 1
                try:
                    return await self._answer(http, body)
                finally:
                    self.running -= 1
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        finally:
            self.open -= 1

    async def _answer(self, http, body):
        prompt = str(body.get("messages", [{}])[-1].get("content"))
        wanted = self.lengths.get(prompt, 3)
        length = min(wanted, body.get("max_tokens") or wanted)
        reason = "length" if length < wanted or length == body.get("max_tokens") else "stop"
        usage = {"prompt_tokens": 1 + len(prompt) // 4, "completion_tokens": length}
        usage["total_tokens"] = usage["prompt_tokens"] + length
        if not body.get("stream"):
            await self.gate.wait()
            await asyncio.sleep(self.token_s * length)
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": "é" * length},
                "finish_reason": reason,
            }
            return web.json_response(
                {
                    "id": "x",
                    "object": "chat.completion",
                    "created": 1,
                    "model": "m",
                    "choices": [choice],
                    "usage": usage,
                }
            )
        response = await event_stream(http)
        asked = (body.get("stream_options") or {}).get("include_usage")
        more = {"usage": None} if asked else {}
        await response.write(chunk("é", **more))
        await self.gate.wait()
        await asyncio.sleep(self.token_s * length)
        await response.write(chunk("é" * (length - 1), **more) + chunk("", reason, **more))
        await response.write(
            sse({"choices": [], "usage": usage}) * bool(asked) + b"data: [DONE]\n\n"
        )
        return response


async def event_stream(http):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(http)
    return response


def fixed(data, **options):
    async def handler(_):
        return web.json_response(data, **options)

    return handler
