"""lpp's engine as a server.

python benchmarks/engine_http.py throughput      over HTTP, against a batch job
python benchmarks/engine_http.py neighbour       beside one busy process, against a quiet machine
python benchmarks/engine_http.py rate GGUF...    against llama-server, under vLLM's load generator
"""

import asyncio
import subprocess
import sys
import time
from itertools import count, product
from statistics import median

from servers import LPP, MODEL, llama_server, started, vllm_bench

from lpp import LLM, SamplingParams
from lpp.cluster.metrics import highest_rate
from lpp.data.datasets import DataSpec, load_splits
from lpp.serving.client import send_all

QUERIES = load_splits(DataSpec(name="alpaca_vicuna"), for_scheduling=True).eval
TOKENS, TARGET_S, SECONDS = 64, 3.0, 15  # of an answer; a mean latency; of arrivals at each rate
starts = count(0, 400)


def fresh(size: int) -> list:
    """Prompts that no cache has seen."""
    return QUERIES[(start := next(starts) % 9600) : start + size]


def batch_speed(llm: LLM, prompts: list[str], lengths: list[int]) -> float:
    began = time.perf_counter()
    llm.generate(prompts, [SamplingParams(max_tokens=n, ignore_eos=True) for n in lengths])
    return sum(lengths) / (time.perf_counter() - began)


def throughput() -> None:
    llm, ratios = LLM(MODEL), {False: list[float](), True: list[float]()}
    batch_speed(llm, ["Hi"] * 16, [8] * 16)
    lengths = [query.lengths[0] for query in QUERIES[:128]]
    with started(*LPP, "serve", "--model", MODEL) as server:
        for _ in range(3):
            batch = batch_speed(llm, [query.prompt for query in fresh(128)], lengths)
            for stream, own in ratios.items():
                bodies = [
                    {"messages": [{"role": "user", "content": query.prompt}], "max_tokens": length}
                    | {"temperature": 0, "ignore_eos": True, "stream": stream}
                    for query, length in zip(fresh(128), lengths, strict=True)
                ]
                began = time.perf_counter()
                ends = asyncio.run(send_all(server.url, bodies, [0] * 128))
                assert all(call.finish_reason == "length" for call, _ in ends)
                own.append(sum(lengths) / (time.perf_counter() - began) / batch)
            print(
                f"batch: {batch:.0f} tokens/s; whole: {ratios[False][-1]:.2f}; "
                f"streamed: {ratios[True][-1]:.2f}",
                flush=True,
            )
    print(f"Medians: {median(ratios[False]):.2f} whole, and {median(ratios[True]):.2f} streamed")


def neighbour() -> None:
    llm = LLM(MODEL)
    batch_speed(llm, ["Hi"] * 16, [8] * 16)
    for size, length in ((1, 200), (4, 200), (128, 48)):
        quiet, busy = [], []
        for _ in range(3):
            quiet.append(batch_speed(llm, [q.prompt for q in fresh(size)], [length] * size))
            spin = "import time; end = time.time() + 300\nwhile time.time() < end: pass"
            with subprocess.Popen([sys.executable, "-c", spin]) as process:
                busy.append(batch_speed(llm, [q.prompt for q in fresh(size)], [length] * size))
                process.kill()
        print(
            f"{size} prompts: {median(quiet):.0f} tokens/s quiet, {median(busy):.0f} "
            f"beside it: {median(busy) / median(quiet):.2f}",
            flush=True,
        )


def rate(*ggufs: str) -> None:
    servers = {"lpp": (started(*LPP, "serve", "--model", MODEL), 10.0)}
    for gguf, options in product(ggufs, (["16"], ["32", "--kv-unified"])):
        servers[f"llama-server {gguf} -np {' '.join(options)}"] = (
            llama_server(gguf, int(options[0]), *options[1:]),
            4.5,
        )
    for name, (starting, rate) in servers.items():
        curve: list[tuple[float, float]] = []
        with starting as server:
            while (
                not curve
                or min(s for _, s in curve) > TARGET_S
                or max(s for _, s in curve) <= TARGET_S
            ):
                prompts = [query.prompt for query in fresh(round(rate * SECONDS))]
                result = vllm_bench(server.url, prompts, TOKENS, rate, "--ignore-eos")
                assert result["completed"] == len(prompts) and not result["failed"]
                curve.append((rate, mean := result["mean_e2el_ms"] / 1e3))
                print(
                    f"  {rate:.1f}/s: mean {mean:.2f} s, p99 {result['p99_e2el_ms'] / 1e3:.2f} s",
                    flush=True,
                )
                rate *= 1.35 if mean <= TARGET_S else 1 / 1.35
        print(f"{name} holds {highest_rate(curve, TARGET_S):.1f} requests/s", flush=True)


if __name__ == "__main__":
    {"throughput": throughput, "neighbour": neighbour, "rate": rate}[sys.argv[1]](*sys.argv[2:])
