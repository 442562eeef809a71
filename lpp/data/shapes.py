"""Finds the prompt in a row: plain, Alpaca, chat, ShareGPT or an OpenAI batch request."""

import json
import re
from typing import Any

from lpp.data.json_text import deeper_than, dumps
from lpp.data.records import Messages, text_of
from lpp.data.text_files import MAX_DEPTH, TOO_DEEP
from lpp.errors import UserError

COLUMNS = ("prompt", "instruction", "messages", "conversations")  # the first one present wins
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "developer": "system"}
_SURROGATE = re.compile("[\ud800-\udfff]")


def folded(name: str) -> str:
    return name.strip().casefold()


def prompt_columns(column: str | None) -> tuple[str, ...]:
    return COLUMNS if column is None else (folded(column),)


def no_column(column: str | None, seen: str) -> UserError:
    wanted = " or ".join(prompt_columns(column))
    return UserError(
        f"no column is called {wanted} (found {seen[:200]!r}); rename the prompts' column, or "
        "name it with --column"
    )


def is_request(fields: dict[str, Any], column: str | None) -> bool:
    """Whether the row is a line of an OpenAI batch file."""
    return column is None and "body" in fields and "custom_id" in fields


def has_prompt(fields: dict[str, Any], column: str | None) -> bool:
    return is_request(fields, column) or any(folded(k) in prompt_columns(column) for k in fields)


def prompt_of(fields: dict[str, Any], column: str | None) -> str | Messages:
    """Raises `UserError` if the row has no prompt that can be answered."""
    prompt = _request(fields) if is_request(fields, column) else _find(fields, column)
    text = text_of(prompt)
    if not text.strip():
        raise UserError("the prompt is empty")
    if not text.isascii() and _SURROGATE.search(text):
        raise UserError("the prompt has half of a surrogate pair, which is not a character")
    return prompt


def _find(fields: dict[str, Any], column: str | None) -> str | Messages:
    values = {folded(name): value for name, value in fields.items()}
    if column in fields:  # of names that differ only in case, the exact one
        values[folded(column)] = fields[column]
    name = next((name for name in prompt_columns(column) if values.get(name) is not None), None)
    if name is None:
        raise UserError("the row has no prompt")
    value = values[name]
    if name in ("messages", "conversations") and isinstance(value, str):
        value = _embedded(value)
    if isinstance(value, list):
        chat = _chat(value)
        while chat and chat[-1]["role"] == "assistant":  # a data set's own answer
            chat.pop()
        return chat
    text = _text(value)
    if name == "instruction" and column is None and text.strip():
        extra = _text(values.get("input"))
        return f"{text}\n{extra}" if extra.strip() else text
    return text


def _request(fields: dict[str, Any]) -> Messages:
    if (url := fields.get("url", "/v1/chat/completions")) != "/v1/chat/completions":
        raise UserError(f"only /v1/chat/completions is supported, not {url}")
    body = fields["body"]
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        raise UserError("the request's body needs a list of messages")
    return _chat(body["messages"])


def _embedded(cell: str) -> Any:
    """A table's cell holds a conversation as JSON."""
    if not re.match(r"\s*\[\s*\{", cell):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the conversation is not valid JSON: {error}") from None
    if deeper_than(value, MAX_DEPTH):
        raise UserError(TOO_DEEP)
    return value


def _chat(turns: list[Any]) -> Messages:
    chat = []
    for turn in turns:
        turn = turn if isinstance(turn, dict) else {}
        # Parquet fills the keys that only other messages have with nulls.
        rest = {folded(key): value for key, value in turn.items() if value is not None}
        role, content = rest.pop("from", None), rest.pop("value", None)
        role, content = rest.pop("role", role), rest.pop("content", content)
        if not isinstance(role, str) or (content is None and "tool_calls" not in rest):
            raise UserError("each message needs a role and content, or ShareGPT's from and value")
        role = folded(role)
        chat.append({"role": _ROLES.get(role, role), "content": _content(content), **rest})
    return chat


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return _text(content)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        raise UserError("a message's content must be text; images and sound are not supported")
    return "\n".join(_text(part.get("text")) for part in content)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, dict | list | bytes) or value != value:  # NaN is pandas' empty cell
        raise UserError(f"the prompt must be text or chat messages, not {dumps(value)[:60]}")
    return dumps(value).strip('"')
