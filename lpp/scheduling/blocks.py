"""KV accounting: which blocks a request holds, and which prompt prefixes can be reused."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lpp.scheduling.request import Request

BLOCK_SIZE = 16

# The blocks that continue one prefix, as (tokens, block id). Sorted, so that the entry sharing
# most tokens with a prompt is next to where that prompt would go.
Branch = list[tuple[tuple[int, ...], int]]


class Copy(NamedTuple):
    """The first `count` tokens of block `source` also begin block `target`."""

    source: int
    target: int
    count: int  # type: ignore[assignment]


@dataclass(slots=True)
class _Block:
    holders: int = 0
    tokens: tuple[int, ...] = ()  # its prompt tokens, while it is in the prefix tree
    siblings: Branch = field(default_factory=list)
    children: Branch = field(default_factory=list)


class BlockPool:
    """Fixed-size KV blocks under a prefix tree that matches to the token.

    Whole blocks are shared and a partly matching one is copied. A block can be matched as soon as
    it is scheduled, because each layer stores and copies before it attends.
    """

    def __init__(self, tokens: int, block_size: int = BLOCK_SIZE, keep_idle: int = 1024) -> None:
        """Past `keep_idle` unused prefix blocks, evict one rather than touch new memory."""
        self.block_size = block_size
        self.capacity = self.free = tokens // block_size
        self._keep_idle = keep_idle
        self._blocks: list[_Block] = []
        self._root: Branch = []
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._copies: list[Copy] = []

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached(self, request: Request) -> int:
        """The tokens of its prompt that `request` would not have to compute if admitted now."""
        shared, _, count = self._match(request)
        return len(shared) * self.block_size + count

    def admit(self, request: Request, spare: int = 0) -> bool:
        """Give `request` its cached prefix and room for its tokens, if `spare` blocks stay free.

        The caller must then run some of it in this step.
        """
        shared, source, count = self._match(request)
        own = self.blocks_for(len(request.tokens)) - len(shared)
        left = self.free - own - sum(block in self._idle for block in shared) - spare
        if left < 0:
            return False
        if left == 0 and source in self._idle:
            count = 0  # no room to keep the source alive through the step
        for block in [*shared, source] if count else shared:
            self._hold(block)
        request.blocks = shared + [self._take() for _ in range(own)]
        request.computed = len(shared) * self.block_size + count
        if count:
            self._copies.append(Copy(source, request.blocks[len(shared)], count))
        return True

    def extend(self, request: Request, count: int) -> bool:
        """Book the next `count` tokens of an admitted request for this step, if they fit."""
        end = request.computed + count
        if end > len(request.blocks) * self.block_size:
            missing = self.blocks_for(end) - len(request.blocks)
            if missing > self.free:
                return False
            request.blocks += [self._take() for _ in range(missing)]
        if request.computed < request.prompt_len and not request.alone:
            self._publish(request, end)
        return True

    def release(self, request: Request) -> None:
        # In reverse, so that a prefix is evicted from its end.
        for block in reversed(request.blocks):
            self._drop(block)
        request.blocks, request.computed = [], 0

    def take_copies(self) -> list[Copy]:
        """Close the step: its copies, in the order in which they must be made."""
        copies, self._copies = self._copies, []
        for copy in copies:
            self._drop(copy.source)
        return copies

    def _match(self, request: Request) -> tuple[list[int], int, int]:
        """The whole blocks that match, then a block that matches in part and by how much."""
        reusable = request.prompt_len - (0 if request.generated else request.observed)
        reusable = 0 if request.alone else reusable
        shared: list[int] = []
        branch, size, tokens = (
            self._root,
            self.block_size,
            tuple(request.tokens[: max(0, reusable)]),
        )
        start = 0
        while True:
            wanted = tokens[start : start + size]
            at = bisect_left(branch, (wanted, 0)) if len(branch) != 1 else 0
            if at == len(branch) or branch[at][0] != wanted or len(wanted) < size:
                near = branch[max(0, at - 1) : at + 1]
                count, block = max(((common(wanted, t), b) for t, b in near), default=(0, -1))
                return shared, block, count
            block = branch[at][1]
            shared.append(block)
            branch, start = self._blocks[block].children, start + size

    def _publish(self, request: Request, end: int) -> None:
        """Enter the prompt blocks that this step completes into the prefix tree."""
        size = self.block_size
        done = self.blocks_for(request.prompt_len) if end >= request.prompt_len else end // size
        for i in range(request.computed // size, done):
            block = self._blocks[request.blocks[i]]
            block.tokens = tuple(request.tokens[i * size : min((i + 1) * size, request.prompt_len)])
            block.siblings = self._blocks[request.blocks[i - 1]].children if i else self._root
            insort(block.siblings, (block.tokens, request.blocks[i]))

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif len(self._blocks) < self.capacity and len(self._idle) <= self._keep_idle:
            block = len(self._blocks)
            self._blocks.append(_Block())
        else:
            block, _ = self._idle.popitem(last=False)
            old, self._blocks[block] = self._blocks[block], _Block()
            del old.siblings[bisect_left(old.siblings, (old.tokens, block))]
        self._hold(block)
        return block

    def _hold(self, block: int) -> None:
        state = self._blocks[block]
        if not state.holders:
            self.free -= 1
            self._idle.pop(block, None)
        state.holders += 1

    def _drop(self, block: int) -> None:
        state = self._blocks[block]
        state.holders -= 1
        if not state.holders:
            self.free += 1
            if state.tokens:
                self._idle[block] = None
            else:
                self._empty.append(block)


def common(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the prefix that two sequences of one type share."""
    low, high = 0, min(len(a), len(b))
    if a[:high] == b[:high]:
        return high
    while high - low > 1:  # halving keeps the comparisons in C
        middle = (low + high) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle)
    return low
