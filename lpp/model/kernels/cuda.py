# mypy: disable-error-code="no-untyped-def"
"""Triton kernels. Nothing here reads a tensor on the host, so a CUDA graph can capture them."""

import triton
import triton.language as tl
from torch import Tensor, nn

from lpp.model.batch import Batch
from lpp.model.kernels.plain import Kernels, LayerCache, Linear
from lpp.scheduling.blocks import BLOCK_SIZE

# (token, query head) pairs in one program. `tl.dot` needs every side to be at least 16.
DECODE_ROWS, PREFILL_ROWS = 16, 64
_KEYS = 64  # in one turn of attention


@triton.jit
def _swiglu(gate_up, out, SIZE: tl.constexpr, SPAN: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    gate = tl.load(gate_up + 2 * row * SIZE + i, i < SIZE).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + i, i < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + i, gate * tl.sigmoid(gate) * up, i < SIZE)


@triton.jit
def _rotate(
    qkv, cos, sin, WIDTH: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    HEAD_SPAN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head, i = tl.arange(0, HEAD_SPAN)[:, None], tl.arange(0, SPAN)[None, :]
    c = tl.load(cos + token * SIZE + i, i < SIZE // 2).to(tl.float32)
    s = tl.load(sin + token * SIZE + i, i < SIZE // 2).to(tl.float32)
    at, inside = qkv + (token * WIDTH + head) * SIZE + i, (head < HEADS) & (i < SIZE // 2)
    low, high = tl.load(at, inside).to(tl.float32), tl.load(at + SIZE // 2, inside).to(tl.float32)
    tl.store(at, low * c - high * s, inside)
    tl.store(at + SIZE // 2, high * c + low * s, inside)


# Index tensors are slices of one buffer. Each alignment of theirs would be compiled anew.
@triton.jit(do_not_specialize_on_alignment=["slots"])
def _store(qkv, keys, values, slots, WIDTH: tl.constexpr, KV: tl.constexpr, SPAN: tl.constexpr):
    """A token's `WIDTH` numbers end with `KV` of keys and `KV` of values."""
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    source, target = qkv + (token + 1) * WIDTH - 2 * KV + i, tl.load(slots + token) * KV + i
    tl.store(keys + target, tl.load(source, i < KV), i < KV)
    tl.store(values + target, tl.load(source + KV, i < KV), i < KV)


@triton.jit(do_not_specialize_on_alignment=["copies"])
def _copy(keys, values, copies, KV: tl.constexpr, SPAN: tl.constexpr):
    """A copy of a slot onto itself is padding."""
    pair, i = copies + 2 * tl.program_id(0), tl.arange(0, SPAN)
    source, target = tl.load(pair) * KV, tl.load(pair + 1) * KV
    if source != target:
        tl.store(keys + target + i, tl.load(keys + source + i, i < KV), i < KV)
        tl.store(values + target + i, tl.load(values + source + i, i < KV), i < KV)


@triton.jit(do_not_specialize_on_alignment=["positions", "tables", "tiles"])
def _attend(
    qkv, keys, values, positions, tables, tiles, out, scale,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, FEWEST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """One tile against one KV head, with an online softmax. Its query heads share each load.

    It leaves a tile of no more than `FEWEST` rows, or of more than `ROWS`, to another launch.
    """
    # Neighbouring programs take the heads of one tile, which lie side by side in memory.
    tile, kv_head = tiles + 3 * (tl.program_id(0) // KV_HEADS), tl.program_id(0) % KV_HEADS
    first, count, table = tl.load(tile), tl.load(tile + 1).to(tl.int32), tl.load(tile + 2)
    if (count * GROUP <= FEWEST) | (count * GROUP > ROWS):
        return
    start = tl.load(positions + first).to(tl.int32)

    row, i = tl.arange(0, ROWS), tl.arange(0, SPAN)[None, :]
    token, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
    q_at = ((first + token) * (GROUP + 2) * KV_HEADS + head) * SIZE
    q = tl.load(qkv + q_at[:, None] + i, i < SIZE, 0.0)

    top = tl.full([ROWS], -1e30, tl.float32)  # finite, so a wholly masked chunk gives no NaN
    norm = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, SPAN], tl.float32)
    begin = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else 0
    for chunk in range(begin, start + count, KEYS):
        key = chunk + tl.arange(0, KEYS)
        live = key < start + count
        slot = tl.load(tables + table + key // PAGE, live, 0) * PAGE + key % PAGE
        at, inside = ((slot * KV_HEADS + kv_head) * SIZE)[:, None] + i, live[:, None] & (i < SIZE)
        k, v = tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0)

        distance = (start + token)[:, None] - key[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        peak = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - peak[:, None]), tl.exp(top - peak)
        norm = norm * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = peak

    out_at = ((first + token) * GROUP * KV_HEADS + head) * SIZE
    real = (row < count * GROUP)[:, None] & (i < SIZE)
    tl.store(out + out_at[:, None] + i, mixed / norm[:, None], real)


class _Linear(Linear):
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None or self.bias is not None:
            return super().forward(x, residual)
        return residual.addmm_(x, self.weight.T)


class CudaKernels(Kernels):
    """The products are cuBLAS's, and torch's RMS norm is already one kernel."""

    def tile(self, group: int) -> int:
        return max(1, PREFILL_ROWS // group)

    def linear(self, weight: Tensor, bias: Tensor | None) -> nn.Module:
        return _Linear(weight, bias)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, size = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, size)
        _swiglu[rows, triton.cdiv(size, 1024)](gate_up, out, size, 1024)
        return out

    def rotate(self, qkv: Tensor, heads: int, cos: Tensor, sin: Tensor) -> None:
        tokens, width, size = qkv.shape
        spans = triton.next_power_of_2(heads), triton.next_power_of_2(size // 2)
        _rotate[(tokens,)](qkv, cos, sin, width, heads, size, *spans)

    def attend(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float, window: int
    ) -> Tensor:
        tokens, width, size = qkv.shape
        kv_heads = cache.keys.shape[2]
        group, kv = width // kv_heads - 2, kv_heads * size
        pools = cache.keys, cache.values
        _store[(tokens,)](qkv, *pools, batch.slots, width * size, kv, triton.next_power_of_2(kv))
        if len(batch.copies):
            _copy[(len(batch.copies),)](*pools, batch.copies, kv, triton.next_power_of_2(kv))

        out = qkv.new_empty(tokens, group * kv_heads, size)
        span, fewest = max(16, triton.next_power_of_2(size)), 0
        keys = _KEYS if span * qkv.element_size() <= 256 else 32  # to fit in shared memory
        for least in (DECODE_ROWS, PREFILL_ROWS):
            rows = max(least, triton.next_power_of_2(group))
            if fewest < batch.tallest * group:
                _attend[(len(batch.tiles) * kv_heads,)](
                    qkv, *pools, batch.positions, batch.tables, batch.tiles, out, scale,
                    window, group, kv_heads, size, BLOCK_SIZE, fewest, rows, keys, span,
                )  # fmt: skip
            fewest = rows
        return out
