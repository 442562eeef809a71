"""One run: its engine and data, the stages that it asks for, and where its results go."""

import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lpp.data.datasets import Data
from lpp.data.records import Query
from lpp.engine import Engine
from lpp.engine.spec import BackendName
from lpp.experiments.config import Config
from lpp.experiments.environment import code_version, environment, hardware
from lpp.experiments.stages.lengths import LengthSampler
from lpp.experiments.stages.predictors import Predictors
from lpp.experiments.store import Store
from lpp.model.hub import revision
from lpp.perception import Predictor
from lpp.perception.saved import Recipe
from lpp.reporting.console import show
from lpp.reporting.report import PAGE, write_report
from lpp.reporting.results import FILE, Chart, Results
from lpp.reporting.tables import Column, Row, Table
from lpp.reporting.tracking import Tracker, WandbSpec
from lpp.settings import digest

log = logging.getLogger(__name__)


class Run:
    def __init__(self, config: Config, raw: dict[str, Any], script: str) -> None:
        """`raw` is the same config as plain data, for the record."""
        self.config, self.out = config, config.out
        self.engine = Engine(config.model, config.engine)
        self.data = Data(config.data)  # with lengths only if it records them; see `sampler.label`
        self.max_tokens = config.max_tokens or self.data.limit()
        self.sampler = LengthSampler(
            self.engine, self.max_tokens, config.sample_seed, config.use_shipped, config.replicas
        )
        # Lengths recorded elsewhere, even for this model, are not those of its answers here.
        self.own_sampler = replace(self.sampler, use_shipped=False)
        self.predictors = Predictors(
            self.engine,
            self._recipe,
            use_shipped=config.use_shipped and script != "train_predictor",
            track=lambda name, metrics: self.tracker.training(name, metrics),
        )
        # A replicate of a schedule keeps its predictors, so that only the order differs.
        self.seeds_training = script != "bench_schedule"
        self.results, self.script = Results(raw | {"max_tokens": self.max_tokens}), script
        self._measured: dict[str, Any] = {}
        self._reused = False

    def __enter__(self) -> Self:
        self.out.mkdir(parents=True, exist_ok=True)
        self.tracker = Tracker(self.config.wandb, self.script, self.results.config, self.out)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        # The next run of a sweep needs the device's memory.
        self.predictors.unload()
        self.engine.unload()
        self.tracker.finish(failed=error_type is not None)
        if self.results.tables and not error_type:
            write_report(self.results, self.out)
            log.info("\nResults are in %s, and drawn in %s", self.out / FILE, self.out / PAGE)
        if self._reused:
            log.info("Some timings were kept from an earlier run; rerun=true measures them again")

    @property
    def lengths_model(self) -> str:
        """The model whose response lengths the data has, or will be given."""
        return self.config.data.answered_by or self.config.model.name

    @cached_property
    def train_queries(self) -> list[Query]:
        """Stage 1's output for the training split."""
        queries = self.sampler.label(self.data.train)
        longest = np.array([max(query.lengths) for query in queries])
        lengths = np.concatenate([query.lengths for query in queries])
        summary = {
            "prompts": len(queries),
            "mean_length": float(lengths.mean()),
            "mean_max_length": float(longest.mean()),
            "at_limit": float((lengths >= self.max_tokens).mean()),
        }
        self.tracker.log(summary, "lengths")
        self.tracker.table(Table("lengths", "Stage 1", [Column(k, k) for k in summary], [summary]))
        return queries

    def _recipe(self, predictor: Predictor) -> Recipe:
        return Recipe(
            queries=self.train_queries if predictor.learns else [],
            trained_for=self.lengths_model,
            limit=self.max_tokens,
            seed=self.config.seed if self.seeds_training else 0,
        )

    def measured(self, inputs: Any, measure: Callable[[], Any], real: bool = True) -> Any:
        """`measure()`, or its JSON result from an earlier run of this code on these inputs."""
        return self.measured_together([inputs], lambda _: [measure()], real)[0]

    def measured_together(
        self, inputs: Sequence[Any], measure: Callable[[list[int]], Iterable[Any]], real: bool
    ) -> list[Any]:
        """A result for each of `inputs`. `measure` is given the places of those not in the cache.

        The model and the sampling settings count as inputs; if `real`, so does the machine.
        """
        common = self._settings, self._machine if real else None
        keys, store = [digest(item, common) for item in inputs], Store("results")
        if (new := [key for key in keys if key not in self._measured]) and not self.config.rerun:
            self._measured |= (stored := store.get(new))
            self._reused |= real and bool(stored)
        if missing := [i for i, key in enumerate(keys) if key not in self._measured]:
            for i, result in zip(missing, measure(missing), strict=True):
                self._measured[keys[i]] = result
                store.put(keys[i], result)
        return [self._measured[key] for key in keys]

    @cached_property
    def _settings(self) -> str:
        config = self.config
        code = code_version(config.policy, config.order, config.predictor, config.experiment)
        unrelated = {"experiment": None, "out": Path(), "rerun": False, "wandb": WandbSpec()}
        return digest(replace(config, **unrelated), self.max_tokens, code)  # type: ignore[arg-type]

    @cached_property
    def _machine(self) -> str:
        return digest(environment(with_torch=True), revision(self.config.model))

    def setting(self, backend: BackendName) -> Row:
        """Where a figure on `backend` comes from."""
        config, cost = self.config, self.config.engine.cost
        if backend == "simulate" and cost:
            model, machine = self.lengths_model, f"a cost model of {cost.origin}"
        else:
            model, machine = config.model.name, hardware(config.engine.device)
        return {"backend": backend, "model": model, "hardware": machine}

    def report(self, *parts: Table | Chart) -> None:
        """Add tables and figures to `results.json`. A table is also printed and logged."""
        for part in parts:
            if isinstance(part, Chart):
                self.results.figures.append(part)
            else:
                show(part)
                self.tracker.table(part)
                self.results.tables.append(part)
        self.results.environment = environment(with_torch="torch" in sys.modules)
        self.results.wandb = self.tracker.logged
        self.results.write(self.out)
