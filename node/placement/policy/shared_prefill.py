"""Whether other nodes help to prefill a prompt, and which layers each runs.

A prefill pipeline begins on the node that will decode. Its stages compute at the same time as their
KV travels, so it takes as long as the slowest of those, plus the time to fill and to drain.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from inference.core.footprint import ModelProfile, PrefillCosts, PrefixCosts
from inference.core.spec import PipelineSpec, StageSpec
from inference.prefix_cache.manager import BLOCKS_PER_SNAPSHOT
from inference.prefix_cache.offloader import BLOCKS_PER_READ
from inference.scheduler.batching import demand_of_prompt
from inference.scheduler.chunking import cost_of, pipelined_chunk
from inference.scheduler.scheduler import SchedulerConfig
from node.cluster.messages import Condition, NodeState, PipelineStatus
from node.placement.policy.rings import (
    FIRST_LEASE_TOKENS,
    HIDDEN_STATE_BYTES,
    Candidate,
    Costs,
    Floats,
    best_cuts,
)
from node.placement.policy.scaling import devices_of

WORTHWHILE = 0.8  # Sharing must cut the predicted time to this fraction, since predictions err.
MAX_HELPERS = 7
LINK_EFFICIENCY = 0.7  # The share of a link's measured bandwidth that is relied on.
COPY_SPEED = 1e9  # Bytes of KV a second that the decoding node takes out of and into its caches.
HANDOVER_SECONDS = 0.2  # Leasing memory, and loading the blocks.
START_SECONDS = 3.0  # Building a stage's model, and warming the pipeline up.
READ_SPEED = 5e8  # Bytes of weights a second from a disk.
MAX_SLOWDOWN = 4.0  # See `slowdown_of`.
BALANCE_POWER = 16  # A sum of such powers is least about where its largest term is.


@dataclass(frozen=True)
class PrefillNode:
    """A node that could run a stage of a prefill pipeline."""

    id: str
    speed: float  # Bytes of weights times prompt tokens, a second.
    free: int  # The bytes that it can lease without evicting a model.
    bandwidth: float = math.inf  # Bytes a second to and from the decoding node.
    lender: str | None = None  # A pipeline that has all of the model's weights here.
    has_files: bool = True


@dataclass(frozen=True)
class PrefillProblem:
    """One prompt, on a copy of a model that is whole on one node."""

    profile: ModelProfile
    costs: PrefillCosts
    config: SchedulerConfig
    span: range  # The positions to compute. The decoding node has the KV of those before.
    decoder: PrefillNode
    helpers: Sequence[PrefillNode] = field(default_factory=list)
    snapshots: int = 0  # How many are taken on the way, of a cache that cannot be trimmed.


@dataclass(frozen=True)
class PrefillPlan:
    """A prefill pipeline for one prompt. A stage's lease is what it keeps between prompts."""

    stages: tuple[StageSpec, ...]
    seconds: float
    load_seconds: float = 0.0  # 0 if it is loaded. Infinite if a node must first fetch files.
    is_for_later: bool = False  # It pays only once loaded, so this prompt does not wait for it.


def decide(problem: PrefillProblem, loaded: Sequence[StageSpec] = ()) -> PrefillPlan | None:
    """The pipeline to share the prompt's prefill with, or None to prefill it alone.

    `loaded` has the stages of the present one, which gives way only to one that is clearly faster.
    """
    alone, span = seconds_alone(problem), problem.span
    if PrefixCosts.of(problem.profile.layers).is_trimmable:  # Helpers begin at a whole block.
        start = span.start - span.start % problem.config.block
        problem = replace(problem, span=range(start, span.stop))
    present = _predict(problem, tuple(loaded)) if loaded else math.inf
    plans = (_plan(problem, ring) for ring in _rings(problem))
    better = [plan for plan in plans if plan and plan.seconds < WORTHWHILE * min(alone, present)]
    soonest = min(better, key=lambda plan: plan.seconds + plan.load_seconds, default=None)
    if soonest and soonest.seconds + soonest.load_seconds < WORTHWHILE * min(alone, present):
        return soonest
    if present < WORTHWHILE * alone:
        return PrefillPlan(tuple(loaded), present)
    if best := min(better, key=lambda plan: plan.seconds, default=None):
        return PrefillPlan(best.stages, best.seconds, best.load_seconds, is_for_later=True)
    return None


def seconds_alone(problem: PrefillProblem) -> float:
    """The predicted time of the prefill on the decoding node alone."""
    work = _work(problem, problem.config.lone_chunk_size)
    return float(work * _active_bytes(problem.profile).sum() / problem.decoder.speed)


def slowdown_of(ratios: Collection[float]) -> float:
    """How much slower a model prefills than its bytes suggest, as a quantized one does.

    `ratios` are of measured to predicted times. One alone may include compiling kernels.
    """
    return min(*ratios, MAX_SLOWDOWN if len(ratios) > 1 else 1.0) if ratios else 1.0


def working_bytes(problem: PrefillProblem, start: int, stop: int) -> int:
    """What layers [start, stop) need for the prompt besides their weights.

    That is the sequence's caches, the blocks that are copied out of them, and those in transit.
    """
    footprint, config = problem.profile.footprint(start, stop), problem.config
    running = footprint.size(demand_of_prompt(problem.span.stop, config.lone_chunk_size))
    blocks = _block_bytes(problem)[start:stop].sum()
    return running - footprint.weights + int(blocks) + _transit_bytes(problem)


def possible_helpers(
    decoder: PipelineSpec, nodes: Mapping[str, NodeState], placements: Iterable[PipelineStatus]
) -> list[NodeState]:
    """The nodes that are well, and whose device is neither busy nor the decoding node's."""
    busy = [p for p in placements if p.idle_since is None and p.spec.id != decoder.id]
    specs = [decoder, *(p.spec for p in busy), *(p.prefill for p in busy if p.prefill)]
    taken = devices_of(specs, nodes)
    usable = (n for n in nodes.values() if n.condition is Condition.WELL)
    return [node for node in usable if node.device_id not in taken]


def _rings(problem: PrefillProblem) -> list[list[PrefillNode]]:
    """The decoding node with its best helper, its best two, and so on. Then those with the files.

    A helper is as good as the share of the work that it can both compute and send back in time.
    """
    weights, kv = _active_bytes(problem.profile).sum(), _sent_bytes(problem).sum()
    work = _work(problem, problem.config.chunk) * weights

    def seconds(node: PrefillNode) -> tuple[float, str]:
        return max(work / node.speed, kv / node.bandwidth / LINK_EFFICIENCY), node.id

    ranked = sorted(problem.helpers, key=seconds)
    with_files = [node for node in ranked if node.has_files]
    return [
        [problem.decoder, *pool[:count]]
        for pool in ([ranked] if ranked == with_files else [with_files, ranked])
        for count in range(1, min(len(pool), MAX_HELPERS) + 1)
    ]


def _plan(problem: PrefillProblem, ring: Sequence[PrefillNode]) -> PrefillPlan | None:
    """The cuts at which the ring's stages take equal time, within their memory."""
    profile, config = problem.profile, problem.config
    costs = Costs(profile, [Candidate(problem.decoder.id, 0)], {})

    def by_stage(by_layer: Floats) -> Floats:
        totals = np.append(0, by_layer.cumsum())[costs.bounds]
        spans: Floats = (totals - totals[:, None]).clip(0)
        return spans

    needs = costs.memory_needed(problem.span.stop, config.lone_chunk_size)
    first_caches = np.array([layer.cache_bytes(FIRST_LEASE_TOKENS) for layer in profile.layers])
    needs += by_stage(_block_bytes(problem) + first_caches) + _transit_bytes(problem)
    work = by_stage(_active_bytes(profile)) * _work(problem, _chunk(problem, len(ring)))
    # The helpers share the decoding node's link.
    sent = (len(ring) - 1) * (by_stage(_sent_bytes(problem)) + _hidden_bytes(problem))
    alone, tables = seconds_alone(problem), []
    for node in ring:
        seconds = np.maximum(work / node.speed, sent / node.bandwidth / LINK_EFFICIENCY)
        fits = needs - (costs.weights if node.lender else 0) <= node.free
        tables.append(np.where(fits, (seconds / alone) ** BALANCE_POWER, np.inf))
    if not (cuts := best_cuts(tables)):
        return None
    stages, reading = [], 0.0
    for node, (start, stop) in zip(ring, pairwise(costs.bounds[cuts].tolist()), strict=True):
        weights = 0 if node.lender else profile.weight_bytes(start, stop)
        lease = weights + profile.cache_bytes(start, stop, FIRST_LEASE_TOKENS)
        stages.append(StageSpec(node.id, start, stop, lease, node.lender))
        reading = max(reading, weights / READ_SPEED if node.has_files or node.lender else math.inf)
    return PrefillPlan(tuple(stages), _predict(problem, stages), START_SECONDS + reading)


def _predict(problem: PrefillProblem, stages: Sequence[StageSpec]) -> float:
    """The time until the decoding node has all the KV. Infinite if a stage cannot take part."""
    nodes = {node.id: node for node in (problem.decoder, *problem.helpers)}
    span, chunk, active = problem.span, _chunk(problem, len(stages)), _active_bytes(problem.profile)
    sent, cached = _sent_bytes(problem), _kv_bytes(problem, span.start, min(span.start, 1))
    computing, sending, uploading = [], 0.0, 0.0
    for stage in stages:
        node, layers = nodes.get(stage.node), slice(stage.start, stage.stop)
        if not node or stage.lease + working_bytes(problem, stage.start, stage.stop) > node.free:
            return math.inf
        computing.append(_work(problem, chunk) * active[layers].sum() / node.speed)
        sending += (sent[layers].sum() + _hidden_bytes(problem)) / node.bandwidth / LINK_EFFICIENCY
        uploading += cached[layers].sum() / node.bandwidth / LINK_EFFICIENCY
    # A block leaves about two chunks after it is computed, or else at the next snapshot.
    is_trimmable = PrefixCosts.of(problem.profile.layers).is_trimmable
    lag = 2 * chunk if is_trimmable else BLOCKS_PER_SNAPSHOT * problem.config.block
    first, last = min(1, chunk / len(span)), min(1, lag / len(span))
    computed = (1 - first) * max(computing) + first * sum(computing)
    received = max(computed + last * sending, last * computed + sending)
    copying = (sent.sum() + cached.sum()) / COPY_SPEED
    return float(HANDOVER_SECONDS + uploading + received + copying)


def _chunk(problem: PrefillProblem, stages: int) -> int:
    best = pipelined_chunk(len(problem.span), stages, problem.costs)
    return min(max(best, problem.config.chunk), problem.config.lone_chunk_size)


def _work(problem: PrefillProblem, chunk: int) -> float:
    """The prefill's cost in steps of `chunk` tokens, in tokens at the start of a prompt."""
    steps = math.ceil(len(problem.span) / chunk)
    return cost_of(problem.span, problem.costs) + steps * problem.costs.step_overhead


def _active_bytes(profile: ModelProfile) -> Floats:
    """By layer: the weights that a token is multiplied by."""
    return np.array([layer.weights - layer.inactive for layer in profile.layers], float)


def _kv_bytes(problem: PrefillProblem, tokens: int, snapshots: int) -> Floats:
    """By layer: the plain KV of `tokens` tokens, and that many snapshots of all other state."""
    end = problem.span.stop
    return np.array(
        [
            layer.plain_per_token * tokens
            + (layer.cache_bytes(end) - layer.plain_per_token * end) * snapshots
            for layer in problem.profile.layers
        ],
        float,
    )


def _sent_bytes(problem: PrefillProblem) -> Floats:
    return _kv_bytes(problem, len(problem.span), problem.snapshots)


def _block_bytes(problem: PrefillProblem) -> Floats:
    """By layer: the blocks of the whole prompt, with a tip for each snapshot."""
    snapshots = problem.snapshots + 2  # And those at the start and at the end.
    return _kv_bytes(problem, problem.span.stop + snapshots * problem.config.block, snapshots)


def _transit_bytes(problem: PrefillProblem) -> int:
    tokens = min(problem.span.stop, BLOCKS_PER_READ * problem.config.block)
    return int(_kv_bytes(problem, tokens, 1).sum())


def _hidden_bytes(problem: PrefillProblem) -> int:
    return HIDDEN_STATE_BYTES * len(problem.span)
