"""`lpp serve --upstream`, in front of mock servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import aiohttp
import pytest
from aiohttp import web
from mock_server import Mock, chunk, event_stream, fixed, sse
from serving import CHAT, chat, on_loop, serving, until

from lpp.serving import service
from lpp.serving.events import Events


def said(events):
    return "".join(c["delta"]["content"] for e in events if "choices" in e for c in e["choices"])


def answering(*pieces, then=None):
    """A handler that streams `pieces` one by one, and then awaits `then(http)`."""

    async def handler(http):
        response = await event_stream(http)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.01)
        if then:
            await then(http)
        return response

    return handler


async def cut_off(http):
    http.transport.abort()


@on_loop
async def test_a_client_gets_what_the_server_would_have_sent():
    image = {"type": "image_url", "image_url": {"url": "data:,x"}}
    odd = {"tools": [{"type": "function"}], "stop": None, "max_completion_tokens": 9, "x": [1.5]}
    async with serving(mock := Mock()) as client:
        for fields in (
            {},
            {"stream": True},
            {"stream": True, "stream_options": {"include_usage": True}},
        ):
            body = chat([{"type": "text", "text": "a"}, image], **odd, **fields)
            through = await client.post(body)
            assert mock.seen[-1] | {"stream_options": 0} == body | {"stream_options": 0}
            client.url, own = mock.url, client.url
            assert through == await client.post(body)
            client.url = own


@pytest.mark.parametrize(
    "last",
    [{"usage": {"completion_tokens": 7}}, {"choices": [], "usage": {"completion_tokens": 7}}],
)
@on_loop
async def test_a_split_character_and_a_bare_usage_chunk_do_no_harm(last, tmp_path):
    whole = (
        chunk("é")
        + chunk("", "stop", usage={"completion_tokens": 7})
        + sse(last)
        + b"data: [DONE]\n\n"
    )
    at = whole.index("é".encode()) + 1
    mock = Mock(routes={CHAT: answering(whole[:at], whole[at:])})
    async with serving(mock, "--log", tmp_path / "log.jsonl") as client:
        _, events = await client.post(chat(stream=True))
    assert said(events) == "é" and len(events) == 3 and events[1]["usage"]
    assert json.loads((tmp_path / "log.jsonl").read_text())["completion_tokens"] == 7


def test_events_are_the_same_however_a_stream_is_cut():
    whole = [b"data: a\n\n", b": ping\r\n\r\n", b"event: e\ndata: b\n\n"]
    for size in range(1, 40):
        events, data = Events(), b"".join(whole)
        assert [
            e for i in range(0, len(data), size) for e in events.add(data[i : i + size])
        ] == whole


@on_loop
async def test_routes_models_and_stored_responses():
    stored = {"id": "r1", "object": "response", "usage": {"output_tokens": 2}}
    a, b = (
        Mock(models=("a", "both")),
        Mock(
            models=("b", "both"),
            routes={"/v1/responses": fixed(stored), "/v1/responses/r1": fixed(stored)},
        ),
    )
    async with serving(a, b) as client:
        listed = json.loads((await client.get("/v1/models"))[1])["data"]
        assert listed == [{"id": name, "max_model_len": 9} for name in ("a", "both", "b")]
        for path in (CHAT, "/v1/completions", "/v1/messages", "/v1/embeddings"):
            assert (await client.post(chat(model="a"), path))[0] == 200
        assert (len(a.seen), len(b.seen)) == (4, 0)
        for body in ({"model": "b"}, *[{"model": "both", "previous_response_id": "r1"}] * 2):
            assert await client.post(body, "/v1/responses") == (200, stored)
        assert [(await client.get("/v1/responses/r1"))[0] for _ in range(2)] == [200, 200]
        for path in (
            "/v1/load_lora_adapter",
            "/slots/0",
            "/sleep",
            "/v1/responses/..%2F..%2Fsleep",
        ):
            assert (await client.post({}, path))[1]["error"]["code"] == "not_found"
        assert len(a.seen) == 4


@pytest.mark.parametrize(
    ("options", "routes", "most"),
    [
        (["--slots", 2], {"/props": fixed({"total_slots": 5})}, 2),
        ([], {"/v1/loads": fixed({"loads": [{"max_running_requests": 2}] * 2})}, 4),
        ([], {}, 8),
    ],
)
@on_loop
async def test_a_server_is_given_what_it_can_run(options, routes, most, caplog):
    caplog.set_level("INFO")
    async with serving(mock := Mock(routes=routes), *options) as client:
        mock.gate.clear()
        calls = [client.begin(chat(logprobs=True)) for _ in range(8)]
        await until(lambda: mock.open + client.service.waiting == 8)
        mock.gate.set()
        assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 8
    assert mock.most_open == most and ("--slots is needed" in caplog.text) == (most == 8)


@on_loop
async def test_the_limit_follows_a_servers_gauge():
    async def gauge(_):
        return web.Response(
            text=f'vllm:num_requests_waiting{{m="a b"}} {mock.open - mock.running}.0\n'
        )

    async with serving(mock := Mock(slots=3, routes={"/metrics": gauge})) as client:
        mock.gate.clear()
        calls = [client.begin(chat()) for _ in range(9)]
        await until(lambda: client.service.by_upstream()["slots"] == [4])
        mock.slots = asyncio.Semaphore(50)  # it now has room for more
        mock.gate.set()
        await asyncio.gather(*calls)
        mock.gate.clear()
        calls = [client.begin(chat()) for _ in range(6)]
        await until(lambda: mock.running == 6)
        mock.gate.set()
        await asyncio.gather(*calls)


@pytest.mark.parametrize("stream", [False, True])
@on_loop
async def test_a_client_that_leaves_frees_its_place(stream):
    async with serving(mock := Mock(), "--slots", 1) as client:
        mock.gate.clear()
        running = client.begin(chat("running", stream=stream))
        await until(lambda: mock.open)
        waiting = client.begin(chat("waiting"))
        await until(lambda: client.service.waiting)
        waiting.cancel()
        await until(lambda: not client.service.waiting)
        running.cancel()
        await until(lambda: mock.abandoned)
        mock.gate.set()
        assert (await client.post(chat()))[0] == 200
        assert len(mock.seen) == 2 and client.service.running == 0


@on_loop
async def test_a_dead_servers_requests_go_elsewhere_once_and_it_is_used_when_it_returns():
    async with serving(a := Mock(), b := Mock(), "--slots", 2, "--router", "round_robin") as client:
        a.gate.clear(), b.gate.clear()
        calls = [client.begin(chat(str(i))) for i in range(6)]
        await until(lambda: a.open + b.open + client.service.waiting == 6)
        await a.stop()
        b.gate.set(), a.gate.set()
        assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 6
        assert sorted(body["messages"][0]["content"] for body in b.seen) == list("012345")
        await b.stop()
        assert (await client.post(chat()))[1]["error"]["code"] == "upstream_down"
        assert (await client.get("/health"))[0] == 503
        await a.start()
        await until(lambda: client.service.ready)
        assert (await client.post(chat()))[0] == 200


@on_loop
async def test_a_request_that_kills_every_server_is_tried_only_twice():
    mocks = [Mock(routes={CHAT: answering(then=cut_off)}) for _ in range(3)]
    async with serving(*mocks) as client:
        assert (await client.post(chat(stream=True)))[0] == 502
    assert sum(path == CHAT for mock in mocks for path, _ in mock.headers) == 2


@pytest.mark.parametrize(
    "then", [cut_off, None, lambda _: asyncio.sleep(9)], ids=["cut", "ended", "stalled"]
)
@on_loop
async def test_a_broken_stream_ends_as_an_error_and_is_not_sent_again(then):
    mocks = [Mock(routes={CHAT: answering(chunk("ab"), b"data: {", then=then)}) for _ in "ab"]
    async with serving(*mocks, "--stall", 0.2) as client:
        _, events = await client.post(chat(stream=True))
    assert said(events) == "ab" and events[-1]["error"]["code"] == "upstream_failed"


@on_loop
async def test_silence_alone_is_no_fault():
    async with serving(mock := Mock(token_s=0.1), "--stall", 0.01) as client:
        assert (await client.post(chat()))[0] == 200 and len(mock.seen) == 1


@on_loop
async def test_a_client_that_does_not_read_is_dropped(monkeypatch):
    async def flood(http):
        response = await event_stream(http)
        try:
            for _ in range(2000):
                await response.write(chunk("x" * 50_000))
        finally:
            stopped.set()

    monkeypatch.setattr(service, "MAX_BUFFERED", 10_000)
    stopped = asyncio.Event()
    async with serving(Mock(routes={CHAT: flood})) as client:
        response = await client.session.post(client.url + CHAT, json=chat(stream=True))
        await stopped.wait()
        await until(lambda: not client.service.running)
        with pytest.raises(aiohttp.ClientError):
            await response.read()


@on_loop
async def test_a_full_queue_or_a_long_wait_gives_429():
    async with serving(mock := Mock(), "--slots", 1, "--max-queue", 1, "--max-wait", 0.5) as client:
        mock.gate.clear()
        first = client.begin(chat())
        await until(lambda: mock.open)
        second = client.begin(chat())
        await until(lambda: client.service.waiting)
        async with client.session.post(client.url + CHAT, json=chat()) as third:
            assert (third.status, third.headers["Retry-After"]) == (429, "1")
        assert (await second)[1]["error"]["code"] == "queue_timeout"
        mock.gate.set()
        assert (await first)[0] == 200


@on_loop
async def test_a_cold_prefix_does_not_wait_behind_a_hot_one():
    async with serving(mock := Mock(), "--slots", 1) as client:
        mock.gate.clear()
        prompts, calls = ["hot " * 200] * 3 + ["cold"] + ["hot " * 200] * 9, []
        for prompt in prompts:
            calls.append(client.begin(chat(prompt)))
            await until(lambda: mock.open + client.service.waiting == len(calls))
        mock.gate.set()
        await asyncio.gather(*calls)
    assert [body["messages"][0]["content"] for body in mock.seen] == prompts


@on_loop
async def test_the_command_imports_no_torch_and_finishes_on_sigterm():
    mock = await Mock().start()
    code = "import sys, lpp.cli; lpp.cli.main(); sys.exit('torch' in sys.modules)"
    command = [
        sys.executable,
        "-c",
        code,
        "serve",
        "--upstream",
        mock.url,
        "--slots",
        "1",
        "--port",
        "0",
    ]
    process = await asyncio.create_subprocess_exec(*command, stderr=subprocess.PIPE)
    try:
        url = (await process.stderr.readuntil(b"Listening on "), await process.stderr.readline())[1]
        async with aiohttp.ClientSession(url.decode().strip()) as session:
            mock.gate.clear()
            calls = [asyncio.ensure_future(session.post(CHAT, json=chat())) for _ in range(2)]
            while "lpp_requests_waiting 1" not in await (await session.get("/metrics")).text():
                pass
            os.kill(process.pid, signal.SIGTERM)
            await process.stderr.readline()
            assert (await session.post(CHAT, json=chat())).status == 503
            mock.gate.set()
            assert [response.status for response in await asyncio.gather(*calls)] == [200, 200]
        assert await process.wait() == 0
    finally:
        if process.returncode is None:
            process.kill()
        await mock.stop()


@on_loop
async def test_a_server_that_was_busy_when_first_asked_is_asked_again(monkeypatch):
    monkeypatch.setattr("lpp.serving.fleet._CHECK_S", 0.02)
    async with serving(mock := Mock(routes={"/props": fixed({}, status=503)})) as client:
        mock.routes["/props"] = fixed({"total_slots": 3})
        await until(lambda: client.service.by_upstream()["slots"] == [3])


@on_loop
async def test_a_form_goes_to_its_models_server_and_an_unsized_answer_passes():
    b = Mock(models=("b",), routes={"/v1/audio/transcriptions": answering(chunk("x"), chunk("y"))})
    async with serving(Mock(models=("a",)), b) as client:
        for _ in range(2):
            form = aiohttp.FormData({"model": "b"}, default_to_multipart=True)
            assert said((await client.post(None, "/v1/audio/transcriptions", data=form))[1]) == "xy"
