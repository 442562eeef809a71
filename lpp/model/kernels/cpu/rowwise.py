"""The kernels between the products, each of which takes one token at a time."""

from typing import Any

import numpy as np

from lpp.model.kernels.cpu.compiling import inlined
from lpp.model.kernels.cpu.program import span
from lpp.model.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Pointer,
    exp2,
    load,
    minimum,
    pointer_like,
    splat,
    store,
    total,
)


@inlined
def _inverse_rms(x: Pointer, size: int, eps: float) -> float:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares = squares + load(x + i) * load(x + i)
    return 1 / np.sqrt(total(squares) / size + eps)


@inlined
def _sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp2(minimum(x * -LOG2_E, 126.0)))


def gather(
    share: int, shares: int, rows: int, _: Pointer, table: Pointer, size: int, batch: Pointer,
    field: int, out: Pointer,
) -> None:  # fmt: skip
    first, end = span(rows, share, shares)
    for row in range(first, end):
        source = table + pointer_like(batch, batch[field])[row] * size
        for i in range(0, size, LANES):
            store(out + row * size + i, load(source + i))


def rms_norm(
    share: int, shares: int, rows: int, _: Pointer, x: Pointer, width: int, groups: int,
    weight: Pointer, size: int, eps: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """Of the first `groups` runs of `size` numbers in each row of `width`."""
    first, end = span(rows, share, shares)
    for row in range(first, end):
        for at in range(row * width, row * width + groups * size, size):
            scale = _inverse_rms(x + at, size, eps[0])
            for i in range(0, size, LANES):
                store(out + at + i, load(x + at + i) * scale * load(weight + i))


def swiglu(
    share: int, shares: int, rows: int, _: Pointer, gate_up: Pointer, size: int, out: Pointer
) -> None:
    first, end = span(rows, share, shares)
    for at in range(first * size, end * size, size):
        for i in range(0, size, LANES):
            gate, up = load(gate_up + 2 * at + i), load(gate_up + 2 * at + size + i)
            store(out + at + i, gate * up * _sigmoid(gate))


def rotate(
    share: int, shares: int, rows: int, _: Pointer, qkv: Pointer, width: int, size: int,
    heads: int, cos: Pointer, sin: Pointer,
) -> None:  # fmt: skip
    first, end = span(rows, share, shares)
    for row in range(first, end):
        for i in range(0, size // 2, LANES):
            c, s = load(cos + row * size + i), load(sin + row * size + i)
            for head in range(heads):
                at = qkv + (row * width + head) * size + i
                low, high = load(at), load(at + size // 2)
                store(at, low * c - high * s)
                store(at + size // 2, high * c + low * s)


def rms_norm_backward(
    share: int, shares: int, rows: int, _: Pointer, x: Pointer, weight: Pointer, size: int,
    eps: Pointer, grad: Pointer, out: Pointer,
) -> None:  # fmt: skip
    first, end = span(rows, share, shares)
    for at in range(first * size, end * size, size):
        scale, along = _inverse_rms(x + at, size, eps[0]), splat(0.0)
        for i in range(0, size, LANES):
            along = along + load(grad + at + i) * load(weight + i) * load(x + at + i)
        pull = total(along) * scale * scale / size
        for i in range(0, size, LANES):
            own = load(grad + at + i) * load(weight + i)
            store(out + at + i, (own - load(x + at + i) * pull) * scale)


def swiglu_backward(
    share: int, shares: int, rows: int, _: Pointer, gate_up: Pointer, size: int, grad: Pointer,
    out: Pointer,
) -> None:  # fmt: skip
    first, end = span(rows, share, shares)
    for at in range(first * size, end * size, size):
        for i in range(0, size, LANES):
            gate, up = load(gate_up + 2 * at + i), load(gate_up + 2 * at + size + i)
            opened = _sigmoid(gate)
            passed = load(grad + at + i) * opened
            store(out + 2 * at + i, passed * up * (1.0 + gate * (1.0 - opened)))
            store(out + 2 * at + size + i, passed * gate)
