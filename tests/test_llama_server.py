"""`lpp serve` in front of a real llama-server."""

import asyncio
import json
import shutil
import socket
import subprocess
import time
from urllib.request import urlopen

import pytest
from serving import CHAT, chat, on_loop, serving, until

pytestmark = pytest.mark.llama_server


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the path")
    model = save_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--offline --host 127.0.0.1 --port {port} -np 2 -c 32768 -t 1".split()
    with subprocess.Popen(
        ["llama-server", "-m", model, *options], stderr=subprocess.DEVNULL
    ) as process:
        try:
            for _ in range(300):
                try:
                    urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def save_gguf(path):
    """A random Llama whose tokens are letters."""
    gguf, np = pytest.importorskip("gguf"), pytest.importorskip("numpy")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"abcdefghijklm"]
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for name, value in {
        "context_length": 16384, "embedding_length": 64, "block_count": 1, "head_count": 2,
        "feed_forward_length": 64, "layer_norm_rms_eps": 1e-5, "tokenizer_model": "llama",
        "token_list": tokens, "token_scores": [0.0] * len(tokens),
        "token_types": [2, 3, 3] + [6] * 256 + [1] * 13,
    }.items():  # fmt: skip
        getattr(writer, f"add_{name}")(value)
    head = rng.normal(size=(len(tokens), 64)) * (np.arange(len(tokens)) > 258)[:, None]
    weights = {"token_embd": rng.normal(size=(len(tokens), 64)), "output": head}
    weights |= {name: np.ones(64) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        weights[f"blk.0.{name}"] = rng.normal(size=(64, 64)) / 8
    for name, weight in weights.items():
        writer.add_tensor(f"{name}.weight", weight.astype(np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def steady(answer):
    """Without what differs between any two answers."""
    if isinstance(answer, list):
        return [steady(item) for item in answer]
    if not isinstance(answer, dict):
        return answer
    varying = ("id", "created", "timings", "prompt_tokens_details")
    return {key: key in varying or steady(value) for key, value in answer.items()}


@on_loop
async def test_its_answers_pass_unchanged_though_they_are_streamed_from_it(llama):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    async with serving("--upstream", llama) as client:
        assert client.service.by_upstream()["slots"] == [2]
        own = client.url
        for path, body in (
            (CHAT, chat()),
            (CHAT, chat(stream=True)),
            (CHAT, chat(tools=[tool])),
            (CHAT, chat(stop="e")),
            (CHAT, chat(logprobs=True)),
            (CHAT, chat("x " * 20_000)),
            ("/v1/completions", {"prompt": "Hi"}),
            ("/v1/completions", {"prompt": "Hi", "stream": True}),
            ("/v1/messages", chat(stream=True)),
        ):
            answers = []
            for client.url in (own, llama):
                answers.append(
                    await client.post(
                        body | {"max_tokens": 12, "temperature": 0, "cache_prompt": False}, path
                    )
                )
            assert answers[0][0] == answers[1][0] and steady(answers[0][1]) == steady(answers[1][1])


@on_loop
async def test_an_unstreamed_answer_stops_when_its_client_leaves_a_busy_server(llama):
    async def busy():
        async with client.session.get(f"{llama}/slots") as slots:
            return sum(slot["is_processing"] for slot in json.loads(await slots.read()))

    async with serving("--upstream", llama) as client:
        stays, leaves = (
            client.begin(chat(max_tokens=16000, ignore_eos=True, stream=s)) for s in (True, False)
        )
        while await busy() < 2:
            await asyncio.sleep(0.01)
        leaves.cancel()
        while await busy() == 2:
            await asyncio.sleep(0.01)
        assert not stays.done()
        stays.cancel()
        await until(lambda: not client.service.running)
