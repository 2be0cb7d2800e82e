"""The search for the fastest ring: which nodes, in which order, cut at which layers.

In the cost model, a token's time is that of each stage reading its active weights and its KV cache
once, plus that of crossing each hop once. A stage that offloads also waits for its disk.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inference.core.footprint import SMALLEST_CHUNK, Footprint, LayerSize, ModelProfile
from inference.scheduler.batching import demand_of_prompt
from node.memory.expert_pools import POOL_SHARE, USUAL_DEMAND

Floats = NDArray[np.float64]
Ring = tuple[int, ...]  # Indices of candidates, the head first.

FIRST_LEASE_TOKENS = 1024  # The KV cache that a stage leases with its weights, and keeps.
UNMEASURED_GPU, UNMEASURED_CPU = 1e11, 5e9  # Assumed speeds, in bytes a second.
UNMEASURED_DISK = 3e9  # Likewise.
HIDDEN_STATE_BYTES = 16384  # One token's hidden state, at a 70B model's width.
HANDOVER_SECONDS = 3e-4  # Leaving one device and starting the next, whatever the link.
HELD_LAYER_COST = 0.8  # Scales the cost of layers already loaded, so plans tend to keep them.

MAX_EXHAUSTIVE_NODES = 6  # With more nodes than this, a beam search replaces trying every ring.
BEAM_WIDTH = 64  # Partial rings kept at each step of the beam search.
MAX_FINALIST_STAGES = 300  # Bounds the work of costing the beam's best rings exactly.
LOCAL_SEARCH_CELLS = 2_500_000  # Bounds the local search that follows, in table cells.


@dataclass(frozen=True)
class Candidate:
    """A node that could hold a stage."""

    id: str
    available: int  # Bytes available to the model.
    has_gpu: bool = False
    speed: float | None = None  # Bytes of weights that it works through in a second.
    held: range = range(0)  # Layers of this model that it has already.
    name: str = ""
    disk_speed: float | None = (
        None  # Bytes a second, from the disk that has or would get the model.
    )

    @property
    def seconds_per_byte(self) -> float:
        """The seconds that the node takes to read one byte of weights."""
        return 1 / (self.speed or (UNMEASURED_GPU if self.has_gpu else UNMEASURED_CPU))

    def disk_seconds(self, routed: Any, resident_share: Any) -> Any:
        """The wait for a token that is routed to `routed` bytes of experts. It takes arrays too.

        Trained routers return to recent experts, so misses fall faster than the share rises. With
        this curve, the quickest cuts leave more on the faster disk, but not everything.
        """
        return routed * (1 - resident_share) ** 2 / (self.disk_speed or UNMEASURED_DISK)


@dataclass(frozen=True)
class Link:
    """The network from one node to another. The defaults stand for an unmeasured link."""

    latency: float = 1e-3  # Seconds, one way.
    bandwidth: float = 1e8  # Bytes a second.

    @property
    def seconds(self) -> float:
        """The time to pass one token's hidden state to the next stage."""
        return HANDOVER_SECONDS + self.latency + HIDDEN_STATE_BYTES / self.bandwidth


Links = Mapping[tuple[str, str], Link]  # By sender and receiver.


class Costs:
    """The memory and time of every possible stage of one model.

    `bounds` holds the layers at which a stage may start or stop: 0, the legal cuts, and the end.
    Each table is `[bounds, bounds]`, and its cell `[i, j]` is the stage from `bounds[i]` to
    `bounds[j]`.
    """

    def __init__(
        self, profile: ModelProfile, nodes: Sequence[Candidate], links: Links, cached: int = 0
    ) -> None:
        """Tabulate times for a token that attends to `cached` others."""
        self.nodes, self._profile = nodes, profile
        self.bounds = np.array([0, *profile.cuts, len(profile.layers)])
        self.offloads, all_weights = profile.offloads, self._all_weights()
        self._offloaded = self._summed(lambda layer: layer.experts.loaded * profile.offloads)
        # Bytes that each stage holds.
        self.weights = all_weights - self._offloaded + profile.read_buffer * (self._offloaded > 0)
        self._layer_reads = [e.weights - e.inactive + e.cache_bytes(cached) for e in profile.layers]
        # Weights outside the layers, such as the output head, are read for each token too.
        outside = all_weights - self._summed(lambda layer: layer.weights)
        outside[0] -= profile.head_inactive
        # Bytes that each stage reads for one token.
        self.reads = outside + _spans(np.cumsum([0, *self._layer_reads])[self.bounds])
        unmeasured = Link()
        # Seconds from one node to another: `[nodes, nodes]`.
        self.hops = np.array(
            [[links.get((a.id, b.id), unmeasured).seconds for b in nodes] for a in nodes]
        )
        np.fill_diagonal(self.hops, 0)

    def memory_needed(self, prompt: int = 0, chunk: int = SMALLEST_CHUNK) -> Floats:
        """Each stage's bytes, for its first lease and for a prompt; infinite for an empty stage."""
        needs = self.weights + self._summed(lambda layer: layer.cache_bytes(FIRST_LEASE_TOKENS))
        if prompt:
            needs = np.maximum(needs, self._footprints.size(demand_of_prompt(prompt, chunk), np))
        return np.where(self.bounds[:, None] < self.bounds, needs, np.inf)

    def stage_seconds(self, node: Candidate, needs: Floats) -> Floats:
        """Each stage's time per token on `node`; infinite where `needs` does not fit there."""
        reads = self.reads
        if node.held:
            sizes = np.cumsum([0, *self._layer_reads])
            held = sizes[self.bounds.clip(node.held.start, node.held.stop)]
            reads = reads - (1 - HELD_LAYER_COST) * _spans(held)
        seconds = reads * node.seconds_per_byte
        if self.offloads:
            pools = (node.available - self._footprints.size(USUAL_DEMAND, np)) * POOL_SHARE
            shares = (pools / self._offloaded.clip(1)).clip(0, 1)
            seconds += node.disk_seconds(self._summed(lambda s: s.experts.per_token), shares)
        return np.where(needs <= node.available, seconds, np.inf)

    def round_trip(self, ring: Ring) -> float:
        """The seconds that a token spends on the hops of `ring`, back to the head."""
        return float(self.hops[ring, (*ring[1:], ring[0])].sum())

    @cached_property
    def _footprints(self) -> Footprint:
        """The footprints of all stages as one, whose fields are tables."""
        profile = self._profile
        tables: dict[str, Any] = {
            "weights": self.weights,
            "per_token": self._summed(lambda s: s.cache_per_token - s.window_per_token),
            "per_window_token": self._summed(lambda s: s.window_per_token),
            "per_sequence": self._summed(lambda s: s.cache_per_sequence),
            "layers": _spans(self.bounds),
            "vocabulary": profile.vocabulary * (self.bounds[:, None] == 0),
        }
        window = max(layer.window for layer in profile.layers)
        return Footprint(window=window, scratch=profile.scratch, **tables)

    def _summed(self, size: Callable[[LayerSize], int]) -> Floats:
        """The sum of `size` over each stage's layers."""
        return _spans(np.cumsum([0, *map(size, self._profile.layers)])[self.bounds])

    def _all_weights(self) -> Floats:
        profile, bounds = self._profile, self.bounds
        weights = self._summed(lambda layer: layer.weights)
        for shared in profile.shared:
            weights += shared.size * (_spans(np.searchsorted(sorted(shared.layers), bounds)) > 0)
        weights[0] = [profile.all_weight_bytes(0, stop) for stop in bounds]
        return weights


def _spans(totals: NDArray[np.int64]) -> Floats:
    """From running totals `[n]`, the sums `[n, n]` between any two points."""
    return (totals - totals[:, None]).astype(np.float64)


def best_cuts(stages: Sequence[Floats]) -> list[int] | None:
    """The cheapest cuts by dynamic programming, as indices into `bounds`. None if none fit.

    `stages` has each node's `[bounds, bounds]` table of costs, in ring order.
    """
    reached, starts = stages[0][0], []
    for table in stages[1:]:
        totals = reached[:, None] + table
        starts.append(totals.argmin(axis=0))
        reached = totals.min(axis=0)
    if reached[-1] == np.inf:
        return None
    bounds = [len(reached) - 1]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return [0, *reversed(bounds)]


def fastest_ring(costs: Costs, needs: Floats, fewest: int) -> Ring | None:
    """The fastest ring of at least `fewest` nodes in which each stage's `needs` fit, or None.

    A single node wins if one is allowed and holds the model without offloading. Otherwise a small
    cluster is searched exhaustively, and a large one by beam search and then local search.
    """
    tables = [costs.stage_seconds(node, needs) for node in costs.nodes]
    # By ring prefix: the least seconds in which its nodes cover the layers up to each bound.
    reached: dict[Ring, Floats] = {(index,): table[0] for index, table in enumerate(tables)}

    def rank(ring: Ring) -> tuple[float, Ring]:
        for count in range(2, len(ring) + 1):
            if ring[:count] not in reached:
                before = reached[ring[: count - 1]]
                reached[ring[:count]] = (before[:, None] + tables[ring[count - 1]]).min(axis=0)
        # Rounded, so that equal rings are told apart by their nodes and not by float error.
        return float(f"{reached[ring][-1] + costs.round_trip(ring):.9g}"), ring

    def best_of(rings: Iterable[Ring]) -> tuple[float, Ring]:
        return min((rank(ring) for ring in rings if len(ring) >= fewest), default=(np.inf, ()))

    count = len(tables)
    best = best_of([] if costs.offloads else list(reached))
    if best[0] == np.inf and count <= MAX_EXHAUSTIVE_NODES:
        best = best_of(r for size in range(count) for r in permutations(range(count), size + 1))
    elif best[0] == np.inf:
        best = best_of(
            [*_finalists(_beam_search(costs, np.array(tables), fewest)), *_baseline_rings(costs)]
        )
        max_costed = len(reached) + LOCAL_SEARCH_CELLS // max(needs.size, 5000)
        while best[0] < np.inf:
            nearby = takewhile(lambda _: len(reached) < max_costed, _neighbours(best[1], count))
            if (better := best_of(nearby)) >= best:
                break
            best = better
    return best[1] if best[0] < np.inf else None


def _neighbours(ring: Ring, count: int) -> Iterator[Ring]:
    """The rings one change away: rotated, or with a node dropped, moved, replaced or added.

    Changes near the end come first, since the cost of the unchanged prefix is cached.
    """
    for at in reversed(range(len(ring))):
        others = ring[:at] + ring[at + 1 :]
        yield others
        yield ring[at:] + ring[:at]
        for node in (ring[at], *(node for node in range(count) if node not in ring)):
            yield from ((*others[:to], node, *others[to:]) for to in range(len(ring)))
            if node not in ring:
                yield (*ring[: at + 1], node, *ring[at + 1 :])


def _baseline_rings(costs: Costs) -> Iterator[Ring]:
    """Rings that the beam may miss: the largest nodes, and those with layers loaded, in order."""
    nodes = costs.nodes
    by_memory = sorted(range(len(nodes)), key=lambda index: -nodes[index].available)
    yield from (
        tuple(by_memory[:size]) for size in range(1, min(len(nodes) + 1, len(costs.bounds)))
    )
    holders = sorted((i for i in by_memory if nodes[i].held), key=lambda i: nodes[i].held.start)
    yield tuple(holders)


def _finalists(rings: Sequence[Ring]) -> Iterator[Ring]:
    """The beam's best rings and their rotations, which move the head and the part-filled stage."""
    rotations = [(rank, shift) for rank, ring in enumerate(rings) for shift in range(len(ring))]
    budget = MAX_FINALIST_STAGES
    for rank, shift in sorted(rotations, key=lambda each: each[0] + each[1]):
        if (budget := budget - len(rings[rank])) < 0:
            return
        yield rings[rank][shift:] + rings[rank][:shift]


def _beam_search(costs: Costs, tables: Floats, fewest: int) -> list[Ring]:
    """Complete rings, best first, built a node at a time from `tables`, `[nodes, bounds, bounds]`.

    Each node takes as many layers as fit, as all but the slowest do in a good ring.
    """
    count, end = len(tables), len(costs.bounds) - 1
    nodes = np.arange(count)
    # `[nodes, bounds]`: the furthest bound that a node can reach from each start.
    furthest = (np.isfinite(tables) * np.arange(end + 1, dtype=np.int16)).max(axis=2)
    remaining_estimate = (costs.reads[0, -1] - costs.reads[0]) * _marginal_seconds_per_byte(costs)
    node_hashes = np.random.default_rng(0).integers(2**48, size=(2, count))
    rings, next_bound, cost_so_far = (
        np.empty((1, 0), dtype=int),
        np.zeros(1, dtype=int),
        np.zeros(1),
    )
    complete: list[tuple[float, Ring]] = []
    for size in range(1, min(count, end) + 1):
        # A row for each ring so far, a column for each node that may come next.
        stop = furthest[:, next_bound].T.clip(max=end - max(fewest - size, 0))
        total = cost_so_far[:, None] + tables[nodes, next_bound[:, None], stop]
        np.put_along_axis(total, rings, np.inf, axis=1)
        hop_to_head = np.zeros_like(total)
        if size > 1:
            total += costs.hops[rings[:, -1]]
            hop_to_head = costs.hops.T[rings[:, 0]]
        whole = np.where(stop == end, total + hop_to_head, np.inf)
        for row, node in zip(*_smallest(whole, BEAM_WIDTH), strict=True):
            complete.append((whole[row, node], (*rings[row].tolist(), int(node))))
        estimate = np.where(stop < end, total + hop_to_head + remaining_estimate[stop], np.inf)
        rows, added = _smallest(estimate, 4 * BEAM_WIDTH)
        # Among rings with the same set of nodes and the same last node, keep only the best.
        ring_hashes = (
            node_hashes[0, rings[rows]].sum(axis=1) + node_hashes[0, added] + node_hashes[1, added]
        )
        kept = np.sort(np.unique(ring_hashes, return_index=True)[1])[
            : BEAM_WIDTH if size > 1 else None
        ]
        rows, added = rows[kept], added[kept]
        if not len(rows):
            break
        rings = np.column_stack([rings[rows], added])
        next_bound, cost_so_far = stop[rows, added], total[rows, added]
    return [ring for _, ring in sorted(complete)[:BEAM_WIDTH]]


def _smallest(values: Floats, count: int) -> tuple[np.ndarray, ...]:
    """The rows and columns of the smallest finite values, smallest first."""
    flat = values.ravel()
    found = np.flatnonzero(flat < np.inf)
    if len(found) > count:
        found = found[flat[found].argpartition(count)[:count]]
    return np.unravel_index(found[flat[found].argsort(kind="stable")], values.shape)


def _marginal_seconds_per_byte(costs: Costs) -> float:
    """The seconds per byte on the slowest node that is needed, its nearest hop included."""
    available = np.array([node.available for node in costs.nodes]).clip(max=costs.weights[0, -1])
    reads = available * costs.reads[0, -1] / costs.weights[0, -1]
    paces = (
        np.array([node.seconds_per_byte for node in costs.nodes])
        + np.sort(costs.hops)[:, 1] / reads
    )
    order = paces.argsort()
    last = np.searchsorted(available[order].cumsum(), costs.weights[0, -1])
    return float(paces[order[min(last, len(order) - 1)]])
