"""The hardware's limit for a job. The machine is measured with torch's kernels, not with ours."""

import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lpp.engine import Engine, Work
from lpp.model.torch_private import (
    onednn_int8_product,
    onednn_linear,
    onednn_takes,
    packed_for_onednn,
)


def limit_s(engine: Engine, steps: list[Work]) -> float:
    """A roofline: each step multiplies or reads its weights, whichever is slower, and then reads
    its keys and values. Nothing else costs anything. It unloads the engine."""
    runner: Any = engine.runner
    device, dtype, config = runner.device, runner.model.dtype, runner.model.config
    layers, head = runner.parameters, config.vocab_size * config.hidden_size
    token_bytes, eight_bits = runner.path.cache.token_bytes, engine.model.quantization == "w8a8"
    del runner
    engine.unload()

    rate = _product_rate(device, dtype, eight_bits)
    block = torch.ones(1 << 27, device=device)
    bandwidth = block.nbytes / _best_time(lambda: block.sum().item())
    reading = (layers + head) * (1 if eight_bits else dtype.itemsize) / bandwidth
    return sum(
        max(reading, (layers * work.tokens + head * work.samples) / rate)
        + work.keys * token_bytes / bandwidth
        for work in steps
    )


def _product_rate(device: torch.device, dtype: torch.dtype, eight_bits: bool) -> float:
    """Multiplications and additions in a second, in the fastest type that holds the weights."""
    size = 8192 if device.type == "cuda" else 1536
    x = torch.randn(size, size, device=device)
    products: list[Callable[[], Any]] = [onednn_int8_product(size)] if eight_bits else []
    if device.type == "cuda":
        products.append(partial(F.linear, x.to(dtype), x.to(dtype)))
    else:
        for kind in filter(onednn_takes, {dtype, torch.float32}):
            packed = packed_for_onednn(x.to(kind), size)
            products.append(partial(onednn_linear(), x.to(kind), packed, None))
    return size**3 / min(_best_time(lambda p=p: p()[0, 0].item()) for p in products)  # type: ignore[misc]


def _best_time(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, number=1, repeat=40))  # enough to outlast a slow spell
