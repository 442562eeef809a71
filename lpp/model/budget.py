"""How much KV cache a device has room for, and how much work it is given in a step."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import torch

from lpp.errors import UserError
from lpp.model import host_memory
from lpp.scheduling import Limits

GPU_STEP = Limits(512, 8192)
# A host's memory is taken only as it is touched, so a long job should not fill it with old KV.
_HOST_IDLE_TOKENS = 1 << 16


@dataclass(frozen=True)
class Budget:
    kv_tokens: int
    side_tokens: int  # a second cache, for a predictor's own passes
    limits: Limits
    idle_tokens: int | None = None  # the most that is kept for finished requests


# The padded paths' caches belong to transformers, and grow as they are used.
UNPAGED = Budget(1 << 17, 8192, Limits(32, 1 << 17))


def usable_memory(device: torch.device) -> int:
    """In bytes. A GPU is ours alone; half of the host's free memory is left to others."""
    if device.type != "cuda":
        return host_memory.available() // 2
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def plan(model: Any, token_bytes: int) -> Budget:
    """The budget of a loaded model, whose KV takes `token_bytes` for each token."""
    # Enough to keep every core's products at their peak; more only makes steps long.
    cpu_step = Limits(256, 512 * min(8, max(2, torch.get_num_threads())))
    free, config = usable_memory(model.device), model.config.get_text_config()
    if model.device.type == "cuda":
        return divide(free, config, token_bytes, GPU_STEP)
    return replace(divide(free, config, token_bytes, cpu_step), idle_tokens=_HOST_IDLE_TOKENS)


def divide(free: int, config: Any, token_bytes: int, step: Limits) -> Budget:
    """Share out `free` bytes. `step` is the most that would make the device any faster."""
    working = free // 8  # for a step's logits and activations, and for CUDA graphs
    rows = min(step.rows, max(1, working // 3 // (12 * config.vocab_size)))
    tokens = min(step.tokens, max(rows, working // 3 // (64 * config.hidden_size)))
    total = (free - working) // token_bytes
    side = min(8192, max(1024, total // 8))
    if total < side + 256:
        raise UserError(
            "the model leaves no memory for a KV cache; quantize it or use a smaller one"
        )
    return Budget(total - side, side, Limits(rows, tokens))
