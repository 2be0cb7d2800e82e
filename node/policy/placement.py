"""Which nodes hold which layers."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from inference.spec import ModelProfile, StageSpec
from node.config import format_size
from node.policy.costs import Candidate, Costs, Link, Links, Ring
from node.policy.rings import cut, quickest

__all__ = ["Candidate", "Link", "Plan", "place", "placer_of", "plan", "stage_bytes"]

WORKING_CONTEXT = 1024  # Tokens of cache that a placement leaves room for.
EVENNESS = 0.02  # The share of a token's time that may be spent on filling nodes evenly.


@dataclass(frozen=True)
class Plan:
    stages: tuple[StageSpec, ...]
    seconds: float  # Predicted, for a token of one request.
    why: str


def placer_of(model: str, nodes: Iterable[str]) -> str:
    """By rendezvous hash: nodes agree without talking, and a change moves few models."""
    return max(nodes, key=lambda node: hashlib.sha256(f"{model} {node}".encode()).digest())


def stage_bytes(profile: ModelProfile, start: int, stop: int) -> int:
    return profile.weight_bytes(start, stop) + profile.cache_bytes(start, stop, WORKING_CONTEXT)


def place(
    profile: ModelProfile, candidates: Sequence[Candidate], min_nodes: int = 1
) -> tuple[StageSpec, ...] | None:
    found = plan(profile, candidates, min_nodes)
    return found.stages if found else None


def plan(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    min_nodes: int = 1,
    links: Links | None = None,
    context: int = WORKING_CONTEXT,
) -> Plan | None:
    """The quickest placement, on GPUs alone if they suffice. None if the model does not fit.

    Its cuts leave each stage room to grow to `context` tokens, as far as its nodes allow.
    """
    ranked = sorted((c for c in candidates if c.room > 0), key=lambda c: (-c.room, c.id))
    gpus = [c for c in ranked if c.has_gpu]
    pools = [
        Costs(profile, pool, links or {})
        for pool in ([gpus, ranked] if gpus != ranked else [ranked])
        if pool and sum(c.room for c in pool) >= stage_bytes(profile, 0, len(profile.layers))
    ]
    # Splitting further than is needed is a wish, so it gives way to what can be done.
    for fewest in range(min(min_nodes, len(ranked), len(profile.cuts) + 1), 0, -1):
        for costs in pools:
            if ring := quickest(costs, costs.needs(WORKING_CONTEXT), fewest):
                return _plan_on(profile, costs, ring, context)
    return None


def _plan_on(profile: ModelProfile, costs: Costs, ring: Ring, context: int) -> Plan:
    nodes = [costs.nodes[index] for index in ring]
    bounds = None
    while not bounds:
        needs = costs.needs(max(context, WORKING_CONTEXT))
        fills = [(needs / node.room).clip(max=1) for node in nodes]
        tables = [costs.stages_on(node, needs) for node in nodes]
        bounds = cut([t * (1 + EVENNESS * fill) for t, fill in zip(tables, fills, strict=True)])
        context //= 2
    stages = tuple(
        StageSpec(node.id, start, stop, stage_bytes(profile, start, stop))
        for node, (start, stop) in zip(nodes, pairwise(costs.bounds[bounds].tolist()), strict=True)
    )
    computing = sum(
        profile.weight_bytes(stage.start, stage.stop) * node.pace
        for node, stage in zip(nodes, stages, strict=True)
    )
    hopping = costs.round_trip(ring)
    why = f"{_reason(profile, costs.nodes, nodes)}: about {_ms(computing + hopping)} a token"
    why += f", {_ms(hopping)} of it between nodes." if hopping else "."
    return Plan(stages, computing + hopping, why)


def _reason(profile: ModelProfile, pool: Sequence[Candidate], ring: Sequence[Candidate]) -> str:
    size = stage_bytes(profile, 0, len(profile.layers))
    names = " → ".join(node.name or node.id for node in ring)
    able = sum(node.room >= size for node in pool)
    best = "the quickest"
    if any(node.held for node in ring):
        best += ", counting layers that need no loading,"
    if len(ring) == 1:
        which = f"{best} of {able} nodes" if able > 1 else "the only node"
        return f"Whole on {names}, {which} with room for its {format_size(size)}"
    cause = "as asked" if able else f"since no one node has room for its {format_size(size)}"
    return f"Split {cause}; {names} is {best} of the rings that {len(pool)} nodes can form"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
