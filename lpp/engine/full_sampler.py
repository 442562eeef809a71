"""A step's logits become tokens under all of `SamplingParams`, and log probabilities are noted."""

from collections.abc import Callable, Collection
from functools import cache, cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lpp.engine.logprobs import logprobs
from lpp.engine.rules import apply_rules, has_rules
from lpp.engine.sampler import sample
from lpp.errors import one_line
from lpp.model.tokenizer import Tokenizer
from lpp.scheduling import Request, Step

if TYPE_CHECKING:
    from lpp.engine.grammar import Grammars


class FullSampler:
    def __init__(
        self,
        tokenizer: Callable[[], Tokenizer],
        eos: Callable[[], Collection[int]],
        vocab_size: int,
    ) -> None:
        """The tokenizer is asked for only if a request needs it, as a replay may have none."""
        self._tokenizer, self._eos, self._vocab_size = tokenizer, eos, vocab_size
        self._text = cache(lambda token: tokenizer().token_text(token))

    def __call__(self, logits: Tensor, step: Step) -> list[int]:
        requests = step.sampled()
        if scored := step.scored():
            self._score_prompts(logits[len(requests) :], scored)
            logits = logits[: len(requests)]
        asking = [row for row, r in enumerate(requests) if r.params.logprobs is not None]
        ruled = any(has_rules(request.params) for request in requests)
        untouched = logits[asking] if asking and (ruled or len(asking) < len(logits)) else logits
        if ruled:
            logits = logits.float().contiguous()
            self._constrain(logits, requests)
            apply_rules(logits, requests, self._eos())
        tokens = sample(logits, requests)
        if asking:
            counts = [requests[row].params.logprobs or 0 for row in asking]
            found = logprobs(untouched, [tokens[row] for row in asking], counts, self._text)
            for row, entry in zip(asking, found, strict=True):
                requests[row].logprobs[requests[row].generated :] = [entry]
        return tokens

    def _score_prompts(self, logits: Tensor, scored: list[tuple[Request, range]]) -> None:
        tokens = [request.tokens[at + 1] for request, places in scored for at in places]
        counts = [request.params.prompt_logprobs or 0 for request, places in scored for _ in places]
        found = logprobs(logits, tokens, counts, self._text)
        for request, places in scored:
            request.prompt_logprobs[places.start :] = [next(found) for _ in places]

    def _constrain(self, logits: Tensor, requests: list[Request]) -> None:
        for row, request in enumerate(requests):
            if request.params.structured_outputs and not request.finish_reason:
                try:
                    forbidden = torch.from_numpy(self._grammars.forbidden(request, logits.shape[1]))
                    logits[row].masked_fill_(forbidden.to(logits.device), -torch.inf)
                except ValueError as error:  # also if it cannot read the tokenizer
                    request.finish("error", one_line(error))

    @cached_property
    def _grammars(self) -> "Grammars":
        from lpp.engine.grammar import Grammars

        return Grammars(self._tokenizer().hf, self._vocab_size, self._eos())
