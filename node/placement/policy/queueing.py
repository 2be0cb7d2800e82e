"""The order in which models that compete for memory are loaded.

A load that busy models keep out takes a ticket, and claims the memory that it will use. Loads with
later tickets, or none, plan without that memory, and the busy models that hold it drain. So the
first load in the queue always gets its turn.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from inference.core.failures import Failure
from inference.core.spec import StageSpec
from node.cluster.messages import MemoryClaim, QueuedLoad
from node.memory.eviction import LoadedModel, after_evicting
from node.placement.policy.admission import ClusterMemory, PlacementProblem, choose_placement


def next_ticket(queue: Iterable[QueuedLoad]) -> int:
    """A ticket behind all of `queue`. As in Lamport's bakery algorithm, no clocks need agree."""
    return 1 + max((load.ticket for load in queue), default=0)


def ahead_of(model: str, queue: Sequence[QueuedLoad]) -> list[QueuedLoad]:
    """The loads that go before `model`: all of them, if it has no ticket. Ties go by model id."""
    own = min((load.ticket for load in queue if load.model == model), default=math.inf)
    return [load for load in queue if (load.ticket, load.model) < (own, model)]


def without_claims(memory: ClusterMemory, claims: Iterable[MemoryClaim]) -> ClusterMemory:
    """`memory` without the bytes that `claims` need, or the models that are to go for them."""
    free, others = dict(memory.free), list(memory.loaded_models)
    for claim in claims:
        freed = after_evicting(free, (each for each in others if each.pipeline in claim.victims))
        free = {n: max(0, min(size, freed[n] - claim.sizes.get(n, 0))) for n, size in free.items()}
        others = [each for each in others if each.pipeline not in claim.victims]
    return replace(memory, free=free, loaded_models=others)


def claim_of(stages: Iterable[StageSpec], victims: Iterable[LoadedModel]) -> MemoryClaim:
    sizes = {stage.node: stage.lease for stage in stages}
    return MemoryClaim(sizes, tuple(victim.pipeline for victim in victims))


def choose_claim(problem: PlacementProblem) -> MemoryClaim | None:
    """What a load that does not fit now should wait for. None if pinned models keep it out.

    The claim is empty if loads ahead in the queue have claimed what this one needs.
    """
    memory = problem.memory
    with suppress(Failure):
        drained = replace(memory, loaded_models=_once_idle(memory))
        admission = choose_placement(replace(problem, memory=drained))
        return claim_of(admission.plan.stages, admission.victims)
    with suppress(Failure):
        only_pins = replace(memory, free=memory.when_idle, loaded_models=[])
        choose_placement(replace(problem, memory=only_pins))
        return MemoryClaim()
    return None


def _once_idle(memory: ClusterMemory) -> list[LoadedModel]:
    """The loaded models as if all were idle, timed so that they are evicted in a stable order.

    Draining ones go first, then idle ones, and then busy ones, longest loaded first.
    """

    def order(loaded: LoadedModel) -> tuple[bool, bool, float, str]:
        since = loaded.ready_since if loaded.idle_since is None else loaded.idle_since
        is_busy = loaded.idle_since is None
        return not loaded.is_draining, is_busy, since or math.inf, loaded.pipeline

    ordered = sorted(memory.loaded_models, key=order)
    return [replace(loaded, idle_since=rank) for rank, loaded in enumerate(ordered)]
