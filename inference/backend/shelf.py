"""The blocks that one stage keeps, and their way to its disk."""

import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from inference.backend.blocks import Cutting, Knife
from inference.backend.slots import Slots
from inference.operations import Drop, Fork, Keep
from inference.prefixes.disk import Disk, Piece

PATIENCE_SECONDS = 5.0  # How long a block waits for an idle moment to be written in.


class _Unwritten(NamedTuple):
    since: float
    chain: list[str]


class Shelf:
    def __init__(self, knife: Knife, disk: Disk | None) -> None:
        self.knife, self._disk = knife, disk
        self._blocks: dict[str, dict[int, Cutting]] = {}
        self._fetched: dict[int, dict[str, dict[int, Piece]]] = {}  # By sequence.
        self._unwritten: dict[str, _Unwritten] = {}  # Oldest first.
        self._writing: Future[None] | None = None

    def keep(self, keep: Keep, slots: Slots) -> None:
        waiting = _Unwritten(time.monotonic(), [block.id for block in keep.blocks])
        for index, block in enumerate(keep.blocks):
            stays = index < keep.staying
            if block.id not in self._blocks and (stays or self._disk):
                self._blocks[block.id] = self.knife.cut(slots, block)
                if self._disk:
                    self._unwritten[block.id] = waiting
            if not stays:
                self.drop(Drop((block.id,), spill=True))

    def drop(self, drop: Drop) -> None:
        for block in drop.ids:
            if drop.spill and block in self._unwritten:
                self._write(block)
            self._unwritten.pop(block, None)
            self._blocks.pop(block, None)

    def hold(self, sequence: int, pieces: Mapping[str, dict[int, Piece]]) -> None:
        self._fetched[sequence] = dict(pieces)

    def free(self, sequence: int) -> None:
        self._fetched.pop(sequence, None)

    def fork(self, fork: Fork, slots: Slots) -> None:
        fetched = self._fetched.pop(fork.sequence, {})
        held = {block: self.knife.slots_in(block) for block in fork.blocks}

        def cuttings(slot: int) -> Iterator[Cutting]:
            for block in (block for block in fork.blocks if slot in held[block]):
                if block.id in fetched:
                    yield Cutting.of(fetched[block.id].pop(slot))
                else:
                    yield self._blocks[block.id][slot]

        for slot in self.knife.filled:
            self.knife.join(slots, slot, cuttings(self.knife.first + slot), fork.length)

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def spill(self, *, is_idle: bool) -> Future[None] | None:
        """Set the oldest block on its way to the disk, if it is due."""
        block, waiting = next(iter(self._unwritten.items()))
        is_due = is_idle or time.monotonic() > waiting.since + PATIENCE_SECONDS
        return self._write(block) if is_due else None

    def close(self) -> None:
        self.drop(Drop(tuple(self._blocks), spill=True))
        self._fetched.clear()

    def _write(self, block: str) -> Future[None]:
        disk, chain = self._disk, self._unwritten.pop(block).chain
        assert disk

        def write() -> None:
            if pieces:
                disk.write(block, pieces)
            if block == chain[-1]:
                disk.touch(chain)

        if self._writing:  # So that at most one block is in memory twice.
            self._writing.result()
        cuttings = self._blocks[block].items()
        pieces = {slot: c.to_piece() for slot, c in cuttings if not disk.has(block, slot)}
        self._writing = disk.writer.submit(write)
        return self._writing
