"""A request, and how its response is to be sampled."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from lpp.scheduling.forecast import Forecast
from lpp.settings import Count, NonNegative, settings

FinishReason = Literal["stop", "length", "error"]
StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop or ()),
]


@settings
class SamplingParams:
    """How to generate. Only these apply: a checkpoint's own generation settings never do.

    Temperature 0 is greedy. `top_k` of 0 or -1 keeps every token. With no `seed`, each call draws
    a new one.
    """

    max_tokens: Count = 512
    temperature: NonNegative = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    seed: int | None = None
    stop: StopStrings = ()
    ignore_eos: bool = False


@dataclass(slots=True, eq=False)
class Request:
    """One prompt on its way through the loop. It never holds a recorded length."""

    id: int
    tokens: list[int]  # the prompt, then whatever has been generated
    limit: int  # the most tokens that the response may have
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0  # with a position, it fixes the random draw there
    forecast: Forecast | None = None
    observed: int = 1  # final prompt tokens whose outputs are read, and so never taken from a cache
    alone: bool = False  # its keys are not in its blocks, so no prefix is shared with it

    prompt_len: int = field(init=False)
    computed: int = 0  # leading tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)  # the block table
    finish_reason: FinishReason | None = None
    length: int = 0  # of the finished response; a static batch generates past it
    recomputed: bool = False
    split: bool = False  # its static batch did not fit, and ran in parts
    short_of_memory: bool = False  # its limit or its error would be another with more
    error: str | None = None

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
    def response(self) -> list[int]:
        return self.tokens[self.prompt_len : self.prompt_len + self.length]

    def restart(self) -> None:
        """Forget what was generated. The same draws will generate it again."""
        del self.tokens[self.prompt_len :]
        self.computed, self.blocks, self.finish_reason, self.recomputed = 0, [], None, True
