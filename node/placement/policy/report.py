"""Whether a model fits a cluster, with what context and speed: the report of `node plan`."""

from dataclasses import asdict, dataclass

from inference.core.footprint import ModelProfile
from inference.core.spec import StageSpec
from inference.scheduler.batching import demand_of_prompt
from node.memory.eviction import BytesByNode, longest_context
from node.memory.expert_pools import USUAL_DEMAND
from node.placement.policy.plans import (
    PlacementSearch,
    Plan,
    disk_seconds,
    stage_bytes,
    typical_context,
)
from node.placement.policy.rings import Candidate


@dataclass(frozen=True)
class StageReport:
    """One node's part of a plan."""

    node: str
    layers: tuple[int, int]
    weights: int  # Bytes.


@dataclass(frozen=True)
class Layout:
    """One placement, with the longest sequence that it holds and its rough speed."""

    context: int
    stages: tuple[StageReport, ...]
    tokens_per_second: float  # Of one reply, after a short prompt.
    tokens_per_second_at_context: float
    resident_share: float | None = None  # Of its experts, if the rest stay on disk.


@dataclass(frozen=True)
class PlanReport:
    """Whether a model fits, and how. Sizes are bytes."""

    model_context: int
    needs: int  # For its weights and a short prompt.
    memory: int  # Available to the model, over all nodes.
    roomiest: Layout | None = None  # The layout with the longest context; None if none fits.
    at_first: Layout | None = None  # The layout until a prompt needs `roomiest`, if they differ.
    with_offload: Layout | None = None  # If none fits: what the `offload` setting would give.


def servable_context(
    profile: ModelProfile, search: PlacementSearch, available: BytesByNode, model_context: int
) -> int | None:
    """The longest sequence that some placement holds. None if the model does not fit."""
    longest = search.longest_prompt(profile, available, model_context)
    return None if model_context and not longest else longest


def report_plan(
    profile: ModelProfile,
    search: PlacementSearch,
    available: BytesByNode,
    model_context: int,
    min_nodes: int = 1,
    *,
    may_offload: bool = False,
) -> PlanReport:
    """Report on a model in `available` memory. `model_context` is 0 if it has no KV cache."""
    sizes = model_context, stage_bytes(profile, 0, len(profile.layers)), sum(available.values())
    longest = servable_context(profile, search, available, model_context)
    first = search.plan(profile, available, min_nodes, model_context)
    if longest is None or not first:
        if profile.offloads or not profile.can_offload:
            return PlanReport(*sizes)
        offloaded = report_plan(profile.offloaded(), search, available, model_context, min_nodes)
        if may_offload:
            return offloaded
        return PlanReport(*sizes, with_offload=offloaded.at_first or offloaded.roomiest)
    plans = search.plan(profile, available, min_nodes, model_context, longest) or first, first
    roomiest, at_first = (
        _layout(profile, search, available, model_context, each) for each in plans
    )
    if at_first.context >= roomiest.context:
        return PlanReport(*sizes, at_first)
    return PlanReport(*sizes, roomiest, at_first)


def _layout(
    profile: ModelProfile,
    search: PlacementSearch,
    available: BytesByNode,
    model_context: int,
    plan: Plan,
) -> Layout:
    nodes = {candidate.id: candidate for candidate in search.candidates}
    footprints = [profile.footprint(stage.start, stage.stop) for stage in plan.stages]
    context = min(
        model_context, longest_context(footprints, [available[s.node] for s in plan.stages])
    )
    extra_seconds = sum(
        nodes[s.node].seconds_per_byte
        * (
            profile.cache_bytes(s.start, s.stop, context)
            - profile.cache_bytes(s.start, s.stop, typical_context(context))
        )
        for s in plan.stages
    )
    stages = tuple(
        StageReport(nodes[s.node].name or s.node, (s.start, s.stop), footprint.weights)
        for s, footprint in zip(plan.stages, footprints, strict=True)
    )
    if profile.offloads:  # A long context takes the pools' memory.
        extra_seconds += sum(
            _extra_disk_seconds(profile, s, nodes[s.node], context) for s in plan.stages
        )
    speeds = 1 / plan.seconds, 1 / (plan.seconds + extra_seconds)
    return Layout(context, stages, *speeds, plan.resident_share)


def _extra_disk_seconds(
    profile: ModelProfile, stage: StageSpec, node: Candidate, context: int
) -> float:
    short, long = (
        disk_seconds(profile, stage, node, demand)
        for demand in (USUAL_DEMAND, demand_of_prompt(context))
    )
    return long - short


def as_json(model: str, download: int, report: PlanReport) -> dict[str, object]:
    """The answer of POST /v1/cluster/plan, and of `node plan --json`."""
    layout = report.roomiest or Layout(0, (), 0, 0)
    return {
        "model": model,
        "fits": bool(report.roomiest),
        **asdict(layout),
        "at_first": report.at_first and asdict(report.at_first),
        "with_offload": report.with_offload and asdict(report.with_offload),
        "model_context": report.model_context,
        "download": download,
        "needs": report.needs,
        "memory": report.memory,
    }
