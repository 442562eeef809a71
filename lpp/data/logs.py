"""Finds the length of a response in a row that logs one."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from lpp.data.chats import folded
from lpp.data.json_text import dumps
from lpp.errors import UserError

# lpp's own output comes first: the other columns beside it were its input's.
LENGTHS = (
    "num_tokens", "completion_tokens", "usage.completion_tokens", "output_tokens",
    "usage.output_tokens",
)  # fmt: skip
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")
MAX_LENGTH = 10_000_000
_LENGTH: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(gt=0, le=MAX_LENGTH)])


def recorded_lengths(fields: dict[str, Any]) -> tuple[int, ...]:
    """The one length that the row records, or none."""
    values = {folded(name): value for name, value in fields.items()}
    if isinstance(usage := values.get("usage"), str):  # a table's cell holds it as JSON
        with suppress(ValueError, RecursionError):
            usage = json.loads(usage)
    if isinstance(usage, dict):
        values |= {f"usage.{name}": value for name, value in usage.items()}
    for name in LENGTHS:
        if (value := values.get(name)) is None or not str(value).strip():
            continue
        try:
            return (_LENGTH.validate_python(_number(value)),)
        except ValidationError:
            cause = f"{name} must be a whole number from 1 to {MAX_LENGTH:,}"
            raise UserError(f"{cause}, not {dumps(value):.40}") from None
    return ()


def _number(cell: Any) -> Any:
    """As a spreadsheet may write it. A length is whole, so 1.450 can only be in thousands."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError):
        return float(re.sub(r"\D", "", cell) if _THOUSANDS.fullmatch(cell.strip()) else cell)
    return cell


def was_cut(fields: dict[str, Any]) -> bool:
    """Whether the row says that its response would have gone on."""
    reasons = (value for name, value in fields.items() if folded(name) == "finish_reason")
    return folded(str(next(reasons, None))) in ("length", "max_tokens", "abort")
