"""The one place where a prompt becomes token ids."""

import re
import threading
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

from lpp.data.chats import as_chat, as_prompt, token_ids
from lpp.data.records import Messages, Prompt, Raw, text_of
from lpp.errors import UserError
from lpp.model.chat_template import ChatTemplate, calls_as_text
from lpp.model.hub import fetching
from lpp.model.spec import ModelSpec

# A noncharacter that hides a control token's text from the template's own control tokens.
_MARK = "\ufdd0"


class Tokenizer:
    """Applies the chat template, and keeps users' text from becoming control tokens."""

    def __init__(self, model: ModelSpec) -> None:
        from transformers import AutoTokenizer

        self._model, name = model, model.tokenizer or model.name
        with fetching(name):
            self.hf: Any = AutoTokenizer.from_pretrained(
                name, trust_remote_code=model.trust_remote_code
            )
            added = self.hf.added_tokens_decoder
            if self.hf.vocab_size <= len(added):  # transformers makes one up where there is none
                raise ValueError("its tokenizer has no vocabulary")
        self.hf.chat_template = model.chat_template or self.hf.chat_template
        self.template = ChatTemplate(self.hf) if self.hf.chat_template else None
        self.hf.model_max_length = 1 << 60  # the engine reports long prompts itself
        # Each call sets on the tokenizer itself whether control tokens are split.
        self._encoding = threading.Lock()
        self.eos: set[int] = {self.hf.eos_token_id} - {None}
        self._controls = {token.content: id for id, token in added.items() if token.special}
        self.control_text = {id: text for text, id in self._controls.items()}.get
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._risky = re.compile(f"{self._control.pattern}|{_MARK}")
        # Random weights may borrow a tokenizer with more tokens than they have.
        self._fold = (model.random_config or {}).get("vocab_size")

    def encode(self, prompt: Prompt, template_args: Mapping[str, Any] | None = None) -> list[int]:
        """Token ids for `prompt`; none if it is empty."""
        prompt = as_prompt(prompt)
        if (ids := token_ids(prompt)) is not None:
            return ids
        chat, hidden = as_chat(prompt), list[str]()
        if not text_of(chat).strip():
            return []
        if template_args and (isinstance(prompt, Raw) or not self.template):
            raise UserError(f"there is no chat template to give {min(template_args)} to")
        if isinstance(prompt, Raw):
            parts = (self._hide(part, hidden, i % 2 == 1) for i, part in enumerate(prompt.parts))
            return self._started(self._encode_hidden("".join(parts), hidden))
        if not self.template:
            return self._started(self.encode_text(text_of(calls_as_text(chat))))
        if isinstance(prompt, str):
            self.refuse_templated(prompt)
        text = self.template.render(*self._hide([chat, dict(template_args or {})], hidden))
        return self._encode_hidden(text, hidden)

    def refuse_templated(self, text: str) -> None:
        if self.template and self.template.is_applied(text):
            raise UserError(
                "this text already has the model's chat template; send it as it is with "
                "LLM.complete or --raw, or as a chat's message to have it templated again"
            )

    def encode_text(self, text: str) -> list[int]:
        """Bare text, with no template and no start token."""
        return self._folded(self._ids(text, split_special_tokens=True))

    def decode(self, tokens: list[int], midway: bool = False) -> str:
        """A response's text comes from `Detokenizer`. `midway` keeps a first token's space."""
        if midway:
            anchor, size = self._anchor
            return self.decode([anchor, *tokens])[size:]
        return self.hf.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def token_text(self, token: int) -> str:
        return self.control_text(token) or self.decode([token], midway=True)

    def token_bytes(self, token: int) -> bytes:
        """Exact also for a token that holds only a part of a character."""
        if "\ufffd" not in (text := self.token_text(token)):
            return text.encode()
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        piece, spelt = self.hf.convert_ids_to_tokens(token), bytes_to_unicode()
        if found := re.fullmatch("<0x(..)>", piece):  # SentencePiece's spelling of a byte
            return bytes.fromhex(found[1])
        byte_of = {char: byte for byte, char in spelt.items()}
        return (
            bytes(map(byte_of.__getitem__, piece)) if set(piece) <= set(byte_of) else text.encode()
        )

    @cached_property
    def response_template(self) -> dict[str, Any] | None:
        """How the model writes thinking and tool calls. transformers has those that Qwen lacks."""
        own = getattr(self.hf, "response_template", None)
        if own or not re.search("tool_call|think>", str(self.hf.chat_template)):
            return own
        from transformers.cli.serving.utils import get_response_template

        from lpp.model.loading import load_config

        return get_response_template(self.hf, load_config(self._model))

    def has_control(self, text: str) -> bool:
        return bool(self._control.search(text))

    @cached_property
    def _anchor(self) -> tuple[int, int]:
        """A token that joins with none after it, and the length of its text."""
        token = self.encode_text("a")[-1]
        return token, len(self.decode([token]))

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before plain text."""
        ids = self._ids("a", add_special_tokens=True)
        return self._folded(ids[: ids.index(self._ids("a")[0])])

    def _ids(self, text: str, **options: bool) -> list[int]:
        with self._encoding:
            return self.hf.encode(text, **{"add_special_tokens": False} | options)

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _folded(self, ids: list[int]) -> list[int]:
        return [id % self._fold for id in ids] if self._fold else ids

    def _hide(self, value: Any, hidden: list[str], controls: bool = True) -> Any:
        """`value` with each control token's text, wherever it is, moved to `hidden`."""

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{_MARK}{len(hidden) - 1}{_MARK}"

        if isinstance(value, str):
            return re.sub(self._risky if controls else _MARK, hide, value)
        if isinstance(value, dict):
            return {self._hide(k, hidden): self._hide(v, hidden) for k, v in value.items()}
        return [self._hide(item, hidden) for item in value] if isinstance(value, list) else value

    def _encode_hidden(self, text: str, hidden: list[str]) -> list[int]:
        if not hidden:
            return self._folded(self._ids(text))
        ids: list[int] = []
        for i, piece in enumerate(self._control.split(text)):
            if i % 2:
                ids.append(self._controls[piece])
            else:
                ids += self.encode_text(
                    re.sub(rf"{_MARK}(\d+){_MARK}", lambda m: hidden[int(m[1])], piece)
                )
        return self._folded(ids)


def approximate_tokens(prompt: Prompt) -> list[int]:
    """Stand-in ids for simulation, which must run with no tokenizer at hand.

    Each word or sign is a token, inside a template of a typical size: 24 tokens before, 5 after.
    """
    if (ids := token_ids(prompt := as_prompt(prompt))) is not None:
        return ids
    pieces = re.findall(r"[^\W\d]{1,10}|[^ ]", text_of(cast(str | Messages, prompt)))
    return [*range(24), *(zlib.crc32(piece.encode()) for piece in pieces), *range(5)]
