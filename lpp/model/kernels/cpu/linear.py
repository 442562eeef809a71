# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""Products with weights, on x86. The next panel is fetched while the present one is multiplied.

In 8 bits, inputs and weights are both turned by a Hadamard matrix, in blocks of 64. That leaves
their product as it was, and spreads each outlier over its block. So one scale can serve a whole
token and one a whole output, with no calibration, and a result is a single sum of integers.
"""

from numba import types
from numba.extending import intrinsic

from lpp.model.kernels.cpu import isa
from lpp.model.kernels.cpu.compiling import inlined
from lpp.model.kernels.cpu.program import span
from lpp.model.kernels.cpu.simd import (
    I32,
    I64,
    LANES,
    Pointer,
    emit_load,
    emit_splat,
    emit_store,
    hadamard,
    largest,
    load,
    maximum,
    per_word,
    rounded,
    splat,
    store,
    total,
)
from lpp.model.kernels.cpu.tile import FLOATS, WIDTH, WORDS, emit_tiles

PANEL = 2 * WIDTH  # output columns
BLOCK = 4 * LANES  # inputs that are turned together
ZERO = 128  # what an unsigned byte of weight holds for 0
_ROWS = 8 if isa.AVX512 else 5  # in a tile; more measured no faster
_CHUNK_WORDS = 1 << 16  # of the inputs, which stay in the L2 cache while the weights pass by
_NEAR = 1024  # words; how far ahead to fetch when a panel is used only once


def convert(
    share: int, shares: int, rows: int, _: Pointer, x: Pointer, size: int, out: Pointer
) -> None:
    first, end = span(rows, share, shares)
    for i in range(first * size, end * size, LANES):
        store(out + i, load(x + i))


@inlined
def _turned(x, at, size):
    return hadamard(load(x + at)) if at < size else splat(0.0)


def quantize(
    share: int, shares: int, rows: int, turned: Pointer, x: Pointer, size: int, out: Pointer,
    scales: Pointer,
) -> None:  # fmt: skip
    """Each row, padded to whole blocks. `scales` gets its scale, and the sum of its integers."""
    padded = -(-size // BLOCK) * BLOCK
    first, end = span(rows, share, shares)
    for row in range(first, end):
        source, top, sums = x + row * size, splat(1e-30), splat(0.0)
        for i in range(0, padded, BLOCK):
            a, b = _turned(source, i, size), _turned(source, i + LANES, size)
            c, d = _turned(source, i + 2 * LANES, size), _turned(source, i + 3 * LANES, size)
            a, b, c, d = a + b, a - b, c + d, c - d
            for j, value in enumerate((a + c, b + d, a - c, b - d)):
                store(turned + i + j * LANES, value)
                top = maximum(top, maximum(value, 0.0 - value))
        factor = 127 / largest(top)
        for i in range(0, padded, LANES):
            whole = rounded(load(turned + i) * factor)
            store(out + row * padded + i, whole)
            sums = sums + whole
        scales[2 * row], scales[2 * row + 1] = 1 / (factor * BLOCK**0.5), total(sums)


@intrinsic
def _tile(
    typing, rows, x, size, scales, panel, steps, ahead, stride, terms, out, width, columns, add
):
    """`rows` rows of `x` times a panel, of which `columns` are real."""

    def emit(context, builder, signature, args):
        rows, left, size, scales, right, steps, ahead, stride, terms, out, width, columns, add = (
            args
        )

        def body(tile):
            rights = [tile.at(tile.words(right), column) for column in tile.columns]
            aheads = [
                tile.at(tile.words(right), ahead, builder.sdiv(builder.mul(c, stride), I64(PANEL)))
                for c in tile.lines
            ]
            tile.accumulate(steps, left, size, rights, PANEL, aheads, stride)
            for row, column, sums in tile.results():
                if sums.type == WORDS:
                    scale, summed = (builder.load(tile.at(scales, 2 * row + i)) for i in (0, 1))
                    offset = builder.mul(builder.fptosi(summed, I32), I32(ZERO))
                    sums = builder.sub(sums, emit_splat(builder, offset, WIDTH))
                    own = emit_load(builder, tile.at(terms, PANEL, column), FLOATS)
                    both = builder.fmul(own, emit_splat(builder, scale, WIDTH))
                    sums = builder.fmul(builder.sitofp(sums, FLOATS), both)
                sums = builder.fadd(sums, emit_load(builder, tile.at(terms, column), FLOATS))
                target = tile.at(out, (row, width), column)
                with builder.if_then(builder.icmp_signed("<", column, columns), likely=True):
                    # Both sides of a select are loaded, and loading what is only written is slow.
                    source = builder.select(add, target, tile.at(terms, column))
                    earlier = emit_load(builder, source, FLOATS)
                    emit_store(
                        builder, target, builder.select(add, builder.fadd(sums, earlier), sums)
                    )

        emit_tiles(builder, x, panel, rows, _ROWS, PANEL, body)

    n = types.intp
    return types.void(n, x, n, scales, panel, n, n, n, terms, out, n, n, types.boolean), emit


def matmul(
    share: int, shares: int, rows: int, _: Pointer, x: Pointer, size: int, scales: Pointer,
    weights: Pointer, terms: Pointer, out: Pointer, width: int, add: int,
) -> None:  # fmt: skip
    """`out = x @ weight.T + bias`, or `+=` if `add`.

    `weights` is words of [panels, steps, PANEL]. `terms` is [panels, 2, PANEL]: biases, and scales.
    """
    steps = size // per_word(weights)
    first_panel, end_panel = span(-(-width // PANEL), share, shares)
    chunks = -(-rows // max(8 * _ROWS, _CHUNK_WORDS * per_word(x) // size))
    for chunk in range(chunks):
        first, end = span(rows, chunk, chunks)
        tiles = -(-(end - first) // _ROWS)
        stride = -(-PANEL // tiles)
        for panel in range(first_panel, end_panel):
            column = panel * PANEL
            for tile in range(tiles):
                low, high = span(end - first, tile, tiles)
                row = first + low
                ahead = steps * (PANEL + tile * stride) if tiles > 1 else _NEAR
                _tile(
                    high - low, x + row * size, size, scales + 2 * row, weights + column * size,
                    steps, ahead, stride, terms + 2 * column, out + row * width + column, width,
                    width - column, add != 0,
                )  # fmt: skip
