"""One run: its engine and data, the stages that it asks for, and where its results go."""

import copy
import json
import logging
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from lpp.atomic import staged
from lpp.data.datasets import BUNDLED, VICUNA, DataSpec, load_splits
from lpp.data.records import Query
from lpp.engine import Engine
from lpp.engine.hub import folder_version, revision
from lpp.experiments.config import Config
from lpp.experiments.environment import code_version, environment, source_version
from lpp.experiments.lengths import Sampler
from lpp.experiments.store import Store
from lpp.perception import Predictor, load_predictor, train_predictor
from lpp.perception.saved import FORMAT, Recipe, find_predictor
from lpp.reporting.tables import Column, Row, Table, show
from lpp.reporting.tracking import Tracker
from lpp.settings import cache_dir, digest

log = logging.getLogger(__name__)

RESULTS_FORMAT = 1
SHIPPED_PREDICTORS = BUNDLED / "predictors"


class Run:
    def __init__(self, config: Config, raw: dict[str, Any], script: str) -> None:
        """`raw` is the same config as plain data, for the record."""
        self.config, self.out = config, config.out
        self.engine = Engine(config.model, config.engine)
        self.sampler = Sampler(
            self.engine, config.max_tokens, config.seed, config.use_shipped, config.replicas
        )
        self.rows: list[Row] = []
        self._raw, self._script = raw, script
        self._measured: dict[str, Any] = {}
        self._predictors: dict[str, Predictor] = {}

    def __enter__(self) -> Self:
        self.out.mkdir(parents=True, exist_ok=True)
        self.tracker = Tracker(self.config.wandb, self._script, self._raw, self.out)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.tracker.finish(failed=error_type is not None)
        if self.rows:
            log.info("Results are in %s", self.out / "results.json")

    @property
    def lengths_model(self) -> str:
        """The model whose response lengths the data has, or will be given."""
        return VICUNA if self.config.data.is_paper else self.config.model.name

    def eval_queries(
        self, for_scheduling: bool = False, data: DataSpec | None = None
    ) -> list[Query]:
        """They have lengths only if those came with the data; `sampler.label` adds the rest."""
        return load_splits(data or self.config.data, for_scheduling).eval

    @cached_property
    def train_queries(self) -> list[Query]:
        """Stage 1's output for the training split."""
        queries = self.sampler.label(load_splits(self.config.data).train)
        longest = np.array([max(query.lengths) for query in queries])
        lengths = np.concatenate([query.lengths for query in queries])
        summary = {
            "prompts": len(queries),
            "mean_length": float(lengths.mean()),
            "mean_max_length": float(longest.mean()),
            "at_limit": float((lengths >= self.config.max_tokens).mean()),
        }
        self.tracker.log(summary, "lengths")
        self.tracker.table(Table("lengths", "Stage 1", [Column(k, k) for k in summary], [summary]))
        return queries

    def predictor(self, settings: Predictor) -> Predictor:
        """Stage 2's output, ready to predict."""
        key = digest(settings)
        if key not in self._predictors:
            self._predictors[key] = load_predictor(self.predictor_folder(settings), self.engine)
        return self._predictors[key]

    def predictor_folder(self, settings: Predictor) -> Path:
        """The predictor as shipped or cached; it is trained if it is neither."""
        config = self.config
        recipe = Recipe(
            queries=self.train_queries if settings.learns else [],
            trained_for=self.lengths_model,
            limit=config.max_tokens,
            seed=config.seed,
        )
        if config.use_shipped and (
            found := find_predictor(SHIPPED_PREDICTORS, settings, self.engine, recipe)
        ):
            return found
        reader = settings.reader_spec(config.model)
        weights = revision(reader) if settings.learns and settings.reads_with_model else None
        key = digest(FORMAT, settings, config.model, weights, recipe, source_version(settings))
        folder = cache_dir() / "predictors" / f"{settings.name}-{key}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                if settings.learns:
                    log.info(
                        "Stage 2: training %s on %d prompts", settings.name, len(recipe.queries)
                    )
                track = partial(self.tracker.log, prefix=f"train/{settings.name}")
                with staged(folder) as draft:
                    train_predictor(copy.copy(settings), self.engine, recipe, draft, track)
        return folder

    def predictor_version(self, settings: Predictor) -> str:
        """For the keys of results that depend on the trained predictor."""
        return folder_version(self.predictor_folder(settings))

    def measured(self, inputs: Any, measure: Callable[[], Any], real: bool = True) -> Any:
        """`measure()`, or its JSON result from an earlier run of the same code on the same inputs.

        The model and the sampling settings count as inputs; if `real`, so does the machine.
        """
        config = self.config
        machine = (environment(with_torch=True), revision(config.model)) if real else None
        code = code_version(config.policy, config.predictor, config.experiment)
        shared = replace(
            config, experiment=None, out=Path(), rerun=False, wandb=type(config.wandb)()
        )
        key, store = digest(inputs, shared, machine, code), Store("results")
        if key not in self._measured:
            if not config.rerun and (stored := store.get([key])):
                if real:
                    log.info("  kept from an earlier run; rerun=true measures it again")
                self._measured |= stored
            else:
                self._measured[key] = measure()
                store.put(key, self._measured[key])
        return self._measured[key]

    def report(self, table: Table) -> None:
        """Print a table, log it, and add its rows to `results.json`."""
        show(table)
        self.tracker.table(table)
        for row in table.rows:
            self.tracker.log(row, f"{table.name}/{row['name']}")
            self.rows.append({"table": table.name, **row})
        results = {
            "format": RESULTS_FORMAT,
            "config": self._raw,
            "environment": environment(with_torch="torch" in sys.modules),
            "rows": self.rows,
        }
        with staged(self.out / "results.json") as draft:
            draft.write_text(json.dumps(results, indent=2, allow_nan=False) + "\n")
