"""The names of the prefix cache's blocks, and the head's record of those in memory. No I/O.

A prefix is cut into full blocks and one tip. Full blocks hold plain KV, and prefixes that begin
alike share them. The tip holds the tokens left over, and a snapshot of any state that cannot be
trimmed. The names are part of the format on disk.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from inference.core.footprint import PrefixCosts
from inference.core.request import PlacedMedia
from inference.core.step import Block, CacheOp, EvictBlocks, SaveBlocks

BYTES_PER_TOKEN = 8  # In a key.
MAX_BLOCKS = 1024  # In memory. Each takes two buffers a layer, and Metal allows 499,000 buffers.


def key_of(
    tokens: Sequence[int],
    media: Sequence[PlacedMedia] = (),
    *,
    sees_later_images: bool = False,
    salt: str = "",
) -> bytes:
    """A prefix's key: its tokens as int64, with each file's replaced by a hash of its content.

    For a model whose early tokens depend on later images, the first token hashes all the images.
    It also hashes any `salt`, so keys with different salts have no prefix in common.
    """
    key = np.array(tokens, "<i8")
    for item in media:
        key[item.start : item.stop] = -1 - int(item.digest[:15], 16)
    if sees_later_images and media:
        everything = " ".join(f"{item.start} {item.digest}" for item in media)
        key[0] = -1 - int(_digest(everything, key[0].tobytes())[:15], 16)
    if salt and len(key):
        key[0] = -1 - int(_digest(f"salt {salt}", key[0].tobytes())[:15], 16)
    return key.tobytes()


def shared_length(one: bytes, other: bytes) -> int:
    """The number of leading tokens that two keys have in common."""
    count = min(_length(one), _length(other))
    differs = np.frombuffer(one, "<i8", count) != np.frombuffer(other, "<i8", count)
    return int(differs.argmax()) if differs.any() else count


class BlockHasher:
    """Cuts keys into blocks. A block's id hashes the salt and every token up to its end."""

    def __init__(self, salt: str, block_size: int) -> None:
        self.root, self.block_size = _digest(salt, b""), block_size

    def full_blocks(self, key: bytes) -> list[Block]:
        blocks: list[Block] = []
        for stop in range(self.block_size, _length(key) + 1, self.block_size):
            start = stop - self.block_size
            name = _digest(self._last_id(blocks), _slice(key, start, stop))
            blocks.append(Block(name, start, stop, is_tip=False))
        return blocks

    def tip(self, key: bytes, full_blocks: Sequence[Block], stop: int) -> Block:
        """The tip of the first `stop` tokens of `key`.

        Its id shows its parent and its end, so that a folder's listing serves as an index.
        """
        before = full_blocks[: stop // self.block_size]
        parent, start = self._last_id(before), len(before) * self.block_size
        name = f"{parent}-{stop}-{_digest(parent, _slice(key, start, stop))}"
        return Block(name, start, stop, is_tip=True)

    def prefixes_among(
        self, key: bytes, names: set[str], *, is_trimmable: bool
    ) -> Iterator[list[Block]]:
        """The prefixes of `key` that can be made of the blocks called `names`, longest first."""
        full = self.full_blocks(key)
        if is_trimmable:
            full = full[: next((i for i, block in enumerate(full) if block.id not in names), None)]
        parents = {self.root, *(block.id for block in full)}
        parts = (name.split("-") for name in names)
        stops = {int(p[1]) for p in parts if len(p) == 3 and p[0] in parents and p[1].isdecimal()}
        for stop in sorted((stop for stop in stops if stop <= _length(key)), reverse=True):
            tip = self.tip(key, full, stop)
            if tip.id in names and (not is_trimmable or tip.start == len(full) * self.block_size):
                yield [*full[: stop // self.block_size], tip]
        if is_trimmable and full:
            yield full

    def _last_id(self, blocks: Sequence[Block]) -> str:
        return blocks[-1].id if blocks else self.root


@dataclass(frozen=True)
class PrefixMatch:
    """What the cache has of a prompt."""

    blocks: tuple[Block, ...] = ()
    length: int = 0  # Tokens that can be reused.
    shared: int = (
        0  # Tokens in common with any cached prefix: more, if no snapshot was taken there.
    )


@dataclass(eq=False)
class _Node:
    """A block in the tree."""

    block: Block
    tokens: bytes  # The block's part of the key.
    parent: "_Node | None"
    saved_by: int | None = None  # The id of the sequence whose KV it was copied from.
    children: "dict[bytes, _Node]" = field(default_factory=dict)  # By their tokens.

    def path(self) -> "list[_Node]":
        """The nodes from below the root down to this one."""
        node, nodes = self, []
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class PrefixIndex:
    """A radix tree of the blocks that every stage has in memory. It evicts the least recently used.

    Each change returns the cache operations that make the stages do the same.
    """

    def __init__(self, hasher: BlockHasher, costs: PrefixCosts) -> None:
        self._hasher, self._costs = hasher, costs
        self._root = _Node(Block(hasher.root, 0, 0, is_tip=False), b"", None)
        # Least recently used first. A parent follows its children, so the first is always a leaf.
        self._nodes: dict[str, _Node] = {}
        self.size = 0  # Bytes, over all stages.

    def __contains__(self, block: Block) -> bool:
        return block.id in self._nodes

    def match(self, key: bytes) -> PrefixMatch:
        """Find the longest reusable prefix of `key`, and mark it as used."""
        node = self._root
        while child := node.children.get(self._tokens_after(node, key)):
            if child.block.is_tip:
                break
            node = child
        nearest, beyond = _nearest_child(node, self._tokens_after(node, key))
        shared = node.block.stop + beyond
        found = nearest if self._costs.is_trimmable else self._deepest_tip(node, key)
        if not found:
            return PrefixMatch(shared=shared)
        length = min(shared, found.block.stop)
        return PrefixMatch(tuple(each.block for each in self._touch(found)), length, shared)

    def insert(self, sequence: int, key: bytes, limit: int) -> list[CacheOp]:
        """Add the prefix `key` of a running sequence, and evict down to `limit` bytes."""
        if self.match(key).length == _length(key):
            return []
        is_trimmable, full = self._costs.is_trimmable, self._hasher.full_blocks(key)
        tip = self._hasher.tip(key, full, _length(key))
        blocks = full if is_trimmable and tip.start == tip.stop else [*full, tip]
        node, superseded = self._root, list[str]()
        for block in blocks:
            tokens = _slice(key, block.start, block.stop)
            if tokens not in node.children:
                if is_trimmable:  # The new block can be trimmed to any tip that it extends.
                    shorter = [c for c in node.children.values() if tokens.startswith(c.tokens)]
                    superseded += map(self._remove, shorter)
                node.children[tokens] = _Node(block, tokens, node, sequence)
                self.size += self._size_of(block)
            node = node.children[tokens]
        self._touch(node)
        evictions = [EvictBlocks(tuple(superseded), offload=False)] if superseded else []
        evictions += self.evict(limit)
        in_memory = sum(block in self for block in blocks)
        return [*evictions, SaveBlocks(sequence, tuple(blocks), in_memory)]

    def evict(self, limit: int, *, offload: bool = True) -> list[EvictBlocks]:
        """Remove the least recently used blocks, until `limit` bytes at most are left."""
        gone = []
        while self._nodes and (self.size > limit or not limit or len(self._nodes) > MAX_BLOCKS):
            gone.append(self._remove(next(iter(self._nodes.values()))))
        return [EvictBlocks(tuple(gone), offload)] if gone else []

    def discard(self, sequences: set[int], ids: set[str]) -> list[EvictBlocks]:
        """Remove the blocks that `sequences` saved, those in `ids`, and all that follow either."""
        doomed: set[_Node] = set()
        for node in reversed(self._nodes.values()):  # Parents come first.
            if node.saved_by in sequences or node.block.id in ids or node.parent in doomed:
                doomed.add(node)
        gone = [self._remove(node) for node in list(self._nodes.values()) if node in doomed]
        return [EvictBlocks(tuple(gone), offload=False)] if gone else []

    def _tokens_after(self, node: _Node, key: bytes) -> bytes:
        return _slice(key, node.block.stop, node.block.stop + self._hasher.block_size)

    def _deepest_tip(self, deepest: _Node, key: bytes) -> _Node | None:
        """The longest snapshot of a prefix of `key`, which matches the tree down to `deepest`."""
        for node in reversed([self._root, *deepest.path()]):
            rest = self._tokens_after(node, key)
            tips = (c for t, c in node.children.items() if c.block.is_tip and rest.startswith(t))
            if tip := max(tips, key=lambda tip: tip.block.stop, default=None):
                return tip
        return None

    def _touch(self, leaf: _Node) -> list[_Node]:
        """Mark the path to `leaf` as the most recently used, and return it."""
        path = leaf.path()
        for node in reversed(path):
            self._nodes.pop(node.block.id, None)
            self._nodes[node.block.id] = node
        return path

    def _remove(self, leaf: _Node) -> str:
        assert leaf.parent and not leaf.children
        del leaf.parent.children[leaf.tokens], self._nodes[leaf.block.id]
        self.size -= self._size_of(leaf.block)
        return leaf.block.id

    def _size_of(self, block: Block) -> int:
        snapshot = self._costs.snapshot(block.stop) if block.is_tip else 0
        return self._costs.per_token * (block.stop - block.start) + snapshot


def _nearest_child(node: _Node, tokens: bytes) -> tuple[_Node, int]:
    """The child that shares most with `tokens` and how many it shares, or else `node` and 0."""
    # That child is a neighbour of `tokens` in byte order.
    below = max((each for each in node.children if each <= tokens), default=b"")
    above = min((each for each in node.children if each > tokens), default=b"")
    shared, nearest = max((shared_length(each, tokens), each) for each in (below, above))
    return (node.children[nearest] if shared else node), shared


def _length(key: bytes) -> int:
    return len(key) // BYTES_PER_TOKEN


def _slice(key: bytes, start: int, stop: int) -> bytes:
    return key[start * BYTES_PER_TOKEN : stop * BYTES_PER_TOKEN]


def _digest(parent: str, tokens: bytes) -> str:
    return hashlib.blake2b(parent.encode() + tokens, digest_size=16).hexdigest()
