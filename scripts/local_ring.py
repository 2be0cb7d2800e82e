"""A pipeline in one process: real shards, engine and stage loops, with queues for a network."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from inference.backend.gateway import Backend
from inference.engine import Engine
from inference.events import Token
from inference.request import Journal
from inference.scheduling.scheduler import Pace
from inference.shards import LoadedShard
from inference.spec import Shard
from inference.stage import run_stage
from inference.step import Packet
from inference.tasks import Mailbox


@dataclass(frozen=True)
class LocalRing:
    engine: Engine
    shards: list[LoadedShard]

    async def reply(self, journal: Journal) -> list[Token]:
        return [token async for news in self.engine.generate(journal) for token in news.tokens]


@asynccontextmanager
async def local_ring(
    backend: Backend, folder: Path, bounds: Sequence[int], pace: Pace
) -> AsyncIterator[LocalRing]:
    """`bounds` is 0, the cuts, and the number of layers."""
    shards = [await backend.load(folder, Shard(*layers)) for layers in pairwise(bounds)]
    edges = [Mailbox[Packet]() for _ in shards]
    pace = replace(pace, stages=len(shards), rows=pace.rows if shards[0].batches else 1)
    engine = Engine(shards[0], backend.executor, pace, edges[0].put if shards[1:] else None)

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
