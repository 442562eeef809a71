# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""Runs a list of kernels in one parallel region, which is to a CPU what a graph is to CUDA.

A kernel is `function(share, shares, rows, scratch, *arguments)`, and does one share of its work.
A thread takes its own shares first, and then any that are still untaken. So nothing ever waits for
a thread that has not started, or that has lost its core between two kernels.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from lpp.model.kernels.cpu import isa
from lpp.model.kernels.cpu.compiling import c_function, inlined, parallel
from lpp.model.kernels.cpu.simd import BFLOAT16, I32, I64, LANES, emit_call

Argument = Tensor | int | float  # a float arrives as a pointer to it

_ARGUMENTS = 10  # the most that a kernel has; C lets a caller pass more than are read
_APART = 16  # counters, so that each has a cache line and its neighbour to itself
_STEAL_AFTER, _YIELD_AFTER = 128, 2048  # turns of waiting, each of 15 to 50 ns
_MANY_ROWS = 32  # from here a thread's work is cut finer, so that a faster core can take more
_POINTERS = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int16: types.int16,
    torch.int64: types.int64,
}


@cache
def _compiled(kernel: Callable[..., None], dtypes: tuple[torch.dtype | None, ...]) -> Any:
    kinds = (None, None, None, torch.float32, *dtypes)
    return c_function(
        kernel, tuple(types.CPointer(_POINTERS[kind]) if kind else types.int64 for kind in kinds)
    )


class Program:
    """It holds its tensors, and can be run again for any number of rows that fits them."""

    def __init__(self) -> None:
        self._calls: list[list[int]] = []
        self._table = np.empty((0, 1 + _ARGUMENTS), np.int64)
        self._held: list[Argument] = []
        self.scratch = 0  # the floats that a thread needs for itself

    def add(self, kernel: Callable[..., None], *arguments: Argument, scratch: int = 0) -> None:
        given = [
            torch.tensor(a, dtype=torch.float32) if isinstance(a, float) else a for a in arguments
        ]
        dtypes = tuple(None if isinstance(a, int) else a.dtype for a in given)
        values = [a if isinstance(a, int) else a.data_ptr() for a in given]
        unused = [0] * (_ARGUMENTS - len(values))
        self._calls.append([_compiled(kernel, dtypes).address, *values, *unused])
        self._held += given
        self.scratch = max(self.scratch, scratch)

    def run(self, rows: int, scratch: int = 0) -> None:
        if len(self._table) != len(self._calls):
            self._table = np.array(self._calls, np.int64)
        threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        shares = threads * (4 if rows >= _MANY_ROWS and threads > 1 else 1)
        floats = (max(scratch, self.scratch) // LANES + 2) * LANES
        _run(self._table, rows, shares, np.empty((threads, floats), np.float32))


@cache
def start_threads() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # starting Numba's pool resets OpenMP's count


def use_threads() -> None:
    """As many as torch does. Each Python thread has a count of its own."""
    numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))


@inlined
def span(count, share, shares):
    """A share's part of `count` things: its first, and the one after its last."""
    return count * share // shares, count * (share + 1) // shares


@intrinsic
def _call(typing, address, share, shares, rows, scratch):
    """The kernel in the table's row at `address`."""

    def emit(context, builder, signature, args):
        row = builder.inttoptr(args[0], I64.as_pointer())
        kernel, *rest = (builder.load(builder.gep(row, [I64(i)])) for i in range(1 + _ARGUMENTS))
        kind = ir.FunctionType(ir.VoidType(), [I64] * (4 + _ARGUMENTS))
        builder.call(builder.inttoptr(kernel, kind.as_pointer()), [*args[1:], *rest])

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _read(typing, counter):
    def emit(context, builder, signature, args):
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _increase(typing, counter):
    def emit(context, builder, signature, args):
        builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), I64(1), "acq_rel")

    return types.void(types.int64), emit


@intrinsic
def _claim(typing, counter, turn):
    """Move the counter on from `turn`, and say whether this thread was the one to do so."""

    def emit(context, builder, signature, args):
        place, later = builder.inttoptr(args[0], I64.as_pointer()), builder.add(args[1], I64(1))
        outcome = builder.cmpxchg(place, args[1], later, "monotonic", "monotonic")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64), emit


@intrinsic
def _pause(typing, long):
    def emit(context, builder, signature, args):
        if isa.AVX2:
            emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        if os.name == "posix":
            with builder.if_then(args[0]):
                emit_call(builder, "sched_yield", I32)

    return types.void(types.boolean), emit


@inlined
def _work(table, calls, rows, shares, scratch, done, first, own):
    for call in range(calls):
        tried = waited = 0
        while _read(done) < (call + 1) * shares:
            if tried < own or (tried < shares and waited > _STEAL_AFTER):
                share = (first + tried) % shares
                tried += 1
                if _claim(done + 8 * _APART * (1 + share), call):
                    _call(table + 8 * (1 + _ARGUMENTS) * call, share, shares, rows, scratch)
                    _increase(done)
            else:
                waited += 1
                _pause(waited > _YIELD_AFTER)


@parallel
def _run(table, rows, shares, scratch):
    # The shares that are done, and then for each share the next call that it is wanted for.
    counters = np.empty(_APART * (1 + shares), np.int64)
    for i in range(1 + shares):
        counters[_APART * i] = 0
    own = shares // len(scratch)
    for index in prange(len(scratch)):
        thread = np.int64(index)
        aligned = (np.int64(scratch[thread].ctypes.data) + 63) // 64 * 64
        calls, done = np.int64(table.ctypes.data), np.int64(counters.ctypes.data)
        _work(calls, len(table), rows, shares, aligned, done, thread * own, own)
    return counters[0]  # which keeps them alive until here
