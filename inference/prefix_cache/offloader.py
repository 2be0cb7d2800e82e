"""Moves one stage's blocks of the prefix cache to and from disks and other pipelines."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

from inference.core.concurrency import Executor, together
from inference.core.failures import Failure
from inference.core.step import Block
from inference.prefix_cache.disk import DiskCache, LayerBlock, decode, encode

OFFLOAD_SECONDS = 0.25
# A read from a stage's memory waits behind its steps, so it asks for many blocks. They are all in
# that node's memory twice meanwhile.
BLOCKS_PER_READ = 16

WantedBlocks = dict[str, list[int]]  # By block id: the indices of the layer caches.


@dataclass(frozen=True)
class BlockFile:
    """One layer cache's part of a block, in the format that it has on disk."""

    block: str
    cache_index: int
    file: bytes


# Yields those of the wanted parts that a stage of another pipeline has in its memory.
BlockSource = Callable[[WantedBlocks], AsyncGenerator[BlockFile]]


class OffloadingShard(Protocol):
    """What the disk tier asks of a loaded shard."""

    def storage_indices_of(self, block: Block) -> list[int]:
        """The indices of this stage's layer caches that `block` covers. Any thread may call it."""

    def hold(self, sequence: int, pieces: Mapping[str, dict[int, LayerBlock]]) -> None:
        """Hold fetched data, by block id and cache index, until the sequence loads it or ends."""

    def export(self, wanted: WantedBlocks) -> dict[tuple[str, int], LayerBlock]:
        """Those of the wanted parts that this stage has in memory, by block id and cache index."""

    def offload(self) -> Future[None] | None:
        """Start writing the next block that is due on disk. None if there is none."""


class PeerDisks(Protocol):
    """The prefix caches on the other nodes' disks."""

    async def peers(self) -> list[str]:
        """The ids of the nodes to ask."""

    async def read(self, peer: str, block: Block, cache_index: int) -> bytes:
        """The file of one layer cache of a block. Empty if the peer has no such file."""


class KVOffloader:
    """Writes a stage's cached blocks to its disk in the background, and reads blocks back.

    It also passes blocks between the memories of two pipelines of a model, whatever their cuts.
    """

    def __init__(
        self,
        shard: OffloadingShard,
        executor: Executor,
        disk: DiskCache | None,
        peer_disks: PeerDisks,
    ) -> None:
        self._shard, self._executor, self._disk, self._peer_disks = (
            shard,
            executor,
            disk,
            peer_disks,
        )

    async def offload_forever(self) -> None:
        while self._disk:
            await asyncio.sleep(OFFLOAD_SECONDS)
            await self.offload()
        await asyncio.Future()

    async def offload(self) -> None:
        """Write every block that is due, one at a time."""
        while self._disk and (writing := await self._executor.run(self._shard.offload)):
            await asyncio.shield(asyncio.wrap_future(writing))

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Read `blocks` for a sequence's LoadBlocks. Return how many leading ones could be had."""
        peers = await self._peer_disks.peers()
        fetched: dict[str, dict[int, LayerBlock]] = {}
        for block in blocks:
            if (pieces := await self._gather(block, peers)) is None:
                break
            fetched[block.id] = pieces
        await self._executor.run(self._shard.hold, sequence, fetched)
        return len(fetched)

    async def pull(
        self, sequence: int, blocks: tuple[Block, ...], sources: Sequence[BlockSource]
    ) -> int:
        """Like `fetch`, but from the stages of another pipeline."""
        for start in range(0, len(blocks), BLOCKS_PER_READ):
            batch = blocks[start : start + BLOCKS_PER_READ]
            fetched = await self._read_from(sources, batch)
            # It runs before any later step, so the next read need not wait for it.
            self._executor.submit(self._shard.hold, sequence, fetched)
            if len(fetched) < len(batch):
                return start + len(fetched)
        return len(blocks)

    async def export(self, wanted: WantedBlocks) -> AsyncGenerator[BlockFile]:
        """This stage as a BlockSource."""
        parts = await self._executor.run(self._shard.export, wanted)
        for key in list(parts):
            yield BlockFile(*key, await asyncio.to_thread(encode, *key, parts.pop(key)))

    async def _read_from(
        self, sources: Sequence[BlockSource], blocks: Sequence[Block]
    ) -> dict[str, dict[int, LayerBlock]]:
        """This stage's part of the leading blocks of which `sources` have all that it needs."""
        wanted = {block.id: self._shard.storage_indices_of(block) for block in blocks}
        pieces: dict[str, dict[int, LayerBlock]] = {block: {} for block in wanted}

        async def receive(source: BlockSource) -> None:
            async with aclosing(source(wanted)) as files:
                async for each in files:
                    data = await asyncio.to_thread(decode, each.block, each.cache_index, each.file)
                    if data and each.cache_index in wanted.get(each.block, ()):
                        pieces[each.block][each.cache_index] = data

        await together(*map(receive, sources))
        whole = takewhile(lambda block: len(pieces[block]) == len(wanted[block]), wanted)
        return {block: pieces[block] for block in whole}

    async def _gather(self, block: Block, peers: list[str]) -> dict[int, LayerBlock] | None:
        """This stage's part of a block, or None if no disk has all of it.

        Layers that ran on another node when the block was saved come from that node's disk.
        """
        cache_indices = self._shard.storage_indices_of(block)
        pieces = (
            await asyncio.to_thread(self._disk.load, block.id, cache_indices) if self._disk else {}
        )
        for cache_index in (
            cache_index for cache_index in cache_indices if cache_index not in pieces
        ):
            for peer in list(peers):
                if data := await self._from_peer(peer, block, cache_index):
                    pieces[cache_index] = data
                    peers.sort(key=peer.__ne__)  # Ask it first: it probably has the next too.
                    break
            else:
                return None
        return pieces

    async def _from_peer(self, peer: str, block: Block, cache_index: int) -> LayerBlock | None:
        try:
            file = await self._peer_disks.read(peer, block, cache_index)
        except Failure:
            return None
        return await asyncio.to_thread(decode, block.id, cache_index, file)
