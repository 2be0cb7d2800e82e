"""Moves one stage's blocks between its shard and the disks."""

import asyncio
from typing import Protocol

from inference.backend import Executor
from inference.failure import Failure
from inference.operations import Block
from inference.prefixes.disk import Disk, Piece, decode
from inference.shards import SpillingShard

SPILL_SECONDS = 0.25


class Peers(Protocol):
    """The other nodes' disks."""

    async def peers(self) -> list[str]: ...

    async def read(self, peer: str, block: Block, slot: int) -> bytes:
        """Empty if it has no such file."""


class Stock:
    def __init__(
        self, shard: SpillingShard, executor: Executor, disk: Disk | None, others: Peers
    ) -> None:
        self._shard, self._executor, self._disk, self._others = shard, executor, disk, others

    async def spill_for_ever(self) -> None:
        while self._disk:
            await asyncio.sleep(SPILL_SECONDS)
            await self.spill()
        await asyncio.Future()

    async def spill(self) -> None:
        while self._disk and (writing := await self._executor.run(self._shard.spill)):
            await asyncio.shield(asyncio.wrap_future(writing))

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Hold `blocks` for the sequence's Fork. Return how many leading ones could be had."""
        peers = await self._others.peers()
        fetched: dict[str, dict[int, Piece]] = {}
        for block in blocks:
            if (pieces := await self._gather(block, peers)) is None:
                break
            fetched[block.id] = pieces
        await self._executor.run(self._shard.hold, sequence, fetched)
        return len(fetched)

    async def _gather(self, block: Block, peers: list[str]) -> dict[int, Piece] | None:
        """Layers that ran on another node when the block was kept come from that node's disk."""
        slots = self._shard.slots_in(block)
        pieces = await asyncio.to_thread(self._disk.load, block.id, slots) if self._disk else {}
        for slot in (slot for slot in slots if slot not in pieces):
            for peer in list(peers):
                if piece := await self._from_peer(peer, block, slot):
                    pieces[slot] = piece
                    peers.sort(key=peer.__ne__)  # It probably has the next too.
                    break
            else:
                return None
        return pieces

    async def _from_peer(self, peer: str, block: Block, slot: int) -> Piece | None:
        try:
            file = await self._others.read(peer, block, slot)
        except Failure:
            return None
        return await asyncio.to_thread(decode, block.id, slot, file)
