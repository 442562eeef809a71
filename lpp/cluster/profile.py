"""The step times that Preble's authors fitted for Mistral-7B in fp16 on one RTX A6000."""

from lpp.engine.cost import CostModel, Shape, Work
from lpp.settings import Count, NonNegative, settings

# The fit is in milliseconds, and its authors divide the total by 0.9.
_SECONDS = 1e-3 / 0.9


@settings
class MistralA6000(CostModel):
    """Its fields are the fit's linear terms; `step_seconds` adds the floors and special cases.

    The released fit has a parabola from 192 to 383 tokens a step that falls below zero. Here the
    line for larger steps runs on down to the floor for small ones.
    """

    origin: str = "Mistral-7B on an RTX A6000"
    step_s: NonNegative = 4.209777054806409 * _SECONDS
    token_s: NonNegative = 0.10842571 * _SECONDS
    key_s: NonNegative = 0.000186 * _SECONDS
    pair_s: NonNegative = 0.00000219 * _SECONDS
    kv_tokens: Count = 198_516

    def step_seconds(self, work: Work, shape: Shape) -> float:
        linear = max(22 * _SECONDS, self.step_s + self.token_s * work.tokens / work.steps)
        keys, attention = work.keys / work.steps, 0.32 * _SECONDS
        if keys > 1024:
            attention = self.key_s * keys + 0.159 * _SECONDS
            if shape.distinct <= 1024 * shape.rows and shape.rows * shape.distinct <= 1 << 24:
                attention /= 2
        for new, context in shape.chunks:
            if new * context > 1 << 20:
                attention += (0.00113 * new + 0.00175 * context) * _SECONDS
                attention += self.pair_s * new * context
        return (linear + attention) * work.steps
