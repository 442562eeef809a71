"""Weights & Biases. Nothing leaves the machine unless the mode is `online`."""

import os
from pathlib import Path
from typing import Any, Literal

from lpp.reporting.results import Logged
from lpp.reporting.tables import Table
from lpp.settings import settings


@settings
class WandbSpec:
    mode: Literal["offline", "online", "disabled"] = "offline"
    project: str = "lpp"
    entity: str | None = None


def table_key(table: str) -> str:
    return f"tables/{table}"


def row_prefix(table: str, row: str) -> str:
    return f"{table}/{row}"


class Tracker:
    def __init__(self, spec: WandbSpec, job: str, config: dict[str, Any], folder: Path) -> None:
        self._run = None
        self.logged: Logged | None = None
        if spec.mode == "disabled":
            return
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # it would go out even when offline
        import wandb

        self._run = wandb.init(
            mode=spec.mode,
            project=spec.project,
            entity=spec.entity,
            job_type=job,
            config=config,
            dir=folder,
            settings=wandb.Settings(
                console="off", silent=spec.mode == "offline", x_disable_stats=True, disable_git=True
            ),
        )
        self.logged = Logged(self._run.id, spec.project, [])

    def log(self, metrics: dict[str, Any], prefix: str) -> None:
        if self._run:
            numbers = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
            self._run.log({f"{prefix}/{key}": value for key, value in numbers.items()})

    def training(self, predictor: str, metrics: dict[str, float]) -> None:
        self.log(metrics, f"train/{predictor}")
        if self.logged:
            losses = (f"train/{predictor}/{key}" for key in metrics if key.endswith("loss"))
            self.logged.curves.extend(key for key in losses if key not in self.logged.curves)

    def table(self, table: Table) -> None:
        if self._run and table.rows:
            import wandb

            keys = [column.key for column in table.shown()]
            data = [[row.get(key) for key in keys] for row in table.rows]
            self._run.log({table_key(table.name): wandb.Table(columns=keys, data=data)})
            for row in table.rows:
                if "name" in row:
                    self.log(row, row_prefix(table.name, row["name"]))

    def finish(self, failed: bool) -> None:
        if self._run:
            self._run.finish(exit_code=int(failed))
