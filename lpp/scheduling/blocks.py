"""KV accounting: which blocks a request holds, and which prefixes can be reused."""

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
    tokens: tuple[int, ...] = ()  # its tokens, while it is in the prefix tree
    siblings: Branch = field(default_factory=list)
    children: Branch = field(default_factory=list)


class BlockPool:
    """Fixed-size KV blocks under a prefix tree that matches to the token.

    Whole blocks are shared and a partly matching one is copied. A prompt's block can be matched as
    soon as it is scheduled, because each layer stores and copies before it attends. An answer's
    blocks enter the tree when they are released, so a chat's next turn finds them, and so does a
    preempted request that resumes.
    """

    def __init__(
        self, tokens: int, block_size: int = BLOCK_SIZE, idle_tokens: int | None = None
    ) -> None:
        """Past `idle_tokens` of finished requests' KV, evict rather than touch new memory."""
        self.block_size = block_size
        self.capacity = self.free = tokens // block_size
        self._most_idle = (tokens if idle_tokens is None else idle_tokens) // block_size
        self._blocks: list[_Block] = []
        self._root: Branch = []
        self._empty: list[int] = []
        # Free blocks that still hold KV, the least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._paused: OrderedDict[int, None] = OrderedDict()  # evicted only when no other is left
        self._left_by: dict[Request, list[int]] = {}  # each preempted request's blocks
        self._copies: list[Copy] = []
        # Requests whose blocks will hold what the tree says only once a step has run.
        self._booking: dict[Request, None] = {}
        self._booked: dict[Request, None] = {}

    @property
    def unclaimed(self) -> int:
        """Free blocks that no preempted request hopes to find again."""
        return self.free - len(self._paused)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached(self, request: Request) -> int:
        """The tokens that `request` would not have to compute if admitted now."""
        shared, _, count = self._match(request)
        return len(shared) * self.block_size + count

    def admit(self, request: Request, spare: int = 0) -> bool:
        """Give `request` its cached prefix and room for its tokens, if `spare` blocks stay free.

        The caller must then run some of it in this step.
        """
        shared, source, count = self._match(request)
        own = self.blocks_for(len(request.tokens)) - len(shared)
        left = self.free - own - sum(not self._blocks[b].holders for b in shared) - spare
        if left < 0:
            return False
        if left == 0 and count and not self._blocks[source].holders:
            count = 0  # no room to keep the source alive through the step
        for block in [*shared, source] if count else shared:
            self._hold(block)
        self._unpause(request)
        self._booking[request] = None
        request.blocks = shared + [self._take() for _ in range(own)]
        request.computed = len(shared) * self.block_size + count
        if not request.generated:
            request.cached = request.computed
        elif request.pending > 1:
            request.recomputed = True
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
            known = request.prompt_len if end >= request.prompt_len else end - end % self.block_size
            self._publish(request, request.computed, known)
            self._booking[request] = None
        return True

    def release(self, request: Request, paused: bool = False) -> None:
        """Free its blocks. Their KV stays until it is evicted, and longest if it is `paused`."""
        self._unpause(request)
        if request.computed > request.prompt_len and not request.alone:
            self._publish(request, request.prompt_len, request.computed)
        if paused:
            self._left_by[request] = request.blocks
        # In reverse, so that a prefix is evicted from its end.
        for block in reversed(request.blocks):
            self._drop(block, self._paused if paused else self._idle)
        request.blocks, request.computed = [], 0

    def retract(self) -> list[Request]:
        """After a failed step: release the requests whose prefill it held, and forget their KV."""
        requests, self._booked = list(self._booked), {}
        for request in requests:
            for block in request.blocks:
                if self._blocks[block].holders == 1:
                    self._unpublish(block)
                self._drop(block, self._idle)
            request.blocks, request.computed = [], 0
        return requests

    def end_step(self) -> list[Copy]:
        """Its copies, in the order in which they must be made."""
        copies, self._copies = self._copies, []
        self._booked, self._booking = self._booking, {}
        for copy in copies:
            self._drop(copy.source, self._idle)
        return copies

    def _match(self, request: Request) -> tuple[list[int], int, int]:
        """The whole blocks that match, then a block that matches in part and by how much."""
        reusable = len(request.tokens) - (1 if request.generated else request.observed)
        reusable = 0 if request.alone or request.scoring else reusable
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

    def _publish(self, request: Request, start: int, end: int) -> None:
        """Enter the blocks that hold its tokens from `start` up to `end` into the prefix tree."""
        size = self.block_size
        for i in range(start // size, self.blocks_for(end)):
            id, tokens = (
                request.blocks[i],
                tuple(request.tokens[i * size : min(i * size + size, end)]),
            )
            if len((block := self._blocks[id]).tokens) >= len(tokens):
                continue
            self._unpublish(id)  # the prompt's last block, which the answer has filled further
            siblings = self._blocks[request.blocks[i - 1]].children if i else self._root
            at = bisect_left(siblings, (tokens, 0))
            # Twins share their children, so that a match finds what follows either.
            if at < len(siblings) and siblings[at][0] == tokens and len(tokens) == size:
                block.children = self._blocks[siblings[at][1]].children
            block.tokens, block.siblings = tokens, siblings
            insort(siblings, (tokens, id), at)

    def _unpublish(self, id: int) -> None:
        if (block := self._blocks[id]).tokens:
            del block.siblings[bisect_left(block.siblings, (block.tokens, id))]
            block.tokens, block.children = (), []

    def _unpause(self, request: Request) -> None:
        for block in reversed(self._left_by.pop(request, ())):
            if block in self._paused:
                self._idle[block] = self._paused.pop(block)

    def _take(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif len(self._blocks) < self.capacity and len(self._idle) <= self._most_idle:
            block = len(self._blocks)
            self._blocks.append(_Block())
        else:
            block, _ = (self._idle or self._paused).popitem(last=False)
            self._unpublish(block)
        self._hold(block)
        return block

    def _hold(self, block: int) -> None:
        state = self._blocks[block]
        if not state.holders:
            self.free -= 1
            self._idle.pop(block, None)
            self._paused.pop(block, None)
        state.holders += 1

    def _drop(self, block: int, kept: OrderedDict[int, None]) -> None:
        state = self._blocks[block]
        state.holders -= 1
        if not state.holders:
            self.free += 1
            if state.tokens:
                kept[block] = None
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
