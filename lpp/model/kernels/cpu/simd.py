# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""Pointers, and a vector of 16 floats, for Numba. It is plain LLVM IR, and so suits any CPU."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from lpp.model.kernels.cpu import isa
from lpp.model.kernels.cpu.compiling import inlined

LANES = 16
LOG2_E = 1.4426950408889634

Pointer = Any  # to a tensor's elements; it can be indexed and added to
BFLOAT16 = types.uint16  # Numba has no such type, so its bits stand for it

I32, I64, F32 = ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
FUSE = ("contract",)  # a * b + c becomes one instruction


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _ints(value: int) -> ir.Constant:
    return ir.Constant(_INTS, [value] * LANES)


def emit_call(builder, name: str, result: ir.Type, *args):
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def emit_load(builder, pointer, kind: ir.Type):
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder, pointer, value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_splat(builder, value, lanes: int = LANES):
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    one = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(I32, lanes), None))


def emit_prefetch(builder, pointer) -> None:
    """Into the L2 cache."""
    byte = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, I32(0), I32(2), I32(1))


@intrinsic
def _advanced(typing, pointer, count):
    return pointer(pointer, types.intp), lambda _, builder, __, args: builder.gep(args[0], args[1:])


overload(operator.add)(
    lambda a, b: (lambda a, b: _advanced(a, b)) if isinstance(a, types.CPointer) else None
)


@intrinsic
def pointer_like(typing, like, place):
    """`place`, a pointer or an address, as a pointer to what `like` points to."""

    def emit(context, builder, signature, args):
        cast = builder.bitcast if isinstance(place, types.CPointer) else builder.inttoptr
        return cast(args[1], args[0].type)

    return like(like, place), emit


@intrinsic
def per_word(typing, pointer):
    """How many of its elements make 32 bits."""
    return types.intp(pointer), lambda *_: I64(32 // pointer.dtype.bitwidth)


@intrinsic
def prefetch(typing, pointer):
    return types.void(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])


@intrinsic
def load(typing, pointer):
    """16 elements of float32 or bfloat16."""

    def emit(context, builder, signature, args):
        values = emit_load(builder, args[0], ir.VectorType(args[0].type.pointee, LANES))
        if pointer.dtype == BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(values, _INTS), _ints(16)), _FLOATS)
        return values

    return vector(pointer), emit


@intrinsic
def store(typing, pointer, value):
    """As float32 or bfloat16; or, if they are whole and fit, as signed integers."""

    def emit(context, builder, signature, args):
        kind, values = ir.VectorType(args[0].type.pointee, LANES), args[1]
        if pointer.dtype == BFLOAT16 and isa.BF16:
            values = builder.fptrunc(values, ir.VectorType(BFLOAT, LANES))
        elif pointer.dtype == BFLOAT16:
            bits = builder.bitcast(values, _INTS)
            odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))  # a tie rounds to even
            rounded = builder.add(bits, builder.add(odd, _ints(0x7FFF)))
            values = builder.trunc(builder.lshr(rounded, _ints(16)), kind)
        elif pointer.dtype != types.float32:
            values = builder.trunc(builder.fptosi(values, _INTS), kind)
        emit_store(builder, args[0], values)

    return types.void(pointer, vector), emit


def _broadcast(context, builder, value, numba_type):
    if numba_type == vector:
        return value
    return emit_splat(builder, context.cast(builder, value, numba_type, types.float32))


@intrinsic
def splat(typing, value):
    return vector(value), lambda context, builder, _, args: _broadcast(
        context, builder, args[0], value
    )


@intrinsic
def total(typing, value):
    def emit(context, builder, signature, args):
        call = emit_call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(0), args[0])
        call.fastmath.add("reassoc")
        return call

    return types.float32(vector), emit


@intrinsic
def largest(typing, value):
    def emit(context, builder, signature, args):
        call = emit_call(builder, "llvm.vector.reduce.fmax.v16f32", F32, args[0])
        call.fastmath.add("nnan")
        return call

    return types.float32(vector), emit


@intrinsic
def rounded(typing, value):
    return vector(vector), lambda _, builder, __, args: emit_call(
        builder, "llvm.rint.v16f32", _FLOATS, args[0]
    )


@intrinsic
def hadamard(typing, value):
    """Times the Hadamard matrix of order 16."""

    def emit(context, builder, signature, args):
        (x,) = args
        for bit in (1, 2, 4, 8):
            partners = ir.Constant(_INTS, [lane ^ bit for lane in range(LANES)])
            signs = ir.Constant(_FLOATS, [-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            signed = builder.fmul(x, signs, flags=FUSE)
            x = builder.fadd(signed, builder.shuffle_vector(x, x, partners), flags=FUSE)
        return x

    return vector(vector), emit


@intrinsic
def _power_of_two(typing, whole):
    """For whole numbers from -127, which gives 0, to 127."""

    def emit(context, builder, signature, args):
        exponent = builder.add(builder.fptosi(args[0], _INTS), _ints(127))
        return builder.bitcast(builder.shl(exponent, _ints(23)), _FLOATS)

    return vector(vector), emit


def _elementwise(function, build) -> None:
    """Let `function` take vectors, or a vector and a number."""

    @intrinsic
    def apply(typing, a, b):
        def emit(context, builder, signature, args):
            pairs = zip(args, signature.args, strict=True)
            return build(builder, *(_broadcast(context, builder, *pair) for pair in pairs))

        return vector(a, b), emit

    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if vector in (a, b) else None)


def maximum(a, b):
    raise NotImplementedError("only inside compiled code")


def minimum(a, b):
    raise NotImplementedError("only inside compiled code")


_elementwise(operator.add, lambda ir, a, b: ir.fadd(a, b, flags=FUSE))
_elementwise(operator.sub, lambda ir, a, b: ir.fsub(a, b, flags=FUSE))
_elementwise(operator.mul, lambda ir, a, b: ir.fmul(a, b, flags=FUSE))
_elementwise(operator.truediv, lambda ir, a, b: ir.fdiv(a, b))
_elementwise(maximum, lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b))
_elementwise(minimum, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b))


@inlined
def exp2(x):
    """2 ** x to float32 precision, for x of at most 127. It is exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    whole = rounded(x)
    r = x - whole
    # Taylor's series: the coefficients are ln(2) ** n / n!.
    series = 9.6181291e-3 + r * (1.3333558e-3 + r * 1.5403530e-4)
    series = 0.69314718 + r * (0.24022651 + r * (5.5504109e-2 + r * series))
    return _power_of_two(whole) * (1.0 + r * series)
