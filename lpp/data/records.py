"""The records that the rest of the package works on."""

from dataclasses import dataclass
from typing import Any

Messages = list[dict[str, Any]]
# A user's message, a conversation, or token ids to be used as given.
Prompt = str | Messages | list[int]

# The paper samples one response at each of these.
TEMPERATURES = (0.0, 0.3, 0.5, 0.7)


class Raw(str):
    """Text that is sent with no chat template, and whose control tokens are taken as such.

    It may be made of several parts. Every second one is then a row's cell, and stays mere text.
    """

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> "Raw":
        text = super().__new__(cls, "".join(parts))
        text.parts = parts
        return text


@dataclass(frozen=True, slots=True)
class Query:
    prompt: str | Messages
    lengths: tuple[int, ...] = ()  # of recorded responses; when sampled, one for each temperature


class CutQuery(Query):
    """Its recorded response was cut or abandoned, so its length is only a lower bound."""


@dataclass(frozen=True)
class Splits:
    train: list[Query]
    eval: list[Query]


def text_of(prompt: str | Messages) -> str:
    """The words of a prompt, for readers that know nothing of chat roles."""
    return prompt if isinstance(prompt, str) else "\n\n".join(m["content"] for m in prompt)
