"""Which rows of a journal of format 1 still stand. It kept no record of how a row was read."""

import re
from typing import Any

from lpp.data.chats import as_chat, as_text, folded
from lpp.data.files import InputRow
from lpp.data.json_text import DECODER, dumps
from lpp.data.shapes import main_prompt, without_answer
from lpp.errors import UserError

_CHATS = ("messages", "conversations")
_NEW_ROLES = re.compile(r'"(role|from)":\s*"(model|bot|bard|observation|function_call)"', re.I)
_ADDED = (
    "response",
    "num_tokens",
    "finish_reason",
    "predicted_length",
    "prediction_usable",
    "error",
)


def read_alike(row: InputRow, line: bytes, column: str | None) -> bool:
    """Whether `line` answers this row, and the row's prompt was then what it is now."""
    record = DECODER.decode(line.decode())
    if row.is_request:
        same_id = dumps(record.get("custom_id")) == dumps(row.fields["custom_id"])
        return same_id and not row.error and _is_plain(row.prompt, row.fields["body"])
    kept = (name for name in row.fields if name not in _ADDED)
    if any(dumps(record.get(name)) != dumps(row.fields[name]) for name in kept):
        return False
    try:
        return not (row.error or row.settings) and row.prompt == _prompt(row.fields, column)
    except UserError:
        return False


def _prompt(fields: dict[str, Any], column: str | None) -> Any:
    """Format 1 read one column, Alpaca's `input`, and nothing else."""
    values = {folded(name): value for name, value in fields.items()}
    names = ("prompt", "instruction", *_CHATS) if column is None else (folded(column),)
    name = next((name for name in names if values.get(name) is not None), "")
    value = fields[column] if column in fields else values.get(name)
    if name in _CHATS or isinstance(value, list):
        chat = without_answer(main_prompt(name, value))
        return chat if _is_plain(chat, value) else None
    extra = as_text(values.get("input")) if name == "instruction" and column is None else ""
    return f"{as_text(value)}\n{extra}" if extra.strip() else as_text(value)


def _is_plain(chat: Any, typed: Any) -> bool:
    """Format 1 gave a template any other keys, and these roles, as they were typed."""
    if _NEW_ROLES.search(typed if isinstance(typed, str) else dumps(typed)):
        return False
    return all(m.keys() <= {"role", "content", "name", "weight"} for m in as_chat(chat))
