"""A chat as the text that a model was trained on, with none of its messages lost."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from lpp.data.chats import CONTINUED
from lpp.data.records import Messages
from lpp.errors import UserError
from lpp.scheduling.blocks import common

# Transformers would take these as its own options, not as the template's variables.
_RESERVED = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages",
    "max_length", "padding", "return_assistant_tokens_mask", "return_dict", "return_tensors",
    "sanitize_control_tokens", "tokenize", "tokenizer_kwargs", "truncation",
}  # fmt: skip
_PROBE = "lppProbe{}x"  # stands for a text; no template has a reason to change it

Form = Callable[[Messages], Messages]


def check_template_args(args: Mapping[str, Any]) -> None:
    if reserved := _RESERVED.intersection(args):
        raise UserError(f"{min(reserved)} cannot be a template argument")


class ChatTemplate:
    """Many templates skip a role or a tool call that they have no branch for. So each kind of chat
    is tried with probes for texts, and is given in the first form that keeps them all."""

    def __init__(self, tokenizer: Any) -> None:
        self._hf = tokenizer
        self._form = lru_cache(maxsize=256)(self._find_form)

    def render(self, chat: Messages, args: Mapping[str, Any]) -> str:
        check_template_args(args)
        return self._apply(self.form(chat, args)(chat), args)

    def form(self, chat: Messages, args: Mapping[str, Any]) -> Form:
        """It is `unchanged` where the template keeps the chat as it is."""
        probes = map(_PROBE.format, count())
        skeleton = [_probed(message, probes) for message in chat]
        lists = {k: _named(args[k], probes) for k in ("tools", "documents") if args.get(k)}
        return self._form(json.dumps([skeleton, {**args, **lists}], default=str))

    def is_applied(self, text: str) -> bool:
        """Whether `text` has been through this template, and does not merely quote a part of it."""
        start, opening, closing, end = self._marks
        if not (opening and closing and closing in text.partition(opening)[2]):
            return False
        text = text.strip().removeprefix(self._hf.bos_token or "").lstrip()
        return text.startswith(start) or text.endswith(end)

    @cached_property
    def _marks(self) -> tuple[str, ...]:
        """How a whole chat starts, how a user's turn opens and closes, and how the whole ends."""
        roles = ("user", "assistant", "user")
        chat = [{"role": role, "content": _PROBE.format(i)} for i, role in enumerate(roles)]
        try:
            first, reply, later, end = re.split(_PROBE.format(r"\d"), self._apply(chat, {}))
        except ValueError:
            return "", "", "", ""
        first = first.removeprefix(self._hf.bos_token or "")
        opening = first[len(first) - common(first[::-1], later[::-1]) :]
        # The two may also share the end of an earlier turn, which the first need not follow.
        opening = opening.rpartition(self._hf.eos_token or "\0")[2]
        opening = re.split(r"(?<=\S)\s+(?=\S+\s*$)", opening)[-1].strip()
        closing = end[: common(reply, end)].split()[:1] or [""]
        start = first.strip().partition("\n")[0]
        return start, opening, closing[0], end.strip()

    def _find_form(self, probed: str) -> Form:
        chat, args = json.loads(probed)
        wanted, refusal = set(re.findall(_PROBE.format(r"\d+"), probed)), None
        for form in _FORMS:
            try:
                text = self._apply(form(chat), args)
            except UserError as error:
                refusal = refusal or error
                continue
            if not (lost := [probe for probe in wanted if probe not in text]):
                return form
            owners = [k for k in args if lost[0] in str(args[k])]
            owners += [f"{m['role']} message" for m in chat if lost[0] in str(m)]
            refusal = refusal or UserError(
                f"the model's chat template would leave out the {owners[0]}"
            )
        assert refusal
        raise refusal

    def _apply(self, chat: Messages, args: Mapping[str, Any]) -> str:
        going_on = bool(chat[-1].get(CONTINUED))
        chat = [{key: value for key, value in m.items() if key != CONTINUED} for m in chat]
        ending = {"add_generation_prompt": not going_on, "continue_final_message": going_on}
        try:
            return self._hf.apply_chat_template(chat, tokenize=False, **ending, **args)
        except Exception as error:  # a template is a program, and may fail in any way
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"the model's chat template refuses this prompt: {cause}") from error


def _probed(message: dict[str, Any], probes: Any) -> dict[str, Any]:
    probed = message | {"content": next(probes) if message["content"].strip() else ""}
    if calls := message.get("tool_calls"):
        functions = ({"name": next(probes), "arguments": {"a": next(probes)}} for _ in calls)
        probed["tool_calls"] = [c | {"function": f} for c, f in zip(calls, functions, strict=True)]
    return probed


def _named(items: Any, probes: Any) -> Any:
    """Tools or documents, with a probe for the first one's name or text."""
    if not (isinstance(items, list) and isinstance(first := items[0], dict)):
        return items
    if isinstance(first.get("function"), dict):
        return [first | {"function": _named([first["function"]], probes)[0]}, *items[1:]]
    key = next((key for key in ("name", "text", "content") if key in first), "text")
    return [first | {key: next(probes)}, *items[1:]]


def unchanged(chat: Messages) -> Messages:
    return chat


def calls_as_text(chat: Messages) -> Messages:
    plain = []
    for message in chat:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        calls = (
            json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ())
        )
        plain.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return plain


def _as_user(chat: Messages, kept: Callable[[str], bool]) -> Messages:
    """Messages of the other roles become the user's, and join the user's messages beside them."""
    joined: Messages = []
    for message in chat:
        if not kept(message["role"]):
            message = {"role": "user", "content": message["content"]}
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined


def _no_system(chat: Messages) -> Messages:
    return _as_user(chat, lambda role: role != "system")


def _as_parts(chat: Messages) -> Messages:
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]


_FORMS: tuple[Form, ...] = (
    unchanged,
    calls_as_text,
    _no_system,
    lambda chat: _as_user(calls_as_text(chat), ("system", "user", "assistant").__contains__),
    lambda chat: _as_user(calls_as_text(chat), ("user", "assistant").__contains__),
    _as_parts,
)
