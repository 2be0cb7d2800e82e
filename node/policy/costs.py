"""The time that a token takes: each stage reads its weights once, and each hop is crossed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from inference.spec import ModelProfile

Floats = NDArray[np.float64]
Ring = tuple[int, ...]  # Indices of candidates, the head first.

UNMEASURED_GPU, UNMEASURED_CPU = 1e11, 5e9  # Bytes a second.
HIDDEN_STATE_BYTES = 16384  # One token's, at a 70B model's width.
HANDOVER_SECONDS = 3e-4  # Leaving one device and starting the next, whatever the link.
HELD_SHARE = 0.8  # What layers that need no loading count for, when plans are compared.


@dataclass(frozen=True)
class Candidate:
    id: str
    room: int  # Bytes.
    has_gpu: bool = False
    speed: float | None = None  # Bytes of weights that it works through in a second.
    held: range = range(0)  # Layers of this model that it has already.
    name: str = ""

    @property
    def pace(self) -> float:
        """Seconds for a byte."""
        return 1 / (self.speed or (UNMEASURED_GPU if self.has_gpu else UNMEASURED_CPU))


@dataclass(frozen=True)
class Link:
    latency: float = 1e-3  # Seconds, one way.
    bandwidth: float = 1e8  # Bytes a second.

    @property
    def seconds(self) -> float:
        return HANDOVER_SECONDS + self.latency + HIDDEN_STATE_BYTES / self.bandwidth


Links = Mapping[tuple[str, str], Link]  # By sender and receiver.


class Costs:
    """Tables for one model. A stage is a pair of indices into `bounds`, the legal cuts and ends."""

    def __init__(self, profile: ModelProfile, nodes: Sequence[Candidate], links: Links) -> None:
        self.nodes, self._profile = nodes, profile
        self.bounds = np.array([0, *profile.cuts, len(profile.layers)])
        self.weights = self._weights()
        unmeasured = Link()
        self.hops = np.array(
            [[links.get((a.id, b.id), unmeasured).seconds for b in nodes] for a in nodes]
        )
        np.fill_diagonal(self.hops, 0)

    def needs(self, context: int) -> Floats:
        """Each stage's bytes; infinite where it would be empty."""
        caches = [self._profile.cache_bytes(a, b, context) for a, b in pairwise(self.bounds)]
        is_stage = self.bounds[:, None] < self.bounds
        return np.where(is_stage, self.weights + _spans(np.cumsum([0, *caches])), np.inf)

    def stages_on(self, node: Candidate, needs: Floats) -> Floats:
        """What each stage would count for on `node`; infinite where it does not fit."""
        weights = self.weights
        if node.held:
            sizes = np.cumsum([0, *(layer.weights for layer in self._profile.layers)])
            held = sizes[self.bounds.clip(node.held.start, node.held.stop)]
            weights = weights - (1 - HELD_SHARE) * _spans(held)
        return np.where(needs <= node.room, weights * node.pace, np.inf)

    def round_trip(self, ring: Ring) -> float:
        return float(self.hops[ring, (*ring[1:], ring[0])].sum())

    def _weights(self) -> Floats:
        profile, bounds = self._profile, self.bounds
        weights = _spans(np.cumsum([0, *(layer.weights for layer in profile.layers)])[bounds])
        for shared in profile.shared:
            weights += shared.size * (_spans(np.searchsorted(sorted(shared.layers), bounds)) > 0)
        weights[0] = [profile.weight_bytes(0, stop) for stop in bounds]
        return weights


def _spans(totals: NDArray[np.int64]) -> Floats:
    """From running totals, the sum between any two points."""
    return (totals - totals[:, None]).astype(np.float64)
