# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""The inner loop of every product, for weights and for attention alike.

A few rows on the left meet a few columns on the right, and all their sums stay in registers. The
right is stored in 32-bit words, each with 1, 2 or 4 neighbouring values of one column. How a word
is multiplied is all that differs between types and instruction sets. A sum has one order whatever
the number of rows, so a result does not depend on its batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lpp.model.kernels.cpu import isa
from lpp.model.kernels.cpu.simd import (
    BFLOAT,
    BFLOAT16,
    F32,
    FUSE,
    I32,
    I64,
    LANES,
    emit_call,
    emit_load,
    emit_prefetch,
    emit_splat,
)

WIDTH = 16 if isa.AVX512 else 8  # the words in a register
# The most sums for which a tile is four registers wide. Past it, widening would spill them.
_WIDE_SUMS = 24 if isa.AVX512 else 8

WORDS, FLOATS = ir.VectorType(I32, WIDTH), ir.VectorType(F32, WIDTH)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * WIDTH)

# The type of the left operand, for each type on the right.
OPERANDS = {
    torch.float32: torch.float32,
    torch.bfloat16: torch.bfloat16 if isa.BF16 else torch.float32,
    torch.uint8: torch.int8 if isa.VNNI else torch.int16,
}


def _constant(kind, value: int):
    return ir.Constant(kind, [value] * kind.count)


def _multiply_floats(builder, sums, left, right):
    left, right = builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS)
    return builder.fadd(sums, builder.fmul(left, right, flags=FUSE), flags=FUSE)


def _multiply_bfloats(builder, sums, left, right):
    pairs = (builder.bitcast(x, ir.VectorType(BFLOAT, 2 * WIDTH)) for x in (left, right))
    return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _multiply_bytes(builder, sums, left, right):
    return emit_call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * WIDTH}", WORDS, sums, right, left)


def _multiply_shorts(builder, sums, left, right):
    """Unlike AVX2's product of bytes, this cannot saturate, and it is as fast."""
    name = "llvm.x86.avx512.pmaddw.d.512" if isa.AVX512 else "llvm.x86.avx2.pmadd.wd"
    pairs = (builder.bitcast(x, _SHORTS) for x in (left, right))
    return builder.add(sums, emit_call(builder, name, WORDS, *pairs))


def _keep_rolled(builder) -> None:
    """LLVM would unroll the loop that this is in, and then run out of registers."""
    nothing = ir.InlineAsm(ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True)
    builder.call(nothing, [], attrs=("convergent", "nounwind"))


class Product(NamedTuple):
    sums: ir.Type
    multiply: Callable[..., Any]
    # What each of the left's words meets, of a word on the right.
    parts: tuple[Callable[..., Any], ...] = (lambda _, words: words,)


_WIDENED_BFLOATS = (
    lambda builder, words: builder.shl(words, _constant(WORDS, 16)),
    lambda builder, words: builder.and_(words, _constant(WORDS, -1 << 16)),
)
_WIDENED_BYTES = (  # the first and third, and then the second and fourth
    lambda builder, words: builder.and_(words, _constant(WORDS, 0x00FF00FF)),
    lambda builder, words: builder.lshr(builder.bitcast(words, _SHORTS), _constant(_SHORTS, 8)),
)
_PRODUCTS = {
    (types.float32, types.float32): Product(FLOATS, _multiply_floats),
    (BFLOAT16, BFLOAT16): Product(FLOATS, _multiply_bfloats),
    (types.float32, BFLOAT16): Product(FLOATS, _multiply_floats, _WIDENED_BFLOATS),
    (types.int8, types.uint8): Product(WORDS, _multiply_bytes),
    (types.int16, types.uint8): Product(WORDS, _multiply_shorts, _WIDENED_BYTES),
}


class Tile:
    """Emits the code for `rows` rows, and for `registers` registers of columns from `column` on."""

    def __init__(self, builder, product: Product, rows: int, registers: int, column) -> None:
        self.builder, self._product, self._rows = builder, product, range(rows)
        self.columns = [builder.add(column, I64(i * WIDTH)) for i in range(registers)]
        zero = ir.Constant(product.sums, None)
        self.lines = self.columns[:: LANES // WIDTH]  # those that start a cache line
        self._sums = [
            [cgutils.alloca_once_value(builder, zero) for _ in self.columns] for _ in self._rows
        ]

    def at(self, pointer, *terms):
        """`pointer` plus each term, which is a number or a pair to multiply."""
        for term in terms:
            factors = term if isinstance(term, tuple) else (term, 1)
            offset = self.builder.mul(*(I64(x) if isinstance(x, int) else x for x in factors))
            pointer = self.builder.gep(pointer, [offset])
        return pointer

    def words(self, pointer):
        return self.builder.bitcast(pointer, I32.as_pointer())

    def accumulate(self, steps, left, left_row, rights, right_step, aheads, ahead_step) -> None:
        """Add `steps` words of each column. `rights` and `aheads` have a pointer for each register.

        Those in `aheads` are fetched for later. `left_row` counts elements, and the rest words.
        """
        builder, (_, multiply, parts) = self.builder, self._product
        lefts = [self.words(self.at(left, (row, left_row))) for row in self._rows]
        with cgutils.for_range(builder, steps) as loop:
            step = loop.index
            loaded = [emit_load(builder, self.at(r, (step, right_step)), WORDS) for r in rights]
            for ahead in aheads:
                emit_prefetch(builder, self.at(ahead, (step, ahead_step)))
            for i, part in enumerate(parts):
                widened = [part(builder, words) for words in loaded]
                for row, sums in zip(lefts, self._sums, strict=True):
                    word = emit_load(builder, self.at(row, (step, len(parts)), i), I32)
                    x = emit_splat(builder, word, WIDTH)
                    for right, total in zip(widened, sums, strict=True):
                        builder.store(multiply(builder, builder.load(total), x, right), total)
            _keep_rolled(builder)

    def results(self):
        """Each row's number, a column, and the register of sums that starts there."""
        for row, sums in enumerate(self._sums):
            for column, total in zip(self.columns, sums, strict=True):
                yield row, column, self.builder.load(total)


def emit_tiles(builder, left, right, rows, most_rows: int, columns: int, body) -> None:
    """Call `body(tile)` to cover `columns` columns, with code for each number of `rows`.

    `left` and `right` are the operands' Numba types.
    """
    product = _PRODUCTS[left.dtype, right.dtype]
    for count in range(1, most_rows + 1):
        registers = min(columns // WIDTH, 4 if 4 * count <= _WIDE_SUMS else 2)
        with (
            builder.if_then(builder.icmp_signed("==", rows, I64(count))),
            cgutils.for_range(builder, I64(columns // WIDTH // registers)) as loop,
        ):
            column = builder.mul(loop.index, I64(registers * WIDTH))
            body(Tile(builder, product, count, registers, column))
