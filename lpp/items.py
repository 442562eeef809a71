"""A caller's prompt becomes requests for the core."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from lpp.data.chats import as_prompt, token_ids
from lpp.data.records import Prompt, Raw
from lpp.engine import (
    encoded_request,
    make_request,
)
from lpp.engine.tools import Tools
from lpp.errors import UserError
from lpp.model.tokenizer import Tokenizer, approximate_tokens
from lpp.outputs import Group
from lpp.scheduling import SamplingParams


class Item(NamedTuple):
    """A prompt with all that is its own."""

    id: int
    prompt: Any
    params: SamplingParams
    template_args: Mapping[str, Any] = {}
    draws: object = None  # with the seed, it fixes the random draws; the id unless given
    prepare: Callable[[Any], Prompt] = as_prompt  # what it raises is this prompt's error
    tools: Tools | None = None  # if given, even with none offered, the answer is read as a message


def group_of(
    item: Item, template_args: Mapping[str, Any] | None, tokenizer: Tokenizer | None,
    ids: Iterator[int], longest: int,
) -> Group:  # fmt: skip
    """A prompt that is bad, or has `longest` tokens, gets one request, which will be an error."""
    prompt, params, tools = item.prompt, item.params, item.tools or Tools()
    args = {**(template_args or {}), **item.template_args, **tools.template_args}

    def encode(given: Prompt) -> list[int]:
        nonlocal prompt, params
        prompt, params = item.prepare(given), tools.constrained(params)
        if params.structured_outputs:
            from lpp.engine.grammar import grammar_of

            grammar_of(params.structured_outputs)  # here, where no step has to wait for it
        if not tokenizer:
            return approximate_tokens(prompt)
        if tools.offered and token_ids(prompt) is not None:
            raise UserError("tools need a chat, and this prompt is token ids")
        return tokenizer.encode(prompt, args)

    draws = item.id if item.draws is None else item.draws
    requests = [first := encoded_request(next(ids), prompt, encode, params, draws)]
    first.params = params
    if params.n > 1 and not first.error and first.prompt_len < longest:
        rest = replace(params, prompt_logprobs=None)
        requests += [
            make_request(next(ids), first.tokens, rest, (draws, sample))
            for sample in range(1, params.n)
        ]
    for request in requests:
        request.prompt = prompt
    return Group(item.id, requests, tokenizer, item.tools)


def as_raw(value: Any) -> Prompt:
    if isinstance(prompt := as_prompt(value), str):
        return Raw(prompt)
    if token_ids(prompt) is None:
        raise UserError("LLM.complete takes text or token ids; LLM.generate takes chats")
    return prompt
