"""How a response is to be sampled, under vLLM's names."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationError

from lpp.errors import UserError, describe
from lpp.settings import Count, NonNegative, Positive, Share, settings

_MOST_IDS = 1024

StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda stop: (stop,) if isinstance(stop, str) else stop or ()),
]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]


class Logprob(NamedTuple):
    logprob: float
    rank: int  # 1 is the likeliest token's
    decoded_token: str


Logprobs = dict[int, Logprob]  # at one position, by token id


class _ShortErrors(type):
    """pydantic's own message takes several lines."""

    def __call__(cls, *args: Any, **fields: Any) -> Any:
        try:
            return super().__call__(*args, **fields)
        except ValidationError as error:
            raise UserError(describe(error)[:300]) from None


@settings
class StructuredOutputsParams(metaclass=_ShortErrors):
    """The form that a response must have. Give exactly one."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None  # in llguidance's dialect of Lark

    def __post_init__(self) -> None:
        forms = self.json, self.json_object or None, self.regex, self.choice, self.grammar
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")


@settings
class SamplingParams(metaclass=_ShortErrors):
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
    n: Annotated[int, Field(gt=0, le=128)] = 1
    min_p: Share = 0.0
    min_tokens: NonNegativeInt = 0
    stop_token_ids: Annotated[
        tuple[NonNegativeInt, ...], BeforeValidator(lambda ids: ids or ())
    ] = ()
    repetition_penalty: Positive = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: Alternatives | None = None
    prompt_logprobs: Alternatives | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens: {self.min_tokens} is above the limit, {self.max_tokens}")
        for name in ("logit_bias", "stop_token_ids"):  # every step goes through them
            if len(getattr(self, name) or ()) > _MOST_IDS:
                raise ValueError(f"{name}: it may have at most {_MOST_IDS:,} tokens")
        if not 0.01 <= self.repetition_penalty <= 100:  # past these, a logit could overflow
            raise ValueError("repetition_penalty: it must be from 0.01 to 100")
        if self.structured_outputs and (self.min_tokens or self.ignore_eos):
            name = "min_tokens" if self.min_tokens else "ignore_eos"
            raise ValueError(f"{name}: a structured output must be free to end")
