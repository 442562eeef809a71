"""Why simulated gains differ from the paper's Tables 4 and 5: python benchmarks/authors.py

The first column's cost model has no price for a token, which their figure cannot tell. From the
third on, each column adds one trait of the authors' code to the column before it.
"""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

from policy import lengths_of, requests_for

from lpp.data.datasets import VICUNA, VICUNA_LIMIT, DataSpec, load_splits
from lpp.data.records import Query
from lpp.engine import Capacity, Core, CostModel, Engine, ModelSpec, Work, answers
from lpp.engine.backends import Simulate
from lpp.experiments.scheduling.calibration import fit_authors
from lpp.perception import load_predictor, train_predictor
from lpp.perception.saved import Recipe
from lpp.perception.stand_in import StandIn
from lpp.reporting import published
from lpp.scheduling import Forecast, Limits, Request, SequenceScheduling, Step, Vanilla
from lpp.scheduling.static import StaticBatch
from lpp.settings import settings

SIZES = {50: 256, 100: 128, 150: 64, 200: 32}  # their batch size for each cell; longer ones get 16
TRAITS = ("their VBS", "padding", "their FCR")


@settings
class Theirs(SequenceScheduling):
    tabled: bool = False
    swap: object = None  # called with the requests that are about to be recomputed

    def plan(self) -> list[StaticBatch]:
        if self.failed and callable(self.swap):
            self.swap(self.failed)
        return self._by_table() if self.tabled and self.vbs and not self.failed else super().plan()

    def _by_table(self) -> list[StaticBatch]:
        """A cell's last batch joins the next cell if it is less than half full."""
        group, batches, left = self.take(self.group_size), [], []
        for cell in sorted({self._round_up(self._length(request)) for request in group}):
            rows = [r for r in group if self._round_up(self._length(r)) == cell] + left
            size = SIZES.get(cell, self.batch_size)
            cut = [rows[i : i + size] for i in range(0, len(rows), size)]
            left = cut.pop() if len(cut[-1]) < max(size // 2, self.batch_size) else []
            batches += [StaticBatch(batch, cell) for batch in cut]
        return [*batches, StaticBatch(left, cell)] if left else batches


class Padded(Simulate):
    """Every row is as long as the batch's longest prompt, and none shares a prefix."""

    def _seconds(self, step: Step, work: Work) -> float:
        rows, first = len(step.requests), step.requests[0]
        width = max(request.prompt_len for request in step.requests)
        if not first.generated:
            return self._cost.seconds(Work(1, rows * width, rows, rows * width))
        padding = sum(width - request.prompt_len for request in step.requests)
        return self._cost.seconds(replace(work, keys=work.keys + padding * work.steps))


def seconds(
    cost: CostModel,
    traits: tuple[str, ...],
    queries: list[Query],
    forecasts: list[Forecast] | None = None,
    **switches: bool,
) -> float:
    lengths, requests = lengths_of(queries, 0.0), requests_for(queries)
    rng, every = random.Random(0), list(lengths.values())

    def swap(failed: list[Request]) -> None:
        """Their code looks failures up in the wrong order, and so recomputes other prompts."""
        for request in failed:
            backend.add(request, rng.choice(every))

    policy = Vanilla()
    if forecasts:
        faults = {"tabled": "their VBS" in traits, "swap": "their FCR" in traits and swap}
        policy = Theirs(**faults, **switches)
        for request, forecast in zip(requests, forecasts, strict=True):
            request.forecast = forecast
    backend = (Padded if "padding" in traits else Simulate)(cost)
    core = Core(policy, backend, Capacity(cost.kv_tokens, Limits(256, 1 << 20)))
    list(answers(core, requests, lengths.get))
    return core.now()


def stand_in(train: list[Query], queries: list[Query], target: str) -> tuple[list[Forecast], Work]:
    """Its forecasts, and the work that it is charged for."""
    with tempfile.TemporaryDirectory() as folder:
        recipe, engine = Recipe(train, VICUNA, VICUNA_LIMIT), Engine(ModelSpec(name=VICUNA))
        train_predictor(StandIn(target=target), engine, recipe, Path(folder))
        predictor = load_predictor(folder)
    return predictor.predict([query.prompt for query in queries]), predictor.work


def main() -> None:
    splits = load_splits(DataSpec(name="alpaca_vicuna"), for_scheduling=True)
    queries = splits.eval
    longest, mean = (stand_in(splits.train, queries, target) for target in ("max", "mean"))
    rows = {
        "oracle": ([Forecast(query.lengths[0]) for query in queries], Work(), {}),
        "oracle_max": ([Forecast(max(query.lengths)) for query in queries], Work(), {}),
        "mean_target": (*mean, {}),
    }
    for name in published.TABLE_5:
        rows[name] = (*longest, {switch: switch in name for switch in ("binning", "fcr", "vbs")})
    columns = [(fit_authors(token_s=0)[0], ())]
    columns += [(fit_authors()[0], TRAITS[:count]) for count in range(len(TRAITS) + 1)]
    vanilla = [seconds(*column, queries) for column in columns]
    print("Speed-up over vanilla", "figure alone", "lpp", *TRAITS, "published", sep=" | ")
    for name, (forecasts, work, switches) in rows.items():
        times = (
            cost.seconds(work) + seconds(cost, traits, queries, forecasts, **switches)
            for cost, traits in columns
        )
        gains = (f"{plain / time:.2f}" for plain, time in zip(vanilla, times, strict=True))
        theirs = published.SCHEDULING.get(name, {}).get("published_speedup", "")
        print(name, *gains, theirs, sep=" | ")


if __name__ == "__main__":
    main()
