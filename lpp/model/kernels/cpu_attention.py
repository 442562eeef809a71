"""Ragged paged attention for CPUs, over live keys only.

Keys are stored [block, head, head size, 16] and values [block, head, 16, head size]. Both
products are then sums of a number times a vector, with no reduction across lanes.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from lpp.model.kernels.compiling import kernel
from lpp.model.kernels.simd import (
    LANES,
    exp,
    largest,
    load,
    maximum,
    prefetch,
    scalar,
    splat,
    store,
    total,
)

Array = NDArray[Any]

ROWS = 4  # (token, query head) pairs that share one pass over a KV head


@njit(forceinline=True)
def _accumulate(
    sums: Any, a: Array, a_at: int, a_row: int, b: Array, left: int, right: int, stride: int,
    n: int, later: Array, ahead: int,
) -> Any:  # fmt: skip
    """Add [ROWS, n] of `a` times two [n, 16] panels of `b`; eight sums hide the FMA latency.

    Meanwhile it prefetches as much of `later` as it reads of `b`.
    """
    l0, l1, l2, l3, r0, r1, r2, r3 = sums
    for i in range(n):
        x, y = load(b, left + i * stride), load(b, right + i * stride)
        prefetch(later, ahead + i * 2 * LANES)
        a0, a1 = scalar(a, a_at + i), scalar(a, a_at + a_row + i)
        a2, a3 = scalar(a, a_at + 2 * a_row + i), scalar(a, a_at + 3 * a_row + i)
        l0, l1, l2, l3 = l0 + x * a0, l1 + x * a1, l2 + x * a2, l3 + x * a3
        r0, r1, r2, r3 = r0 + y * a0, r1 + y * a1, r2 + y * a2, r3 + y * a3
    return l0, l1, l2, l3, r0, r1, r2, r3


@njit(forceinline=True)
def _zeros() -> Any:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@njit(forceinline=True)
def _spill(sums: Any, out: Array, left: int, right: int, row: int) -> None:
    for i in range(ROWS):
        store(out, left + i * row, sums[i])
        store(out, right + i * row, sums[ROWS + i])


@njit(forceinline=True)
def _softmax(scores: Array, row: int, begin: int, low: int, high: int, end: int) -> Any:
    """Exponentiate keys `low` to `high` of a row, zero the rest, and return their sum."""
    at = row * scores.shape[1]
    for i in range(begin, low):
        scores[row, i] = -np.inf
    for i in range(high, end):
        scores[row, i] = -np.inf
    top = splat(-np.inf)
    for i in range(at + begin, at + end, LANES):
        top = maximum(top, load(scores, i))
    peak, sums = largest(top), splat(0.0)
    for i in range(at + begin, at + end, LANES):
        weights = exp(load(scores, i) - peak)
        store(scores, i, weights)
        sums = sums + weights
    return total(sums)


@njit(forceinline=True)
def _scores(
    q: Array, keys: Array, values: Array, pages: Array, begin: int, end: int, scores: Array
) -> None:
    """Two pages of keys at a time, while their values are fetched."""
    size = q.shape[1]
    for page in range(begin, end, 2):
        other = min(page + 1, end - 1)
        sums = _zeros()
        for at, ahead in ((0, pages[page]), (size // 2, pages[other])):
            left, right = pages[page] + at * LANES, pages[other] + at * LANES
            sums = _accumulate(
                sums, q, at, size, keys, left, right, LANES, size // 2, values, ahead
            )
        _spill(sums, scores, page * LANES, other * LANES, scores.shape[1])


@njit(forceinline=True)
def _mix(
    scores: Array, values: Array, keys: Array, pages: Array, upcoming: Array, begin: int,
    seen: int, out: Array,
) -> None:  # fmt: skip
    """The weighted sum of the values, while the `upcoming` pages' keys are fetched."""
    size, row = out.shape[1], scores.shape[1]
    for left in range(0, size, 2 * LANES):
        right = min(left + LANES, size - LANES)
        sums = _zeros()
        for page in range(begin, (seen - 1) // LANES + 1):
            at, live = pages[page], min(LANES, seen - page * LANES)
            ahead = upcoming[page] + left * LANES
            sums = _accumulate(
                sums, scores, page * LANES, row, values, at + left, at + right, size, live,
                keys, ahead,
            )  # fmt: skip
        _spill(sums, out, left, right, size)


@njit(forceinline=True)
def _locate(
    item: int, keys: Array, positions: Array, tables: Array, tiles: Array, pages: Array
) -> None:
    """Where each page of a (tile, KV head) starts in the pool."""
    _, kv_heads, size, _ = keys.shape
    tile, head = divmod(item, kv_heads)
    for page in range((positions[tiles[tile, 0]] + tiles[tile, 1] - 1) // LANES + 1):
        pages[page] = (tables[tiles[tile, 2] + page] * kv_heads + head) * size * LANES


@kernel()
def _attend_share(
    qkv: Array, keys: Array, values: Array, positions: Array, tables: Array, tiles: Array,
    scale: float, window: int, out: Array, share: int, shares: int,
) -> None:  # fmt: skip
    """Every `shares`-th (tile, KV head), so that threads get a like mix of long and short."""
    _, heads, size = out.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    most = positions.max() // LANES + 1
    q = np.zeros((ROWS, size), np.float32)
    mixed = np.empty((ROWS, size), np.float32)
    scores = np.empty((ROWS, most * LANES), np.float32)
    sums = np.empty(ROWS, np.float32)
    pages, upcoming = np.zeros(most, np.int64), np.zeros(most, np.int64)

    items = len(tiles) * kv_heads
    _locate(min(share, items - 1), keys, positions, tables, tiles, upcoming)
    for item in range(share, items, shares):
        pages, upcoming = upcoming, pages
        _locate(min(item + shares, items - 1), keys, positions, tables, tiles, upcoming)
        tile, head = divmod(item, kv_heads)
        first, count = tiles[tile, 0], tiles[tile, 1]
        start = positions[first]
        for base in range(0, count * group, ROWS):
            rows = min(ROWS, count * group - base)
            seen = start + (base + rows - 1) // group + 1
            begin = max(0, start + base // group + 1 - window) // LANES if window else 0
            end = (seen - 1) // LANES + 1
            for row in range(rows):
                token, member = divmod(base + row, group)
                at = ((first + token) * qkv.shape[1] + head * group + member) * size
                for i in range(0, size, LANES):
                    store(q, row * size + i, load(qkv, at + i) * scale)

            _scores(q, keys, values, pages, begin, end, scores)
            for row in range(rows):
                high = start + (base + row) // group + 1
                low = high - window if window else 0
                sums[row] = _softmax(scores, row, begin * LANES, low, high, end * LANES)
            _mix(scores, values, keys, pages, upcoming, begin, seen, mixed)

            for row in range(rows):
                token, member = divmod(base + row, group)
                at = ((first + token) * heads + head * group + member) * size
                for i in range(0, size, LANES):
                    store(out, at + i, load(mixed, row * size + i) / sums[row])


@kernel(parallel=True)
def attend(
    qkv: Array, keys: Array, values: Array, positions: Array, slots: Array, tables: Array,
    tiles: Array, copies: Array, scale: float, window: int, out: Array, threads: int,
) -> None:  # fmt: skip
    _, heads, size = out.shape
    kv_heads = keys.shape[1]
    for token in prange(len(slots)):
        block, offset = divmod(slots[token], LANES)
        for head in range(kv_heads):
            for i in range(size):
                keys[block, head, i, offset] = qkv[token, heads + head, i]
            for i in range(size):
                values[block, head, offset, i] = qkv[token, heads + kv_heads + head, i]
    for copy in range(len(copies)):
        source, offset = divmod(copies[copy, 0], LANES)
        block = copies[copy, 1] // LANES
        for head in range(kv_heads):
            for i in range(size):
                keys[block, head, i, offset] = keys[source, head, i, offset]
                values[block, head, offset, i] = values[source, head, offset, i]
    for share in prange(threads):
        _attend_share(
            qkv,
            keys,
            values,
            positions,
            tables,
            tiles,
            scale,
            window,
            out,
            np.int64(share),
            threads,
        )
