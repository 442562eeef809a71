"""A router's picture of the replicas' prefix caches: one radix tree over all prompts."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lpp.scheduling.blocks import common

_UNKNOWN = 1 << 40  # tokens from here up are no real ones


@dataclass(slots=True, eq=False)
class Node:
    tokens: list[int]  # on the edge from its parent
    start: int = 0  # tokens above it
    parent: "Node | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)  # by first token
    # The replicas that cache it, each with its unfinished requests that pass through it.
    holders: dict[int, int] = field(default_factory=dict)
    released: dict[int, int] = field(default_factory=dict)  # by replica: when it last fell idle

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def upward(self) -> Iterator["Node"]:
        """Itself and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    """It evicts as a replica does: only what no request uses, and the least recently used first."""

    def __init__(self, replicas: int) -> None:
        self.root = Node([])
        self.pinned = [0] * replicas  # distinct prompt tokens of unfinished requests
        self.idle = [0] * replicas  # cached tokens that no request uses
        self._leaves = [OrderedDict[Node, int]() for _ in range(replicas)]
        self._releases = 0

    def insert(self, tokens: list[int]) -> Node:
        """The node at which `tokens` end. The caller must then `hold` it."""
        node, at = self.root, 0
        while at < len(tokens):
            if not (child := node.children.get(tokens[at])):
                child = node.children[tokens[at]] = Node(tokens[at:], at, node)
                return child
            count = common(child.tokens, tokens[at : at + len(child.tokens)])
            node = child if count == len(child.tokens) else self._split(child, count)
            at += count
        return node

    def cached(self, leaf: Node) -> list[int]:
        """For each replica, the leading tokens of `leaf`'s prompt that it has."""
        cached = [0] * len(self.idle)
        for node in leaf.upward():
            for replica in node.holders:
                cached[replica] = cached[replica] or node.end
        return cached

    def hold(self, leaf: Node, replica: int) -> None:
        for node in leaf.upward():
            users = node.holders.get(replica)
            if not users:
                self.pinned[replica] += len(node.tokens)
                if users is not None:
                    self.idle[replica] -= len(node.tokens)
            node.holders[replica] = (users or 0) + 1

    def release(self, leaf: Node, replica: int, answer: int = 0) -> None:
        """The KV of the `answer`'s tokens stays too. It takes room here, but matches nothing."""
        self._releases += 1
        if answer:
            tokens = [_UNKNOWN + self._releases] * answer
            leaf.children[tokens[0]] = leaf = Node(tokens, leaf.end, leaf, holders={replica: 1})
            self.pinned[replica] += answer
        for node in leaf.upward():
            node.holders[replica] -= 1
            if not node.holders[replica]:
                node.released[replica] = self._releases
                self.pinned[replica] -= len(node.tokens)
                self.idle[replica] += len(node.tokens)
        if not leaf.holders[replica]:
            self._leaves[replica][leaf] = self._releases
            self._leaves[replica].move_to_end(leaf)

    def victims(self, replica: int) -> Iterator[Node]:
        """The idle nodes of `replica`, in the order in which it would evict them."""
        for leaf, release in self._leaves[replica].items():
            yield from _idle_since(leaf, replica, release)

    def trim(self, replica: int, room: int) -> None:
        """Evict until about `room` idle tokens are left: a node goes once half of it would."""
        leaves = self._leaves[replica]
        while self.idle[replica] > room:
            leaf, release = leaves.popitem(last=False)
            for node in _idle_since(leaf, replica, release):
                if self.idle[replica] - len(node.tokens) / 2 <= room:
                    leaves[node] = release
                    leaves.move_to_end(node, last=False)
                    return
                self.idle[replica] -= len(node.tokens)
                del node.holders[replica], node.released[replica]
                if not node.holders and node.parent:
                    del node.parent.children[node.tokens[0]]

    def _split(self, node: Node, count: int) -> Node:
        """`node` keeps the lower part, so whoever refers to it still means the same prompt."""
        assert node.parent
        upper = Node(node.tokens[:count], node.start, node.parent)
        upper.holders, upper.released = dict(node.holders), dict(node.released)
        node.parent.children[node.tokens[0]] = upper
        node.tokens, node.start, node.parent = node.tokens[count:], upper.end, upper
        upper.children[node.tokens[0]] = node
        return upper


def _idle_since(leaf: Node, replica: int, release: int) -> Iterator[Node]:
    """The nodes that fell idle when `leaf` was released, and have not been used since."""
    for node in leaf.upward():
        if node.holders.get(replica) != 0 or node.released[replica] != release:
            return
        yield node
