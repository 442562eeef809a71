"""Structured output: llguidance says which tokens may come next."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, grammar_from
from numpy.typing import NDArray

from lpp.errors import UserError
from lpp.scheduling import Request
from lpp.scheduling.sampling import StructuredOutputsParams

MAX_CHARACTERS = 100_000
# One space after each separator, and no other: a model can lose itself in free whitespace.
JSON_STYLE: Any = {
    "whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ",
    "whitespace_pattern": None, "lenient": False, "coerce_one_of": False,
}  # fmt: skip
_LIMITS = LLParserLimits(verbose_errors=False)


def grammar_of(form: StructuredOutputsParams) -> str:
    """Raises `UserError` if llguidance cannot enforce it."""
    schema = {"type": "object"} if form.json_object else form.json
    kinds = {
        "json_schema": schema,
        "regex": form.regex,
        "choice": form.choice,
        "lark": form.grammar,
    }
    kind, value = next((kind, value) for kind, value in kinds.items() if value is not None)
    text = value if isinstance(value, str) else json.dumps(value)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"a schema or a grammar may have at most {MAX_CHARACTERS:,} characters")
    grammar, fault = _checked(kind, text)
    if fault:
        raise UserError(_unusable(fault))
    return grammar


@lru_cache(maxsize=64)
def _checked(kind: Any, text: str) -> tuple[str, str]:
    try:
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=JSON_STYLE)
        else:
            grammar = grammar_from(kind, text)
    except ValueError as error:
        return "", str(error)
    return grammar, LLMatcher.validate_grammar(grammar, limits=_LIMITS)


def _unusable(fault: str) -> str:
    return f"the schema or grammar cannot be enforced: {' '.join(fault.split()):.200}"


class Grammars:
    """A matcher for each request, which follows its tokens however it got them."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos: Collection[int]) -> None:
        from llguidance.hf import from_tokenizer

        vocabulary = from_tokenizer(tokenizer, max(vocab_size, len(tokenizer)), sorted(eos))
        self._fresh = lru_cache(maxsize=16)(
            lambda grammar: LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
        )
        self._matchers = WeakKeyDictionary[Request, tuple[LLMatcher, int]]()

    def forbidden(self, request: Request, width: int) -> NDArray[np.bool_]:
        """Of `width` tokens. Raises `UserError` if the grammar outgrows llguidance's limits."""
        matcher, consumed = self._matchers.get(request, (None, 0))
        if not matcher or consumed > request.generated:  # it has started again
            assert request.params.structured_outputs
            fresh = self._fresh(grammar_of(request.params.structured_outputs))
            matcher, consumed = fresh.deep_copy(), 0
        matcher.consume_tokens(request.tokens[request.prompt_len + consumed :])
        self._matchers[request] = matcher, request.generated
        allowed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise UserError(_unusable(matcher.get_error()))
        return np.unpackbits(~allowed, count=width, bitorder="little").view(np.bool_)
