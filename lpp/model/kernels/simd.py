# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""A vector of 16 floats for Numba, which will not keep accumulators in registers by itself.

It is plain LLVM IR, so it compiles for any CPU. An int16 array is taken to hold bfloat16.
"""

import math
import operator

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_HUGE_PAGE = 2 << 20

_I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(_I32, LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On huge pages where the system offers them, which it commits only as they are used."""
    size = math.prod(shape) * dtype.itemsize
    slack = _HUGE_PAGE if size >= _HUGE_PAGE // 4 else 64
    memory = np.empty(size + 2 * slack, np.uint8)  # NumPy asks for huge pages from 4 MiB on
    start = -memory.ctypes.data % slack
    return memory[start : start + size].view(dtype).reshape(shape)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _ints(value: int) -> ir.Constant:
    return ir.Constant(INTS, [value] * LANES)


def emit_call(builder, name: str, result: ir.Type, *args):
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _address(context, builder, signature, args, kind: ir.Type):
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), kind.as_pointer())


def emit_splat(builder, value):
    empty = ir.Constant(ir.VectorType(value.type, LANES), ir.Undefined)
    one = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(one, one, _ints(0))


def emit_prefetch(builder, address) -> None:
    """Into the L2 cache."""
    byte = builder.bitcast(address, ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), byte, _I32(0), _I32(2), _I32(1))


def emit_store_bfloat16(builder, address, floats) -> None:
    bits = builder.bitcast(floats, INTS)
    odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))  # a tie rounds to even
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _ints(0x7FFF))), _ints(16))
    builder.store(
        builder.trunc(rounded, _HALVES), builder.bitcast(address, _HALVES.as_pointer()), align=2
    )


def _broadcast(context, builder, value, numba_type):
    if numba_type == vector:
        return value
    return emit_splat(builder, context.cast(builder, value, numba_type, types.float32))


@intrinsic
def load(typing, array, at):
    """The 16 elements from flat index `at`."""

    def emit(context, builder, signature, args):
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, signature, args, FLOATS), align=4)
        halves = builder.load(_address(context, builder, signature, args, _HALVES), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, INTS), _ints(16)), FLOATS)

    return vector(array, types.intp), emit


@intrinsic
def store(typing, array, at, value):
    def emit(context, builder, signature, args):
        target = _address(context, builder, signature, args, FLOATS)
        if array.dtype == types.float32:
            builder.store(args[2], target, align=4)
        else:
            emit_store_bfloat16(builder, target, args[2])

    return types.void(array, types.intp, vector), emit


@intrinsic
def scalar(typing, array, at):
    """The element at flat index `at`, with none of Numba's index checks."""

    def emit(context, builder, signature, args):
        kind = context.get_value_type(array.dtype)
        return builder.load(_address(context, builder, signature, args, kind))

    return array.dtype(array, types.intp), emit


@intrinsic
def prefetch(typing, array, at):
    def emit(context, builder, signature, args):
        emit_prefetch(builder, _address(context, builder, signature, args, FLOATS))

    return types.void(array, types.intp), emit


@intrinsic
def splat(typing, value):
    return vector(value), lambda context, builder, _, args: _broadcast(
        context, builder, args[0], value
    )


@intrinsic
def total(typing, value):
    def emit(context, builder, signature, args):
        zero = ir.FloatType()(0)
        call = emit_call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), zero, args[0])
        call.fastmath.add("reassoc")
        return call

    return types.float32(vector), emit


@intrinsic
def largest(typing, value):
    def emit(context, builder, signature, args):
        call = emit_call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), args[0])
        call.fastmath.add("nnan")
        return call

    return types.float32(vector), emit


@intrinsic
def _nearest_power(typing, value):
    """For x: x - n and 2 ** n, where n is the nearest integer, from -127 (giving 0) to 127."""

    def emit(context, builder, signature, args):
        whole = emit_call(builder, "llvm.rint.v16f32", FLOATS, args[0])
        bits = builder.shl(builder.add(builder.fptosi(whole, INTS), _ints(127)), _ints(23))
        parts = builder.fsub(args[0], whole), builder.bitcast(bits, FLOATS)
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(vector, 2)(vector), emit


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


_FUSE = ("contract",)  # a * b + c becomes one instruction
_elementwise(operator.add, lambda ir, a, b: ir.fadd(a, b, flags=_FUSE))
_elementwise(operator.sub, lambda ir, a, b: ir.fsub(a, b, flags=_FUSE))
_elementwise(operator.mul, lambda ir, a, b: ir.fmul(a, b, flags=_FUSE))
_elementwise(operator.truediv, lambda ir, a, b: ir.fdiv(a, b))
_elementwise(maximum, lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b))
_elementwise(minimum, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b))


@njit(forceinline=True)
def exp(x):
    """e ** x to float32 precision; exactly 0 below about -88."""
    fraction, power = _nearest_power(minimum(maximum(x * 1.4426950408889634, -127.0), 127.0))
    r = fraction * 0.6931471805599453
    series = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    return power * (1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * series))))
