"""The head's record of the blocks that every stage has in memory. No I/O and no clock."""

from dataclasses import dataclass, field

from inference.operations import Block, Drop, Keep, Operation
from inference.prefixes.keys import WIDTH, Chain, shared_length
from inference.spec import PrefixCosts

MAX_BLOCKS = 1024  # Each takes two buffers a layer, and Metal allows 499,000.


@dataclass(frozen=True)
class Match:
    blocks: tuple[Block, ...] = ()
    length: int = 0  # That can be reused.
    shared: int = 0  # With any kept prefix. More, where no snapshot was taken.


@dataclass(eq=False)
class _Node:
    block: Block
    tokens: bytes
    parent: "_Node | None"
    children: "dict[bytes, _Node]" = field(default_factory=dict)

    def path(self) -> "list[_Node]":
        node, nodes = self, []
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class PrefixIndex:
    """A tree of trunks, which prefixes share, with tips for leaves."""

    def __init__(self, chain: Chain, costs: PrefixCosts) -> None:
        self._chain, self._costs = chain, costs
        self._root = _Node(Block(chain.root, 0, 0, is_tip=False), b"", None)
        # Least recently used first. A parent follows its children, so the first is a leaf.
        self._nodes: dict[str, _Node] = {}
        self.size = 0  # Bytes, over all stages.

    def __contains__(self, block: Block) -> bool:
        return block.id in self._nodes

    def match(self, key: bytes) -> Match:
        node = self._root
        while child := node.children.get(self._after(node, key)):
            if child.block.is_tip:
                break
            node = child
        nearest, beyond = _nearest(node, self._after(node, key))
        shared = node.block.stop + beyond
        found = nearest if self._costs.trims else self._deepest_tip(node, key)
        if not found:
            return Match(shared=shared)
        length = min(shared, found.block.stop)
        return Match(tuple(each.block for each in self._touch(found)), length, shared)

    def keep(self, sequence: int, key: bytes, limit: int) -> list[Operation]:
        """Add the prefix `key` of a running sequence, and come down to `limit` bytes."""
        trims, trunks = self._costs.trims, self._chain.trunks(key)
        if self.match(key).length == len(key) // WIDTH:
            return []
        tip = self._chain.tip(key, trunks, len(key) // WIDTH)
        blocks = trunks if trims and tip.start == tip.stop else [*trunks, tip]
        node, outgrown = self._root, list[str]()
        for block in blocks:
            tokens = key[block.start * WIDTH : block.stop * WIDTH]
            if tokens not in node.children:
                shorter = [c for t, c in node.children.items() if trims and tokens.startswith(t)]
                outgrown += map(self._remove, shorter)
                node.children[tokens] = _Node(block, tokens, node)
                self.size += self._weigh(block)
            node = node.children[tokens]
        self._touch(node)
        drops = [Drop(tuple(outgrown), spill=False)] if outgrown else []
        drops += self.shrink(limit)
        return [*drops, Keep(sequence, tuple(blocks), sum(block in self for block in blocks))]

    def shrink(self, limit: int, *, spill: bool = True) -> list[Drop]:
        gone = []
        while self._nodes and (self.size > limit or not limit or len(self._nodes) > MAX_BLOCKS):
            gone.append(self._remove(next(iter(self._nodes.values()))))
        return [Drop(tuple(gone), spill)] if gone else []

    def _after(self, node: _Node, key: bytes) -> bytes:
        return key[node.block.stop * WIDTH : (node.block.stop + self._chain.size) * WIDTH]

    def _deepest_tip(self, deepest: _Node, key: bytes) -> _Node | None:
        for node in reversed([self._root, *deepest.path()]):
            rest = self._after(node, key)
            tips = (c for t, c in node.children.items() if c.block.is_tip and rest.startswith(t))
            if tip := max(tips, key=lambda tip: tip.block.stop, default=None):
                return tip
        return None

    def _touch(self, leaf: _Node) -> list[_Node]:
        path = leaf.path()
        for node in reversed(path):
            self._nodes.pop(node.block.id, None)
            self._nodes[node.block.id] = node
        return path

    def _remove(self, leaf: _Node) -> str:
        assert leaf.parent and not leaf.children
        del leaf.parent.children[leaf.tokens], self._nodes[leaf.block.id]
        self.size -= self._weigh(leaf.block)
        return leaf.block.id

    def _weigh(self, block: Block) -> int:
        snapshot = self._costs.snapshot(block.stop) if block.is_tip else 0
        return self._costs.per_token * (block.stop - block.start) + snapshot


def _nearest(node: _Node, tokens: bytes) -> tuple[_Node, int]:
    """The child that shares most with `tokens`, and how much. It is a neighbour in byte order."""
    below = max((each for each in node.children if each <= tokens), default=b"")
    above = min((each for each in node.children if each > tokens), default=b"")
    shared, nearest = max((shared_length(each, tokens), each) for each in (below, above))
    return (node.children[nearest] if shared else node), shared
