"""The records that the rest of the package works on."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lpp.errors import UserError

Messages = list[dict[str, Any]]
# A user's message, a conversation, or token ids to be used as given.
Prompt = str | Messages | list[int]

# The paper samples one response at each of these.
TEMPERATURES = (0.0, 0.3, 0.5, 0.7)


@dataclass(frozen=True, slots=True)
class Query:
    prompt: str | Messages
    lengths: tuple[int, ...] = ()  # of recorded responses; when sampled, one for each temperature


@dataclass(frozen=True)
class Splits:
    train: list[Query]
    eval: list[Query]


def text_of(prompt: str | Messages) -> str:
    """The words of a prompt, for readers that know nothing of chat roles."""
    return prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt)


def token_ids(prompt: Prompt) -> list[int] | None:
    """The ids of a prompt that is given as ids, and None for text or a chat."""
    if isinstance(prompt, str):
        return None
    if isinstance(prompt, list | tuple):
        if all(isinstance(item, Integral) and item >= 0 for item in prompt):
            return [int(item) for item in prompt]  # type: ignore[arg-type]
        if all(
            isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str)
            for m in prompt
        ):
            return None
    raise UserError(
        "a prompt must be text, chat messages with a role and text content, or token ids"
    )
