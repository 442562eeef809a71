"""The step times that Preble's authors fitted for Mistral-7B in fp16 on one RTX A6000."""

from lpp.engine.cost import CostModel, Shape, Work
from lpp.settings import Count, NonNegative, settings

# The fit is in milliseconds, and its authors divide the total by 0.9.
_SECONDS = 1e-3 / 0.9
_STEP_S, _FLOOR_S = 4.209777054806409 * _SECONDS, 22 * _SECONDS


@settings
class MistralA6000(CostModel):
    """Its fields are the fit's linear terms; `step_seconds` adds the floors and special cases.

    The released fit has a parabola from 192 to 383 tokens a step that falls below zero. Here the
    line for larger steps runs on down to the floor for small ones.

    floor_s: the least that the weights take in a step. Unless it is given, it scales with
        `step_s`, or it would hide that setting in every small step.
    """

    origin: str = "Mistral-7B on an RTX A6000"
    step_s: NonNegative = _STEP_S
    token_s: NonNegative = 0.10842571 * _SECONDS
    key_s: NonNegative = 0.000186 * _SECONDS
    pair_s: NonNegative = 0.00000219 * _SECONDS
    kv_tokens: Count = 198_516
    floor_s: NonNegative | None = None

    def __post_init__(self) -> None:
        if self.floor_s is None:
            self.floor_s = _FLOOR_S * (self.step_s / _STEP_S)

    def step_seconds(self, work: Work, shape: Shape) -> float:
        linear = self.step_s + self.token_s * work.tokens / work.steps
        linear = max(self.floor_s or 0, linear)
        keys, attention = work.keys / work.steps, 0.32 * _SECONDS
        if keys > 1024:
            attention = self.key_s * keys + 0.159 * _SECONDS
            if shape.distinct <= 1024 * shape.rows and shape.rows * shape.distinct <= 1 << 24:
                attention /= 2
        for new, context in shape.chunks:
            if new * context > 1 << 20:
                attention += (0.00113 * new + 0.00175 * context) * _SECONDS
                attention += self.pair_s * new * context
        rest = self.sample_s * work.samples - self.overlap_s * work.overlapped
        return (linear + attention) * work.steps + rest
