"""Where an engine runs, and within which limits."""

from dataclasses import replace
from typing import Literal

from lpp.engine.capacity import Capacity
from lpp.engine.cost import CostModel
from lpp.scheduling import Limits
from lpp.settings import Count, settings

BackendName = Literal["live", "replay", "simulate"]

HELPER_KV_TOKENS = 2048  # a few prompts of the most that a predictor reads


@settings
class EngineSpec:
    """Whatever is left unset is chosen from the device."""

    device: str = "auto"
    kv_tokens: Count | None = None
    max_rows: Count | None = None
    max_step_tokens: Count | None = None
    cost: CostModel | None = None  # the machine that `simulate` stands in for

    def applied_to(self, capacity: Capacity) -> Capacity:
        """A KV size that is given is also used in full for the prefix cache."""
        if self.kv_tokens:
            capacity = replace(capacity, kv_tokens=self.kv_tokens, idle_tokens=None)
        rows, tokens = capacity.limits.rows, capacity.limits.tokens
        return replace(
            capacity, limits=Limits(self.max_rows or rows, self.max_step_tokens or tokens)
        )

    def for_helper(self) -> "EngineSpec":
        """For a second, smaller model on the same device, which must leave it the memory."""
        return EngineSpec(device=self.device, kv_tokens=HELPER_KV_TOKENS)
