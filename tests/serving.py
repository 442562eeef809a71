"""Runs `lpp serve` and mock servers on a test's own event loop, on the loopback address."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import wraps

import aiohttp

from lpp.cli import _parser
from lpp.commands.serve import front_for
from lpp.serving.server import bound, listening

CHAT = "/v1/chat/completions"


def on_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 60))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


class Client:
    def __init__(self, front, url, session):
        self.front, self.url, self.session, self.service = front, url, session, front.service

    async def post(self, body, path=CHAT, **options):
        """The status, and the JSON or the list of events."""
        async with self.session.post(self.url + path, json=body, **options) as response:
            if response.content_type != "text/event-stream":
                return response.status, await response.json()
            lines = (await response.text()).splitlines()
            data = [line[6:] for line in lines if line.startswith("data: ")]
            return response.status, [
                each if each == "[DONE]" else json.loads(each) for each in data
            ]

    def begin(self, *arguments, **options):
        return asyncio.create_task(self.post(*arguments, **options))

    async def get(self, path, **options):
        async with self.session.get(self.url + path, **options) as response:
            return response.status, await response.text()


@asynccontextmanager
async def serving(*arguments):
    """Each argument is an option of `lpp serve`, or a mock server to put it in front of."""
    async with AsyncExitStack() as stack:
        options = []
        for argument in arguments:
            if hasattr(argument, "seen"):
                stack.push_async_callback((await argument.start()).stop)
                options += ["--upstream", argument.url]
            else:
                options.append(str(argument))
        front = front_for(_parser().parse_args(["serve", *options]))
        url = await stack.enter_async_context(listening(front, bound("127.0.0.1", 0)))
        yield Client(front, url, await stack.enter_async_context(aiohttp.ClientSession()))
