"""The prefix cache's blocks on one stage: copying them out of and into caches, and to disk.

The head decides which blocks to save, load and evict. Each stage does so for its own layers.
"""

import copy
import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from inference.backend.base.arrays import DTYPES, Arrays, flatten_value, unflatten_value
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.layer_caches import LayerCaches, PartKey, leaves
from inference.core.step import Block, EvictBlocks, LoadBlocks, SaveBlocks
from inference.prefix_cache.disk import DiskCache, LayerBlock
from inference.prefix_cache.offloader import WantedBlocks

OFFLOAD_DELAY_SECONDS = 5.0  # How long a block's write waits for the stage to be idle.
BUSY_OFFLOAD_SHARE = 0.02  # The share of a busy stage's time that copying blocks for disk may take.


class BlockKV(NamedTuple):
    """One layer cache's share of a block, on the device. A LayerBlock is the same on the host.

    `data` and `arrays` are a list of each part's fields, as `flatten_value` splits it.
    """

    data: Any
    arrays: Arrays

    @classmethod
    def from_host(cls, layer_block: LayerBlock) -> "BlockKV":
        data, specs = json.loads(layer_block.layout)
        arrays = {}
        for path, dtype, shape in specs:
            if path in layer_block.arrays:
                arrays[path] = mx.array(layer_block.arrays[path]).view(DTYPES[dtype]).reshape(shape)
            else:
                arrays[path] = mx.zeros(shape, DTYPES[dtype])
        return cls(data, arrays)

    def to_host(self) -> LayerBlock:
        specs = [(path, str(a.dtype), a.shape) for path, a in self.arrays.items()]
        views = {path: a.reshape(-1).view(mx.uint8) for path, a in self.arrays.items() if a.size}
        mx.eval(views)
        return LayerBlock(
            json.dumps([self.data, specs]), {p: np.array(v) for p, v in views.items()}
        )

    def part_fields(self) -> list[dict[str, Any]]:
        """For each part of the layer cache, the fields to restore."""
        # Copies, since a cache changes its arrays in place. They share the data until then.
        parts: list[dict[str, Any]] = unflatten_value(self.data, copy.deepcopy(self.arrays))
        return parts


@dataclass(frozen=True)
class BlockCopier:
    """Copies blocks out of one sequence's caches and into another's, for one stage's layers.

    A block holds its own span of each plain part. Other parts cannot be cut by position, so a
    prefix's last block, its tip, holds a snapshot of them.
    """

    filled: Collection[int]  # The cache indices that this stage fills.
    plain: Collection[PartKey]
    is_trimmable: bool  # Whether all of the model's state is plain KV.
    # A layer cache is stored under its *storage index*: its cache index plus this. The offset
    # keeps apart those who fill the same cache index with different data, such as tensor ranks.
    storage_offset: int = 0

    def storage_indices_of(self, block: Block) -> list[int]:
        """The storage indices under which this stage stores something of `block`."""
        plain = {cache_index for cache_index, _ in self.plain if cache_index in self.filled}
        stored = self.filled if self._has_snapshot(block) else plain
        return sorted(self.storage_offset + cache_index for cache_index in stored)

    def copy_out(self, layer_caches: LayerCaches, block: Block) -> dict[int, BlockKV]:
        """Copies `block` out of one sequence's caches. The result is by storage index."""
        copies = {}
        for storage_index in self.storage_indices_of(block):
            cache_index = storage_index - self.storage_offset
            parts = enumerate(leaves(layer_caches[cache_index]))
            fields = [self._fields((cache_index, index), part, block) for index, part in parts]
            arrays: Arrays = {}
            data = flatten_value(fields, arrays)
            # A slice would keep its whole array alive.
            contiguous = {path: mx.contiguous(array) for path, array in arrays.items()}
            copies[storage_index] = BlockKV(data, contiguous)
        mx.eval([block_kv.arrays for block_kv in copies.values()])
        return copies

    def copy_in(
        self, layer_caches: LayerCaches, cache_index: int, blocks: Iterable[BlockKV], length: int
    ) -> None:
        """Fills one empty layer cache with the first `length` tokens of consecutive `blocks`.

        Plain KV is evaluated at once, so that blocks read from disk can be freed.
        """
        by_block = [block_kv.part_fields() for block_kv in blocks]
        for index, part in enumerate(leaves(layer_caches[cache_index])):
            saved = [fields[index] for fields in by_block]
            if (cache_index, index) in self.plain:
                keys, values = (
                    mx.concatenate([fields[name] for fields in saved], axis=2)[:, :, :length]
                    for name in ("keys", "values")
                )
                compat.set_kv(part, keys, values, length)
                mx.eval(keys, values)
            elif saved:
                compat.update_fields(part, saved[-1])

    def _fields(self, key: PartKey, part: Any, block: Block) -> compat.Fields:
        if key in self.plain:
            keys, values = compat.kv_buffers(part)
            span = slice(block.start, block.stop)
            return {"keys": keys[:, :, span], "values": values[:, :, span]}
        return compat.compact_fields_of(part) if self._has_snapshot(block) else {}

    def _has_snapshot(self, block: Block) -> bool:
        """Whether `block` also stores the parts that are not plain."""
        return block.is_tip and not self.is_trimmable


class _PendingWrite(NamedTuple):
    """A block that is in memory and has yet to be written to disk."""

    since: float  # By time.monotonic().
    chain: list[str]  # The ids of all blocks of the prefix that it was saved with.


class BlockPool:
    """The prefix-cache blocks that one stage holds in memory, by id.

    It writes them to disk when the stage is idle, or when they are evicted.
    """

    def __init__(self, copier: BlockCopier, disk: DiskCache | None) -> None:
        self.copier, self._disk = copier, disk
        self._blocks: dict[str, dict[int, BlockKV]] = {}  # By block id and storage index.
        # Blocks from a disk or another pipeline, by sequence, block id and storage index.
        self._fetched: dict[int, dict[str, dict[int, LayerBlock]]] = {}
        # Those of them that a sequence has loaded past and may yet save, since they hold snapshots.
        self._kept_tips: dict[int, dict[str, dict[int, LayerBlock]]] = {}
        self._unwritten: dict[str, _PendingWrite] = {}  # Oldest first.
        self._writing: Future[None] | None = None
        self._paused_until = 0.0  # No write starts before then, unless the stage is idle.

    def save(self, operation: SaveBlocks, layer_caches: LayerCaches) -> None:
        """Copies the blocks that the pool lacks out of a sequence's caches."""
        pending = _PendingWrite(time.monotonic(), [block.id for block in operation.blocks])
        for index, block in enumerate(operation.blocks):
            stays = index < operation.num_in_memory
            kept_tip = self._kept_tips.get(operation.sequence, {}).pop(block.id, None)
            if block.id not in self._blocks and (stays or self._disk):
                self._blocks[block.id] = (
                    self.copier.copy_out(layer_caches, block)
                    if kept_tip is None
                    else {at: BlockKV.from_host(part) for at, part in kept_tip.items()}
                )
                if self._disk:
                    self._unwritten[block.id] = pending
            if not stays:
                self.evict(EvictBlocks((block.id,), offload=True))

    def evict(self, operation: EvictBlocks) -> None:
        for block in operation.ids:
            if operation.offload and block in self._unwritten:
                self._write(block)
            self._unwritten.pop(block, None)
            self._blocks.pop(block, None)

    def hold_fetched(self, sequence: int, blocks: Mapping[str, dict[int, LayerBlock]]) -> None:
        """Holds blocks that were fetched until `sequence` loads them or is freed."""
        self._fetched.setdefault(sequence, {}).update(blocks)

    def export(self, wanted: WantedBlocks) -> dict[tuple[str, int], LayerBlock]:
        """Host copies of the wanted parts that are here, by block id and storage index."""
        parts = {}
        for block, storage_indices in wanted.items():
            in_memory = self._blocks.get(block, {})
            fetched = next((held[block] for held in self._fetched.values() if block in held), {})
            for index in storage_indices:
                if index in in_memory:
                    parts[block, index] = in_memory[index].to_host()
                elif index in fetched:
                    parts[block, index] = fetched[index]
        return parts

    def free(self, sequence: int) -> None:
        """Drops the blocks that were fetched for `sequence`."""
        self._fetched.pop(sequence, None)
        self._kept_tips.pop(sequence, None)

    def load(self, operation: LoadBlocks, layer_caches: LayerCaches) -> None:
        """Fills a new sequence's caches with a prefix, from fetched blocks or those in memory."""
        fetched = self._fetched.pop(operation.sequence, {})
        self._kept_tips[operation.sequence] = {tip: fetched[tip] for tip in operation.kept_tips}
        stored = {block: self.copier.storage_indices_of(block) for block in operation.blocks}

        def blocks_of(storage_index: int) -> Iterator[BlockKV]:
            for block in operation.blocks:
                if storage_index not in stored[block]:
                    continue
                if block.id in fetched:
                    yield BlockKV.from_host(fetched[block.id].pop(storage_index))
                else:
                    yield self._blocks[block.id][storage_index]

        for cache_index in self.copier.filled:
            blocks = blocks_of(self.copier.storage_offset + cache_index)
            self.copier.copy_in(layer_caches, cache_index, blocks, operation.length)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def offload(self, *, is_idle: bool) -> Future[None] | None:
        """Starts writing the oldest unwritten block, if the stage is idle or the block overdue."""
        block, pending = next(iter(self._unwritten.items()))
        now = time.monotonic()
        if not is_idle and now < max(pending.since + OFFLOAD_DELAY_SECONDS, self._paused_until):
            return None
        writing = self._write(block)
        self._paused_until = now + (time.monotonic() - now) / BUSY_OFFLOAD_SHARE
        return writing

    def close(self) -> None:
        self.evict(EvictBlocks(tuple(self._blocks), offload=True))
        self._fetched.clear()
        self._kept_tips.clear()

    def _write(self, block: str) -> Future[None]:
        disk, chain = self._disk, self._unwritten.pop(block).chain
        assert disk

        def write() -> None:
            if on_host:
                disk.write(block, on_host)
            if block == chain[-1]:
                disk.touch(chain)

        if self._writing:  # So that at most one block is in memory twice.
            self._writing.result()
        on_host = {
            storage_index: block_kv.to_host()
            for storage_index, block_kv in self._blocks[block].items()
            if not disk.has(block, storage_index)
        }
        self._writing = disk.writer.submit(write)
        return self._writing
