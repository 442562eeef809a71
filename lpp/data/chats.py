"""Brings a prompt, in any form that people give one, to text, plain messages or token ids."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

from lpp.data.json_text import dumps
from lpp.data.records import Messages, Prompt
from lpp.errors import UserError

CONTINUED = "prefix"  # the key, as Mistral and DeepSeek name it, of a message to go on from
_ROLES = {
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant",
    "bot": "assistant", "bard": "assistant", "function_call": "assistant",
    "developer": "system", "observation": "tool",
}  # fmt: skip
_ROLE = re.compile(r"[\w -]{1,64}")  # a template writes it next to its control tokens
_TEXT_PARTS = ("text", "input_text", "output_text")
_WRAPPED = ("prompt", "prompt_token_ids", "messages")  # the first two are vLLM's


class FailedFormula(str):
    """What a spreadsheet shows for one, such as #N/A, or one that was never worked out."""


def folded(name: str) -> str:
    return name.strip().casefold()


def as_prompt(value: Any) -> Prompt:
    if isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in _WRAPPED:
        (value,) = value.values()
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        if all(isinstance(item, Integral) and int(item) >= 0 for item in value):
            return [int(item) for item in value]
        if isinstance(value[0], Mapping):
            return as_chat(value)
    raise UserError(
        "a prompt must be text, chat messages, token ids, or a dict whose one key is "
        + " or ".join(_WRAPPED)
    )


def token_ids(prompt: Prompt) -> list[int] | None:
    """The ids of a prompt from `as_prompt` that is given as ids, and None for text or a chat."""
    is_ids = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict))
    return prompt if is_ids else None  # type: ignore[return-value]


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(
        folded(str(key)) for key in value
    )


def as_chat(turns: Any) -> Messages:
    """Every message has a role and text content, and a tool call's arguments are an object."""
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    return [_message(turn if isinstance(turn, Mapping) else {}) for turn in turns]


def continued(prompt: Prompt) -> Messages:
    """The chat, marked so that the answer goes on from its last message."""
    if not (isinstance(prompt, list) and prompt and isinstance(last := prompt[-1], dict)):
        last = {}
    if last.get("role") != "assistant":
        raise UserError("to continue a chat's last message, that must be the assistant's")
    return [*prompt[:-1], last | {CONTINUED: True}]


def with_system(prompt: str | Messages, system: str) -> Messages:
    """Unless it has a system prompt of its own."""
    chat = as_chat(prompt)
    return chat if chat[0]["role"] == "system" else [{"role": "system", "content": system}, *chat]


def as_text(value: Any) -> str:
    """A number keeps its spelling."""
    if isinstance(value, FailedFormula):
        raise UserError(f"a cell of the prompt holds a formula with no value: {value:.60}")
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, dict | list | bytes) or value != value:  # NaN is pandas' empty cell
        raise UserError(f"the prompt must be text or chat messages, not {dumps(value)[:60]}")
    return dumps(value).strip('"')


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet fills the keys that only other messages have with nulls.
    rest = {folded(key): value for key, value in turn.items() if value is not None}
    role, content = rest.pop("from", None), rest.pop("value", None)
    role, content = rest.pop("role", role), rest.pop("content", content)
    may_be_empty = "tool_calls" in rest or "function_call" in rest
    older, calls = rest.pop("function_call", None), rest.pop("tool_calls", None)
    if calls := _parsed(calls or older):  # one call alone is OpenAI's earlier form
        rest["tool_calls"] = [
            _call(call) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if not isinstance(role, str) or (content is None and not may_be_empty):
        raise UserError("each message needs a role and content, or ShareGPT's from and value")
    if not _ROLE.fullmatch(role := folded(role)):
        raise UserError(f"a message's role must be a word such as user, not {role!r:.60}")
    return {"role": _ROLES.get(role, role), "content": content_text(content), **rest}


def _call(call: Any) -> dict[str, Any]:
    """OpenAI writes the arguments as a JSON string, and chat templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError("a tool call needs a function with a name")
    arguments = _parsed(function.get("arguments") or {})
    own = call if "function" in call else {"type": "function"}
    return own | {"function": function | {"arguments": arguments}}


def _parsed(value: Any) -> Any:
    """A model may have written bad JSON, which then stays text."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def content_text(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content)
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    if not all(isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in parts):
        raise UserError("a message's content must be text; images and sound are not supported")
    return "\n".join(as_text(part.get("text")) for part in parts)
