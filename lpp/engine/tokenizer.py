"""Prompts to token ids and back."""

import re
import zlib
from collections.abc import Mapping
from typing import Any, cast

from jinja2 import TemplateError

from lpp.data.records import Messages, Prompt, text_of, token_ids
from lpp.engine.hub import fetching
from lpp.engine.spec import ModelSpec
from lpp.errors import UserError

# A noncharacter that hides a control token's text from the template's own control tokens.
_MARK = "\ufdd0"
# Transformers would take these as its own options, not as the template's variables.
_RESERVED = {
    "add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages",
    "return_assistant_tokens_mask", "tokenize",
}  # fmt: skip


class Tokenizer:
    """Applies the chat template, and keeps users' text from becoming control tokens."""

    def __init__(self, model: ModelSpec) -> None:
        from transformers import AutoTokenizer

        name = model.tokenizer or model.name
        with fetching(name):
            self.hf: Any = AutoTokenizer.from_pretrained(
                name, trust_remote_code=model.trust_remote_code
            )
        self.hf.chat_template = model.chat_template or self.hf.chat_template
        self.hf.model_max_length = 1 << 60  # the engine reports long prompts itself
        self.eos: set[int] = {self.hf.eos_token_id} - {None}
        added = self.hf.added_tokens_decoder.items()
        self._controls = {token.content: id for id, token in added if token.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Random weights may borrow a tokenizer with more tokens than they have.
        self._fold = (model.random_config or {}).get("vocab_size")

    def encode(self, prompt: Prompt, template_args: Mapping[str, Any] | None = None) -> list[int]:
        """Token ids for `prompt`; none if it is empty."""
        if (ids := token_ids(prompt)) is not None:
            return ids
        chat = cast(
            Messages, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        if not text_of(chat).strip():
            return []
        if self.hf.chat_template:
            ids = self._encode_chat(chat, template_args or {})
        else:
            ids = self.hf.encode(text_of(chat), split_special_tokens=True)
        return self._folded(ids)

    def encode_text(self, text: str) -> list[int]:
        """Bare text, with no template and no start token."""
        return self._folded(
            self.hf.encode(text, add_special_tokens=False, split_special_tokens=True)
        )

    def decode(self, tokens: list[int]) -> str:
        return self.hf.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _folded(self, ids: list[int]) -> list[int]:
        return [id % self._fold for id in ids] if self._fold else ids

    def _encode_chat(self, chat: Messages, template_args: Mapping[str, Any]) -> list[int]:
        check_template_args(template_args)
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{_MARK}{len(hidden) - 1}{_MARK}"

        risky = f"{self._control.pattern}|{_MARK}"
        chat = [{**m, "content": re.sub(risky, hide, m["content"])} for m in chat]
        try:
            text = self.hf.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, **template_args
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the model's chat template refuses this prompt: {error}") from error
        if not hidden:
            return self.hf.encode(text, add_special_tokens=False)
        ids: list[int] = []
        for i, piece in enumerate(self._control.split(text)):
            if i % 2:
                ids.append(self._controls[piece])
            else:
                ids += self.encode_text(
                    re.sub(rf"{_MARK}(\d+){_MARK}", lambda m: hidden[int(m[1])], piece)
                )
        return ids


def check_template_args(args: Mapping[str, Any]) -> None:
    if reserved := _RESERVED.intersection(args):
        raise UserError(f"{min(reserved)} cannot be a template argument")


def approximate_tokens(prompt: Prompt) -> list[int]:
    """Stand-in ids for simulation, which must run with no tokenizer at hand.

    Each word or sign is a token, inside a template of a typical size: 24 tokens before, 5 after.
    """
    if (ids := token_ids(prompt)) is not None:
        return ids
    pieces = re.findall(r"[^\W\d]{1,10}|[^ ]", text_of(cast(str | Messages, prompt)))
    return [*range(24), *(zlib.crc32(piece.encode()) for piece in pieces), *range(5)]
