"""The best pipeline for a model in a given amount of memory: which nodes hold which layers."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

from inference.core.footprint import MemoryDemand, ModelProfile
from inference.core.spec import PipelineSpec, StageSpec
from node.base.config import format_size
from node.memory.eviction import BytesByNode
from node.memory.expert_pools import USUAL_DEMAND, lease_with_pool, pool_size
from node.placement.policy.rings import (
    FIRST_LEASE_TOKENS,
    Candidate,
    Costs,
    Floats,
    Link,
    Links,
    Ring,
    best_cuts,
    fastest_ring,
)

TYPICAL_CONTEXT = 4096  # The context length at which the time per token is predicted.
EFFICIENT_CHUNK = 512  # Prompt tokens in a step that keeps a GPU busy.
# A move must cut the time per token to this fraction, so that noise never moves a model back.
CLEARLY_FASTER = 0.7
EVENNESS = 0.02  # The share of a token's time that may be spent on filling nodes evenly.


@dataclass(frozen=True)
class Plan:
    """The stages of a placement, in ring order with the head first."""

    stages: tuple[StageSpec, ...]
    seconds: float  # The predicted time per output token of a single request.
    why: str  # The reason for this choice, as shown to the user.
    # If it offloads: the share of the experts that are in memory while contexts are short.
    resident_share: float | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class PlacementSearch:
    """A snapshot of the nodes' speeds and links, on which plans can be tried.

    Each method uses only the nodes that its `available` names, each with that many bytes.
    """

    candidates: list[Candidate]
    links: dict[tuple[str, str], Link]

    def plan(
        self,
        profile: ModelProfile,
        available: BytesByNode,
        min_nodes: int,
        context: int,
        prompt: int = 0,
    ) -> Plan | None:
        return plan(
            profile, self.candidates_with(available), min_nodes, self.links, context, prompt
        )

    def longest_prompt(
        self, profile: ModelProfile, available: BytesByNode, most: int
    ) -> int | None:
        return longest_prompt(profile, self.candidates_with(available), most)

    def step_seconds(self, spec: PipelineSpec) -> float:
        """A running pipeline's time per token, fit only to compare the replicas of one model.

        Unlike `spec.seconds`, it uses the same measurements for all of them.
        """
        nodes = [
            next((c for c in self.candidates if c.id == n), Candidate(n, 0)) for n in spec.nodes
        ]
        reads = [
            f.weights * c.seconds_per_byte for f, c in zip(spec.footprints, nodes, strict=True)
        ]
        ring = pairwise([*spec.nodes, spec.head]) if len(nodes) > 1 else ()
        network = sum(self.links.get(hop, Link()).seconds for hop in ring)
        return (max(reads) if spec.group else sum(reads)) + network

    def with_disk_speeds(self, speeds: Mapping[str, float]) -> "PlacementSearch":
        candidates = [replace(c, disk_speed=speeds.get(c.id)) for c in self.candidates]
        return replace(self, candidates=candidates)

    def candidates_with(self, available: BytesByNode) -> list[Candidate]:
        return [replace(c, available=available[c.id]) for c in self.candidates if c.id in available]


def placer_of(model: str, nodes: Iterable[str]) -> str:
    """The node that places `model`, by rendezvous hashing.

    Nodes agree on it without talking, and a change of members moves few models.
    """
    return max(nodes, key=lambda node: hashlib.sha256(f"{model} {node}".encode()).digest())


def stage_bytes(profile: ModelProfile, start: int, stop: int) -> int:
    """A stage's first lease: the weights of layers `start` to `stop`, and a short KV cache."""
    return profile.weight_bytes(start, stop) + profile.cache_bytes(start, stop, FIRST_LEASE_TOKENS)


def place(
    profile: ModelProfile, candidates: Sequence[Candidate], min_nodes: int = 1
) -> tuple[StageSpec, ...] | None:
    """The stages of the best plan over unmeasured links, or None if the model does not fit."""
    found = plan(profile, candidates, min_nodes)
    return found.stages if found else None


def plan(
    profile: ModelProfile,
    candidates: Sequence[Candidate],
    min_nodes: int = 1,
    links: Links | None = None,
    context: int = 0,
    prompt: int = 0,
) -> Plan | None:
    """The fastest placement that holds a prompt of `prompt` tokens, on GPUs alone if they suffice.

    Its cuts leave room for `context` tokens, or for the most that any cuts of its ring allow. None
    if nothing fits. A model that offloads is cut for speed instead, and moves for a longer prompt.
    """
    context = max(typical_context(context) if profile.offloads else context, prompt)
    ranked = _largest_first(candidates)
    gpus = [c for c in ranked if c.has_gpu]
    pools = [
        Costs(profile, pool, links or {}, typical_context(context))
        for pool in ([gpus, ranked] if gpus != ranked else [ranked])
        if pool and sum(c.available for c in pool) >= stage_bytes(profile, 0, len(profile.layers))
    ]
    # `min_nodes` is only a preference: if no ring that large fits, try smaller ones.
    for fewest in range(min(min_nodes, len(ranked), len(profile.cuts) + 1), 0, -1):
        for costs in pools:
            if ring := fastest_ring(costs, costs.memory_needed(prompt), fewest):
                return _plan_on(profile, costs, ring, context, prompt)
    return None


def typical_context(context: int) -> int:
    return min(context, TYPICAL_CONTEXT)


def longest_prompt(profile: ModelProfile, candidates: Sequence[Candidate], most: int) -> int | None:
    """The longest prompt that any placement holds, up to `most`. None if the weights do not fit."""
    if not (ranked := _largest_first(candidates)):
        return None
    costs, room = Costs(profile, ranked, {}), sum(c.available for c in ranked)

    def fits(tokens: int) -> bool:
        caches = profile.cache_bytes(0, len(profile.layers), tokens)
        is_possible = costs.weights[0, -1] + caches <= room
        return bool(is_possible and fastest_ring(costs, costs.memory_needed(tokens), 1))

    return _largest_true(fits, most) if fits(0) else None


def _largest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted((c for c in candidates if c.available > 0), key=lambda c: (-c.available, c.id))


def _largest_true(holds: Callable[[int], object], most: int) -> int:
    """The largest number from 0 to `most` for which `holds` is true, by bisection."""
    return most if holds(most) else bisect_left(range(1, most), True, key=lambda n: not holds(n))


def _plan_on(profile: ModelProfile, costs: Costs, ring: Ring, context: int, prompt: int) -> Plan:
    """Cut the model over `ring`, leaving room for as much of `context` as possible."""
    nodes = [costs.nodes[index] for index in ring]

    def cuts(needs: Floats) -> list[int] | None:
        fills = [(needs / node.available).clip(max=1) for node in nodes]
        tables = [costs.stage_seconds(node, needs) for node in nodes]
        return best_cuts([t * (1 + EVENNESS * fill) for t, fill in zip(tables, fills, strict=True)])

    bounds = cuts(costs.memory_needed(context, EFFICIENT_CHUNK))
    if not bounds:
        longest = _largest_true(lambda tokens: cuts(costs.memory_needed(tokens)), context)
        bounds = cuts(costs.memory_needed(longest))
    assert bounds
    stages = tuple(
        StageSpec(node.id, start, stop, _first_lease(profile, start, stop, node.available))
        for node, (start, stop) in zip(nodes, pairwise(costs.bounds[bounds].tolist()), strict=True)
    )
    compute_seconds = sum(
        profile.read_bytes(stage.start, stage.stop, typical_context(context))
        * node.seconds_per_byte
        for node, stage in zip(nodes, stages, strict=True)
    )
    network_seconds = costs.round_trip(ring)
    seconds, share = compute_seconds + network_seconds, None
    if profile.offloads:
        seconds += sum(map(partial(disk_seconds, profile), stages, nodes))
        share = _resident_share(profile, stages)
    reason = _explain(costs, nodes, prompt) if share is None else _explain_offloading(nodes, share)
    why = f"{reason}: about {_ms(seconds)} a token"
    why += f", {_ms(network_seconds)} of it between nodes." if network_seconds else "."
    return Plan(stages, seconds, why, resident_share=share)


def _first_lease(profile: ModelProfile, start: int, stop: int, available: int) -> int:
    least = stage_bytes(profile, start, stop)
    if not profile.offloaded_bytes(start, stop):
        return least
    return max(least, lease_with_pool(profile.footprint(start, stop), available))


def disk_seconds(
    profile: ModelProfile, stage: StageSpec, node: Candidate, demand: MemoryDemand = USUAL_DEMAND
) -> float:
    """The seconds that a token waits for the experts which a stage has left on disk."""
    if not (footprint := profile.footprint(stage.start, stage.stop)).experts:
        return 0
    routed = sum(layer.experts.per_token for layer in profile.layers[stage.start : stage.stop])
    share = pool_size(footprint, stage.lease, demand) / footprint.experts
    return float(node.disk_seconds(routed, share))


def _resident_share(profile: ModelProfile, stages: Sequence[StageSpec]) -> float:
    pools = sum(pool_size(profile.footprint(s.start, s.stop), s.lease) for s in stages)
    return pools / profile.offloaded_bytes(0, len(profile.layers))


def _explain_offloading(ring: Sequence[Candidate], resident_share: float) -> str:
    def described(node: Candidate) -> str:
        speed = f" (disk {node.disk_speed / 1e9:.1f} GB/s)" if node.disk_speed else ""
        return f"{node.name or node.id}{speed}"

    names = " → ".join(map(described, ring))
    return f"Offloaded on {names}, with {resident_share:.0%} of its experts in memory"


def _explain(costs: Costs, ring: Sequence[Candidate], prompt: int) -> str:
    """The start of `Plan.why`: why the model is whole or split, and why on these nodes."""
    pool, size = costs.nodes, costs.memory_needed()[0, -1]
    what = f"its {format_size(size)}"
    if any(size <= node.available < costs.memory_needed(prompt)[0, -1] for node in pool):
        size, what = costs.memory_needed(prompt)[0, -1], f"{what} and a prompt of {prompt:,} tokens"
    names = " → ".join(node.name or node.id for node in ring)
    nodes_that_fit = sum(node.available >= size for node in pool)
    best = "the quickest"
    if any(node.held for node in ring):
        best += ", counting layers that need no loading,"
    if len(ring) == 1:
        which = f"{best} of {nodes_that_fit} nodes" if nodes_that_fit > 1 else "the only node"
        return f"Whole on {names}, {which} with room for {what}"
    cause = "as asked" if nodes_that_fit else f"since no one node has room for {what}"
    return f"Split {cause}; {names} is {best} of the rings that {len(pool)} nodes can form"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
