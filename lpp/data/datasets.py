"""The data sets, each with a fixed split into training and evaluation prompts."""

import json
import logging
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import FilePath

from lpp.data import traffic
from lpp.data.files import read_queries
from lpp.data.records import TEMPERATURES, Query, Splits
from lpp.data.sources import load
from lpp.errors import UserError
from lpp.settings import Count, digest, settings

log = logging.getLogger(__name__)

BUNDLED = Path(__file__).parent / "bundled"
VICUNA, VICUNA_LIMIT = "lmsys/vicuna-7b-v1.1", 512  # what the paper's lengths were recorded with
WILD = "seed_prompts_en.jsonl"


@settings
class DataSpec:
    name: Literal[
        "bundled", "alpaca", "alpaca_vicuna", "wild", "seed_tasks", "traffic", "arena_hard"
    ] = "bundled"
    path: FilePath | None = None  # the user's file, instead of `name`
    hub: str | None = None  # a hub data set, instead of `name`
    split: str = "train"  # of the hub data set
    column: str | None = None
    limit: Count | None = None  # on evaluated prompts
    train_limit: Count | None = None
    sample_limit: Count | None = None  # on each split, unless its lengths are already recorded
    proxy: str | None = None  # for configs: who reads prompts when the lengths' model is too large

    @property
    def is_users(self) -> bool:
        return bool(self.path or self.hub)

    @property
    def is_paper(self) -> bool:
        return self.name == "alpaca_vicuna" and not self.is_users

    @property
    def answered_by(self) -> str | None:
        """The model whose lengths one of our data sets records."""
        return (
            None
            if self.is_users
            else VICUNA
            if self.is_paper
            else traffic.ANSWERED_BY.get(self.name)
        )

    @property
    def title(self) -> str:
        return self.path.name if self.path else self.hub or self.name


class Data:
    """A data set, which is read once, when it is first needed."""

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    @cached_property
    def train(self) -> list[Query]:
        return _cap(self._whole.train, self.spec.train_limit, self.spec.sample_limit, "train_limit")

    @cached_property
    def eval(self) -> list[Query]:
        return _cap(self._whole.eval, self.spec.limit, self.spec.sample_limit, "limit")

    @cached_property
    def scheduled(self) -> list[Query]:
        """The evaluation prompts; of the paper's, the authors' own sample."""
        if not self.spec.is_paper:
            return self.eval
        order = np.random.RandomState(42).permutation(len(self._whole.eval))
        return [self._whole.eval[i] for i in order[: self.spec.limit]]

    def limit(self) -> int:
        """On responses: the one that they were recorded with, or the longest in the user's data."""
        if self.spec.answered_by in traffic.ANSWERED_BY.values():
            return traffic.LIMIT
        queries = [*self._whole.train, *self._whole.eval] if self.spec.is_users else []
        return max([VICUNA_LIMIT, *(length for query in queries for length in query.lengths)])

    @cached_property
    def _whole(self) -> Splits:
        return _load(self.spec)


def load_splits(spec: DataSpec, for_scheduling: bool = False) -> Splits:
    data = Data(spec)
    return Splits(data.train, data.scheduled if for_scheduling else data.eval)


def _cap(queries: list[Query], limit: int | None, default: int | None, key: str) -> list[Query]:
    if limit is None and default and len(queries) > default and not all(q.lengths for q in queries):
        log.info("Taking %d of %d prompts; data.%s sets how many", default, len(queries), key)
        limit = default
    return queries[:limit]


def _load(spec: DataSpec) -> Splits:
    if spec.path:
        return _split(read_queries(spec.path, spec.column), str(spec.path))
    if spec.hub:
        return _split(_from_hub(spec.hub, spec), spec.hub)
    if spec.name in traffic.ANSWERED_BY:
        return traffic.traffic() if spec.name == "traffic" else traffic.arena_hard()
    if spec.name == "bundled":
        rows = list(map(json.loads, (BUNDLED / "prompts.jsonl").read_bytes().splitlines()))
        return Splits(
            *([Query(r["prompt"]) for r in rows if r["split"] == s] for s in ("train", "eval"))
        )

    tasks = load("alpaca_data.json")
    train = _alpaca(tasks, "train", spec.is_paper)
    # As in the paper, predictors for the other prompt sets are trained on Alpaca.
    if spec.name == "wild":
        return Splits(train, wild_queries())
    if spec.name == "seed_tasks":
        rows = load("seed_tasks.jsonl")
        return Splits(train, [_task(row | row["instances"][0]) for row in rows])
    return Splits(train, _alpaca(tasks, "val", spec.is_paper))


def wild_queries() -> list[Query]:
    return [_task(row) for row in load(WILD)]


def _task(task: dict[str, Any], lengths: tuple[int, ...] = ()) -> Query:
    return Query(f"{task['instruction']}\n{task.get('input', '')}".strip(), lengths)


def _alpaca(tasks: list[dict[str, Any]], split: str, recorded: bool) -> list[Query]:
    # `L_gt`, the length of Alpaca's own answer, is not known when a request arrives: never read it.
    keys = [f"L_t{temperature}" for temperature in TEMPERATURES] if recorded else []
    rows = load(f"alpaca-{split}-10k-length.json")
    return [_task(tasks[int(row["id"]) - 1], tuple(row[key] for key in keys)) for row in rows]


def _from_hub(name: str, spec: DataSpec) -> list[Query]:
    import tempfile

    import datasets

    try:
        table = datasets.load_dataset(name, split=spec.split)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"the data set {name} could not be loaded ({' '.join(str(error).split())[:200]}); "
            "save its prompts to a file and give that as data.path="
        ) from error
    with tempfile.TemporaryDirectory() as folder:  # so that the one reader finds its prompts
        path = Path(folder) / f"{Path(name).name}.parquet"
        table.to_parquet(path)
        return read_queries(path, spec.column)


def _split(queries: list[Query], name: str) -> Splits:
    """A fifth for evaluation, by each prompt's hash, so that a repeated prompt is on one side."""
    keyed = sorted(((digest(query.prompt), query) for query in queries), key=lambda pair: pair[0])
    held_out = {key for key, _ in keyed[: max(1, len(keyed) // 5)]}
    train = [query for key, query in keyed if key not in held_out]
    if not train:
        raise UserError(f"{name} needs at least two different prompts, to train and to evaluate")
    return Splits(train, [query for key, query in keyed if key in held_out])
