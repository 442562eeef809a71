"""CSV and TSV, and `.txt`, which is either a prompt on each line or a table."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from lpp.data.json_text import DECODER
from lpp.data.shapes import Shape
from lpp.data.source import Source
from lpp.data.tables import Header, filled, find_header, records
from lpp.data.text_files import (
    MAX_ROW,
    TOO_LARGE,
    BadLine,
    Values,
    lines,
    read_json_lines,
    read_text,
)
from lpp.errors import UserError

# A table of one column has no delimiter, so its commas are text. No line holds this character.
_NO_DELIMITER = "\udc80"
_NAME = r"[^\W\d][\w.-]*"
_TABBED_NAMES = re.compile(rf"{_NAME}(\t{_NAME})+")
_ID = re.compile(r"(\D*)(\d{1,18})")
_TOP = 10  # lines of a .txt, among which its header would be
_QUOTES = 'a cell that starts with a quote (") must end with one, and have those inside it doubled'


def read_csv(source: Source, shape: Shape) -> Values:
    header, delimiter = _header(source, shape)
    if len(header.cells) == 1:
        delimiter = _NO_DELIMITER
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    skip = header.line + "".join(header.cells).count("\n")
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
    tabbed = delimiter == "\t" or (delimiter == _NO_DELIMITER and source.suffix != ".csv")
    if tabbed and _is_unquoted(source, skip, len(header.cells), dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _one_each(_cells(source, skip, strict=True, **dialect), delimiter, len(header.cells))
    return records(rows, header, f"put quotes around text that contains {delimiter!r}")


def read_txt(source: Source, shape: Shape) -> Values:
    """Excel's "Unicode text" is a table under this name."""
    start = [line.strip(" ") for _, line in islice(read_text(source), _TOP)]
    first = start[0] if start else ""
    with suppress(ValueError, RecursionError):
        if first.startswith("{") and shape.found_in(DECODER.decode(first)):
            return read_json_lines(source)
    # A table of tabs is one whatever its names are, so that it is refused if it has no prompts.
    tabbed = _TABBED_NAMES.fullmatch(first) and len({line.count("\t") for line in start[:2]}) == 1
    headed = any(_heads(line, below, shape) for line, below in pairwise([*start, ""]))
    if tabbed or headed or shape.found_in([first.strip('"')]):
        return read_csv(source, shape)
    return read_text(source)


def _heads(line: str, below: str, shape: Shape) -> bool:
    """Whether `line` is short names, the prompts' among them, over a row that is as wide."""
    for delimiter in ",;\t":
        names = line.replace('"', "").split(delimiter)
        as_wide = delimiter == "\t" or below.count(delimiter) >= len(names) - 1
        short = len(names) > 1 and all(len(name.split()) <= 3 for name in names)
        if short and as_wide and shape.found_in(names):
            return True
    return False


def _header(source: Source, shape: Shape) -> tuple[Header, str]:
    """Of the delimiters, the one that gives the highest header, and then the widest."""
    found, refusals = [], []
    for delimiter in ",;\t":
        try:
            if header := find_header(_cells(source, delimiter=delimiter), shape):
                found.append((header, delimiter))
        except UserError as error:
            refusals.append(error)
    if found:
        return min(found, key=lambda pair: (pair[0].line, -len(pair[0].cells)))
    first = next((line.strip() for line in lines(source) if line.strip()), None)
    if first is None:
        raise UserError("it has no rows")
    raise refusals[0] if refusals else shape.not_among(re.split("[,;\t]", first))


def _is_unquoted(source: Source, skip: int, width: int, dialect: dict[str, Any]) -> bool:
    """Many programs write tab-separated text with no quoting, whose rules it then breaks."""
    try:
        for _, cells in _cells(source, skip, strict=True, **dialect):
            if any("\n" in cell for cell in cells):
                return False
    except BadLine:
        plain = _cells(source, skip, quoting=csv.QUOTE_NONE, **dialect)
        return all(len(cells) == width or not filled(cells) for _, cells in plain)
    return False


def _one_each(
    rows: Iterator[tuple[int, list[str]]], delimiter: str, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Refuse a quoted cell that seems to have swallowed the rows after it."""
    for line, cells in rows:
        first, *later = delimiter.join(cells).split("\n")
        if later and width > 1 and _are_rows(first, later, delimiter, width):
            cause = f"a quote opens here and closes after what look like more rows; {_QUOTES}"
            raise BadLine(line, f"{cause}. If it is one cell, save the file as JSON Lines or .xlsx")
        yield line, cells


def _are_rows(first: str, later: list[str], delimiter: str, width: int) -> bool:
    start, end = first.split(delimiter), later[-1].split(delimiter)
    if not len(start) == len(end) == width:
        return False
    ids = _ID.fullmatch(start[0].strip()), _ID.fullmatch(end[0].strip())
    if ids[0] and ids[1] and ids[0][1] == ids[1][1]:
        # Text has commas of its own, so with those the rows' numbers must also run on.
        return delimiter == "\t" or int(ids[1][2]) - int(ids[0][2]) == len(later)
    return delimiter == "\t" and not ids[0] and bool(end[0].strip())


def _cells(source: Source, skip: int = 0, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    reader, line = csv.reader(islice(lines(source), skip, None), **dialect), skip + 1
    try:
        for cells in reader:
            yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        large = "field limit" in str(error)
        raise BadLine(
            line, f"{TOO_LARGE}; is a closing quote missing?" if large else _QUOTES
        ) from None
