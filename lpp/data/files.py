"""The one reader of users' files of prompts."""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpp.data.delimited import read_csv, read_txt
from lpp.data.logs import recorded_lengths, was_cut
from lpp.data.parquet import read_parquet
from lpp.data.records import CutQuery, Messages, Query
from lpp.data.shapes import Asked, Shape
from lpp.data.source import Source
from lpp.data.text_files import Values, read_json, read_json_lines
from lpp.data.workbooks import read_workbook
from lpp.errors import UserError

log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Source, Shape], Values]] = {
    ".jsonl": lambda source, _: read_json_lines(source),
    ".ndjson": lambda source, _: read_json_lines(source),
    ".json": lambda source, _: read_json(source),
    ".csv": read_csv,
    ".tsv": read_csv,
    ".txt": read_txt,
    ".parquet": lambda source, _: read_parquet(source),
    ".xlsx": read_workbook,
}
_BINARY = (".parquet", ".xlsx")
_NAMES = 1000  # of fields, kept for a refusal to list


@dataclass(frozen=True, slots=True)
class InputRow:
    line: int  # where it starts; in Parquet, its number
    fields: dict[str, Any]  # as typed
    prompt: str | Messages
    settings: dict[str, Any]  # its own, under the names that an OpenAI request has
    columns: tuple[str, ...]  # that were used beside the prompt's own
    error: str | None  # why it has no prompt that can be answered
    is_request: bool  # a line of an OpenAI batch file


def read_rows(path: str | Path, column: str | None = None) -> Iterator[InputRow]:
    """Every row that is not blank, one at a time. A fault in the file raises `UserError`."""
    return rows_of(Source(Path(path)), Shape(column))


def rows_of(source: Source, shape: Shape) -> Iterator[InputRow]:
    with reading(source.path):
        yield from _rows(values_of(source, shape), shape)


def values_of(source: Source, shape: Shape) -> Values:
    if source.suffix not in _READERS or (source.is_gzip and source.suffix in _BINARY):
        endings = ", ".join(_READERS)
        raise UserError(f"the name must end in one of {endings}, and for text perhaps then in .gz")
    if source.sheet and source.suffix != ".xlsx":
        raise UserError("only a workbook has a --sheet")
    if source.encoding and source.suffix in _BINARY:
        raise UserError("only text has an --encoding")
    return _READERS[source.suffix](source, shape)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes one line that names it."""
    if not path.is_file():
        raise UserError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from error


def read_queries(path: Path, column: str | None = None) -> list[Query]:
    """The rows that have a prompt, each with its response's length if it records one."""
    queries, left_out, first = [], 0, ""
    for row in read_rows(path, column):
        try:
            if row.error or row.fields.get("finish_reason") == "error":
                raise UserError(row.error or row.fields.get("error"))
            kind = CutQuery if was_cut(row.fields) else Query
            queries.append(kind(row.prompt, recorded_lengths(row.fields)))
        except UserError as error:
            left_out, first = left_out + 1, first or f"line {row.line}: {error}"
    if not queries:
        raise UserError(f"{path}: no row can be used ({first})")
    if left_out:
        log.warning("Left out %d rows of %s that are in error, first at %s", left_out, path, first)
    return queries


def _rows(values: Values, shape: Shape) -> Iterator[InputRow]:
    names: dict[str, None] = {}
    for line, value in values:
        fields = value if isinstance(value, dict) else {shape.column or "prompt": value}
        if all(item is None for item in fields.values()):
            continue
        names |= {name: None for name in fields if len(names) < _NAMES or shape.found_in([name])}
        try:
            asked, error = shape.read(fields), None
        except UserError as fault:
            asked, error = Asked("", {}), str(fault)
        yield InputRow(line, fields, *asked, error, shape.is_request(fields))
    if not names:
        raise UserError("it has no rows")
    shape.check(names)
