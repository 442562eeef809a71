"""Stands in for the paper's adapter where Vicuna-7B cannot be run."""

from collections.abc import Sequence
from math import ceil

from lpp.data.records import Prompt
from lpp.engine import Work
from lpp.model.tokenizer import approximate_tokens
from lpp.perception.tfidf import Tfidf
from lpp.scheduling import Forecast
from lpp.settings import settings

_REQUEST_TOKENS, _REPLY_TOKENS, _BATCH = 12, 3, 16


@settings
class StandIn(Tfidf):
    """TF-IDF errs about as much on Vicuna's lengths as the adapter was published to.

    Simulation charges it what the adapter would cost: each prompt read again, and a short reply.
    """

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        read = sum(len(approximate_tokens(prompt)) + _REQUEST_TOKENS for prompt in prompts)
        replied = _REPLY_TOKENS * len(prompts)
        steps = _REPLY_TOKENS * ceil(len(prompts) / _BATCH)
        self.work += Work(steps, read + replied, replied, keys=_REPLY_TOKENS * read)
        return super().predict(prompts)
