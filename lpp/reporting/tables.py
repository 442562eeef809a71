"""Tables of result rows, as every format shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    format: str = ""  # a format spec, for numbers
    spread: str = ""  # the key of an interval, shown in brackets after the value

    @property
    def published(self) -> bool:
        return self.key.startswith("published_")

    @property
    def full_title(self) -> str:
        """For formats that cannot draw one heading over the published columns."""
        return f"Published: {self.title}" if self.published else self.title


# Where a figure comes from. What all of a table's rows share is said once, in its caption.
SETTING = [
    Column(key, key.title())
    for key in ("backend", "model", "dtype", "path", "hardware", "data", "repeats", "replicates")
]


@dataclass(frozen=True)
class Table:
    name: str  # short, for files and W&B
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    note: str = ""
    unmeasured: Sequence[Row] = ()  # published rows that the run has no figure for
    skipped: str = ""  # why it has no rows

    def shown(self) -> list[Column]:
        """Ours, then the published ones. An empty column is left out, unless a row asks for it."""
        rows, listed = [*self.rows, *self.unmeasured], {column.key for column in self.columns}
        varying = [c for c in SETTING if len(self._values(c)) > 1 and c.key not in listed]
        ours = [c for c in self.columns if not c.published]
        return [
            *(c for c in [*ours, *varying] if any(row.get(c.key) is not None for row in rows)),
            *(c for c in self.columns if c.published and any(c.key in row for row in rows)),
        ]

    def cells(self) -> list[list[str]]:
        """Of the shown columns. A missing value is blank."""
        columns = self.shown()
        return [[_cell(row, c) for c in columns] for row in (*self.rows, *self.unmeasured)]

    def is_numeric(self, column: Column) -> bool:
        values = (row.get(column.key) for row in (*self.rows, *self.unmeasured))
        return not any(isinstance(value, str | bool) for value in values)

    @property
    def caption(self) -> str:
        if self.skipped:
            return f"Skipped: {self.skipped}."
        return caption({c.key: own.pop() for c in SETTING if len(own := self._values(c)) == 1})

    def _values(self, column: Column) -> set[str]:
        return {str(row[column.key]) for row in self.rows if row.get(column.key)}


def caption(setting: Row) -> str:
    return " ".join(f"{c.title}: {setting[c.key]}." for c in SETTING if setting.get(c.key))


def _cell(row: Row, column: Column) -> str:
    text, interval = _text(row.get(column.key), column.format), row.get(column.spread)
    return f"{text} ({_text(interval, column.format)})" if interval else text


def _text(value: Any, spec: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):  # an interval
        return " to ".join(_text(end, spec) for end in value)
    if isinstance(value, int | float):
        return format(value, spec)
    return "" if value is None else " ".join(str(value).split())
