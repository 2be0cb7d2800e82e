"""How much of a stage's lease holds experts, when the rest of them stay on disk."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from inference.core.concurrency import together
from inference.core.footprint import Footprint, MemoryDemand
from inference.core.spec import PipelineSpec
from inference.scheduler.batching import demand_of_prompt
from node.cluster.methods import Method
from node.cluster.rpc import Rpc

# The pool always leaves room for this, so that a short request does not resize it.
USUAL_DEMAND = demand_of_prompt(1024, chunk=128)
# The share of a node's spare memory that the pool takes. The prefix cache may have the rest.
POOL_SHARE = 0.9


@dataclass(frozen=True)
class ResizeExperts:
    """Tells a stage how many bytes of its lease its pool of experts may take."""

    pipeline: str
    size: Annotated[int, Field(ge=0)]


# From a head to any stage. Replies once the pool has that size.
RESIZE_EXPERTS = Method[ResizeExperts, None]("resize_experts", ResizeExperts, None)


def lease_with_pool(footprint: Footprint, available: int) -> int:
    """The lease of a stage that offloads, on a node with `available` bytes."""
    needed = footprint.size(USUAL_DEMAND)
    return min(
        available, needed + int(max(0, available - needed) * POOL_SHARE), needed + footprint.experts
    )


def pool_size(footprint: Footprint, lease: int, demand: MemoryDemand = USUAL_DEMAND) -> int:
    """The bytes of `lease` that `demand` leaves for experts."""
    needed = max(footprint.size(demand), footprint.size(USUAL_DEMAND))
    return min(footprint.experts, max(0, lease - needed))


class ExpertPools:
    """On the head: keeps each stage's pool at what the running sequences leave of its lease."""

    def __init__(self, spec: PipelineSpec, rpc: Rpc) -> None:
        self._spec, self._rpc = spec, rpc
        self._sizes = self._sizes_at(USUAL_DEMAND)

    async def give_way(self, demand: MemoryDemand) -> None:
        """Grows no pool, since finished sequences may still hold what `demand` leaves out."""
        sizes = self._sizes_at(demand)
        await self._set({node: min(size, self._sizes[node]) for node, size in sizes.items()})

    async def fit(self, demand: MemoryDemand) -> None:
        """Gives the pools all that `demand` leaves. The stages must hold no more than that."""
        await self._set(self._sizes_at(demand))

    async def _set(self, sizes: dict[str, int]) -> None:
        before, self._sizes = self._sizes, sizes
        if changed := [node for node, size in self._sizes.items() if size != before[node]]:
            await together(*map(self._resize, changed))

    async def _resize(self, node: str) -> None:
        await self._rpc.call(node, RESIZE_EXPERTS, ResizeExperts(self._spec.id, self._sizes[node]))

    def _sizes_at(self, demand: MemoryDemand) -> dict[str, int]:
        stages = zip(self._spec.stages, self._spec.footprints, strict=True)
        return {s.node: pool_size(f, s.lease, demand) for s, f in stages if f.experts}
