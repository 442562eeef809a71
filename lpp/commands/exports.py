"""A finished job's lines as CSV, Parquet or a workbook, written a row at a time."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from math import isfinite
from pathlib import Path
from typing import Any

from lpp.data.json_text import DECODER, Number, dumps
from lpp.data.tables import free_name
from lpp.data.workbooks import MAX_ROWS
from lpp.errors import UserError
from lpp.reporting.formats import no_formula

Lines = Callable[[], Iterator[bytes]]

_CELL_UNITS, _SHEET_COLUMNS = 32_767, 16_384  # Excel's limits; it counts UTF-16 units
_ROW_GROUP = 4096
_NOT_WRITTEN = (".gz", ".zip", ".xls", ".xlsm", ".ods")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _WRITERS


def check(path: Path, rows: int, columns: int) -> None:
    """Refuse now what could not be written at the end."""
    if (suffix := path.suffix.lower()) in _NOT_WRITTEN:
        raise UserError(
            f"lpp does not write {suffix}; end the name in .jsonl, {', '.join(_WRITERS)}"
        )
    if suffix == ".xlsx" and (rows >= MAX_ROWS or columns > _SHEET_COLUMNS // 2):
        raise UserError(f"{rows:,} rows of {columns:,} columns are too many for a sheet; use .csv")


def write(lines: Lines, path: Path, suffix: str) -> list[str]:
    """Returns what the user should know of the file."""
    return _WRITERS[suffix.lower()](_Table(lines), path)


class _Table:
    """Its columns take one pass over the lines to find."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self.names: list[str] = []
        self.kinds: dict[str, set[type]] = defaultdict(set)
        self.cells: dict[str, int] = defaultdict(int)  # that a sheet needs for the longest text
        for record in self._records():
            previous = None
            for name, value in record.items():
                if name not in self.kinds:  # after its neighbour, so that answers stay last
                    self.names.insert(
                        0 if previous is None else self.names.index(previous) + 1, name
                    )
                self.kinds[name].add(_kind(value))
                self.cells[name] = max(self.cells[name], len(_pieces(_text(value))))
                previous = name

    def rows(self) -> Iterator[list[Any]]:
        return ([record.get(name) for name in self.names] for record in self._records())

    def _records(self) -> Iterator[dict[str, Any]]:
        return (DECODER.decode(line.decode()) for line in self._lines())


def _kind(value: Any) -> type:
    """A number that the type could not hold exactly is text."""
    if isinstance(value, Number):
        with suppress(ArithmeticError):  # an exponent past even Decimal's
            return float if Decimal(value.text) == Decimal(float.__repr__(value)) else str
    if type(value) is int:
        return int if abs(value) < 2**53 else str
    return type(value) if value is None or isinstance(value, bool) else str


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else "" if value is None else dumps(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _pieces(text: str) -> list[str]:
    """As many as a sheet needs cells for. A character takes two units at most."""
    if len(text) <= _CELL_UNITS // 2 or len(text.encode("utf-16-le")) // 2 <= _CELL_UNITS:
        return [text]
    size = _CELL_UNITS if max(text) <= "\uffff" else _CELL_UNITS // 2
    return [text[i : i + size] for i in range(0, len(text), size)]


def _delimited(delimiter: str) -> Callable[[_Table, Path], list[str]]:
    def write(table: _Table, path: Path) -> list[str]:
        guarded = 0
        # Without a byte-order mark, Excel would not take it for UTF-8.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            for row in chain([table.names], table.rows()):
                texts = list(map(_text, row))
                writer.writerow(safe := list(map(no_formula, texts)))
                guarded += sum(map(str.__ne__, texts, safe))
        note = f"{guarded} cells got a ' in front, or a spreadsheet would take them for formulas."
        return [note] if guarded else []

    return write


def _parquet(table: _Table, path: Path) -> list[str]:
    import pyarrow
    import pyarrow.parquet

    types: dict[frozenset[type], Any] = {
        frozenset([bool]): pyarrow.bool_(),
        frozenset([int]): pyarrow.int64(),
        frozenset([float]): pyarrow.float64(),
        frozenset([int, float]): pyarrow.float64(),
    }
    own = [types.get(frozenset(table.kinds[name] - {type(None)})) for name in table.names]
    schema = pyarrow.schema(
        (_text(n), t or pyarrow.string()) for n, t in zip(table.names, own, strict=True)
    )
    rows = table.rows()
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP)):
            columns = [
                [value if kind or value is None else _text(value) for value in values]
                for kind, values in zip(own, zip(*group, strict=True), strict=True)
            ]
            writer.write_batch(pyarrow.record_batch(columns, schema))
    return []


def _workbook(table: _Table, path: Path) -> list[str]:
    import xlsxwriter

    header, starts, notes = list[str](), [], []
    for name in table.names:
        starts.append(len(header))
        more = [
            free_name(f"{name}_{i + 2}", table.kinds, "{}_") for i in range(table.cells[name] - 1)
        ]
        header += [name, *more]
        if more:
            notes.append(
                f"Some of {name} is too long for a cell, and goes on in {', '.join(more)}."
            )
    if len(header) > _SHEET_COLUMNS:
        raise UserError("the answers need too many cells for a sheet; they are safe in the journal")

    options = {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}
    try:
        with xlsxwriter.Workbook(path, options) as book:
            sheet = book.add_worksheet("answers")
            for column, name in enumerate(header):
                _put(sheet, 0, column, name)
            for number, row in enumerate(table.rows(), 1):
                for column, value in zip(starts, row, strict=True):
                    _put(sheet, number, column, value)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise OSError(error) from error
    return notes


def _put(sheet: Any, row: int, column: int, value: Any) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif _kind(value) in (int, float) and isfinite(value) and float(f"{value:.15g}") == value:
        sheet.write_number(row, column, value)  # Excel keeps 15 digits
    elif text := _text(value):
        for at, piece in enumerate(_pieces(text), column):
            if piece.startswith("<r>") and piece.endswith("</r>"):  # it would be written as XML
                sheet.write_rich_string(row, at, piece[:1], piece[1:2], piece[2:])
            else:
                sheet.write_string(row, at, piece)


_WRITERS = {
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".parquet": _parquet,
    ".xlsx": _workbook,
}
