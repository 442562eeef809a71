"""Asking a language model about a prompt, and reading a number from its reply."""

import re
from collections.abc import Sequence
from typing import cast

from lpp.data.chats import CONTINUED, as_chat, as_prompt, token_ids
from lpp.data.records import Messages, Prompt, text_of
from lpp.engine import Core, Engine, Work, answers, make_request
from lpp.errors import UserError
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import SamplingParams

MAX_TOKENS = 512  # of a prompt that a predictor reads: its start and its end


def as_text(prompt: Prompt, engine: Engine) -> str:
    """Only token ids make `engine` load its tokenizer."""
    ids = token_ids(prompt := as_prompt(prompt))
    return text_of(cast(str | Messages, prompt)) if ids is None else engine.tokenizer.decode(ids)


def encode(prompt: Prompt, tokenizer: Tokenizer, request: str = "") -> list[int]:
    """The prompt with `request` added to its last message; never empty, and never too long."""
    if (ids := token_ids(prompt := as_prompt(prompt))) is not None:
        prompt = tokenizer.decode(ids)
    *earlier, last = as_chat(prompt)
    last.pop(CONTINUED, None)
    chat = [*earlier, last | {"content": last["content"] + request}]
    try:
        tokens = tokenizer.encode(chat)
    except UserError:  # a chat that the reader's template refuses
        tokens = tokenizer.encode(as_chat(text_of(chat)))
    tokens = tokens or tokenizer.encode("?")
    half = MAX_TOKENS // 2
    return tokens if len(tokens) <= MAX_TOKENS else tokens[:half] + tokens[-half:]


def ask(core: Core, prompts: Sequence[list[int]], params: SamplingParams) -> tuple[list[str], Work]:
    """The model's reply to each prompt, and the work that it took."""
    requests = [make_request(i, tokens, params) for i, tokens in enumerate(prompts)]
    replies = sorted(answers(core, requests), key=lambda request: request.id)
    return [request.text for request in replies], core.work


def first_number(text: str) -> float | None:
    """The first whole number in `text`, or the middle of a range such as 100-150."""
    match = re.search(
        r"(\d{1,9})(?:\s*(?:-|to)\s*(\d{1,9}))?", re.sub(r"(?<=\d),(?=\d{3})", "", text)
    )
    return (int(match[1]) + int(match[2] or match[1])) / 2 if match else None
