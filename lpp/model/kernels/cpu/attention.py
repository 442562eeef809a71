# mypy: disable-error-code="no-untyped-def,no-untyped-call"
"""Ragged paged attention for CPUs, over live keys only.

A page holds one KV head of one block: its keys, and then its values. Each half is laid out as the
right of a `Tile`, so keys are words of [head size, 16 tokens] and values of [16 tokens, head size].
Both products fetch later pages as they go, whole and one after another, as memory is fastest so.
"""

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from lpp.model.batch import COPIES, POSITIONS, SLOTS, TABLES, TILES
from lpp.model.kernels.cpu.compiling import inlined
from lpp.model.kernels.cpu.header import COPY_COUNT, LONGEST, TILE_COUNT
from lpp.model.kernels.cpu.program import span
from lpp.model.kernels.cpu.simd import (
    I64,
    LANES,
    LOG2_E,
    Pointer,
    emit_store,
    exp2,
    largest,
    load,
    maximum,
    per_word,
    pointer_like,
    splat,
    store,
    total,
)
from lpp.model.kernels.cpu.tile import emit_tiles

ROWS = 6  # (token, query head) pairs that share one pass over a KV head
_PAGES = 4  # of keys, in a tile
COLUMNS = _PAGES * LANES


@register_jitable
def _room(longest: int) -> int:
    """For a row of scores. A tile may start at any page, and so pass the last."""
    return (longest // COLUMNS + 2) * COLUMNS + LANES


def scratch(longest: int, size: int) -> int:
    """The floats that `attend` needs, when no token has more than `longest` keys."""
    return (2 * ROWS + 1) * _room(longest) + 2 * ROWS * (size + COLUMNS) + LANES


@inlined
def _places(cache, slot, head, kv_heads, size):
    """Where a token's key and value start."""
    page, pack = cache + (slot // LANES * kv_heads + head) * 2 * size * LANES, per_word(cache)
    offset = slot % LANES
    return page + offset * pack, page + size * (LANES + offset // pack * pack) + offset % pack


def store_kv(
    share: int, shares: int, rows: int, scratch: Pointer, qkv: Pointer, cache: Pointer,
    batch: Pointer, heads: int, kv_heads: int, size: int,
) -> None:  # fmt: skip
    slots, narrowed = pointer_like(batch, batch[SLOTS]), pointer_like(cache, scratch)
    pack, (first, end) = per_word(cache), span(rows, share, shares)
    for token in range(first, end):
        slot, source = slots[token], qkv + (token * (heads + 2 * kv_heads) + heads) * size
        for i in range(0, 2 * kv_heads * size, LANES):
            store(narrowed + i, load(source + i))
        # The rest of a last value's word is multiplied by 0, and so must be a number.
        unpaired = slot % pack < pack - 1 and (token + 1 == rows or slots[token + 1] != slot + 1)
        for head in range(kv_heads):
            key, value = _places(cache, slot, head, kv_heads, size)
            target, words = pointer_like(qkv, key), pointer_like(qkv, narrowed + head * size)
            for i in range(size // pack):
                target[i * LANES] = words[i]
            for i in range(size):
                value[i * pack] = narrowed[(kv_heads + head) * size + i]
                if unpaired:
                    value[i * pack + 1] = 0


def copy_kv(
    share: int, shares: int, _: int, __: Pointer, cache: Pointer, batch: Pointer, kv_heads: int,
    size: int,
) -> None:  # fmt: skip
    copies, pack = pointer_like(batch, batch[COPIES]), per_word(cache)
    first, end = span(batch[COPY_COUNT], share, shares)
    for copy in range(first, end):
        for head in range(kv_heads):
            key, value = _places(cache, copies[2 * copy], head, kv_heads, size)
            new_key, new_value = _places(cache, copies[2 * copy + 1], head, kv_heads, size)
            for i in range(size):
                at = i // pack * pack * LANES + i % pack
                new_key[at], new_value[i * pack] = key[at], value[i * pack]


@intrinsic
def _score(typing, rows, q, size, cache, pages, ahead, scores, room):
    """`rows` queries against the keys of the next `_PAGES` pages. It fetches two of `ahead`."""
    pack = 32 // cache.dtype.bitwidth

    def emit(context, builder, signature, args):
        rows, left, size, right, pages, ahead, scores, room = args
        steps, half = builder.udiv(size, I64(2 * pack)), builder.udiv(size, I64(2))

        def body(tile):
            keys = []
            for column in tile.columns:
                page = builder.load(tile.at(pages, builder.udiv(column, I64(LANES))))
                keys.append(tile.at(tile.words(right), page, builder.urem(column, I64(LANES))))
            with cgutils.for_range(builder, I64(2)) as loop:
                later = tile.at(tile.words(right), builder.load(tile.at(ahead, loop.index)))
                own = [tile.at(key, (builder.mul(loop.index, steps), LANES)) for key in keys]
                lines = [tile.at(later, column) for column in tile.lines]
                queries = tile.at(left, (loop.index, half))
                tile.accumulate(steps, queries, size, own, LANES, lines, COLUMNS)
            for row, column, sums in tile.results():
                emit_store(builder, tile.at(scores, (row, room), column), sums)

        emit_tiles(builder, q, cache, rows, ROWS, COLUMNS, body)

    n = types.intp
    return types.void(n, q, n, cache, pages, ahead, scores, n), emit


@intrinsic
def _mix(typing, rows, weights, room, cache, size, pages, ahead, count, out):
    """The weighted sums of `count` values, for the `COLUMNS` of a head that start at `cache`.

    For every two pages it fetches one of `ahead`.
    """
    pack = 32 // cache.dtype.bitwidth

    def emit(context, builder, signature, args):
        rows, left, room, right, size, pages, ahead, count, out = args
        per_page = I64(LANES // pack)
        half_page = builder.mul(size, per_page)
        all_steps = builder.udiv(builder.add(count, I64(pack - 1)), I64(pack))
        page_count = builder.udiv(builder.add(count, I64(LANES - 1)), I64(LANES))

        def body(tile):
            with cgutils.for_range(builder, page_count) as loop:
                rest = builder.sub(all_steps, builder.mul(loop.index, per_page))
                steps = builder.select(builder.icmp_signed("<", rest, per_page), rest, per_page)
                own = tile.at(
                    tile.words(right), builder.load(tile.at(pages, loop.index)), half_page
                )
                later = builder.load(tile.at(ahead, builder.udiv(loop.index, I64(2))))
                half = builder.urem(loop.index, I64(2)), half_page
                values = [tile.at(own, column) for column in tile.columns]
                lines = [tile.at(tile.words(right), later, half, column) for column in tile.lines]
                shares = tile.at(left, (loop.index, LANES))
                tile.accumulate(steps, shares, room, values, size, lines, size)
            for row, column, sums in tile.results():
                emit_store(builder, tile.at(out, row * COLUMNS, column), sums)

        emit_tiles(builder, weights, cache, rows, ROWS, COLUMNS, body)

    n = types.intp
    return types.void(n, weights, n, cache, n, pages, ahead, n, out), emit


@inlined
def _softmax(scores, low, high, end, weights):
    """Exponentiate scores `low` to `high`, zero the rest up to `end`, and return their sum."""
    for i in range(low):
        scores[i] = -np.inf
    for i in range(high, end, LANES):
        store(scores + i, splat(-np.inf))
    top = splat(-np.inf)
    for i in range(0, end, LANES):
        top = maximum(top, load(scores + i))
    peak, sums = largest(top), splat(0.0)
    for i in range(0, end, LANES):
        weight = exp2(load(scores + i) - peak)
        store(weights + i, weight)
        sums = sums + weight
    return total(sums)


@inlined
def _locate(item, batch, kv_heads, page_words, pages, least):
    """The word where each page of a (tile, KV head) starts. The last is repeated past `least`."""
    tile = pointer_like(batch, batch[TILES]) + item // kv_heads * 3
    table = pointer_like(batch, batch[TABLES]) + tile[2]
    last = (pointer_like(batch, batch[POSITIONS])[tile[0]] + tile[1] - 1) // LANES
    for page in range(max(least, last) + _PAGES):
        pages[page] = (table[min(page, last)] * kv_heads + item % kv_heads) * page_words
    return last + 1


def attend(
    share: int, shares: int, _: int, scratch: Pointer, qkv: Pointer, cache: Pointer,
    batch: Pointer, heads: int, kv_heads: int, size: int, scale: Pointer, window: int,
    operand: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """Every `shares`-th (tile, KV head), so that shares get a like mix of long and short."""
    room, group, pack = _room(batch[LONGEST]), heads // kv_heads, per_word(cache)
    scores, weights = scratch, pointer_like(operand, scratch + ROWS * room)
    mixed = scratch + 2 * ROWS * room
    sums, q = mixed + ROWS * COLUMNS, pointer_like(operand, mixed + ROWS * COLUMNS + LANES)
    pages = pointer_like(batch, sums + LANES + ROWS * size)
    upcoming, page_words = pages + room // 8, 2 * size * LANES // pack

    items, count, fetched = batch[TILE_COUNT] * kv_heads, 0, 0
    if share < items:
        count = _locate(share, batch, kv_heads, page_words, upcoming, count)
    for item in range(share, items, shares):
        pages, upcoming = upcoming, pages
        following = item + shares if item + shares < items else item
        count = _locate(following, batch, kv_heads, page_words, upcoming, count)
        tile, head = pointer_like(batch, batch[TILES]) + item // kv_heads * 3, item % kv_heads
        first, pairs = tile[0], tile[1] * group
        start = pointer_like(batch, batch[POSITIONS])[first]
        for base in range(0, pairs, ROWS):
            rows = min(ROWS, pairs - base)
            # Pages before the window are skipped, and keys are counted from the first that is not.
            skipped = max(0, start + base // group + 1 - window) // LANES if window else 0
            origin, own = start + 1 - skipped * LANES, pages + skipped
            seen = origin + (base + rows - 1) // group
            for row in range(rows):
                token, member = (base + row) // group, (base + row) % group
                source = (
                    qkv + ((first + token) * (heads + 2 * kv_heads) + head * group + member) * size
                )
                for i in range(0, size, LANES):
                    store(q + row * size + i, load(source + i) * (scale[0] * LOG2_E))
            used = -(-seen // LANES)
            fetched = used if base else min(fetched, used)
            for key in range(0, seen, COLUMNS):
                ahead = own + fetched if fetched < used else upcoming + (fetched - used)
                _score(rows, q, size, cache, own + key // LANES, ahead, scores + key, room)
                fetched += 2
            for row in range(rows):
                high, end = origin + (base + row) // group, used * LANES
                low = high - window if window else 0
                sums[row] = _softmax(scores + row * room, low, high, end, weights + row * room)
            fetched = max(0, fetched - used)  # from here, of the upcoming pages
            ahead, fetched = upcoming + fetched, fetched + used // 2
            for column in range(0, size, COLUMNS):
                part = cache + column * pack
                _mix(rows, weights, room, part, size, own, ahead, seen, mixed)
                for row in range(rows):
                    token, member = (base + row) // group, (base + row) % group
                    target = out + ((first + token) * heads + head * group + member) * size + column
                    for i in range(0, min(COLUMNS, size - column), LANES):
                        store(target + i, load(mixed + row * COLUMNS + i) * (1 / sums[row]))
