"""`results.json`: all that a run measured, and enough to draw it again."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lpp.atomic import staged
from lpp.errors import UserError, describe
from lpp.reporting.tables import SETTING, Column, Row, Table

FORMAT = 1
FILE = "results.json"


@dataclass(frozen=True)
class Chart:
    name: str  # of its file, and of the function in `figures` that draws it
    title: str
    data: dict[str, Any]  # that function's arguments
    note: str = ""


@dataclass(frozen=True)
class Logged:
    """A W&B run, and the metrics that it logged while training."""

    id: str
    project: str
    curves: list[str]


@dataclass
class Results:
    config: dict[str, Any]
    environment: dict[str, Any] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    figures: list[Chart] = field(default_factory=list)
    wandb: Logged | None = None

    @property
    def rows(self) -> list[Row]:
        return [{"table": table.name, **row} for table in self.tables for row in table.rows]

    def write(self, folder: Path) -> None:
        layouts = [{k: v for k, v in vars(t).items() if k != "rows"} for t in self.tables]
        data = {"format": FORMAT, **vars(self), "tables": layouts, "rows": self.rows}
        with staged(folder / FILE) as draft:
            draft.write_text(json.dumps(data, indent=2, allow_nan=False, default=vars) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise UserError(f"its format is {data['format']!r}, and this lpp reads {FORMAT}")
            rows: dict[str, list[Row]] = {}
            for row in data["rows"]:
                rows.setdefault(row.pop("table"), []).append(row)
            layouts = {layout["name"]: layout for layout in data.get("tables", ())}
            data["tables"] = [
                (layouts.get(name) or _plain_layout(name, rows[name]))
                | {"rows": rows.get(name, [])}
                for name in layouts | rows
            ]
            if not data["tables"]:
                raise UserError("it has no rows")
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            raise UserError(f"{path} is not a run's {FILE}: {describe(error)}") from error
        except KeyError as error:
            raise UserError(f"{path} is not a run's {FILE}: {error} is missing") from error
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path} cannot be read as a run's {FILE}: {error}") from error


def _plain_layout(name: str, rows: list[Row]) -> dict[str, Any]:
    """For rows that were saved with no layout: a column for each key."""
    said = {column.key for column in SETTING}
    keys = dict.fromkeys(key for row in rows for key in row if key not in said)
    columns = [Column(key, key.removeprefix("published_"), ".6g") for key in keys]
    return {"name": name, "title": name, "columns": columns}
