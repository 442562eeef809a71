"""What the serving benchmarks share. Every server is started here, on the loopback address."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LPP = [sys.executable, "-m", "lpp.cli"]
# No peer fetches or reports anything.
QUIET = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1",
}  # fmt: skip


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    start_s: float


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def started(*command: object, core: int | None = None, health: str = "/health") -> Iterator[Server]:
    """`command` takes `--host` and `--port`."""
    port, began = free_port(), time.monotonic()
    pinned = [] if core is None else ["taskset", "-c", core]
    arguments = map(str, [*pinned, *command, "--host", "127.0.0.1", "--port", port])
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([*arguments], stdout=log, stderr=log, env=os.environ | QUIET)
        try:
            while not _answers(f"http://127.0.0.1:{port}{health}"):
                if process.poll() is not None or time.monotonic() - began > 300:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.02)
            yield Server(f"http://127.0.0.1:{port}", process, time.monotonic() - began)
        finally:
            process.kill()
            process.wait()


def llama_server(gguf: str, slots: int, *options: object, core: int | None = None) -> Any:
    threads = len(os.sched_getaffinity(0)) if core is None else 1
    sizes = "-np", slots, "-c", 2048 * slots, "-t", threads
    return started(
        "llama-server", "--offline", "-m", gguf, "-a", MODEL, *sizes, *options, core=core
    )


def vllm_bench(
    url: str, prompts: Sequence[str], tokens: int, rate: float, *options: object
) -> dict[str, Any]:
    """vLLM's load generator, which its wheel holds as the program `vllm-rs`."""
    from huggingface_hub import hf_hub_download

    tokenizer = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "p.jsonl").write_text(
            "".join(json.dumps({"prompt": p}) + "\n" for p in prompts)
        )
        command = [
            "vllm-rs", "bench", "serve", "--backend", "openai-chat", "--base-url", url,
            "--endpoint", "/v1/chat/completions", "--model", MODEL, "--tokenizer", tokenizer,
            "--dataset-name", "custom", "--dataset-path", path, "--custom-output-len", tokens,
            "--skip-chat-template", "--num-prompts", len(prompts), "--request-rate", rate,
            "--temperature", 0, "--percentile-metrics", "e2el,ttft", "--save-result",
            "--save-detailed", "--result-dir", folder, "--result-filename", "r.json", *options,
        ]  # fmt: skip
        subprocess.run(
            [*map(str, command)], check=True, capture_output=True, env=os.environ | QUIET
        )
        return json.loads((Path(folder) / "r.json").read_text())


def summary(latency: Sequence[float], lengths: Sequence[float]) -> np.ndarray:
    """Mean, median, p99 and per token."""
    each = np.array(latency)
    return np.array(
        [each.mean(), np.median(each), np.quantile(each, 0.99), (each / lengths).mean()]
    )


def _answers(url: str) -> bool:
    try:
        urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True
