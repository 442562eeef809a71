"""What a core has room for, and whether a request fits in it."""

from dataclasses import dataclass, field
from math import inf

from lpp.scheduling import BlockPool, Limits, Request
from lpp.scheduling.blocks import BLOCK_SIZE


@dataclass(frozen=True)
class Capacity:
    kv_tokens: int
    limits: Limits = field(default_factory=Limits)
    idle_tokens: int | None = None  # the most KV kept for finished requests, if not all that fits
    block_size: int = BLOCK_SIZE
    context: int | None = None
    vocab_size: int | None = None
    shared_context: int | None = None  # a request that may grow past this must run alone
    scores_prompts: bool = True  # only the paged paths give `prompt_logprobs`

    @property
    def longest(self) -> int:
        """The most tokens in a prompt with its answer."""
        return min(
            self.context or self.kv_tokens, self.kv_tokens // self.block_size * self.block_size
        )

    def pool(self) -> BlockPool:
        return BlockPool(self.kv_tokens, self.block_size, self.idle_tokens)

    def fit(self, request: Request) -> str | None:
        """Lower the request's limit to what the context and the cache can hold, or say why not."""
        size, vocab = request.prompt_len, self.vocab_size
        if not size:
            return "the prompt is empty"
        if vocab and not 0 <= min(request.tokens) <= max(request.tokens) < vocab:
            return f"the prompt has a token id outside the model's 0 to {vocab - 1}"
        params = request.params
        for name, ids in (
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias),
        ):
            if vocab and ids and max(ids) >= vocab:
                return f"{name} has a token id outside the model's 0 to {vocab - 1}"
        budget = self.kv_tokens // self.block_size * self.block_size
        for name, room in (("the model's context", self.context), ("the KV budget", budget)):
            if room is not None and size + request.limit > room:
                request.short_of_memory = room != self.context
                if size >= room:
                    return f"the prompt has {size} tokens, and {name} holds {room} with the answer"
                request.limit = room - size
        request.alone = size + request.limit > (self.shared_context or inf)
        if request.scoring and (request.alone or not self.scores_prompts):
            return "prompt_logprobs is not supported on the path that this model takes"
        return None
