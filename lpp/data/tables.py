"""CSV, TSV and Parquet, read a row at a time."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from lpp.data.json_text import deeper_than, dumps
from lpp.data.shapes import folded, no_column, prompt_columns
from lpp.data.text_files import MAX_DEPTH, MAX_ROW, TOO_DEEP, TOO_LARGE, BadLine, Values, lines
from lpp.errors import UserError

HEADER_WITHIN = 1000  # rows
# A table of one column has no delimiter, so its commas are text. No line holds this character.
_NO_DELIMITER = "\udc80"


def read_csv(path: Path, column: str | None) -> Values:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    start, delimiter, names = _find_header(path, column)
    for line, cells in _cells(path, delimiter, skip=start):
        if not any(cell.strip() for cell in cells):
            continue
        if sum(map(len, cells)) > MAX_ROW:
            raise BadLine(line, TOO_LARGE)
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = f"{len(cells)} cells under a header of {len(names)}"
            raise BadLine(line, f"{cause}; put quotes around text that contains {delimiter!r}")
        row: dict[str, str] = {}
        for i, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
            if name or cell.strip():
                name = name or f"column_{i}"
                row[free_name(name, row, f"{{}}_{i}")] = cell
        yield line, row


def free_name(name: str, taken: Collection[str], pattern: str) -> str:
    while name in taken:
        name = pattern.format(name)
    return name


def _find_header(path: Path, column: str | None) -> tuple[int, str, list[str]]:
    """The last line of the first row that names a prompt column, its delimiter and its names."""
    wanted, found = set(prompt_columns(column)), []
    for delimiter in ",;\t":
        for line, cells in islice(_cells(path, delimiter, strict=False), HEADER_WITHIN):
            if wanted.intersection(map(folded, cells)):
                found.append((line, delimiter, cells))
                break
    if not found:
        first = next((line.strip() for line in lines(path) if line.strip()), "")
        raise no_column(column, first)
    line, delimiter, cells = min(found, key=lambda header: (header[0], -len(header[2])))
    names = [cell.strip() for cell in cells]
    for name in wanted:
        if list(map(folded, names)).count(name) > 1:
            raise BadLine(line, f"two columns are called {name}; rename one")
    end = line + "".join(cells).count("\n")
    return end, delimiter if len(names) > 1 else _NO_DELIMITER, names


def _cells(
    path: Path, delimiter: str, skip: int = 0, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(lines(path), skip, None), delimiter=delimiter, strict=strict)
    line = skip + 1
    try:
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise BadLine(line, f"{TOO_LARGE}; is a closing quote missing?") from None
        cause = 'a cell that starts with " must end with one, and have those inside it doubled'
        raise BadLine(line, cause) from None


def read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if deeper_than(row, MAX_DEPTH):
                    raise UserError(f"row {number}: {TOO_DEEP}")
                if len(dumps(row)) > MAX_ROW:
                    raise UserError(f"row {number}: {TOO_LARGE}")
                yield number, row
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        raise UserError(f"not readable as Parquet: {error}") from error
