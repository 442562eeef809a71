"""The one place where a row becomes a prompt, whichever well-known shape its data set has."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lpp.data.chats import CONTINUED, as_chat, as_text, content_text, continued, folded, is_message
from lpp.data.json_text import deeper_than, dumps
from lpp.data.records import Messages, Raw, text_of
from lpp.data.template import DOUBLE, Template
from lpp.data.text_files import MAX_DEPTH, TOO_DEEP
from lpp.errors import UserError

CHATS = ("messages", "conversations", "conversation")
COLUMNS = ("prompt", "instruction", *CHATS)  # the first one present wins
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
CONTEXT = ("input", "context")
# A row's own sampling settings, and what it gives its chat template.
_TEMPLATE_ARGS = "chat_template_kwargs"
LIMITS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
SETTINGS = (
    *LIMITS, "temperature", "top_p", "top_k", "seed", "stop", _TEMPLATE_ARGS, "min_p", "min_tokens",
    "repetition_penalty", "frequency_penalty", "presence_penalty",
)  # fmt: skip
_LISTS = ("tools", "documents")
_CONTINUE = "continue_final_message"
_BESIDE = {*CHATS, *SYSTEM, *CONTEXT, *SETTINGS, *_LISTS, _CONTINUE, "history", "question"}
_URLS = ("/v1/chat/completions", "/chat/completions")  # OpenAI's, and Azure's
_SURROGATE = re.compile("[\ud800-\udfff]")
_WHOLE = re.compile(r"\s*-?\d+(\.0*)?\s*")
_JSON_LIST = re.compile(r"\s*\[\s*[{\[\]]")
_JSON_TEXTS, _JSON_OBJECT = re.compile(r'\s*\[\s*"'), re.compile(r"\s*\{")
_JSON_CHAT = re.compile(r'\s*\[\s*\{[^{}]*?"(role|from|content)"\s*:', re.IGNORECASE)


class Asked(NamedTuple):
    prompt: str | Messages
    settings: dict[str, Any]  # under the names that an OpenAI request has, and not yet checked
    columns: tuple[str, ...] = ()  # that were used beside the prompt's own


@dataclass(frozen=True)
class Shape:
    """Where the rows' prompts are. With neither `column` nor `template`, usual names tell."""

    column: str | None = None  # the only one to read
    template: Template | None = None
    raw: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        if self.template:
            return self.template.columns
        return COLUMNS if self.column is None else (folded(self.column),)

    @property
    def is_usual(self) -> bool:
        return self.column is None and not self.template

    def found_in(self, names: Iterable[str]) -> bool:
        """Whether a row with these names is meant to have a prompt."""
        have = set(map(folded, names))
        return bool(have.intersection(self.columns)) or (self.is_usual and _is_question(have))

    def check(self, names: Collection[str]) -> None:
        """Refuse a file whose rows, taken together, have only these names."""
        if self.template:
            if set(self.columns) - set(map(folded, names)):
                raise self.not_among(names)
        elif not (self.found_in(names) or self.is_request(names)):
            raise self.not_among(names)

    def not_among(self, names: Collection[str]) -> UserError:
        found = f"(found {', '.join(names)[:200]!r})"
        if self.template:
            missing = [name for name in self.columns if name not in map(folded, names)]
            return UserError(f"no column is called {missing[0]} {found}; in --template, {DOUBLE}")
        return UserError(
            f"no column is called {' or '.join(self.columns)} {found}; rename the prompts' column, "
            "or name it with --column"
        )

    def is_request(self, names: Collection[str]) -> bool:
        """Whether the row is a line of an OpenAI batch file."""
        return self.is_usual and "body" in names and "custom_id" in names

    def read(self, fields: dict[str, Any]) -> Asked:
        """Raises `UserError` if the row has no prompt that can be answered."""
        asked = (
            _request(fields) if self.is_request(fields) else self._row(_Cells(fields, self.column))
        )
        text = text_of(asked.prompt)
        if not text.strip():
            raise UserError("the prompt is empty")
        if not text.isascii() and _SURROGATE.search(text):
            raise UserError("the prompt has half of a surrogate pair, which is not a character")
        if self.raw and not isinstance(asked.prompt, Raw):
            if not isinstance(asked.prompt, str):
                raise UserError(
                    "--raw sends text alone, and this row has a chat or a system prompt"
                )
            return asked._replace(prompt=Raw(asked.prompt))
        return asked

    def rivals(self, fields: dict[str, Any]) -> list[str]:
        """The row's columns that could each be its prompt, if there are several."""
        have = {folded(name) for name, value in fields.items() if value}
        names = [name for name in COLUMNS if name in have]
        return names if self.is_usual and len(names) > 1 else []

    def _row(self, cells: "_Cells") -> Asked:
        prompt: str | Messages
        if self.template:
            parts = self.template.fill({name: cells.pop(name) for name in self.columns})
            prompt = Raw(*parts) if self.raw else "".join(parts)
        else:
            name = self._column_of(cells)
            prompt = main_prompt(name, cells.pop(name))
            if self.column is not None or _BESIDE.isdisjoint(cells.values):
                return Asked(without_answer(prompt), {})
            prompt = _with_context(
                _within_chat(prompt, cells), cells, instructed=name == "instruction"
            )

        if _is_true(cells.take(_CONTINUE)):
            prompt = continued(prompt)
        prompt = _after_history(without_answer(prompt), cells)
        return Asked(prompt, _settings(cells), tuple(cells.used))

    def _column_of(self, cells: "_Cells") -> str:
        names = self.columns + ("question",) * (self.is_usual and _is_question(cells.values))
        for name in names:
            if cells.take(name, used=False) is not None:
                return name
        named = any(cells.values.get(name) is not None for name in names)
        raise UserError("the prompt is empty" if named else "the row has no prompt")


@dataclass
class _Cells:
    """A row's values under folded names, and those that have been used."""

    fields: dict[str, Any]
    exact: str | None  # of names that differ only in case, this one is meant
    used: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.values = {folded(name): value for name, value in self.fields.items()}
        if self.exact in self.fields:
            self.values[folded(self.exact)] = self.fields[self.exact]

    def pop(self, name: str) -> Any:
        if len(self.values) < len(self.fields) and self.exact not in self.fields:
            alike = [value for own, value in self.fields.items() if folded(own) == name]
            if any(value != alike[0] for value in alike):
                raise UserError(f"two fields are called {name}; rename one")
        return self.values.pop(name, None)

    def take(self, name: str, used: bool = True) -> Any:
        """Its value, or None for an empty cell."""
        value = self.values.get(name)
        if value is None or value == "" or value == [] or value != value:
            return None
        if isinstance(value, str) and value.isspace() and name != "stop":
            return None
        self.used += [name] * used
        return value

    def take_list(self, name: str, fits: Callable[[Any], bool]) -> list[Any]:
        """A column of that name may also be about something else, and is then passed on."""
        value = _embedded(self.take(name, used=False))
        if not (isinstance(value, list) and value and fits(value[0])):
            return []
        self.used.append(name)
        return value


def main_prompt(name: str, value: Any) -> str | Messages:
    """What the prompt's own column holds."""
    if isinstance(value, str) and (name in CHATS or _JSON_CHAT.match(value)):
        try:
            parsed = _embedded(value)
            if name in CHATS or all(map(is_message, parsed)):
                value = parsed
        except UserError:
            if name in CHATS:  # elsewhere, text may merely begin like a chat
                raise
    return as_chat(value) if isinstance(value, list) else as_text(value)


def without_answer(prompt: str | Messages) -> str | Messages:
    """Assistant turns at the end of a chat are a data set's own answer."""
    if isinstance(prompt, str):
        return prompt
    chat = list(prompt)
    while chat and chat[-1]["role"] == "assistant" and not chat[-1].get(CONTINUED):
        chat.pop()
    return chat


def _is_question(names: Collection[str]) -> bool:
    """As in OpenOrca and SQuAD. Alone, the name is too common to be taken for the prompt."""
    return "question" in names and any(name in names for name in ("context", *SYSTEM))


def _within_chat(prompt: str | Messages, cells: _Cells) -> str | Messages:
    """Some sets repeat a turn of `messages` as `prompt`. What comes before that turn counts."""
    name = next((name for name in CHATS if cells.take(name, used=False)), None)
    if name and isinstance(prompt, str):
        with suppress(UserError):  # the prompt stands without it
            chat = as_chat(main_prompt(name, cells.values[name]))
            own = (i for i, m in enumerate(chat) if (m["role"], m["content"]) == ("user", prompt))
            if at := next(own, 0):
                cells.used.append(name)
                return chat[: at + 1]
    return prompt


def _with_context(prompt: str | Messages, cells: _Cells, instructed: bool) -> str | Messages:
    """It follows the last question, unless the set has already written it into the prompt."""
    for name in (*CONTEXT, *["question"] * instructed):
        value = cells.take(name, used=False)
        parts = value if isinstance(value, list) else [value]
        if value is None or (parts is value and all(type(part) is int for part in parts)):
            continue  # Ollama's context is token ids
        text = "\n".join(dumps(p) if isinstance(p, dict | list) else as_text(p) for p in parts)
        if text in text_of(prompt) and not (instructed and name in CONTEXT):
            continue
        cells.used.append(name)
        if isinstance(prompt, str):
            prompt = f"{prompt}\n{text}"
        elif users := [message for message in prompt if message["role"] == "user"]:
            users[-1]["content"] += f"\n{text}"
    return prompt


def _after_history(prompt: str | Messages, cells: _Cells) -> str | Messages:
    """With the row's system prompt, and its earlier turns: messages, or LLaMA-Factory's pairs."""
    named = (name for name in SYSTEM if not isinstance(cells.values.get(name), dict))
    systems = dict.fromkeys(content_text(text) for name in named if (text := cells.take(name)))
    earlier: Messages = []
    for turn in cells.take_list("history", lambda turn: isinstance(turn, list | dict)):
        if isinstance(turn, list) and len(turn) == 2:
            pair = zip(("user", "assistant"), turn, strict=True)
            earlier += as_chat({"role": role, "content": text} for role, text in pair)
        elif is_message(turn):
            earlier += as_chat([turn])
        else:
            raise UserError("history must be a list of messages, or of [question, answer] pairs")
    if not (systems or earlier) or not text_of(prompt).strip():
        return prompt
    chat = [*earlier, *as_chat(prompt)]
    if chat[0]["role"] == "system":
        systems[chat.pop(0)["content"]] = None
    return [{"role": "system", "content": "\n\n".join(systems)}, *chat] if systems else chat


def _settings(cells: _Cells) -> dict[str, Any]:
    if not _WHOLE.fullmatch(str(cells.values.get("seed"))):  # in synthetic data, often a text
        cells.pop("seed")
    settings = {name: value for name in SETTINGS if (value := cells.take(name)) is not None}
    if "stop" in settings:
        settings["stop"] = _embedded(settings["stop"], _JSON_TEXTS)
    args = _embedded(settings.pop(_TEMPLATE_ARGS, {}), _JSON_OBJECT)
    for name in _LISTS:
        if items := cells.take_list(name, lambda item: isinstance(item, dict)):
            args = {name: items} | args if isinstance(args, dict) else args
    return settings | ({_TEMPLATE_ARGS: args} if args else {})


def _request(fields: dict[str, Any]) -> Asked:
    if (url := fields.get("url", _URLS[0])) not in _URLS:
        raise UserError(f"only {_URLS[0]} is supported, not {url}")
    return chat_request(fields["body"])


def chat_request(body: Any) -> Asked:
    """The body of a request for a chat completion, in a batch file or over HTTP."""
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        raise UserError("the request's body needs a list of messages")
    settings = {key: value for key, value in body.items() if value is not None}
    chat = as_chat(settings.pop("messages"))
    if _is_true(settings.pop(_CONTINUE, None)):
        settings.pop("add_generation_prompt", None)  # vLLM wants it switched off beside that
        chat = continued(chat)
    return Asked(chat, settings)


def _is_true(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "1", "false", "0", "none"):
        raise UserError(f"{_CONTINUE} must be true or false, not {value!r:.40}")
    return word in ("true", "1")


def _embedded(cell: Any, start: re.Pattern[str] = _JSON_LIST) -> Any:
    """A table's cell holds a list or an object as JSON."""
    if not (isinstance(cell, str) and start.match(cell)):
        return cell
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise UserError(f"a cell is not valid JSON: {error}") from None
    if deeper_than(value, MAX_DEPTH):
        raise UserError(TOO_DEEP)
    return value
