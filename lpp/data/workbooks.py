"""Excel's `.xlsx`, read a row at a time.

openpyxl streams a sheet. A reader that loads one whole needs gigabytes for two cells far apart.
"""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from datetime import datetime, time
from functools import cache, partial
from typing import Any, BinaryIO

from lpp.data.chats import FailedFormula
from lpp.data.shapes import Shape
from lpp.data.source import Source
from lpp.data.tables import filled, find_header, records
from lpp.data.text_files import Values
from lpp.errors import UserError

MAX_WORKBOOK = 1 << 28  # bytes, unpacked
MAX_ROWS = 1 << 20  # Excel's own
_TOO_LARGE = f"it unpacks to more than {MAX_WORKBOOK >> 20} MiB; save it as CSV"
_CELL_BYTES = 16  # what an empty cell counts for


def read_workbook(source: Source, shape: Shape) -> Values:
    try:
        with source.path.open("rb") as file:
            # No more than the declared sizes is ever unpacked.
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_WORKBOOK:
                raise UserError(_TOO_LARGE)
            yield from _rows(cache(partial(_open, file)), source.sheet, shape)
    except UserError:
        raise
    except Exception as error:  # a damaged part fails in whichever parser reads it
        cause = f"{type(error).__name__}: {error}"[:200]
        raise UserError(f"not readable as an .xlsx workbook with no password ({cause})") from error


def _open(file: BinaryIO, saved_values: bool) -> Any:
    """It shows either the formulas or their saved values."""
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # they are about styles
        book = openpyxl.load_workbook(file, True, data_only=saved_values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs declare too few rows
    return book


def _rows(opened: Callable[[bool], Any], name: str | None, shape: Shape) -> Values:
    book, cells = opened(False), partial(_cells, opened)
    sheets = [
        s for s in book.worksheets if (s.title == name if name else s.sheet_state == "visible")
    ]
    if not sheets:
        raise UserError(f"it has no sheet {name}, but {', '.join(book.sheetnames)}")
    found, refusals = {}, []
    for sheet in sheets:
        try:
            if header := find_header(cells(sheet), shape):
                found[sheet] = header
        except UserError as error:
            refusals.append(error)
    if len(found) > 1:
        titles = ", ".join(sheet.title for sheet in found)
        raise UserError(f"several sheets have prompts ({titles}); choose one with --sheet")
    if not found:
        first = next((names for s in sheets for _, row in cells(s) if (names := filled(row))), None)
        raise (
            refusals[0]
            if refusals
            else shape.not_among(first)
            if first
            else UserError("it has no rows")
        )
    sheet, header = found.popitem()
    return records(cells(sheet), header)


def _cells(opened: Callable[[bool], Any], sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    size, saved = 0, None
    for line, cells in enumerate(sheet.iter_rows(), 1):
        if any(cell.data_type == "f" for cell in cells):  # most sheets need no second reading
            saved = saved or enumerate(opened(True)[sheet.title].iter_rows(), 1)
            results = next(row for number, row in saved if number == line)
            values = list(map(_result, cells, results))
        else:
            values = list(map(_value, cells))
        # One stored string may stand in any number of cells.
        size += _CELL_BYTES * len(values) + sum(len(v) for v in values if isinstance(v, str))
        if size > MAX_WORKBOOK or line > MAX_ROWS:
            raise UserError(_TOO_LARGE)
        yield line, values


def _result(cell: Any, saved: Any) -> Any:
    """A program other than a spreadsheet saves a formula with no value."""
    unknown = cell.data_type == "f" and saved.value is None and saved.data_type == "n"
    return FailedFormula(getattr(cell.value, "text", cell.value)) if unknown else _value(saved)


def _value(cell: Any) -> Any:
    if (value := cell.value) is None:
        return ""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        text = unescape(value).replace("\r\n", "\n")
        return FailedFormula(text) if cell.data_type == "e" else text
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.15g}")
    if isinstance(value, int):
        # An id such as 007 is a number whose format has the zeros.
        zeros = cell.number_format if type(value) is int else ""
        return str(value).zfill(len(zeros)) if len(zeros) > 1 and not zeros.strip("0") else value
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)
