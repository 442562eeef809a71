"""Fits the activations of training into the memory that the weights leave."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

_MOST_TOKENS = 2048  # in a micro-batch; more is no faster
_SHARE = 0.6  # of the free memory; the rest is for the backward pass's own tensors


class MicroBatch(NamedTuple):
    tokens: int
    checkpointing: bool  # keep only each layer's input, and compute the rest again


def micro_batch(free: int, token_bytes: float, longest: int) -> MicroBatch:
    """For `free` bytes, and examples of up to `longest` tokens."""
    fitting = int(_SHARE * free / max(1, token_bytes))
    if fitting < longest:
        return MicroBatch(longest, checkpointing=True)
    return MicroBatch(min(_MOST_TOKENS, fitting), checkpointing=False)


def saved_bytes(model: nn.Module, forward: Callable[[], Any]) -> int:
    """What `forward` saves for its backward pass. Nothing is kept, so this cannot run out."""
    seen = WeakSet(tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    # Forked, so that dropout's draws in training do not depend on this.
    with torch.random.fork_rng([]), torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        forward()
    return total
