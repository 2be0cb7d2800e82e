"""How much of a stage's lease holds experts, when the rest of them stay on disk."""

from inference.core.footprint import Footprint, MemoryDemand
from inference.scheduler.batching import demand_of_prompt

# The pool always leaves room for this, so that a short request does not resize it.
USUAL_DEMAND = demand_of_prompt(1024, chunk=128)
# The share of a node's spare memory that the pool takes. The prefix cache may have the rest.
POOL_SHARE = 0.9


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
