"""Plain torch: the reference that the other kernels are tested against."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpp.model.batch import Batch
from lpp.scheduling.blocks import BLOCK_SIZE


@dataclass
class LayerCache:
    """One layer's keys and values, each [blocks, BLOCK_SIZE, KV heads, head size].

    The kernels that allocate them choose the strides. Slots never written hold garbage.
    """

    keys: Tensor
    values: Tensor

    def copy(self, copies: Tensor) -> None:
        if len(copies):
            blocks, offsets = copies // BLOCK_SIZE, copies % BLOCK_SIZE
            for pool in (self.keys, self.values):
                pool[blocks[:, 1], offsets[:, 1]] = pool[blocks[:, 0], offsets[:, 0]]


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def product(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added. Other kernels may overwrite it."""
        return self.product(x) if residual is None else self.product(x).add_(residual)


class Kernels:
    """`qkv` is always contiguous: [tokens, query heads + 2 * KV heads, head size]."""

    def before_step(self) -> None:
        """Called on the thread that will compute it."""

    def tile(self, group: int) -> int:
        """The tokens in one unit of attention work, with `group` query heads to a KV head."""
        return 1024

    def activations(self, dtype: torch.dtype) -> torch.dtype:
        """What a fused layer computes in, with weights of `dtype`."""
        return dtype

    def cache(self, blocks: int, heads: int, like: Tensor) -> LayerCache:
        return LayerCache(*like.new_empty(2, blocks, BLOCK_SIZE, heads, like.shape[-1]))

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return Linear(weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, weight.shape, weight, eps)

    def norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        """In place, of some of the heads of `qkv`."""
        heads.copy_(F.rms_norm(heads, weight.shape, weight, eps))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate(self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor) -> None:
        """Rotary embedding of the first `heads` heads, in place. `cos` is [tokens, head size]."""
        x = qkv[:, :heads]
        low, high = x.chunk(2, dim=-1)
        x.copy_(x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None])

    def attend(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int
    ) -> Tensor:
        """Store the new keys and values, then attend: [tokens, query heads, head size].

        A token sees the `window` latest keys, its own included, or all if `window` is 0.
        """
        heads = cache.keys.shape[2]
        q, k, v = qkv.split([qkv.shape[1] - 2 * heads, heads, heads], dim=1)
        at = batch.slots // BLOCK_SIZE, batch.slots % BLOCK_SIZE
        cache.keys[at], cache.values[at] = k, v
        cache.copy(batch.copies)

        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        for first, count, table in batch.tiles.tolist():
            rows = slice(first, first + count)
            seen = torch.arange(int(batch.positions[first]) + count, device=q.device)
            at = batch.tables[table + seen // BLOCK_SIZE], seen % BLOCK_SIZE
            distance = batch.positions[rows, None] - seen
            mask = (distance >= 0) & (distance < (window or len(seen)))
            query, keys, values = (
                x.transpose(0, 1) for x in (q[rows], cache.keys[at], cache.values[at])
            )
            out[rows] = F.scaled_dot_product_attention(
                query, keys, values, mask, scale=scale, enable_gqa=True
            ).transpose(0, 1)
        return out
