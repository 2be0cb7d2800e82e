"""The methods that a node and its rank's process call on each other."""

import asyncio
from dataclasses import dataclass, field

from inference.core.failures import Failure
from inference.core.footprint import MemoryDemand
from inference.core.outputs import EngineOutput
from inference.core.request import EngineRequest
from inference.core.spec import MemoryUse, PipelineSpec, Shard
from inference.core.step import Block
from inference.engine.stats import EngineStats
from inference.prefix_cache.disk import DiskCache
from inference.scheduler.memory import Shortage
from node.cluster.methods import Method
from node.workers.tensor.channel import WorkerChannel

REPORT_SECONDS = 0.5
FINAL_OFFLOAD_SECONDS = 1.0  # How long an idle rank that is ending may write blocks to disk.


@dataclass(frozen=True)
class WorkerConfig:
    """What a rank's process must know to load its shard. Sizes are bytes."""

    spec: PipelineSpec
    rank: int
    shard: Shard
    folder: str
    budget: int
    wired: int  # How much memory macOS must not page out or compress.
    trust_remote_code: bool
    disk: tuple[str, int] | None  # The folder of the prefix cache's disk tier, and its limit.
    draft_folder: str | None = None  # Every rank holds the draft head, and runs it in step.


@dataclass(frozen=True)
class WorkerReport:
    """A rank's state, which it sends every REPORT_SECONDS."""

    memory: MemoryUse = field(default_factory=MemoryUse)
    loaded: int = 0  # Bytes of weights.
    sequences: int = 0
    jobs_done: int = 0  # By the executor. A count that stands still shows a stuck rank.
    stats: EngineStats = field(default_factory=EngineStats)


_Fetch = tuple[int, tuple[Block, ...]]  # A sequence's id, and the blocks that it will start from.
_Shrink = tuple[float, bool]  # The fraction to drop, and whether to offload it first.
_PeerRead = tuple[str, Block, int]  # A peer's id, a block, and the index of a layer cache.

# From the node to any rank. See RankWorker.
REPORTS = Method[None, WorkerReport]("reports", None, WorkerReport)
PREPARE = Method[WorkerConfig, None]("prepare", WorkerConfig, None)
JOIN = Method[tuple[int, ...], None]("join", tuple[int, ...], None)
LOAD = Method[None, None]("load", None, None)
FOLLOW = Method[None, None]("follow", None, None)
FETCH_BLOCKS = Method[_Fetch, int]("fetch_blocks", _Fetch, int)

# From the head to the Engine in rank 0.
RUN_ENGINE = Method[None, None]("run_engine", None, None)
WARM_UP = Method[None, None]("warm_up", None, None)
GENERATE = Method[EngineRequest, EngineOutput]("generate", EngineRequest, EngineOutput)
SHRINK_PREFIX_CACHE = Method[_Shrink, None]("shrink_prefix_cache", _Shrink, None)
STOP_NEWEST = Method[Failure, None]("stop_newest", Failure, None)

# From rank 0 to the head's MemoryAllocator and DiskTier.
TRY_GROW = Method[MemoryDemand, bool]("try_grow", MemoryDemand, bool)
GROW_EVICTING = Method[MemoryDemand, Shortage | None](
    "grow_evicting", MemoryDemand, Shortage | None
)
SHRINK = Method[MemoryDemand, None]("shrink", MemoryDemand, None)
LEASE_PREFIXES = Method[int, int]("lease_prefixes", int, int)
RECLAIM_PREFIXES = Method[int, None]("reclaim_prefixes", int, None)
FETCH_ON_ALL_RANKS = Method[_Fetch, int]("fetch_on_all_ranks", _Fetch, int)

# From any rank to its node's PeerDisks.
LIST_PEERS = Method[None, list[str]]("list_peers", None, list[str])
READ_FROM_PEER = Method[_PeerRead, bytes]("read_from_peer", _PeerRead, bytes)


@dataclass(frozen=True)
class RemoteAllocator:
    """The MemoryAllocator of rank 0's engine. The head node holds the leases."""

    channel: WorkerChannel

    async def try_grow(self, demand: MemoryDemand) -> bool:
        return await self.channel.call(TRY_GROW, demand)

    async def grow_evicting(self, demand: MemoryDemand) -> Shortage | None:
        return await self.channel.call(GROW_EVICTING, demand)

    async def shrink(self, demand: MemoryDemand) -> None:
        await self.channel.call(SHRINK, demand)

    async def lease_prefixes(self, size: int) -> int:
        return await self.channel.call(LEASE_PREFIXES, size)

    async def reclaim_prefixes(self, size: int) -> None:
        await self.channel.call(RECLAIM_PREFIXES, size)


@dataclass(frozen=True)
class RemoteDiskTier:
    """The DiskTier of rank 0's engine. It lists blocks itself, and fetches through the head."""

    channel: WorkerChannel
    disk: DiskCache
    salt: str

    async def names(self) -> set[str]:
        return await asyncio.to_thread(self.disk.names)

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        return await self.channel.call(FETCH_ON_ALL_RANKS, (sequence, blocks))


@dataclass(frozen=True)
class RemotePeerDisks:
    """The PeerDisks of a rank, which reaches other nodes only through its own."""

    channel: WorkerChannel

    async def peers(self) -> list[str]:
        return await self.channel.call(LIST_PEERS, None)

    async def read(self, peer: str, block: Block, cache_index: int) -> bytes:
        return await self.channel.call(READ_FROM_PEER, (peer, block, cache_index))
