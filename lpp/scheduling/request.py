"""One prompt, or one of its samples, on its way through the core."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lpp.data.records import Prompt
from lpp.scheduling.forecast import Forecast
from lpp.scheduling.sampling import Logprobs, SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Request:
    """It never holds a recorded length."""

    id: int
    tokens: list[int]  # the prompt, then whatever has been generated
    limit: int  # the most tokens that the response may have
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0  # with a position, it fixes the random draw there
    forecast: Forecast | None = None
    observed: int = 1  # final prompt tokens whose outputs are read, and so never taken from a cache
    prompt: Prompt | None = None  # as it was given, for a predictor to read
    streamed: bool = False  # someone reads its tokens as they come

    ticket: int = 0  # its place in the order of arrival
    rank: tuple[Any, ...] = ()  # its order's key, as last computed; the least goes first
    alone: bool = False  # its keys are not in its blocks, so no prefix is shared with it
    cached: int = 0  # prompt tokens found in the prefix cache; until it starts, an estimate
    prompt_len: int = field(init=False)
    computed: int = 0  # leading tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)  # the block table
    finish_reason: FinishReason | None = None
    length: int = 0  # of the finished response; a static batch generates past it
    recomputed: bool = False
    split: bool = False  # its static batch did not fit, and ran in parts
    short_of_memory: bool = False  # its limit or its error would be another with more
    error: str | None = None
    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)  # for each generated token, if asked
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from its second token on
    arrival_time: float | None = None  # these three are on the core's clock
    first_token_time: float | None = None
    finish_time: float | None = None

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def pending(self) -> int:
        """Tokens to compute before the next one can be sampled: 1 while decoding."""
        return len(self.tokens) - self.computed

    @property
    def scoring(self) -> bool:
        """Whether the logits of all its prompt's tokens are still wanted."""
        asked = self.params.prompt_logprobs is not None
        return asked and len(self.prompt_logprobs) < self.prompt_len - 1

    @property
    def response(self) -> list[int]:
        return self.tokens[self.prompt_len : self.prompt_len + self.length]

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        """End the response at its present length, unless it has ended already."""
        if not self.finish_reason:
            self.finish_reason, self.error = reason, error
            self.length = 0 if error else self.generated

    def restart(self) -> None:
        """Forget what was generated, unless it has gone out. The same draws will make it again."""
        if not self.streamed:
            del self.tokens[self.prompt_len :]
        self.recomputed = True
