"""Tables of result rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table
from rich.text import Text

Row = dict[str, Any]


class Column(NamedTuple):
    key: str
    title: str
    format: str = ""  # a format spec, for numbers


ACCURACY = [
    Column("error", "Error", ".1f"),
    Column("acc50", "Acc-50", ".1%"),
    Column("acc100", "Acc-100", ".1%"),
]


@dataclass(frozen=True)
class Table:
    name: str  # short, for files and W&B
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    note: str = ""

    def cells(self) -> list[list[str]]:
        """The header, then the rows. A missing value is blank, and an empty column is left out."""
        used = [c for c in self.columns if any(row.get(c.key) is not None for row in self.rows)]
        body = [[_cell(row.get(c.key), c.format) for c in used] for row in self.rows]
        return [[column.title for column in used], *body]


def _cell(value: Any, spec: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):  # an interval
        return " to ".join(format(end, spec) for end in value)
    return "" if value is None else format(value, spec)


def show(table: Table) -> None:
    header, *body = table.cells()
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for i, title in enumerate(header):
        grid.add_column(Text(title), justify="right" if i else "left", overflow="fold")
    for cells in body:
        grid.add_row(*map(Text, cells))  # as Text, a name is never taken for markup
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 200
    console.print(Text(f"\n{table.title}", "bold"), grid)
    if table.note:
        console.print(Text(table.note, "dim"))
