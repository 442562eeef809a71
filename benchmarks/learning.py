"""Learning lengths from traffic, starting cold. The first 500 requests are never scored.

python benchmarks/learning.py accuracy    against the baselines, and its time
python benchmarks/learning.py mock CASE   through HTTP: poisson, bursty, light or shuffled
python benchmarks/learning.py simulated   the same cases, with no HTTP and no time between requests
python benchmarks/learning.py live GGUF   in front of llama-server, under vLLM's load generator
python benchmarks/learning.py scale       `lpp replay` on longer and longer logs
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import uvloop
from servers import LPP, MODEL, llama_server, started, summary, vllm_bench

from lpp.cluster.slots import Job, Servers, Speed
from lpp.cluster.workloads import arrival_times
from lpp.data.chats import as_chat
from lpp.data.datasets import DataSpec, load_splits
from lpp.data.records import Query
from lpp.engine import Engine, ModelSpec
from lpp.perception import load_predictor, train_predictor
from lpp.perception.learner import Learner
from lpp.perception.metrics import kendall_tau
from lpp.perception.saved import Recipe
from lpp.perception.tfidf import Tfidf
from lpp.reporting.replicates import interval
from lpp.scheduling import Forecast
from lpp.serving.client import send_all

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from mock_server import Mock

WARM_UP, LIMIT, SLOTS, SEEDS = 500, 4096, 4, range(5)
# The load, the gaps' coefficient of variation, the requests, and the seconds for a token.
CASES = {
    "poisson": (0.9, 1, 3885, 2.5e-4),
    "bursty": (0.8, 3, 3885, 2.5e-4),
    "light": (0.3, 1, 900, 5e-4),
    "shuffled": (0.9, 1, 1500, 1e-3),
}


def shuffled(queries: list[Query], seed: int) -> list[Query]:
    return [queries[i] for i in np.random.default_rng(seed).permutation(len(queries))]


def prequential(queries: list[Query], limit: int) -> tuple[list[Forecast], np.ndarray]:
    """Each forecast is made before its answer is learned. With the milliseconds for both."""
    learner, forecasts, times = Learner(), [], []
    for i, query in enumerate(queries):
        began = time.perf_counter()
        forecasts.append(learner.forecast(as_chat(query.prompt), i))
        made = time.perf_counter()
        learner.began(i)
        learner.ended(i, query.lengths[0], query.lengths[0] >= limit)
        learner.learn_one()
        times.append((made - began, time.perf_counter() - made))
    return forecasts, 1e3 * np.array(times)


def histogram(queries: list[Query]) -> list[float]:
    """AIBrix's idea: the lengths seen so far, for each power of two of the prompt's size."""
    seen, medians = defaultdict(list), []
    for query in queries:
        own = seen[(len(query.prompt) // 4).bit_length()]
        medians.append(float(np.median(own)) if own else 0.0)
        own.append(query.lengths[0])
    return medians


def offline(train: list[Query], queries: list[Query]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        train_predictor(
            Tfidf(), Engine(ModelSpec(name=MODEL)), Recipe(train, "", LIMIT), Path(folder)
        )
        return [f.length for f in load_predictor(folder).predict([q.prompt for q in queries])]


def accuracy() -> None:
    traffic, arena, alpaca = (
        load_splits(DataSpec(name=n)) for n in ("traffic", "arena_hard", "alpaca_vicuna")
    )
    print("tau for the requests after 500 and after 3,000 answers (500 of each), over five orders")
    for name, queries, limit, other in (
        ("traffic", traffic.eval, LIMIT, alpaca.train),
        ("arena_hard", arena.train + arena.eval, LIMIT, alpaca.train),
        ("alpaca", alpaca.eval[:3885], 512, traffic.train),
    ):
        taus, covered, times = defaultdict(list), [], []
        trained = dict(zip((q.prompt for q in queries), offline(other, queries), strict=True))
        for seed in SEEDS:
            some = shuffled(queries, seed)
            lengths, (forecasts, spent) = [q.lengths[0] for q in some], prequential(some, limit)
            for method, guesses in {
                "online": [f.quantile(0.5) for f in forecasts],
                "prompt length": [len(q.prompt) for q in some],
                "histogram": histogram(some),
                "tfidf from another task": [trained[q.prompt] for q in some],
            }.items():
                taus[method].append(
                    [kendall_tau(guesses[n : n + 500], lengths[n : n + 500]) for n in (500, 3000)]
                )
            pairs = zip(forecasts[WARM_UP:], lengths[WARM_UP:], strict=True)
            covered += [
                n <= high for f, n in pairs if (high := f.quantile(0.9)) < limit or n < limit
            ]
            times.append(spent.mean(0))
        print(name, {method: np.mean(each, 0).round(3).tolist() for method, each in taus.items()})
        print(
            f"  0.9 quantile covers {np.mean(covered):.1%}; ms to predict, "
            f"learn: {np.mean(times, 0).round(3)}"
        )

    print("tau on traffic 500 answers after 3,000 of Alpaca, and on Alpaca 500 after traffic")
    for first, then in ((alpaca.eval, traffic.eval), (traffic.eval, alpaca.eval)):
        taus = []
        for seed in SEEDS:
            some = shuffled(first, seed)[:3000] + shuffled(then, seed)[:1000]
            guesses = [f.quantile(0.5) for f in prequential(some, LIMIT)[0][3500:]]
            taus.append(kendall_tau(guesses, [q.lengths[0] for q in some[3500:]]))
        print(f"  {np.mean(taus):.3f}")
    huge = [
        Query(f"{i} " + " ".join(q.prompt for q in traffic.eval) * 4, (9 + i,)) for i in range(40)
    ]
    print(
        f"a prompt of {len(huge[0].prompt) / 1e6:.0f} MB: "
        f"{prequential(huge, LIMIT)[1].mean(0).round(3)} ms"
    )


def lengths_for(case: str, queries: list[Query]) -> dict[str, int]:
    lengths = [query.lengths[0] for query in queries]
    if case == "shuffled":
        np.random.default_rng(0).shuffle(lengths)
    return dict(zip((query.prompt for query in queries), lengths, strict=True))


def mock(case: str) -> None:
    """All the runs go at once, each with its own servers, which mostly sleep."""
    load, variation, count, token_s = CASES[case]
    queries = load_splits(DataSpec(name="traffic")).eval
    known = lengths_for(case, queries)
    rate = load * SLOTS / (token_s * np.mean([*known.values()]))

    async def one(url: str, seed: int) -> np.ndarray:
        bodies = [
            {"messages": as_chat(q.prompt), "max_tokens": LIMIT}
            for q in shuffled(queries, seed)[:count]
        ]
        ends = await send_all(
            url, bodies, arrival_times(count, rate, variation, np.random.default_rng(seed))
        )
        assert all(call.finish_reason != "error" for call, _ in ends)
        return summary(
            [end - c.arrived for c, end in ends[WARM_UP:]], [c.length for c, _ in ends[WARM_UP:]]
        )

    async def all_of(folder: Path, stack: ExitStack) -> None:
        (folder / "lengths.json").write_text(json.dumps(known))
        fronts = {"lpp": [*LPP, "serve"]}
        if case in ("poisson", "bursty"):
            fronts["true lengths"] = [
                sys.executable,
                Path(__file__).with_name("oracle_server.py"),
                folder / "lengths.json",
            ]
        urls = []
        for front in [None, *fronts.values()] * len(SEEDS):
            (server := await Mock(SLOTS, token_s, known).start()).record = False
            starting = front and started(*front, "--upstream", server.url, "--slots", SLOTS)
            urls.append(
                (await asyncio.to_thread(stack.enter_context, starting)).url
                if starting
                else server.url
            )
        runs = await asyncio.gather(
            *(one(url, i // (1 + len(fronts))) for i, url in enumerate(urls))
        )
        figures = np.reshape(runs, (len(SEEDS), -1, 4))
        print(
            f"{case}: mean, median, p99, per token. Straight to the server: "
            f"{figures[:, 0].mean(0).round(4)} s"
        )
        for i, name in enumerate(fronts, 1):
            ratios = (figures[:, i] / figures[:, 0]).T
            print(
                f"  {name}:",
                *(f"{r.mean():.3f} ({interval(r)[0]:.2f} to {interval(r)[1]:.2f})" for r in ratios),
            )

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        uvloop.run(all_of(Path(folder), stack))


def simulated() -> None:
    queries = load_splits(DataSpec(name="traffic")).eval

    def ratios(case: str, seed: int) -> np.ndarray:
        (load, variation, count, token_s), known = CASES[case], lengths_for(case, queries)
        prompts = [query.prompt for query in shuffled(queries, seed)[:count]]
        jobs = [Job(as_chat(p), len(p) // 4, LIMIT, known[p], known[p] == LIMIT) for p in prompts]
        rate = load * SLOTS / (token_s * np.mean([*known.values()]))
        times = arrival_times(count, rate, variation, np.random.default_rng(seed))
        serve, learner = partial(Servers(1, SLOTS, Speed(token_s)).serve, jobs, times), Learner()
        runs = [
            serve("arrival"),
            serve("lpp", lambda i: learner.forecast(jobs[i].chat, i), learner),
            serve("lpp", lambda i: Forecast.exact(jobs[i].length)),
        ]
        lengths = [job.length for job in jobs[WARM_UP:]]
        plain, *others = (summary((ended - times)[WARM_UP:], lengths) for _, ended in runs)
        return others / plain

    for case in CASES:
        means = np.mean([ratios(case, seed) for seed in SEEDS], 0)
        print(case, "lpp, then true lengths:", *means.round(3))


def live(gguf: str, scored: str = "300", limit: str = "128") -> None:
    """The warm-up is sent as fast as the server takes it. The rest come at 0.9 of that rate."""
    prompts = [query.prompt for query in load_splits(DataSpec(name="alpaca")).eval]
    first, rest = prompts[:WARM_UP], prompts[WARM_UP:][: int(scored)]

    def measured(url: str) -> np.ndarray:
        result = vllm_bench(url, rest, int(limit), rate, "--seed", 0)
        assert not result["failed"]
        latency = [
            ttft + sum(gaps) for ttft, gaps in zip(result["ttfts"], result["itls"], strict=True)
        ]
        return summary(latency, np.maximum(1, result["output_lens"]))

    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server(gguf, SLOTS, "--cache-ram", 0) as llama,
    ):
        log = Path(folder) / "log.jsonl"
        with started(*LPP, "serve", "--upstream", llama.url, "--log", log) as front:
            flood = vllm_bench(front.url, first, int(limit), 1000, "--max-concurrency", 2 * SLOTS)
            print(f"rate: {(rate := 0.9 * flood['request_throughput']):.2f}", flush=True)
            print("lpp:", (ours := measured(front.url)).round(4), flush=True)
        print(
            "straight:",
            (plain := measured(llama.url)).round(4),
            "ratios:",
            (ours / plain).round(3),
            flush=True,
        )
        subprocess.run([*LPP, "replay", log, "-o", folder, "--slots", str(SLOTS)], check=True)


def scale(*sizes: str) -> None:
    queries = load_splits(DataSpec(name="alpaca_vicuna")).eval
    for size in map(int, sizes or ("10000", "100000", "1000000")):
        with tempfile.TemporaryDirectory() as folder:
            with (log := Path(folder) / "log.jsonl").open("w") as file:
                for query in islice(cycle(queries), size):
                    print(
                        json.dumps({"prompt": query.prompt, "num_tokens": query.lengths[0]}),
                        file=file,
                    )
            before = sum(os.times()[2:4])
            subprocess.run([*LPP, "replay", log, "-o", folder], check=True, capture_output=True)
            print(f"{size:,} rows: {sum(os.times()[2:4]) - before:.0f} s of one core", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, mock, simulated, live, scale)}
    parts[sys.argv[1]](*sys.argv[2:])
