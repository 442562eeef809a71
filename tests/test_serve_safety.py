"""Keys, web pages, limits on bodies, and what is kept private."""

import json

import pytest
from mock_server import Mock, fixed
from serving import CHAT, chat, on_loop, serving

from lpp.cli import main
from lpp.serving import front

BEARER = {"Authorization": "Bearer own"}


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ([], "Bearer own"),
        (["--api-key", "own"], None),
        (["--api-key", "own", "--upstream-key", "theirs"], "Bearer theirs"),
    ],
)
@on_loop
async def test_which_key_a_server_gets(options, sent):
    async with serving(mock := Mock(), *options) as client:
        assert (await client.post(chat(), headers=BEARER))[0] == 200
        assert (await client.post(chat()))[0] == (401 if options else 200)
    keys = [(path == CHAT, headers.get("Authorization")) for path, headers in mock.headers]
    assert next(key for is_chat, key in keys if is_chat) == sent
    assert {key for is_chat, key in keys if not is_chat} == {sent if "theirs" in options else None}


@on_loop
async def test_a_refused_key_evicts_no_server_and_no_redirect_is_followed():
    elsewhere = await Mock().start()
    refusal = fixed({"error": "no"}, status=401)
    moved = fixed({}, status=307, headers={"Location": elsewhere.url + CHAT})
    async with serving(
        Mock(routes={"/v1/models": refusal, CHAT: refusal, "/v1/messages": moved})
    ) as client:
        assert await client.post(chat()) == (401, {"error": "no"})
        assert (await client.post(chat(), "/v1/messages"))[0] == 502
        assert (await client.get("/health"))[0] == 200
    await elsewhere.stop()
    assert not elsewhere.headers


@on_loop
async def test_pages_and_bad_bodies_are_refused(monkeypatch):
    monkeypatch.setattr(front, "MAX_BODY", 100_000)
    async with serving(mock := Mock()) as client:
        for headers in (
            {"Origin": "null"},
            {"Host": "rebound.test"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert (await client.post(chat(), headers=headers))[0] == 403
        for data, code in (
            (b"x" * 100_001, "body_too_large"),
            (b"[" * 90_000, "body_too_deep"),
            (b"[]", "invalid_json"),
            (b'{"a":' * 70 + b"1" + b"}" * 70, "body_too_deep"),
            (b"\xff", "invalid_json"),
        ):
            assert (await client.post(None, data=data))[1]["error"]["code"] == code
    assert not mock.seen


@on_loop
async def test_only_the_private_log_holds_a_prompt_and_nothing_holds_a_key(tmp_path, caplog):
    caplog.set_level("DEBUG", "lpp")
    options = ["--api-key", "own", "--upstream-key", "theirs", "--log", log := tmp_path / "a.jsonl"]
    async with serving(Mock(), *options, "--state", tmp_path / "state") as client:
        await client.post(chat("secret", model="secret"), headers=BEARER)
        metrics = (await client.get("/metrics"))[1]
    assert 'lpp_requests_total{reason="stop"} 1' in metrics
    stored = b"".join(file.read_bytes() for file in (tmp_path / "state").iterdir())
    assert not any(
        word in f"{metrics} {caplog.text} {stored}" for word in ("secret", "theirs", "Bearer")
    )
    row = json.loads(log.read_text())
    assert row["timestamp"] <= row["dispatch_time"] <= row["finish_time"]
    assert row["messages"][0]["content"] == "secret" and log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--host 0.0.0.0", "give --api-key"),
        ("--dtype float32", "--dtype is for --model"),
        ("--upstream ftp://127.0.0.1", "must be like"),
        ("--upstream http://127.0.0.1:9/v1", "twice"),
    ],
)
def test_what_cannot_be_served_safely_is_refused(options, cause, capsys):
    assert main(["serve", "--upstream", "http://127.0.0.1:9", "--port", "0", *options.split()]) == 2
    assert cause in capsys.readouterr().err
