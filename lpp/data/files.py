"""The one reader of users' files of prompts."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpp.data.logs import recorded_lengths
from lpp.data.records import Messages, Query
from lpp.data.shapes import has_prompt, is_request, no_column, prompt_of
from lpp.data.tables import read_csv, read_parquet
from lpp.data.text_files import Values, read_json, read_json_lines, read_text
from lpp.errors import UserError

log = logging.getLogger(__name__)

READERS: dict[str, Callable[[Path, str | None], Values]] = {
    ".jsonl": lambda path, _: read_json_lines(path),
    ".ndjson": lambda path, _: read_json_lines(path),
    ".json": lambda path, _: read_json(path),
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": lambda path, _: read_parquet(path),
    ".txt": lambda path, _: read_text(path),
}


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # where it starts; in Parquet, its number
    fields: dict[str, Any]  # as typed
    prompt: str | Messages
    error: str | None  # why it has no prompt that can be answered
    is_request: bool  # a line of an OpenAI batch file


def read_rows(path: Path, column: str | None = None) -> Iterator[Row]:
    """Every row that is not blank, one at a time. A fault in the file raises `UserError`."""
    if not path.is_file():
        raise UserError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    if not (reader := READERS.get(path.suffix.lower())):
        raise UserError(f"{path}: the name must end in one of {', '.join(READERS)}")
    try:
        yield from _rows(reader(path, column), column)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error


def read_queries(path: Path, column: str | None = None) -> list[Query]:
    """The rows that have a prompt, each with its response's length if it records one."""
    queries, left_out, first = [], 0, ""
    for row in read_rows(path, column):
        try:
            if row.error or row.fields.get("finish_reason") == "error":
                raise UserError(row.error or row.fields.get("error"))
            queries.append(Query(row.prompt, recorded_lengths(row.fields)))
        except UserError as error:
            left_out, first = left_out + 1, first or f"line {row.line}: {error}"
    if not queries:
        raise UserError(f"{path}: no row can be used ({first})")
    if left_out:
        log.warning("Left out %d rows of %s that are in error, first at %s", left_out, path, first)
    return queries


def _rows(values: Values, column: str | None) -> Iterator[Row]:
    names, named = "", False
    for line, value in values:
        fields = value if isinstance(value, dict) else {column or "prompt": value}
        if all(item is None for item in fields.values()):
            continue
        names, named = names or ", ".join(fields), named or has_prompt(fields, column)
        try:
            prompt, error = prompt_of(fields, column), None
        except UserError as fault:
            prompt, error = "", str(fault)
        yield Row(line, fields, prompt, error, is_request(fields, column))
    if not named:
        raise no_column(column, names) if names else UserError("it has no rows")
