"""The paper's Perception Only: the untuned model is asked for an estimate, and nothing else."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from lpp.data.records import Prompt
from lpp.engine import Core
from lpp.perception.predictor import Predictor
from lpp.perception.prompting import ask, encode, first_number
from lpp.scheduling import Forecast, SamplingParams
from lpp.settings import settings

TOKENS_PER_WORD = 4 / 3  # the usual figure for English


@settings
class PerceptionOnly(Predictor):
    """The reply is begun for the model, because a small one otherwise just answers the prompt."""

    learns: ClassVar[bool] = False
    request: ClassVar[str] = (
        "\n\nDo not answer the above. Only estimate how many {unit} your answer would have, "
        "and reply with that number."
    )
    opening: ClassVar[str] = "Estimated number of {unit} in my answer:"

    unit: Literal["words", "tokens"] = "tokens"

    def replies(self, core: Core, prompts: Sequence[Prompt], max_tokens: int) -> list[str]:
        """What the model writes after `opening`."""
        tokenizer = self.engine.tokenizer
        request, opening = (text.format(unit=self.unit) for text in (self.request, self.opening))
        requests = [encode(p, tokenizer, request) + tokenizer.encode_text(opening) for p in prompts]
        replies, work = ask(core, requests, SamplingParams(max_tokens=max_tokens))
        self.work += work
        return replies

    def estimates(self, prompts: Sequence[Prompt]) -> list[float | None]:
        """In `unit`."""
        replies = self.replies(self.engine.side_core(), prompts, max_tokens=8)
        return [self.parse(reply)[0] for reply in replies]

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        scale = TOKENS_PER_WORD if self.unit == "words" else 1
        return [Forecast.point(n and n * scale, self.limit) for n in self.estimates(prompts)]

    @staticmethod
    def parse(reply: str) -> tuple[float | None, str]:
        """The estimate on a reply's first line, and whatever follows that line."""
        first, _, rest = reply.lstrip().partition("\n")
        return first_number(first), rest.strip()
