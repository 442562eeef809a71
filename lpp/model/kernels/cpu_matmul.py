# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""A bfloat16 matrix product for CPUs with AVX-512 BF16.

oneDNN reaches the peak only at hundreds of rows, because it waits for the weights to arrive. This
fetches the next panel of weights while it multiplies the present one. It also sums in one order
whatever the number of rows, so a result does not depend on its batch.
"""

import numpy as np
import torch
from llvmlite import binding, ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from lpp.model.kernels import simd
from lpp.model.kernels.compiling import kernel
from lpp.model.kernels.simd import LANES

PANEL = 2 * LANES  # output columns
_ROWS = 8  # with two sums each, enough to hide the latency; 12 measured slower
_CHUNK = 24 * _ROWS  # rows of the input that stay in the L2 cache

_I64, _WORD = ir.IntType(64), ir.IntType(32)  # a word is two neighbouring inputs' values


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def supported() -> bool:
    """Where there are AMX tiles, oneDNN is faster."""
    features = binding.get_host_cpu_features()
    return bool(features.get("avx512bf16") and not features.get("amx-bf16"))


def pack(weight: np.ndarray) -> np.ndarray:
    """[outputs, inputs] of bfloat16 bits, to words of [panels, inputs / 2, PANEL]."""
    words = weight.view(np.int32).reshape(-1, PANEL, weight.shape[1] // 2).transpose(0, 2, 1)
    packed = simd.aligned_empty(words.shape, words.dtype)
    torch.from_numpy(packed).copy_(torch.from_numpy(words))  # on every core
    return packed


@intrinsic
def _tile(typing, rows, x, x_at, weights, panel_at, depth, ahead, stride, out, out_at, width):
    """`rows` rows of `x` times one panel. Each turn prefetches `stride` words on from `ahead`."""

    def emit(context, builder, signature, args):
        rows, _, x_at, _, panel_at, depth, ahead, stride, _, out_at, width = args
        x, weights, out = (
            context.make_array(signature.args[i])(context, builder, args[i]).data for i in (1, 3, 8)
        )
        x = builder.bitcast(x, _WORD.as_pointer())

        def at(data, base, index, step, offset=0):
            """`&data[base + index * step + offset]`"""
            return builder.gep(
                data, [builder.add(builder.add(base, builder.mul(index, step)), _I64(offset))]
            )

        def multiply(count):
            sums = [
                cgutils.alloca_once_value(builder, ir.Constant(simd.FLOATS, None))
                for _ in range(2 * count)
            ]
            with cgutils.for_range(builder, depth) as loop:
                halves = []
                for half in range(2):
                    source = at(weights, panel_at, loop.index, _I64(PANEL), half * LANES)
                    halves.append(
                        builder.load(builder.bitcast(source, simd.INTS.as_pointer()), align=4)
                    )
                    simd.emit_prefetch(
                        builder, at(weights, ahead, loop.index, stride, half * LANES)
                    )
                for row in range(count):
                    word = builder.load(
                        at(x, builder.add(x_at, loop.index), _I64(row), depth), align=2
                    )
                    left = builder.bitcast(simd.emit_splat(builder, word), _PAIRS)
                    for right, total in zip(halves, sums[2 * row :], strict=False):
                        operands = builder.load(total), left, builder.bitcast(right, _PAIRS)
                        name = "llvm.x86.avx512bf16.dpbf16ps.512"
                        builder.store(simd.emit_call(builder, name, simd.FLOATS, *operands), total)
            for i, total in enumerate(sums):
                target = at(out, out_at, _I64(i // 2), width, i % 2 * LANES)
                simd.emit_store_bfloat16(builder, target, builder.load(total))

        # A loop for each number of rows, so that every sum has a register.
        for count in range(1, _ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, _I64(count))):
                multiply(count)

    n = types.intp
    return types.void(n, x, n, weights, n, n, n, n, out, n, n), emit


@kernel(parallel=True)
def matmul(x, weights, out):
    """`out = x @ weight.T`, for the `pack` of that weight."""
    panels, depth, _ = weights.shape
    rows, width = out.shape
    chunks = -(-rows // _CHUNK)
    for chunk in range(chunks):
        first = rows * chunk // chunks
        size = rows * (chunk + 1) // chunks - first
        tiles = -(-size // _ROWS)
        stride = -(-PANEL // tiles)
        for index in prange(panels):
            panel = np.int64(index)
            panel_at = panel * depth * PANEL
            for tile in range(tiles):
                row = first + size * tile // tiles
                count = first + size * (tile + 1) // tiles - row
                ahead = panel_at + depth * (PANEL + tile * stride)
                out_at = row * width + panel * PANEL
                _tile(
                    count,
                    x,
                    row * depth,
                    weights,
                    panel_at,
                    depth,
                    ahead,
                    stride,
                    out,
                    out_at,
                    width,
                )
