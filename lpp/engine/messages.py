"""Reads a chat's answer as content, reasoning and tool calls, streamed or whole."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lpp.engine.detokenizer import Detokenizer
from lpp.engine.tools import Tools
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import Request
from lpp.settings import digest

_ILL_FORMED = ValueError, KeyError, TypeError
_FIELDS = {"content": "content", "thinking": "reasoning", "reasoning_content": "reasoning"}


@dataclass
class Message:
    """Or what is new in one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's form


class MessageReader:
    """Through transformers' response parser, if the tokenizer describes the model's format."""

    def __init__(self, tokenizer: Tokenizer | None, request: Request, tools: Tools | None) -> None:
        """With no `tools`, the answer is not a chat's, and is all content."""
        self._request, self._tools, self.calls = request, tools or Tools(), 0
        self._tokenizer: Any = tokenizer
        self._parser: Any = None
        self._texts = {"content": "", "reasoning": ""}
        self._given = dict.fromkeys(self._texts, 0)
        self._before = dict(self._given)  # their lengths before the latest token
        self._begun: set[str] = set()  # those that the prompt has begun
        self._unparsed = ""  # the text of a call that has yet to be understood
        self._plain: Detokenizer | None = None  # for what follows a call that the parser refused
        free = not (request.params.structured_outputs or request.error)
        if tools and free and tokenizer and tokenizer.response_template:
            with suppress(*_ILL_FORMED):  # the answer that the prompt has begun
                self._parser = tokenizer.hf.get_response_parser(
                    tokenizer.response_template,
                    prefix=request.tokens[: request.prompt_len],
                    tools=list(tools.offered) or None,
                    token_ids=True,
                )
                events = self._parser.initial_events
                self._begun = {
                    _FIELDS.get(e["field"], "") for e in events if e.get("text", "").strip()
                }

    def read(self, tokens: list[int], text: str, finished: bool) -> Message:
        """What is now certain, after these new tokens, whose text is `text`."""
        message = Message()
        if self._tools.forced:
            self._unparsed += text
            if finished:
                self._call(self._unparsed, message)
                message.content = self._unparsed
        elif self._parser:
            self._parse(tokens, finished, message)
            message.content, message.reasoning = (self._certain(n, finished) for n in self._texts)
        else:
            message.content = text
        return message

    def _parse(self, tokens: list[int], finished: bool, message: Message) -> None:
        request = self._request
        if finished and tokens and request.finish_reason == "stop":
            ended = (
                self._tokenizer.control_text(tokens[-1])
                or tokens[-1] in request.params.stop_token_ids
            )
            tokens = tokens[:-1] if ended else tokens
        # One at a time, so that a call which is not well formed loses nothing before it.
        for token in [*tokens, None] if finished else tokens:
            if token is not None:
                self._before = {name: len(text) for name, text in self._texts.items()}
            if plain := self._plain:
                self._texts["content"] += plain.finish() if token is None else plain.add(token)
                continue
            try:
                events = self._parser.finalize()[1] if token is None else self._parser.feed([token])
            except _ILL_FORMED:
                events = [{"type": "region_close", "field": "tool_calls"}]
                self._plain = Detokenizer(self._tokenizer)
            for event in events:
                self._handle(event, message)

    def _handle(self, event: dict[str, Any], message: Message) -> None:
        kind, name = event["type"], event["field"]
        if kind == "region_chunk" and name == "tool_calls":
            self._unparsed += event["text"]
        elif kind == "region_chunk":
            self._texts[_FIELDS.get(name, "content")] += event["text"]
        elif kind == "region_close" and name == "tool_calls":
            value = event.get("value")
            for call in value if isinstance(value, list) else [value]:
                if isinstance(call, dict) and self._tools.offered and self._tools.choice != "none":
                    self._call(call.get("function", call), message)
            self._texts["content"] += self._unparsed
            self._unparsed = ""

    def _call(self, function: Any, message: Message) -> None:
        """If it is well formed, it leaves nothing unparsed."""
        try:
            function = json.loads(function) if isinstance(function, str) else function
            name, arguments = function["name"], function.get("arguments", {})
        except _ILL_FORMED:
            return
        self._unparsed = ""
        if self._tools.parallel or not self.calls:
            text = (
                arguments
                if isinstance(arguments, str)
                else json.dumps(arguments, ensure_ascii=False)
            )
            # Nine letters and digits, which is all that Mistral's template takes.
            id = digest(self._request.seed, self._request.prompt_len, self.calls)[:9]
            called = {"name": name, "arguments": text}
            message.tool_calls.append({"id": id, "type": "function", "function": called})
            self.calls += 1

    def _certain(self, name: str, finished: bool) -> str:
        """Its new text, less the space around the whole, and less what may be a stop string."""
        text, stops = self._texts[name], self._request.params.stop
        if not finished:
            text = text[: max(0, len(text) - max(map(len, stops), default=0))]
        elif self._request.finish_reason == "stop":  # by a string that ends in the last token
            found = (text.find(stop, max(0, self._before[name] - len(stop) + 1)) for stop in stops)
            text = text[: min((at for at in found if at >= 0), default=None)]
        text = text.rstrip() if name in self._begun else text.strip()
        start, self._given[name] = self._given[name], max(self._given[name], len(text))
        return text[start:]
