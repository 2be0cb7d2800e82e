"""Whether a model is admitted to the cluster's memory, with which plan, and what is evicted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from inference.core.failures import Failure, FailureKind, too_long
from inference.core.footprint import ModelProfile
from node.base.config import format_size
from node.cluster.messages import PlaceModel
from node.memory.eviction import (
    BytesByNode,
    LoadedModel,
    after_evicting,
    choose_victims,
    evictable,
    longest_context,
)
from node.placement.policy.plans import CLEARLY_FASTER, PlacementSearch, Plan, stage_bytes
from node.placement.policy.tensor_groups import TensorGroupOptions

PlanWithin = Callable[[BytesByNode], Plan | None]  # The best plan in that much memory, if any.


@dataclass(frozen=True)
class ClusterMemory:
    """The bytes that one model could have on each node that takes work, and who holds the rest."""

    free: BytesByNode  # Now, without evicting.
    when_idle: BytesByNode  # Once all requests have ended, if only pinned models stay.
    budgets: BytesByNode  # On an empty node.
    loaded_models: Sequence[LoadedModel]  # All but the model being placed.


@dataclass(frozen=True)
class PlacementProblem:
    """Everything that decides where a model goes."""

    request: PlaceModel
    profile: ModelProfile
    search: PlacementSearch
    memory: ClusterMemory
    groups: TensorGroupOptions | None  # None if the model cannot run in tensor mode.
    min_nodes: int
    context: int  # The tokens that cuts should leave room for.
    may_offload: bool = False  # Its experts may stay on disk, if it does not fit otherwise.


@dataclass(frozen=True)
class Admission:
    """A plan, and the idle models that must be evicted before it fits."""

    plan: Plan
    victims: list[LoadedModel]


def choose_placement(problem: PlacementProblem) -> Admission:
    """Place a model as a pipeline, or as a tensor-parallel group if asked for or clearly faster.

    Raises a Failure if it does not fit, or if no placement holds the request's prompt.
    """
    request, search, groups = problem.request, problem.search, problem.groups
    if _must_offload(problem):
        return _admit_offloaded(replace(problem, profile=problem.profile.offloaded()))
    if not groups:
        return _admit_pipeline(problem)

    plan_group = partial(groups.plan, search, min_nodes=problem.min_nodes, context=problem.context)
    if request.mode == "tensor":
        try:
            groups.check(search, problem.memory.budgets)
            return _admit(problem, plan_group)
        except Failure:
            if request.required_mode:
                raise

    # A group that was not asked for may evict only what the pipeline would.
    pipeline = _admit_pipeline(problem)
    available = after_evicting(problem.memory.free, pipeline.victims)
    group = plan_group(available)
    if group and groups.beats(group, pipeline.plan, available, request.prompt):
        return Admission(group, pipeline.victims)
    return pipeline


def _must_offload(problem: PlacementProblem) -> bool:
    """Whether it may offload, and would otherwise never have room for the request's prompt."""
    profile, request = problem.profile, problem.request
    if not (problem.may_offload and profile.can_offload) or request.required_mode == "tensor":
        return False
    prompt = max(1, request.prompt)
    return problem.search.longest_prompt(profile, problem.memory.when_idle, prompt) != prompt


def _admit_offloaded(problem: PlacementProblem) -> Admission:
    """A pipeline in all the memory that pinned models leave.

    It waits for busy models rather than start beside them, since its pools would stay small.
    """
    profile, search, memory = problem.profile, problem.search, problem.memory
    prompt = problem.request.prompt
    longest = search.longest_prompt(profile, memory.when_idle, prompt)
    if longest is not None and longest < prompt:
        raise too_long(prompt, longest)
    plan = partial(search.plan, profile, min_nodes=problem.min_nodes, context=problem.context)
    if not (found := plan(memory.when_idle, prompt=prompt)):
        raise _does_not_fit(problem, fits_if_empty=bool(plan(memory.budgets)))
    victims = choose_victims(memory.free, memory.loaded_models, partial(_holds, found))
    if victims is None:
        is_for_prompt = problem.request.insists_on_prompt and prompt
        raise (
            _memory_is_busy(prompt) if is_for_prompt else _does_not_fit(problem, fits_if_empty=True)
        )
    return Admission(found, victims)


def _holds(plan: Plan, available: BytesByNode) -> bool:
    return all(stage.lease <= available[stage.node] for stage in plan.stages)


def _admit_pipeline(problem: PlacementProblem) -> Admission:
    """The usual pipeline, or one planned around the prompt if the usual one could never hold it."""
    profile, search, prompt = problem.profile, problem.search, problem.request.prompt
    when_idle = problem.memory.when_idle
    plan = partial(search.plan, profile, min_nodes=problem.min_nodes, context=problem.context)

    longest = search.longest_prompt(profile, when_idle, prompt) if prompt else None
    if longest is None:  # There is no prompt, or even the weights do not fit.
        return _admit(problem, plan)
    if longest < prompt:
        raise too_long(prompt, longest)

    # The head evicts for a prompt as it runs, so first see if the usual placement will do.
    usual = _admit(problem, plan)
    stages = usual.plan.stages
    footprints = [profile.footprint(stage.start, stage.stop) for stage in stages]
    if longest_context(footprints, [when_idle[stage.node] for stage in stages]) >= prompt:
        return usual

    try:
        return _admit(problem, partial(plan, prompt=prompt))
    except Failure as failure:
        if problem.request.insists_on_prompt:
            raise _memory_is_busy(prompt) from failure
    return usual


def _admit(problem: PlacementProblem, plan: PlanWithin) -> Admission:
    """Evict the least recently used idle models until `plan` succeeds, or raise a Failure."""
    free, loaded_models = problem.memory.free, problem.memory.loaded_models
    idle = evictable(loaded_models)
    if not (evicting_all := plan(after_evicting(free, idle))):
        raise _does_not_fit(problem, fits_if_empty=bool(plan(problem.memory.budgets)))
    fewest = min(problem.min_nodes, len(evicting_all.stages))

    def acceptable(available: BytesByNode) -> Plan | None:
        return found if (found := plan(available)) and len(found.stages) >= fewest else None

    victims = choose_victims(free, loaded_models, acceptable) or []
    found = acceptable(after_evicting(free, victims)) if idle else evicting_all
    assert found
    return _without_extras(problem.memory, Admission(found, victims), acceptable)


def _without_extras(memory: ClusterMemory, admission: Admission, plan: PlanWithin) -> Admission:
    """`admission`, or a clearly faster one that also evicts other models' extra replicas."""
    extras = [each for each in memory.loaded_models if each.is_extra]
    may_go = [*admission.victims, *(each for each in extras if each not in admission.victims)]
    better = plan(after_evicting(memory.free, may_go)) if may_go != admission.victims else None
    if not better or better.seconds >= CLEARLY_FASTER * admission.plan.seconds:
        return admission
    return Admission(better, choose_victims(memory.free, may_go, partial(_holds, better)) or [])


def _does_not_fit(problem: PlacementProblem, *, fits_if_empty: bool) -> Failure:
    """MEMORY_IN_USE if busy or pinned models are in the way, else INSUFFICIENT_MEMORY."""
    profile, memory = problem.profile, problem.memory
    needed, present = stage_bytes(profile, 0, len(profile.layers)), sum(memory.budgets.values())
    needs = f"{problem.request.model!r} needs {format_size(needed)} ({needed} bytes)"
    needs += " besides its experts" if profile.offloads else ""
    if fits_if_empty:
        staying = (m for m in memory.loaded_models if not m.is_evictable)
        held = ", ".join(f"{m.model!r} ({'pinned' if m.pinned else 'busy'})" for m in staying)
        available = after_evicting(memory.free, evictable(memory.loaded_models))
        spare = format_size(sum(available.values()))
        message = (
            f"{needs}, and {spare} can be had. The rest is held by {held or 'other loads'}. "
            "Ask again later, or unload a model."
        )
        return Failure(FailureKind.MEMORY_IN_USE, message, "model")
    message = (
        f"{needs}, and the cluster's {len(memory.budgets)} node(s) have {format_size(present)} "
        f"({present} bytes) in all. "
    )
    if profile.why_whole:
        message += f"It cannot be split: {profile.why_whole}. "
    elif needed <= present:
        message += "No split at whole layers fits them. "
    message += "Raise --memory, add a node, or use a quantized model."
    return Failure(FailureKind.INSUFFICIENT_MEMORY, message + _offer_offload(problem), "model")


def _offer_offload(problem: PlacementProblem) -> str:
    """A sentence on what offloading would give, if it would make the model fit."""
    if problem.may_offload or not problem.profile.can_offload:
        return ""
    profile, budgets = problem.profile.offloaded(), problem.memory.budgets
    if not (plan := problem.search.plan(profile, budgets, problem.min_nodes, problem.context, 1)):
        return ""
    return (
        f" Or keep some experts on disk, with `node load --offload` or the model's `offload` "
        f"setting: {plan.resident_share:.0%} of them would be in memory, for at most "
        f"{1 / plan.seconds:.1f} tokens/s."
    )


def _memory_is_busy(prompt: int) -> Failure:
    message = (
        f"A prompt of {prompt} tokens needs the model moved to memory that busy models hold. "
        "Send fewer, or ask again later."
    )
    return Failure(FailureKind.MEMORY_IN_USE, message, "prompt")
