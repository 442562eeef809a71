"""Serves lpp's own engine."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from aiohttp import web

from lpp.data.chats import as_prompt
from lpp.data.records import text_of
from lpp.data.shapes import chat_request
from lpp.engine import Delta
from lpp.errors import UserError
from lpp.items import Item, as_raw
from lpp.llm import LLM
from lpp.outputs import Group, Output, Sample
from lpp.scheduling import Request, SamplingParams
from lpp.serving.call import Call
from lpp.serving.protocol import CHAT, COMPLETIONS, DONE, ApiError
from lpp.serving.replies import Reply
from lpp.serving.request_settings import own_settings
from lpp.serving.service import Patience, Service, Stream

log = logging.getLogger(__name__)

_DEFAULTS = SamplingParams(temperature=1.0, max_tokens=1 << 30)  # OpenAI's
_MOST_ANSWERS = 256  # to one request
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
            groups = await asyncio.wrap_future(self._tokenizing.submit(self._groups, call))
            requests = [request for group in groups for request in group.requests]
            for request in requests:
                self._inboxes[request.id] = inbox
                self._llm.core.add(request, None, self._listen)
            return await self._answer(call, groups, inbox, stream)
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

    def _groups(self, call: Call) -> list[Group]:
        is_chat = call.route == CHAT
        try:
            if is_chat:
                chat, given, _ = chat_request(call.body)
                prompts = [chat]
            else:
                given = {key: value for key, value in call.body.items() if value is not None}
                prompts, given = _prompts(given.pop("prompt", None)), _with_echo(given)
            if not isinstance(given.get("stream", False), bool):
                raise UserError("stream must be true or false")
            own = own_settings(given, _DEFAULTS, is_request=True, is_chat=is_chat)
            if call.streamed and (call.body.get("echo") or "prompt_logprobs" in given):
                raise UserError("echo and prompt_logprobs cannot be streamed")
            if len(prompts) * own.params.n > _MOST_ANSWERS:
                raise UserError(f"a request may ask for at most {_MOST_ANSWERS} answers")
        except UserError as error:
            raise ApiError(400, "invalid_request", str(error)) from None
        longest, prepare = self._llm.capacity.longest, as_prompt if is_chat else as_raw
        if len(text_of(call.chat)) > _TOKEN_CHARACTERS * longest * len(prompts):
            raise ApiError(400, "context_length_exceeded", f"the prompt has over {longest} tokens")
        groups = [
            self._llm.group(Item(i, p, own.params, own.template_args, None, prepare, own.tools))
            for i, p in enumerate(prompts)
        ]
        for request in (request for group in groups for request in group.requests):
            request.forecast, request.streamed = call.forecast, call.streamed
            if fault := request.error or self._llm.capacity.fit(request):
                long = request.prompt_len >= longest
                raise ApiError(400, "context_length_exceeded" if long else "invalid_request", fault)
        return groups

    async def _answer(
        self, call: Call, groups: list[Group], inbox: Inbox, stream: Stream
    ) -> web.StreamResponse:
        members = [(group, request) for group in groups for request in group.requests]
        places = {request.id: i for i, (_, request) in enumerate(members)}
        readers = [group.reader(request) for group, request in members if call.streamed]
        reply = Reply(
            call.route == CHAT, secrets.token_hex(12), self._name, int(time.time()),
            self._llm.engine.tokenizer, members[0][1].params.logprobs, bool(call.body.get("echo")),
        )  # fmt: skip
        unfinished = len(members)
        while unfinished:
            events = b""
            for delta in await self._news(call, inbox):
                i, reason, tokens = places[delta.id], delta.finish_reason, delta.token_ids
                unfinished -= reason is not None
                if reason == "error":
                    raise ApiError(500, "engine_error", members[i][1].error or "")
                if call.streamed:
                    new = readers[i].read(tokens, delta.text, finished=reason is not None)
                    events += reply.chunk(i, new, tokens, delta.logprobs, reason)
            if events:
                await stream.send(events)
        call.finish_reason = members[0][1].finish_reason or "stop"
        outputs = [group.output() for group in groups]
        if call.body.get("max_tokens") == 0:
            outputs = list(map(_prompt_alone, outputs))
        if not call.streamed:
            return web.json_response(reply.whole(outputs))
        await stream.send(reply.usage_chunk(outputs) * call.wants_usage + DONE)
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
    return given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]


def _with_echo(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that `echo` comes to. With it, a request may ask for no new token."""
    if not isinstance(echo := given.pop("echo", False), bool):
        raise UserError("echo must be true or false")
    if echo and "prompt_logprobs" in given:
        raise UserError("with echo, logprobs scores the prompt too, so leave out prompt_logprobs")
    if echo and given.get("logprobs", False) is not False:
        given["prompt_logprobs"] = given["logprobs"]
    return given | {"max_tokens": 1} if echo and given.get("max_tokens") == 0 else given


def _prompt_alone(output: Output) -> Output:
    return replace(
        output, outputs=[Sample(each.index, "", [], "length") for each in output.outputs]
    )
