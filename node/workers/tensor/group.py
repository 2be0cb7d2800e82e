"""A tensor-parallel group as its head forms and drives it, and the peer methods that this takes."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind
from inference.core.outputs import EngineOutput
from inference.core.request import EncoderMemory, EngineRequest
from inference.core.spec import PipelineSpec
from inference.engine.stats import EngineStats
from inference.prefix_cache.manager import DiskTier
from inference.scheduler.memory import MemoryAllocator
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.workers.tensor import protocol
from node.workers.tensor.process import RankProcess


@dataclass(frozen=True)
class Join:
    """Has a node's rank connect to the rest of its group, and load."""

    pipeline: str
    ports: tuple[int, ...]  # By rank.


@dataclass(frozen=True)
class Follow:
    """Names a rank that repeats the shard calls which `head` broadcasts."""

    pipeline: str
    head: str
    rank: int


# From the head to each node of the group.
FREE_PORT = Method[str, int]("free_port", str, int)
JOIN = Method[Join, None]("join", Join, None)
FOLLOW = Method[Follow, None]("follow", Follow, None)  # Never returns: raises what ended the rank.
# From each other node to the head.
BROADCAST = Method[Follow, bytes]("broadcast", Follow, bytes)


def serve_ranks(rpc: Rpc, rank_of: Callable[[str], RankProcess]) -> None:
    """Serve the methods above. `rank_of` finds this node's rank by its pipeline's id."""

    async def follow(request: Follow) -> None:
        async with aclosing(rpc.stream(request.head, BROADCAST, request)) as broadcast:
            await rank_of(request.pipeline).follow(broadcast)

    rpc.serve(FREE_PORT, lambda pipeline: rank_of(pipeline).free_port())
    rpc.serve(JOIN, lambda request: rank_of(request.pipeline).join(request.ports))
    rpc.serve(FOLLOW, follow)
    rpc.serve_stream(BROADCAST, lambda request: rank_of(request.pipeline).broadcast(request.rank))


class GroupEngine:
    """The head's handle on the Engine in rank 0's process, with the same methods."""

    def __init__(self, spec: PipelineSpec, rank_zero: RankProcess, rpc: Rpc) -> None:
        self._spec, self._rank_zero, self._rpc = spec, rank_zero, rpc
        self._channel = rank_zero.channel

    async def run(self) -> None:
        """Run the engine and have the other ranks follow it, until any of them fails."""
        spec = self._spec
        followers = (
            self._rpc.call(node, FOLLOW, Follow(spec.id, spec.head, rank))
            for rank, node in enumerate(spec.nodes[1:], start=1)
        )
        await race(self._channel.call(protocol.RUN_ENGINE, None), *followers)

    def generate(
        self, request: EngineRequest, encoder_memory: EncoderMemory | None = None
    ) -> AsyncGenerator[EngineOutput]:
        if request.media:  # Ranks hold only the language model of a vision model.
            message = "In tensor mode a model takes no images, video or audio. Use --mode pipeline."
            raise Failure(FailureKind.IMAGES_NEED_PIPELINE, message, "messages")
        return self._channel.stream(protocol.GENERATE, request)

    async def warm_up(self) -> None:
        await self._channel.call(protocol.WARM_UP, None)

    async def shrink_prefix_cache(self, fraction: float, *, offload: bool = True) -> None:
        await self._channel.call(protocol.SHRINK_PREFIX_CACHE, (fraction, offload))

    def stats(self) -> EngineStats:
        return self._rank_zero.report.stats

    def stop_newest(self, failure: Failure) -> None:
        self._channel.notify(protocol.STOP_NEWEST, failure)

    def fail(self, failure: Failure) -> None:
        self._channel.close(failure)


async def form_group(
    spec: PipelineSpec,
    rank_zero: RankProcess,
    rpc: Rpc,
    allocator: MemoryAllocator,
    disk_tier: DiskTier | None,
) -> GroupEngine:
    """Connect and load all ranks, and let the engine in rank 0 use `allocator` and `disk_tier`."""
    channel = rank_zero.channel
    channel.serve(protocol.TRY_GROW, allocator.try_grow)
    channel.serve(protocol.GROW_EVICTING, allocator.grow_evicting)
    channel.serve(protocol.SHRINK, allocator.shrink)
    channel.serve(protocol.LEASE_PREFIXES, allocator.lease_prefixes)
    channel.serve(protocol.RECLAIM_PREFIXES, allocator.reclaim_prefixes)
    if disk_tier:
        channel.serve(protocol.FETCH_ON_ALL_RANKS, lambda request: disk_tier.fetch(*request))
    ports = await together(*(rpc.call(node, FREE_PORT, spec.id) for node in spec.nodes))
    await together(*(rpc.call(node, JOIN, Join(spec.id, tuple(ports))) for node in spec.nodes))
    return GroupEngine(spec, rank_zero, rpc)
