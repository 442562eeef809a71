"""The lpp policy against arrival order in batch jobs, simulated on the paper's recorded lengths.

python benchmarks/policy.py PROBE_FOLDER
"""

import sys
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from omegaconf import OmegaConf

from lpp.data.datasets import DataSpec, load_splits
from lpp.data.records import TEMPERATURES, Query
from lpp.engine import Capacity, Core, CostModel, Work, answers
from lpp.engine.backends import Backend, Replay, Simulate
from lpp.model.tokenizer import approximate_tokens
from lpp.perception import load_predictor
from lpp.perception.forecasters import Simulated
from lpp.perception.probe import TAIL
from lpp.scheduling import Continuous, Forecast, LengthAware, Limits, Policy, Request

PROFILES = sorted((Path(__file__).parents[1] / "conf" / "cost").glob("*.yaml"))
COSTS = [CostModel(**OmegaConf.load(path)) for path in PROFILES]
AMPLE = 1 << 20
# Prompts, rows in a step, and KV tokens.
JOBS = [
    (128, 32, AMPLE),
    (256, 64, AMPLE),
    (1024, 256, AMPLE),
    (384, 256, 4096),
    (1024, 256, 16384),
]


def lengths_of(queries: Sequence[Query], temperature: float) -> dict[int, int]:
    return {i: q.lengths[TEMPERATURES.index(temperature)] for i, q in enumerate(queries)}


def requests_for(queries: Sequence[Query]) -> list[Request]:
    return [Request(i, approximate_tokens(query.prompt), 512) for i, query in enumerate(queries)]


def work(
    policy: Policy, queries: Sequence[Query], temperature: float, capacity: Capacity,
    forecasts: Sequence[Forecast] = (), tail: int = 0, backend: Backend | None = None,
) -> Work:  # fmt: skip
    """A forecast costs a token. With a `tail`, it comes with the prefill, as the probe's does."""
    forecaster = Simulated(dict(enumerate(forecasts)), 0, tail) if forecasts else None
    core = Core(policy, backend or Simulate(COSTS[0]), capacity, forecaster=forecaster)
    list(answers(core, requests_for(queries), lengths_of(queries, temperature).get))
    return core.work + Work(tokens=len(forecasts))


def against_arrival(queries: list[Query], forecasts: list[Forecast]) -> None:
    print("lpp's time over arrival order's, on", " / ".join(cost.origin for cost in COSTS))
    print(
        "prompts | rows | KV tokens | no predictor | from the prefill | beforehand | true lengths"
    )
    for count, rows, kv_tokens in JOBS:
        some, own = queries[:count], forecasts[:count]
        totals = [Work()] * 5
        for t in TEMPERATURES:
            job = some, t, Capacity(kv_tokens, Limits(rows, 1024))
            truth = list(map(Forecast, lengths_of(some, t).values()))
            givens = (), (own, TAIL), (own,), (truth,)
            works = [work(Continuous(), *job), *(work(LengthAware(), *job, *g) for g in givens)]
            totals = [a + b for a, b in zip(totals, works, strict=True)]
        cells = (
            ", ".join(f"{cost.seconds(ours) / cost.seconds(totals[0]):.3f}" for cost in COSTS)
            for ours in totals[1:]
        )
        print(count, rows, kv_tokens, *cells, sep=" | ", flush=True)


def overhead(queries: list[Query], forecasts: list[Forecast]) -> None:
    print("\nThe core's own time, step by step with no model, all prompts waiting at once")
    for count in (10_000, 100_000):
        many, late = (list(islice(cycle(each), count)) for each in (queries, forecasts))
        backend, began = Replay(lambda step: [0] * len(step.sampled())), time.perf_counter()
        done = work(
            LengthAware(), many, 0.0, Capacity(AMPLE, Limits(256, 1024)), late, TAIL, backend
        )
        seconds = time.perf_counter() - began
        shares = (f"{seconds / cost.seconds(done):.2%}" for cost in COSTS)
        print(f"{count}: {seconds:.1f} s, {1e3 * seconds / done.steps:.2f} ms a step;", *shares)


if __name__ == "__main__":
    sample = load_splits(DataSpec(name="alpaca_vicuna", limit=1024), for_scheduling=True).eval
    predicted = load_predictor(sys.argv[1]).predict([query.prompt for query in sample])
    against_arrival(sample, predicted)
    overhead(sample, predicted)
