"""Rows of cells, from text or a workbook: which is the header, and the rows that are under it."""

import re
from collections.abc import Collection, Iterable
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from lpp.data.chats import folded
from lpp.data.shapes import Shape
from lpp.data.text_files import MAX_ROW, TOO_LARGE, BadLine, Values
from lpp.errors import UserError

HEADER_WITHIN = 1000  # rows
_NUMBER = re.compile(r"[-+]?[\d.,]*\d")
_FENCE = "```"  # around a table that was copied from a chat

Cells = Iterable[tuple[int, list[Any]]]  # each row with the number of its first line


class Header(NamedTuple):
    line: int
    cells: list[str]
    fenced: bool

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]


def filled(cells: Iterable[Any]) -> list[str]:
    return [text for cell in cells if (text := str(cell).strip())]


def find_header(rows: Cells, shape: Shape) -> Header | None:
    """The first row that names the prompts' column. Only a title may be above it."""
    above: list[list[str]] = []
    rows = iter(rows)
    for line, cells in islice(rows, HEADER_WITHIN):
        texts = list(map(str, cells))
        if not shape.found_in(texts):
            above.append(texts)
            continue
        below = next(
            (len(row) for _, row in islice(rows, HEADER_WITHIN) if filled(row)), len(cells)
        )
        if not _is_title(above, filled(texts), below):
            first = next(filter(None, map(filled, above)))
            hint = f"if line {line} is the header, remove the lines above it"
            raise UserError(f"{shape.not_among(first)}; {hint}")
        for name in shape.columns:
            if list(map(folded, texts)).count(name) > 1:
                raise BadLine(line, f"two columns are called {name}; rename one")
        return Header(line, texts, any(row and row[0].startswith(_FENCE) for row in above))
    return None


def _is_title(above: list[list[str]], names: list[str], width_below: int) -> bool:
    """Otherwise `names` may be a row of data, one of whose cells happens to be a column's name."""
    rows = [row for row in above if filled(row) and not re.match("# |```|sep=", row[0].lstrip())]
    if not rows:
        return True
    if len(names) > 1 == width_below:  # one column of text, some of it with commas
        return False
    if len(names) > 1 and all(len(filled(row)) == 1 for row in rows):
        return True
    if any(map(_NUMBER.fullmatch, names)):
        return False
    # Details of an export are pairs over a wider table. A title of any width is set off by a gap.
    wide = [row for row in rows if len(filled(row)) > min(2, len(names) - 1) or not row[0].strip()]
    return not wide or (len(wide) == 1 and not filled(above[-1]))


def records(rows: Cells, header: Header, too_many: str = "") -> Values:
    """The rows under `header`. `too_many` refuses cells past its last, with that advice."""
    names, named = header.names, filled(header.cells)
    for line, cells in rows:
        texts = filled(cells)
        repeated = len(texts) > 1 and texts == named  # the header again, where files were joined
        if line <= header.line or not texts or repeated or (header.fenced and texts == [_FENCE]):
            continue
        if sum(map(len, texts)) > MAX_ROW:
            raise BadLine(line, TOO_LARGE)
        if too_many and filled(cells[len(names) :]):
            raise BadLine(line, f"{len(cells)} cells under a header of {len(names)}; {too_many}")
        row: dict[str, Any] = {}
        for i, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
            if name or str(cell).strip():
                row[free_name(name or f"column_{i}", row, f"{{}}_{i}")] = cell
        yield line, row


def free_name(name: str, taken: Collection[str], pattern: str) -> str:
    while name in taken:
        name = pattern.format(name)
    return name
