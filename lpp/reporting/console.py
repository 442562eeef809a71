"""Tables on a terminal."""

import rich.box
import rich.console
import rich.table
from rich.text import Text

from lpp.reporting.tables import Table


def show(table: Table) -> None:
    # As Text, a name is never taken for markup.
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in table.shown():
        side = "right" if table.is_numeric(column) else "left"
        grid.add_column(Text(column.full_title), justify=side, overflow="fold")  # type: ignore[arg-type]
    for cells in table.cells():
        grid.add_row(*map(Text, cells))
    console = rich.console.Console()
    if not console.is_terminal:
        console.width = 240
    console.print(Text(f"\n{table.title}", "bold"))
    parts = Text(table.caption, "dim"), grid.columns and grid, Text(table.note, "dim")
    for part in filter(None, parts):
        console.print(part)
