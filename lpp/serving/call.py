"""One request for a generation, and what can be told from its body without judging it."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lpp.data.records import Messages
from lpp.data.shapes import LIMITS
from lpp.perception.features import SETTINGS
from lpp.scheduling import Forecast

NO_LIMIT = 33_333  # what a request with no limit is taken to have, for ordering
_LIMITS = (*LIMITS, "max_output_tokens", "n_predict")
_TELLING = (
    "model", "reasoning_effort", "reasoning", "thinking", "chat_template_kwargs", "verbosity",
    "tool_choice", "ignore_eos",
)  # fmt: skip


@dataclass(eq=False, slots=True)
class Call:
    """Its times are `time.monotonic()`'s."""

    id: int
    route: str
    raw: bytes
    body: dict[str, Any]
    on_dispatch: Callable[["Call"], None]
    chat: Messages = field(init=False)  # its text alone
    forecast: Forecast | None = None
    arrived: float = field(default_factory=time.monotonic)
    dispatched: float | None = None  # when it left the queue
    first_token: float | None = None
    upstream: int | None = None
    prompt_tokens: int | None = None
    length: int = 0  # of the answer so far
    finish_reason: str = "abort"  # or stop, length or error

    def __post_init__(self) -> None:
        self.chat = list(_messages(self.body))

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") is True

    @property
    def wants_usage(self) -> bool:
        options = self.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def choices(self) -> int:
        """How many answers its length is the sum of."""
        n, prompts = self.body.get("n"), self.body.get("prompt")
        several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        return (n if type(n) is int and n > 1 else 1) * (len(prompts or ()) if several else 1)

    def dispatch(self) -> None:
        if self.dispatched is None:
            self.dispatched = time.monotonic()
            self.on_dispatch(self)


def limit_of(body: Mapping[str, Any]) -> int:
    limits = [body[key] for key in _LIMITS if type(body.get(key)) is int and body[key] > 0]
    return min(limits[-1], 1 << 20) if limits else NO_LIMIT


def settings_of(body: Mapping[str, Any]) -> str:
    """A line for each thing besides the text that bears on an answer's length."""
    facts = {key: body[key] for key in _TELLING if body.get(key) is not None}
    if isinstance(form := body.get("response_format"), dict):
        facts["response_format"] = form.get("type")
    if isinstance(tools := body.get("tools"), list) and tools:
        facts["tools"] = len(tools)
    return "\n".join(f"{key} {json.dumps(value, default=str):.200}" for key, value in facts.items())


def with_settings(chat: Messages, settings: str) -> Messages:
    return [{"role": SETTINGS, "content": settings}, *chat]


def _messages(body: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """From any of the four protocols."""
    if system := body.get("system") or body.get("instructions"):
        yield {"role": "system", "content": _text(system)}
    turns = body.get("messages") or body.get("input") or [{"content": body.get("prompt")}]
    for turn in turns if isinstance(turns, list) else [turns]:
        turn = turn if isinstance(turn, dict) else {"content": turn}
        role = str(turn.get("role") or ("tool" if "output" in turn else "user"))[:64]
        content = _text(turn.get("content") or turn.get("output"))
        yield {"role": "system" if role == "developer" else role, "content": content}


def _text(content: Any) -> str:
    """An image or a sound is only named."""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict):
        return _text(content.get("text") or content.get("content") or f"[{content.get('type')}]")
    return "" if content is None else str(content)
