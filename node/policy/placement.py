"""Which nodes hold which layers."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from inference.spec import ModelProfile, StageSpec

WORKING_CONTEXT = 1024  # Tokens of cache that a placement leaves room for.


@dataclass(frozen=True)
class Candidate:
    id: str
    room: int  # Bytes.
    has_gpu: bool = False


def placer_of(model: str, nodes: Iterable[str]) -> str:
    """By rendezvous hash: nodes agree without talking, and a change moves few models."""
    return max(nodes, key=lambda node: hashlib.sha256(f"{model} {node}".encode()).digest())


def stage_bytes(profile: ModelProfile, start: int, stop: int) -> int:
    return profile.weight_bytes(start, stop) + profile.cache_bytes(start, stop, WORKING_CONTEXT)


def place(
    profile: ModelProfile, candidates: Sequence[Candidate], min_nodes: int = 1
) -> tuple[StageSpec, ...] | None:
    """The fewest nodes that hold the model, filled evenly; GPUs alone if they suffice."""
    ranked = sorted((c for c in candidates if c.room > 0), key=lambda c: (-c.room, c.id))
    most = min(len(ranked), len(profile.cuts) + 1)
    # Splitting further than is needed is a wish, so it gives way to what can be done.
    for fewest in range(min(min_nodes, most), 0, -1):
        for nodes in ([c for c in ranked if c.has_gpu], ranked):
            if stages := _on_first_nodes(profile, nodes, fewest):
                return stages
    return None


def _on_first_nodes(
    profile: ModelProfile, nodes: Sequence[Candidate], fewest: int
) -> tuple[StageSpec, ...] | None:
    count = len(profile.layers)
    need = cache(lambda start, stop: stage_bytes(profile, start, stop))
    # For each layer reached: the fullest node's share of its room, and the stages so far.
    best: dict[int, tuple[float, tuple[StageSpec, ...]]] = {0: (0.0, ())}
    for used, node in enumerate(nodes, 1):
        reached: dict[int, tuple[float, tuple[StageSpec, ...]]] = {}
        for start, (fullest, stages) in best.items():
            for stop in (cut for cut in (*profile.cuts, count) if cut > start):
                if (size := need(start, stop)) > node.room:
                    break
                share = max(fullest, size / node.room)
                if share < reached.get(stop, (math.inf,))[0]:
                    reached[stop] = share, (*stages, StageSpec(node.id, start, stop, size))
        if count in reached and used >= fewest:
            return reached[count][1]
        best = reached
    return None
