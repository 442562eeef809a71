"""A log of traffic: prompts with their answers' lengths, and perhaps the times that they came."""

import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from lpp.data.chats import folded
from lpp.data.files import read_rows
from lpp.data.json_text import dumps
from lpp.data.logs import LENGTHS, recorded_lengths, was_cut
from lpp.data.records import Messages
from lpp.errors import UserError

log = logging.getLogger(__name__)

_DAYS = 40_179, 54_789  # the years 2010 to 2049, as a spreadsheet counts them
_TIME: TypeAdapter[datetime] = TypeAdapter(datetime)


class Logged(NamedTuple):
    prompt: str | Messages
    length: int
    time: float | None  # in seconds
    cut: bool  # the answer would have gone on
    fields: dict[str, Any]


def read_log(path: Path, column: str | None = None) -> Iterator[Logged]:
    """In the file's order. A row that cannot be used is left out, and counted in a warning."""
    kept, left_out, first, like_days = 0, 0, "", True
    for row in read_rows(path, column):
        fields = {folded(name): value for name, value in row.fields.items()}
        reason = folded(str(fields.get("finish_reason")))
        try:
            if row.error or reason == "error":
                raise UserError(row.error or "its answer ended in an error")
            if not (lengths := recorded_lengths(fields)):
                raise UserError(f"it has no length, which may be called {', '.join(LENGTHS[:4])}")
            time = seconds(fields.get("timestamp"))
        except UserError as error:
            left_out, first = left_out + 1, first or f"line {row.line}: {error}"
            continue
        kept, like_days = kept + 1, like_days and _DAYS[0] <= (time or 0) < _DAYS[1]
        yield Logged(row.prompt, lengths[0], time, was_cut(fields), fields | row.settings)
    if not kept:
        raise UserError(f"{path}: no row can be used ({first})")
    if like_days:
        raise UserError(
            f"{path}: its timestamps could be seconds or a spreadsheet's days; write them as "
            "dates such as 2027-01-04T09:30:00, or as seconds from the first request"
        )
    if left_out:
        log.warning("Left out %d rows of %s that are in error, first at %s", left_out, path, first)


def seconds(value: Any) -> float | None:
    """From an ISO date, or a number: seconds, or milliseconds if it is too large for those."""
    if value is None or not str(value).strip():
        return None
    if isinstance(value, float) and isfinite(value) and abs(value) < 2e10:
        return value
    try:
        time = _TIME.validate_python(value.strip() if isinstance(value, str) else value)
    except ValidationError:
        cause = "timestamp must be a number of seconds, or a date such as 2027-01-04T09:30:00"
        raise UserError(f"{cause}, not {dumps(value):.40}") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
