"""Routers in front of two real llama-servers, a core each, with long shared system prompts.

python benchmarks/two_servers.py GGUF routers | kill
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from servers import LPP, llama_server, started, summary

from lpp.cluster.workloads import arrival_times
from lpp.data.datasets import DataSpec, load_splits
from lpp.serving.client import send_all

SPLITS = load_splits(DataSpec(name="alpaca_vicuna"))
SYSTEMS = [" ".join(q.prompt for q in SPLITS.train[i * 100 :][:100])[:3000] for i in range(4)]
SLOTS, REQUESTS, RATE, LIMIT = 4, 48, 0.8, 128


def run(
    gguf: str, router: str, predictor: Path, seed: int, kill_after: float | None = None
) -> list:
    rng = np.random.default_rng(seed)
    bodies = [
        {
            "messages": [
                {"role": "system", "content": SYSTEMS[rng.integers(len(SYSTEMS))]},
                {"role": "user", "content": query.prompt},
            ]
        }
        | {
            "max_tokens": LIMIT,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        for query in SPLITS.eval[seed * REQUESTS :][:REQUESTS]
    ]
    with ExitStack() as stack:
        servers = [stack.enter_context(llama_server(gguf, SLOTS, core=core)) for core in (0, 1)]
        upstreams = [word for server in servers for word in ("--upstream", server.url)]
        order = "lpp" if router == "lpp" else "arrival"
        front = stack.enter_context(
            started(
                *LPP,
                "serve",
                *upstreams,
                "--router",
                router,
                "--order",
                order,
                "--predictor",
                predictor,
            )
        )
        if kill_after:
            threading.Timer(kill_after, servers[0].process.kill).start()
            for body in bodies[::2]:
                body |= {"stream": False, "stream_options": None}
        times = arrival_times(REQUESTS, RATE, 1, rng)
        return asyncio.run(
            send_all(
                front.url,
                bodies[: REQUESTS // 2 if kill_after else None],
                times[: REQUESTS // 2 if kill_after else None],
            )
        )


def main(gguf: str, name: str, seeds: str = "2") -> None:
    with tempfile.TemporaryDirectory() as folder:
        predictor = trained(Path(folder))
        if name == "kill":
            ends = run(gguf, "lpp", predictor, 0, kill_after=12)
            print(
                Counter(
                    ("streamed" if c.streamed else "whole", c.finish_reason, bool(c.first_token))
                    for c, _ in ends
                )
            )
            return
        print("router, seed: mean, median and p99 seconds, and seconds a token")
        for seed in range(int(seeds)):
            for router in ("round_robin", "preble", "preble_length", "lpp"):
                ends = run(gguf, router, predictor, seed)
                assert all(call.finish_reason != "error" for call, _ in ends)
                figures = summary(
                    [end - call.arrived for call, end in ends], [call.length for call, _ in ends]
                )
                print(f"{router}, {seed}: {figures.round(3)}", flush=True)


def trained(folder: Path) -> Path:
    """On Vicuna's lengths for other Alpaca prompts, cut at this benchmark's limit."""
    rows = ({"prompt": q.prompt, "num_tokens": min(LIMIT, q.lengths[0])} for q in SPLITS.train)
    (log := folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = (
        f"predictor=tfidf data.path={log} max_tokens={LIMIT} out={folder} wandb.mode=disabled"
    )
    subprocess.run([*LPP, "train-predictor", *settings.split()], check=True, capture_output=True)
    return folder / "predictor"


if __name__ == "__main__":
    main(*sys.argv[1:])
