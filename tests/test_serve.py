"""`lpp serve --model`, through the `openai` package."""

import asyncio

import openai
import pytest
from serving import chat, on_loop, serving, until

from lpp import LLM, SamplingParams

ENDLESS = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture
def options(tiny_llama):
    return ["--model", tiny_llama, "--dtype", "float32", "--kv-tokens", 4096]


def api(client):
    return openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0)


@on_loop
async def test_streamed_and_whole_answers_are_those_of_generate(options, tiny_llama, truth):
    llm = LLM(tiny_llama, dtype="float32", kv_tokens=4096)
    text = truth("Hi", 40)[0]
    stop = next(text[i : i + 2] for i in range(3, 40) if text[i : i + 2].isascii())
    async with serving(*options) as client, api(client) as own:
        (model,) = [model.id async for model in own.models.list()]
        for given, params in (
            ({"temperature": 0, "stop": None}, {}),
            ({"temperature": 0, "stop": stop}, {"stop": stop}),  # it spans two tokens
            ({"seed": 5}, {"temperature": 1, "seed": 5}),
        ):
            for is_chat in (True, False):
                (expected,) = (llm.generate if is_chat else llm.complete)(
                    "Hi", SamplingParams(max_tokens=40, **params)
                )
                create = (own.chat.completions if is_chat else own.completions).create
                asked = {"model": model, **given}
                asked |= (
                    chat(max_completion_tokens=40)
                    if is_chat
                    else {"prompt": "Hi", "max_tokens": 40}
                )
                whole = await create(**asked)
                *chunks, last = [
                    c
                    async for c in await create(
                        **asked, stream=True, stream_options={"include_usage": True}
                    )
                ]
                choice, parts = whole.choices[0], [c.choices[0] for c in chunks]
                assert (choice.message.content if is_chat else choice.text) == expected.text
                assert (
                    "".join(p.delta.content if is_chat else p.text for p in parts) == expected.text
                )
                assert choice.finish_reason == parts[-1].finish_reason == expected.finish_reason
                assert (
                    whole.usage.completion_tokens
                    == last.usage.completion_tokens
                    == len(expected.token_ids)
                )
        _, events = await client.post(chat(stream=True, max_tokens=2))
        assert events.pop() == "[DONE]" and all(e["choices"] and "usage" not in e for e in events)


@on_loop
async def test_defaults_parts_several_prompts_and_refusals(options, tiny_llama, truth):
    async with serving(*options) as client, api(client) as own:
        parts = [{"type": "text", "text": text} for text in "ab"]
        _, answer = await client.post(chat(parts, temperature=0, max_tokens=12))
        assert answer["choices"][0]["message"]["content"] == truth("a\nb")[0]
        _, answer = await client.post(chat("x" * 400, ignore_eos=True))
        assert answer["usage"]["total_tokens"] == 1024  # no limit but the context
        _, answer = await client.post({"prompt": ["a", [5, 6]], "max_tokens": 2}, "/v1/completions")
        assert [choice["index"] for choice in answer["choices"]] == [0, 1]
        for body, error, cause in (
            (chat(model="other"), openai.NotFoundError, "the only model"),
            (chat(verbosity="low"), openai.BadRequestError, "verbosity"),
            (chat(temperature=-1, stream=True), openai.BadRequestError, "temperature"),
            (chat("x" * 2000), openai.BadRequestError, "context holds 1024"),
            (chat("x" * 10**6), openai.BadRequestError, "over 1024 tokens"),
            ({"messages": []}, openai.BadRequestError, "empty"),
        ):
            with pytest.raises(error, match=cause):
                await own.chat.completions.create(**{"model": tiny_llama} | body)
        assert (await client.post(chat(), "/v1/lengths"))[1].keys() == {"median", "mean", "p90"}


@on_loop
async def test_clients_that_leave_or_wait_too_long_stop_their_generation(options):
    async with serving(*options, "--max-rows", 1, "--max-queue", 1, "--order", "arrival") as client:
        core = client.service._llm.core
        for stream in (False, True):
            steps = core._core.work.steps
            running = client.begin(chat(stream=stream, **ENDLESS))
            await until(lambda: client.service.running)
            with core.paused():  # the event loop goes on meanwhile
                waiting = client.begin(chat(**ENDLESS))
                await until(lambda: client.service.waiting)
                assert (await client.post(chat()))[1]["error"]["code"] == "queue_full"
                running.cancel(), waiting.cancel()
                await until(lambda: not client.service.running + client.service.waiting)
            await until(lambda: not len(core._core))
            assert core._core.work.steps - steps < 900
        assert core._core.pool.free == core._core.pool.capacity


@on_loop
async def test_a_fault_in_the_engine_is_an_error_and_it_goes_on(options, monkeypatch):
    async with serving(*options) as client:
        streaming = client.begin(chat(stream=True, **ENDLESS))
        await until(lambda: client.service.running)
        with monkeypatch.context() as patch:
            patch.setattr("lpp.engine.full_sampler.sample", lambda *_: 1 / 0)
            assert (await streaming)[1][-1]["error"]["code"] == "engine_error"
        answers = await asyncio.gather(*(client.post(chat(max_tokens=3)) for _ in range(3)))
        assert [status for status, _ in answers] == [200] * 3
