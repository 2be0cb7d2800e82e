"""A pipeline in one process: real shards, engine and stage loops, with queues for a network."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from inference.backend.gateway import Backend
from inference.core.concurrency import Mailbox
from inference.core.footprint import KvBits
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest
from inference.core.spec import Dtype, Shard, SpeculativeConfig
from inference.core.step import Block, Packet
from inference.engine.head import Engine
from inference.engine.stage import StageShard, run_stage
from inference.prefix_cache.disk import DiskCache
from inference.prefix_cache.manager import DiskTier, PrefillHelper
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.draft_length import DraftLengthPolicy
from inference.spec_decode.proposers import Drafting, DraftModelProposer, Proposer


@dataclass(frozen=True)
class LocalRing:
    """A running pipeline: the head's engine, and every stage's shard, head first."""

    engine: Engine
    shards: list[StageShard]

    async def reply(self, request: EngineRequest) -> list[OutputToken]:
        return [token async for output in self.engine.generate(request) for token in output.tokens]


@dataclass(frozen=True)
class _DiskTier:
    """The prefix cache's disk tier, with one `DiskCache` standing for every stage's disk."""

    backend: Backend
    shards: list[StageShard]
    disk: DiskCache
    salt: str

    async def names(self) -> set[str]:
        return self.disk.names()

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Load the blocks into every shard. Returns how many leading blocks all shards have."""
        found = len(blocks)
        for shard in self.shards:
            pieces = {b.id: self.disk.load(b.id, shard.storage_indices_of(b)) for b in blocks}
            is_complete = [len(pieces[b.id]) == len(shard.storage_indices_of(b)) for b in blocks]
            found = min(found, [*is_complete, False].index(False))
            await self.backend.executor.run(shard.hold, sequence, pieces)
        return found


@asynccontextmanager
async def local_ring(
    backend: Backend,
    folder: Path,
    bounds: Sequence[int],
    scheduler_config: SchedulerConfig,
    kv_bits: KvBits | None = None,
    disk: DiskCache | None = None,
    dtype: Dtype | None = None,
    draft: Proposer | Path | None = None,
    policy: DraftLengthPolicy | None = None,
    disk_tier: DiskTier | None = None,
    helper: PrefillHelper | None = None,
    bundled_head: bool = False,
) -> AsyncIterator[LocalRing]:
    """Load the model in `folder` as a pipeline, and run it until the context exits.

    `bounds` is 0, the cuts, and the number of layers. `draft` is a proposer, or the folder of a
    draft model. `bundled_head` drafts with the head in the model's own checkpoint too.
    """
    parts = (Shard(start, stop, dtype, kv_bits) for start, stop in pairwise(bounds))
    shards = [await backend.load(folder, part, disk=disk) for part in parts]
    edges = [Mailbox[Packet]() for _ in shards]  # Edge i carries stage i's output.
    scheduler_config = replace(
        scheduler_config,
        stages=len(shards),
        rows=scheduler_config.rows if shards[0].supports_batching else 1,
    )
    send = edges[0].put if shards[1:] else None
    if disk:
        disk_tier = _DiskTier(backend, shards, disk, salt=f"{folder} {kv_bits}")
    lookup, draft_folder = (None, draft) if isinstance(draft, Path) else (draft, None)
    drafter = None
    if draft_folder or bundled_head:
        speculation = SpeculativeConfig(has_bundled_head=bundled_head)
        await backend.executor.run(shards[0].load_draft, draft_folder or folder, dtype, speculation)
        drafter = DraftModelProposer(shards[0], backend.executor)
    drafting = Drafting(lookup, drafter, dtype in (None, "float32"), policy or DraftLengthPolicy())
    engine = Engine(
        shards[0], backend.executor, scheduler_config, send, None, disk_tier, drafting, helper
    )

    async def return_to_head() -> None:
        async for packet in edges[-1]:
            engine.receive(packet)

    try:
        async with asyncio.TaskGroup() as group:
            loops = [engine.run(), return_to_head()]
            for shard, (inbox, outbox) in zip(shards[1:], pairwise(edges), strict=True):
                loops.append(run_stage(shard, backend.executor, inbox, outbox.put))
            tasks = [group.create_task(loop) for loop in loops]
            yield LocalRing(engine, shards)
            for task in tasks:
                task.cancel()
    finally:
        for shard in shards:
            await backend.executor.run(shard.close)
