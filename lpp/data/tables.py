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
        if not _is_title(above, texts, below):
            first = next(filter(None, map(filled, above)))
            hint = f"if line {line} is the header, remove the lines above it"
            raise UserError(f"{shape.not_among(first)}; {hint}")
        for name in shape.columns:
            if list(map(folded, texts)).count(name) > 1:
                raise BadLine(line, f"two columns are called {name}; rename one")
        return Header(line, texts, any(row and row[0].startswith(_FENCE) for row in above))
    return None


def _is_title(above: list[list[str]], header: list[str], width_below: int) -> bool:
    """Otherwise `header` may be a row of data, one of whose cells happens to be a column's name."""
    names, spaced = filled(header), _is_prose(header)
    rows = [row for row in above if filled(row) and not row[0].startswith((_FENCE, "sep="))]
    if not rows:
        return True
    first, own = "".join(rows[0]), "".join(header)
    if any(first.count(other) == own.count(other) > 0 for other in ",;\t"):
        return False  # they are a table with that delimiter
    if spaced and width_below == 1:
        return False  # one column of text, some of it with commas
    wide = [row for row in rows if len(filled(row)) > 1 and (spaced or not _is_prose(row))]
    if len(names) == 1:  # a header would be one word, with its rows right under it
        return not wide and (" " in first.strip() or not filled(above[-1]))
    # An export's details are pairs over a wider table.
    pairs = all(len(filled(row)) == 2 < len(names) and row[0].strip() for row in wide)
    return not wide or (pairs and not any(map(_NUMBER.fullmatch, names)))


def _is_prose(cells: list[str]) -> bool:
    """A space follows each delimiter, as in a sentence."""
    return len(filled(cells)) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)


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
