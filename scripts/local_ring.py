"""A pipeline in one process: real shards, engine and stage loops, with queues for a network."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from inference.backend.gateway import Backend
from inference.drafting.drafter import Drafter, ModelDrafter
from inference.drafting.policy import Policy
from inference.engine import Engine
from inference.events import Token
from inference.operations import Block
from inference.prefixes.disk import Disk
from inference.request import Journal
from inference.scheduling.scheduler import Pace
from inference.shards import SpillingShard
from inference.spec import Dtype, KvBits, Shard
from inference.stage import run_stage
from inference.step import Packet
from inference.tasks import Mailbox


@dataclass(frozen=True)
class LocalRing:
    engine: Engine
    shards: list[SpillingShard]

    async def reply(self, journal: Journal) -> list[Token]:
        return [token async for news in self.engine.generate(journal) for token in news.tokens]


@dataclass(frozen=True)
class _Archive:
    backend: Backend
    shards: list[SpillingShard]
    disk: Disk
    salt: str

    async def names(self) -> set[str]:
        return self.disk.names()

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        found = len(blocks)
        for shard in self.shards:
            pieces = {b.id: self.disk.load(b.id, shard.slots_in(b)) for b in blocks}
            whole = [len(pieces[b.id]) == len(shard.slots_in(b)) for b in blocks]
            found = min(found, [*whole, False].index(False))
            await self.backend.executor.run(shard.hold, sequence, pieces)
        return found


@asynccontextmanager
async def local_ring(
    backend: Backend,
    folder: Path,
    bounds: Sequence[int],
    pace: Pace,
    kv_bits: KvBits | None = None,
    disk: Disk | None = None,
    dtype: Dtype | None = None,
    draft: Drafter | Path | None = None,
    policy: Policy | None = None,
) -> AsyncIterator[LocalRing]:
    """`bounds` is 0, the cuts, and the number of layers."""
    parts = (Shard(start, stop, dtype, kv_bits) for start, stop in pairwise(bounds))
    shards = [await backend.load(folder, part, disk=disk) for part in parts]
    edges = [Mailbox[Packet]() for _ in shards]
    pace = replace(pace, stages=len(shards), rows=pace.rows if shards[0].batches else 1)
    send, archive = edges[0].put if shards[1:] else None, None
    if disk:
        archive = _Archive(backend, shards, disk, salt=f"{folder} {kv_bits}")
    if isinstance(draft, Path):
        await backend.executor.run(shards[0].load_draft, draft, dtype)
        draft = ModelDrafter(shards[0], backend.executor)
    engine = Engine(shards[0], backend.executor, pace, send, None, archive, draft, policy)

    async def close_ring() -> None:
        async for packet in edges[-1]:
            engine.receive(packet)

    try:
        async with asyncio.TaskGroup() as group:
            loops = [engine.run(), close_ring()]
            for shard, (inbox, outbox) in zip(shards[1:], pairwise(edges), strict=True):
                loops.append(run_stage(shard, backend.executor, inbox, outbox.put))
            tasks = [group.create_task(loop) for loop in loops]
            yield LocalRing(engine, shards)
            for task in tasks:
                task.cancel()
    finally:
        for shard in shards:
            await backend.executor.run(shard.close)
