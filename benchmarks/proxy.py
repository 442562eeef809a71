"""What `lpp serve --upstream` costs, beside the other proxies that are on the path.

python benchmarks/proxy.py overhead | streams | memory

The proxy has one core. The other runs the client, and a server that answers at once.
"""

import asyncio
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from statistics import median, quantiles

import psutil
import uvloop
from servers import LPP, Server, free_port, started

from lpp.data.datasets import DataSpec, load_splits

PROMPTS = [query.prompt for query in load_splits(DataSpec()).train]
CHOICE = {
    "index": 0,
    "message": {"role": "assistant", "content": "word " * 20},
    "finish_reason": "stop",
}
ANSWER = json.dumps(
    {"id": "x", "object": "chat.completion", "created": 1, "model": "m", "choices": [CHOICE]}
    | {"usage": {"prompt_tokens": 20, "completion_tokens": 20, "total_tokens": 40}}
).encode()
TOKEN = b'data: {"choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
STREAM_S = 10
# LiteLLM needs a key, so lpp checks one too.
KEY = os.environ["LITELLM_MASTER_KEY"] = os.environ["LPP_API_KEY"] = f"sk-{secrets.token_hex(32)}"
numbers = count()


async def message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    if b"chunked" in head:
        return head, await reader.readuntil(b"0\r\n\r\n")
    size = re.search(rb"(?i)content-length: (\d+)", head)
    return head, await reader.readexactly(int(size[1]) if size else 0)


async def upstream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head, body = await message(reader)
            if b'"stream": true' in body:
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
                for _ in range(STREAM_S):
                    writer.write(TOKEN)
                    await asyncio.sleep(1)
                return writer.write(b"data: [DONE]\n\n")
            body = ANSWER if head.startswith(b"POST") else b'{"data": [{"id": "m"}]}'
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def client(url: str, requests: int, stream: bool = False, pause: float = 0) -> list[float]:
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    times = []
    for _ in range(requests):
        text = f"{(number := next(numbers))}. {PROMPTS[number % len(PROMPTS)]}"
        body = json.dumps(
            {"model": "m", "stream": stream, "messages": [{"role": "user", "content": text}]}
        ).encode()
        began = time.perf_counter()
        writer.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: "
            b"127.0.0.1\r\nContent-Type: application/json"
            b"\r\nAuthorization: Bearer %s\r\nContent-Length: %d\r\n\r\n%s"
            % (KEY.encode(), len(body), body)
        )
        head, answer = await message(reader)
        times.append(time.perf_counter() - began)
        assert head.startswith(b"HTTP/1.1 200") and answer.count(b"word") == (
            STREAM_S if stream else 20
        ), answer
        if pause:
            await asyncio.sleep(pause)
    writer.close()
    return times


def proxies(url: str, folder: Path) -> Iterator[tuple[str, AbstractContextManager[Server]]]:
    yield "lpp", started(*LPP, "serve", "--upstream", url, "--slots", 4096, core=0)
    if shutil.which("vllm-router"):
        metrics = "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()
        yield (
            "vllm-router",
            started("vllm-router", "--worker-urls", url, *metrics, "--log-level", "error", core=0),
        )
    if shutil.which("litellm"):
        model = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "none"}
        (config := folder / "litellm.yaml").write_text(
            json.dumps({"model_list": [{"model_name": "m", "litellm_params": model}]})
        )
        yield (
            "litellm",
            started(
                "litellm",
                "--config",
                config,
                "--telemetry",
                "False",
                core=0,
                health="/health/liveliness",
            ),
        )


def megabytes(server: Server) -> str:
    return f"{psutil.Process(server.process.pid).memory_info().rss / 1e6:.0f} MB"


async def overhead(direct: str, server: Server) -> str:
    facts = f"starts in {server.start_s:.2f} s, in {megabytes(server)}"
    await client(server.url, 200)
    plain, through = [await client(url, 600, pause=0.002) for url in (direct, server.url)]
    added = [1e3 * (f(through) - f(plain)) for f in (median, lambda t: quantiles(t, n=100)[-1])]
    began, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 6:
        done += sum(map(len, await asyncio.gather(*(client(server.url, 30) for _ in range(32)))))
    return (
        f"{facts}; adds {added[0]:.2f} ms, and {added[1]:.2f} at p99; "
        f"{done / seconds:.0f} requests/s"
    )


async def streams(_: str, server: Server) -> str:
    calls = asyncio.gather(*(client(server.url, 1, stream=True) for _ in range(2000)))
    await asyncio.sleep(STREAM_S - 2)
    held = (
        f"{psutil.Process(server.process.pid).num_fds()} sockets and files "
        f"open, in {megabytes(server)}"
    )
    return (
        f"{len(await calls)} streams of {STREAM_S} s, the slowest in "
        f"{max(await calls)[0]:.1f} s; {held}"
    )


async def memory(_: str, server: Server) -> str:
    sizes = []
    for _ in range(5):
        await asyncio.gather(*(client(server.url, 625) for _ in range(32)))
        sizes.append(megabytes(server))
    return f"after each 20,000 requests: {', '.join(sizes)}"


async def main(name: str) -> None:
    os.sched_setaffinity(0, {1})
    most = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)[1]
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most, most))
    measure = {"overhead": overhead, "streams": streams, "memory": memory}[name]
    async with await asyncio.start_server(upstream, "127.0.0.1", port := free_port(), backlog=4096):
        with tempfile.TemporaryDirectory() as folder:
            for proxy, starting in proxies(direct := f"http://127.0.0.1:{port}", Path(folder)):
                server = await asyncio.to_thread(starting.__enter__)
                try:
                    print(f"{proxy}: {await measure(direct, server)}", flush=True)
                finally:
                    starting.__exit__(None, None, None)
                if name != "overhead":
                    break


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
