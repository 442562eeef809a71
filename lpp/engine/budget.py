"""How much KV cache a device has room for, and how much work it is given in a step."""

import gc
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from lpp.errors import UserError
from lpp.scheduling import Limits


@dataclass(frozen=True)
class Budget:
    kv_tokens: int
    aside_tokens: int  # a second cache, for a predictor's own passes
    limits: Limits


# The padded paths' caches belong to transformers, and grow as they are used.
UNPAGED = Budget(1 << 17, 8192, Limits(32, 1 << 17))


def plan(model: Any, token_bytes: int) -> Budget:
    """Divide the free memory. A GPU is ours alone; half of the host's is left to others."""
    if model.device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        free, speed = torch.cuda.mem_get_info(model.device)[0], Limits(512, 8192)
    else:
        # Enough to keep every core's products at their peak; more only makes steps long.
        threads = min(8, max(2, torch.get_num_threads()))
        free, speed = psutil.virtual_memory().available // 2, Limits(256, 512 * threads)

    # An eighth is for a step's logits and activations, and for CUDA graphs.
    config, working = model.config.get_text_config(), free // 8
    rows = min(speed.rows, max(1, working // 3 // (12 * config.vocab_size)))
    tokens = min(speed.tokens, max(rows, working // 3 // (64 * config.hidden_size)))
    total = (free - working) // token_bytes
    aside = min(8192, max(1024, total // 8))
    if total < aside + 256:
        raise UserError(
            "the model leaves no memory for a KV cache; quantize it or use a smaller one"
        )
    return Budget(total - aside, aside, Limits(rows, tokens))
