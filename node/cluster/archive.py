"""Kept prefixes on the cluster's disks."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from inference.backend import Executor
from inference.failure import Failure
from inference.operations import Block
from inference.prefixes.disk import FORMAT, Disk, Piece, decode
from inference.shards import SpillingShard
from inference.spec import PipelineSpec
from inference.tasks import together
from node.cluster import messages
from node.cluster.messages import FetchBlocks, ReadPiece, Shed
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

SPILL_SECONDS = 0.25


class Archives:
    """This node's disk, as stages and peers use it."""

    def __init__(
        self,
        view: ClusterView,
        rpc: Rpc,
        executor: Executor,
        disk: Disk,
        shard_of: Callable[[str], SpillingShard | None],
    ) -> None:
        self._view, self._rpc, self._executor = view, rpc, executor
        self._disk, self._shard_of = disk, shard_of
        self.disk = disk if disk.limit else None
        rpc.serve(messages.FETCH_BLOCKS, self._fetch)
        rpc.serve(messages.READ_PIECE, self._read)
        rpc.serve(messages.CLEAR_DISK, self._clear)

    def of(self, spec: PipelineSpec) -> "PipelineArchive | None":
        return PipelineArchive(spec, self._rpc, self.disk) if self.disk else None

    async def spill_for_ever(self, shard: SpillingShard) -> None:
        while self.disk:
            await asyncio.sleep(SPILL_SECONDS)
            await self.spill(shard)
        await asyncio.Future()

    async def spill(self, shard: SpillingShard) -> None:
        while self.disk and (writing := await self._executor.run(shard.spill)):
            await asyncio.shield(asyncio.wrap_future(writing))

    async def clear_everywhere(self) -> int:
        """Empty both tiers on every live node, and return how many nodes that was."""

        async def clear_memory(spec: PipelineSpec) -> None:
            with suppress(Failure):  # The pipeline has ended.
                await self._rpc.call(spec.head, messages.SHED, Shed(spec.id, 1, spill=False))

        await self._view.membership.refresh()
        await together(*(clear_memory(each.spec) for each in self._view.placements()))
        calls = [self._rpc.call(node, messages.CLEAR_DISK, None) for node in self._view.nodes]
        await together(*calls)
        await self._view.membership.refresh()
        return len(calls)

    async def _fetch(self, ask: FetchBlocks) -> int:
        if not (shard := self._shard_of(ask.pipeline)):
            return 0
        peers = [node for node in self._view.workers() if node != self._view.own.id]
        fetched: dict[str, dict[int, Piece]] = {}
        for block in ask.blocks:
            if (pieces := await self._gather(block, shard.slots_in(block), peers)) is None:
                break
            fetched[block.id] = pieces
        await self._executor.run(shard.hold, ask.sequence, fetched)
        return len(fetched)

    async def _gather(
        self, block: Block, slots: list[int], peers: list[str]
    ) -> dict[int, Piece] | None:
        """Layers that ran on another node when the block was kept come from that node's disk."""
        pieces = await asyncio.to_thread(self.disk.load, block.id, slots) if self.disk else {}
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
            file = await self._rpc.call(peer, messages.READ_PIECE, ReadPiece(block, slot))
        except Failure:
            return None
        return await asyncio.to_thread(decode, block.id, slot, file)

    async def _read(self, ask: ReadPiece) -> bytes:
        return await asyncio.to_thread(self.disk.read, ask.block.id, ask.slot) if self.disk else b""

    async def _clear(self, _: None) -> None:
        """Also with the tier off: it may have been on before."""
        await asyncio.wrap_future(self._disk.writer.submit(self._disk.clear))


class PipelineArchive:
    """See inference.prefixes.keeper.Archive."""

    def __init__(self, spec: PipelineSpec, rpc: Rpc, disk: Disk) -> None:
        self._spec, self._rpc, self._disk = spec, rpc, disk
        self.salt = f"{FORMAT} {spec.fingerprint} {spec.dtype} {spec.kv_bits}"

    async def names(self) -> set[str]:
        return await asyncio.to_thread(self._disk.names)

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        ask = FetchBlocks(self._spec.id, sequence, blocks)
        calls = (self._rpc.call(node, messages.FETCH_BLOCKS, ask) for node in self._spec.nodes)
        return min(await together(*calls))
