"""The lpp policy against arrival order, simulated on the paper's recorded lengths.

python benchmarks/policy.py PROBE_FOLDER
"""

import random
import sys
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from omegaconf import OmegaConf

from lpp.data.datasets import DataSpec, load_splits
from lpp.data.records import TEMPERATURES, Query
from lpp.engine import CostModel, Job, Work
from lpp.engine.backends import LateForecasts, Replay, Simulate
from lpp.engine.job import Memory
from lpp.engine.tokenizer import approximate_tokens
from lpp.perception import load_predictor
from lpp.perception.oracle import Oracle
from lpp.perception.probe import TAIL
from lpp.scheduling import Continuous, Forecast, LengthAware, Limits, Policy, Request

PROFILES = sorted((Path(__file__).parents[1] / "conf" / "cost").glob("*.yaml"))
COSTS = [CostModel(**OmegaConf.load(path)) for path in PROFILES]
AMPLE = 1 << 20


def lengths_of(queries: Sequence[Query], temperature: float) -> dict[int, int]:
    return {i: q.lengths[TEMPERATURES.index(temperature)] for i, q in enumerate(queries)}


def requests_for(queries: Sequence[Query]) -> list[Request]:
    return [Request(i, approximate_tokens(query.prompt), 512) for i, query in enumerate(queries)]


def simulate(
    policy: Policy, queries: Sequence[Query], temperature: float, kv_tokens: int = AMPLE,
    late: Sequence[Forecast] = (), known: Sequence[Forecast] = (),
) -> Work:  # fmt: skip
    """`late` forecasts are a shared probe's: they come with the prefill, and cost a token each."""
    requests, backend = requests_for(queries), Simulate(COSTS[0], lengths_of(queries, temperature))
    job = Job(
        policy,
        LateForecasts(backend, late) if late else backend,
        Limits(256, 1024),
        Memory(kv_tokens),
    )
    for request in requests:
        request.observed, request.forecast = (
            TAIL if late else 1,
            known[request.id] if known else None,
        )
    list(job.run(requests))
    return job.work + Work(tokens=len(late))


def steps(queries: list[Query], forecasts: list[Forecast]) -> None:
    print("Steps for 1,024 prompts at 256 rows: temperature, arrival, lpp with none, probe, oracle")
    for temperature in TEMPERATURES:
        oracle = Oracle()
        oracle.limit = 512
        oracle.reveal(queries, list(lengths_of(queries, temperature).values()))
        truth = oracle.predict([query.prompt for query in queries])
        works = [simulate(Continuous(), queries, temperature)]
        works += [
            simulate(LengthAware(), queries, temperature, **given)
            for given in ({}, {"late": forecasts}, {"known": truth})
        ]
        print(temperature, *(work.steps for work in works))


def robustness(queries: list[Query], forecasts: list[Forecast]) -> None:
    print("\nlpp's time over continuous batching's, on", " / ".join(cost.origin for cost in COSTS))
    print("prompts, KV tokens; none, probe, shuffled: all temperatures together (the worst one)")
    for count, kv_tokens in [
        (16, AMPLE),
        (128, 4096),
        (128, AMPLE),
        (384, 4096),
        (384, 16384),
        (384, AMPLE),
        (1024, 16384),
        (1024, 49152),
        (1024, AMPLE),
    ]:
        some, own, cells = queries[:count], forecasts[:count], []
        plain = [simulate(Continuous(), some, t, kv_tokens) for t in TEMPERATURES]
        for late in ((), own, random.Random(0).sample(own, count)):
            ours = [simulate(LengthAware(), some, t, kv_tokens, late) for t in TEMPERATURES]
            for cost in COSTS:
                total = cost.seconds(sum(ours, Work())) / cost.seconds(sum(plain, Work()))
                worst = max(
                    cost.seconds(a) / cost.seconds(b) for a, b in zip(ours, plain, strict=True)
                )
                cells.append(f"{total:.3f} ({worst:.3f})")
        print(count, kv_tokens, *cells, sep=" | ", flush=True)


def overhead(queries: list[Query], forecasts: list[Forecast]) -> None:
    print("\nThe loop's own time, step by step with no model, all prompts waiting at once")
    for count in (10_000, 100_000):
        many = list(islice(cycle(queries), count))
        backend = Replay(lambda step: [0] * len(step.sampled()), lengths_of(many, 0.0))
        late = LateForecasts(backend, list(islice(cycle(forecasts), count)))
        job, requests = (
            Job(LengthAware(), late, Limits(256, 1024), Memory(AMPLE)),
            requests_for(many),
        )
        began = time.perf_counter()
        list(job.run(requests))
        seconds = time.perf_counter() - began
        modelled = [
            f"{cost.seconds(job.work):.0f} s ({seconds / cost.seconds(job.work):.2%})"
            for cost in COSTS
        ]
        each = 1e3 * seconds / job.work.steps
        print(f"{count}: {seconds:.1f} s, {each:.2f} ms a step; simulated job", *modelled)


if __name__ == "__main__":
    sample = load_splits(DataSpec(name="alpaca_vicuna", limit=1024), for_scheduling=True).eval
    predicted = load_predictor(sys.argv[1]).predict([query.prompt for query in sample])
    for part in (steps, robustness, overhead):
        part(sample, predicted)
