"""Serves lpp's own engine."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any

from aiohttp import web

from lpp.data.records import text_of
from lpp.data.shapes import chat_request
from lpp.engine import Delta
from lpp.errors import UserError
from lpp.llm import LLM, Item, as_raw
from lpp.outputs import Output
from lpp.scheduling import Request, SamplingParams
from lpp.serving.call import Call
from lpp.serving.protocol import CHAT, COMPLETIONS, DONE, ApiError, Reply
from lpp.serving.request_settings import own_settings
from lpp.serving.service import Patience, Service, Stream

log = logging.getLogger(__name__)

_DEFAULTS = SamplingParams(temperature=1.0, max_tokens=1 << 30)  # OpenAI's
_MOST_PROMPTS = 256  # in one request
_TOKEN_CHARACTERS = 64  # no real text has more to a token, so longer text need not be tokenized

Inbox = asyncio.Queue[list[Delta] | Exception]


class Local(Service):
    routes = (CHAT, COMPLETIONS)

    def __init__(self, llm: LLM, name: str, patience: Patience) -> None:
        super().__init__(patience)
        self._llm, self._name, self._created = llm, name, int(time.time())
        self._inboxes: dict[int, Inbox] = {}  # by request id
        self._tokenizing = ThreadPoolExecutor(1)

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    async def close(self) -> None:
        self._llm.close()

    @property
    def ready(self) -> bool:
        return bool(getattr(self._llm.server, "actors", True))  # replicas may all have died

    async def models(self, http: web.Request) -> dict[str, Any]:
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "lpp"}
        return {"object": "list", "data": [model | {"max_model_len": self._llm.capacity.longest}]}

    async def generate(self, http: web.Request, call: Call) -> web.StreamResponse:
        if call.body.get("model") not in (None, self._name, PurePath(self._name).name):
            raise ApiError(404, "model_not_found", f"the only model here is {self._name}")
        # As many as a step holds are about to start, and so are not waiting for a place.
        if self.waiting >= self.patience.queue + max(
            0, self._llm.capacity.limits.rows - self.running
        ):
            raise self.queue_is_full()
        stream, inbox, requests = Stream(http), Inbox(), list[Request]()
        self.waiting += 1
        try:
            requests = await asyncio.wrap_future(self._tokenizing.submit(self._requests, call))
            for request in requests:
                self._inboxes[request.id] = inbox
                self._llm.core.add(request, None, self._listen)
            return await self._answer(call, requests, inbox, stream)
        except ApiError as error:
            return await stream.fail(error, call)
        finally:
            if call.dispatched is None:
                self.waiting -= 1
            else:
                self.running -= 1
            for request in requests:
                self._llm.core.abort(request.id)
                self._inboxes.pop(request.id, None)
            if len(requests) == 1:
                call.prompt_tokens, call.length = requests[0].prompt_len, requests[0].generated
                call.forecast = requests[0].forecast

    def _requests(self, call: Call) -> list[Request]:
        try:
            if call.route == CHAT:
                chat, given, _ = chat_request(call.body)
                prompts, prepare = [chat], {}
            else:
                given = {key: value for key, value in call.body.items() if value is not None}
                prompts, prepare = _prompts(given.pop("prompt", None)), {"prepare": as_raw}
            if not isinstance(given.get("stream", False), bool):
                raise UserError("stream must be true or false")
            own = own_settings(given, _DEFAULTS, is_request=True)
        except UserError as error:
            raise ApiError(400, "invalid_request", str(error)) from None
        longest = self._llm.capacity.longest
        if len(text_of(call.chat)) > _TOKEN_CHARACTERS * longest * len(prompts):
            raise ApiError(400, "context_length_exceeded", f"the prompt has over {longest} tokens")
        requests = [
            self._llm.request(Item(i, p, own.params, own.template_args, **prepare))
            for i, p in enumerate(prompts)
        ]
        for request in requests:
            request.forecast, request.streamed = call.forecast, call.streamed
            if error_text := request.error or self._llm.capacity.fit(request):
                code = (
                    "context_length_exceeded"
                    if request.prompt_len >= longest
                    else "invalid_request"
                )
                raise ApiError(400, code, error_text)
        return requests

    async def _answer(
        self, call: Call, requests: list[Request], inbox: Inbox, stream: Stream
    ) -> web.StreamResponse:
        reply = Reply(call.route == CHAT, secrets.token_hex(12), self._name, int(time.time()))
        places = {request.id: i for i, request in enumerate(requests)}
        outputs, begun = dict[int, Output](), set[int]()
        while len(outputs) < len(requests):
            events = []
            for delta in await self._news(call, inbox):
                i = places[delta.id]
                if delta.finish_reason:
                    outputs[i] = Output.of(requests[i], i)
                    if error := outputs[i].error:
                        raise ApiError(500, "engine_error", error)
                if call.streamed and (delta.text or delta.finish_reason or i not in begun):
                    events.append(reply.chunk(i, delta.text, delta.finish_reason, i not in begun))
                    begun.add(i)
            if events:
                await stream.send(b"".join(events))
        ordered = [outputs[i] for i in range(len(requests))]
        call.finish_reason = ordered[0].finish_reason
        if not call.streamed:
            return web.json_response(reply.whole(ordered))
        await stream.send(reply.usage_chunk(ordered) * call.wants_usage + DONE)
        return stream.response

    async def _news(self, call: Call, inbox: Inbox) -> list[Delta]:
        if call.dispatched is None:
            try:
                async with asyncio.timeout(self.patience.wait_s):
                    news = await inbox.get()
            except TimeoutError:
                raise self.waited_too_long() from None
            call.dispatch()
            call.first_token = call.dispatched
            self.waiting, self.running = self.waiting - 1, self.running + 1
        else:
            news = await inbox.get()
        if isinstance(news, Exception):
            cause = news if isinstance(news, UserError) else type(news).__name__
            raise ApiError(500, "engine_error", f"the engine failed: {cause}")
        return news

    def _listen(self, news: list[Delta] | Exception) -> None:
        """On the engine's thread. The event loop is woken once for a whole step."""
        self._loop.call_soon_threadsafe(self._distribute, news)

    def _distribute(self, news: list[Delta] | Exception) -> None:
        if isinstance(news, Exception):
            log.error("The engine failed, with %s", type(news).__name__)
            for each in set(self._inboxes.values()):
                each.put_nowait(news)
            return
        for delta in news:
            if inbox := self._inboxes.get(delta.id):
                inbox.put_nowait([delta])


def _prompts(given: Any) -> list[Any]:
    """Text, token ids, or a list of either."""
    if not isinstance(given, str | list):
        raise UserError("prompt must be text, token ids, or a list of either")
    prompts = (
        given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    )
    if len(prompts) > _MOST_PROMPTS:
        raise UserError(f"a request may have at most {_MOST_PROMPTS} prompts")
    return prompts
