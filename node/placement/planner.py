"""Gathers the cluster's state for the placement policy, and turns its plan into a spec."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from inference.core.concurrency import within
from inference.core.failures import Failure, FailureKind
from inference.core.footprint import KvBits, ModelProfile, Scratch
from inference.core.spec import PipelineSpec
from node.cluster.inventory import are_same_files
from node.cluster.messages import NodeState, PlaceModel
from node.cluster.methods import Method
from node.memory.eviction import LoadedModel, after_evicting
from node.memory.pool import MemoryPool
from node.models.describer import ModelInfo
from node.models.registry import ModelRegistry
from node.placement.load_queue import MustWait
from node.placement.policy.admission import ClusterMemory, PlacementProblem, choose_placement
from node.placement.policy.plans import (
    CLEARLY_FASTER,
    TYPICAL_CONTEXT,
    PlacementSearch,
    stage_bytes,
)
from node.placement.policy.queueing import ahead_of, choose_claim, without_claims
from node.placement.policy.scaling import devices_of
from node.placement.policy.tensor_groups import GroupPlan, TensorGroupOptions
from node.placement.profiler import Profiler
from node.placement.reasons import wanted_nodes, with_circumstances
from node.placement.tensor_mode import find_groups

SETTLE_SECONDS = 1.0  # The longest that planning waits for new nodes to connect to the others.
# A model below this share of the memory is taken to fit without its disks. One that may offload
# does so for a long prompt too, and has the smaller share.
FITTING_SHARE, ROOMY_SHARE = 0.9, 0.5

# The activation memory that a model, given by id, needs on the callee's device.
SCRATCH = Method[str, Scratch]("scratch", str, Scratch)


@dataclass(frozen=True)
class Proposal:
    """A pipeline that has not started yet, and the idle models to evict for it."""

    spec: PipelineSpec
    victims: list[LoadedModel]


class Planner:
    """Proposes where a model should run. It leases and loads nothing: the `Placer` does."""

    def __init__(self, pool: MemoryPool, registry: ModelRegistry, profiler: Profiler) -> None:
        self._profiler = profiler
        self._pool, self._view, self._registry = pool, pool.view, registry
        pool.rpc.serve(SCRATCH, self._own_scratch)

    async def cluster_profile(self, model: str, info: ModelInfo) -> ModelProfile:
        """The model's profile with its KV quantization, and scratch for every kind of device."""
        profile, nodes = info.profile, self._view.nodes
        by_kind = {nodes[node].device.kind: node for node in self._view.workers()}
        by_kind.pop(self._view.own.device.kind, None)
        for node in by_kind.values() if info.kind.generates else ():
            with suppress(Failure):  # A node that cannot profile the model cannot load it either.
                scratch = await self._pool.rpc.call(node, SCRATCH, model)
                profile = replace(profile, scratch=profile.scratch.covering(scratch))
        return profile.with_kv_bits(self._kv_bits(model, profile))

    async def search_for(
        self, model: str, profile: ModelProfile, held: Mapping[str, range] | None = None
    ) -> PlacementSearch:
        """The cluster as measured. Its disks are too, if the model may need to offload."""
        workers, room = self._view.workers(), self._pool.available_when_idle(model)
        size = stage_bytes(profile, 0, len(profile.layers))
        share = ROOMY_SHARE if self._pool.may_offload(model) else FITTING_SHARE
        if not profile.can_offload or size < share * sum(room[node] for node in workers):
            return self._profiler.placement_search(held)
        speeds = await self._registry.disk_speeds.of(model, workers)
        return self._profiler.placement_search(held).with_disk_speeds(speeds)

    async def propose(
        self,
        request: PlaceModel,
        info: ModelInfo,
        *,
        excluding: Collection[str] = (),
        restrict: Callable[[ClusterMemory], ClusterMemory] = lambda memory: memory,
    ) -> Proposal:
        """Plan `request` on the cluster as it is now. Raises a Failure if it does not fit.

        That is a MustWait if it will fit once busy models have drained.

        The nodes in `excluding` get no stage, and `restrict` narrows the memory that may be used or
        freed.

        A draft head that nobody named is left out if it would take another node, or evict a model.
        """
        plan = partial(self._propose, request, excluding, restrict)
        lean = await plan(info.without_head or info)
        if info.without_head:
            with suppress(Failure):
                full = await plan(info)
                if _costs_no_more(full, lean):
                    return full
        return lean

    async def _propose(
        self,
        request: PlaceModel,
        excluding: Collection[str],
        restrict: Callable[[ClusterMemory], ClusterMemory],
        info: ModelInfo,
    ) -> Proposal:
        model, view = request.model, self._view
        kv_bits, context = self._kv_bits(model, info.profile), self._context(model, info)
        profile = await self.cluster_profile(model, info)
        # A node that has just joined may not have met all the others yet.
        await within(SETTLE_SECONDS, view.until(lambda: not self._unreachable_workers()))
        groups = await self._groups(request, info, kv_bits)
        held = _held_layers(model, view.nodes.values())
        search = await self.search_for(model, profile, held)

        nodes = {node: view.nodes[node] for node in view.workers() if node not in excluding}
        problem = PlacementProblem(
            request=request,
            profile=profile,
            search=search,
            memory=restrict(self._memory_for(model, nodes)),
            groups=groups,
            min_nodes=self._min_nodes(request),
            context=context,
            may_offload=self._pool.may_offload(model),
        )
        try:
            admission = await asyncio.to_thread(choose_placement, problem)
        except Failure as failure:
            least = profile.offloaded() if problem.may_offload else profile
            self._blame_absent_nodes(failure, least, nodes.values())
            is_busy = failure.kind is FailureKind.MEMORY_IN_USE
            if is_busy and (claim := await asyncio.to_thread(choose_claim, problem)):
                raise MustWait(failure.kind, failure.message, failure.param, claim=claim) from None
            raise

        plan = admission.plan
        profile = profile if plan.resident_share is None else profile.offloaded()
        spec = PipelineSpec(
            id=secrets.token_hex(6),
            model=model,
            fingerprint=info.fingerprint,
            dtype=info.dtype,
            stages=plan.stages,
            devices=len({nodes[stage.node].device_id for stage in plan.stages}),
            why_whole=profile.why_whole,
            footprints=tuple(profile.footprint(s.start, s.stop) for s in plan.stages),
            kind=info.kind,
            why=plan.why,
            seconds=plan.seconds,
            min_nodes=request.min_nodes,
            kv_bits=kv_bits,
            speculation=info.speculation,
            asked_mode=request.mode,
        )
        if groups and isinstance(plan, GroupPlan):
            spec = groups.applied_to(spec)
        evicting = (victim.pipeline for victim in admission.victims)
        return Proposal(with_circumstances(view, spec, evicting), admission.victims)

    async def improve(self, old: PipelineSpec, info: ModelInfo) -> PipelineSpec | None:
        """A pipeline that evicts nothing, and is clearly faster or nearer to `min_nodes` nodes."""
        if old.group or self._pool.is_extra(old):
            return None
        nodes, placed = self._view.nodes, self._view.placements(old.model)
        taken = devices_of((p.spec for p in placed if p.spec.id != old.id), nodes)
        excluding = {node.id for node in nodes.values() if node.device_id in taken} - {*old.nodes}
        request = PlaceModel(old.model, old.min_nodes, mode=old.asked_mode)
        new = await self.propose(request, info, excluding=excluding)
        available = {node: self._pool.available(old.model).get(node, 0) for node in old.nodes}
        profile, context = info.profile.with_kv_bits(old.kv_bits), self._context(old.model, info)
        search = await self.search_for(old.model, profile)
        profile = profile.offloaded() if old.offloads else profile
        staying = search.plan(profile, available, len(old.stages), context)
        faster = staying and new.spec.seconds < CLEARLY_FASTER * staying.seconds
        wider = len(old.stages) < min(len(new.spec.stages), wanted_nodes(self._view, old))
        is_better = (faster or wider) and not new.victims and new.spec.nodes != old.nodes
        return replace(new.spec, replica=old.replica) if is_better else None

    async def further_replica(
        self, first: PipelineSpec, info: ModelInfo, nodes: set[str], *, is_automatic: bool
    ) -> Proposal | None:
        """A pipeline on `nodes` that gives the same text as `first`, if one fits.

        An automatic one uses only free memory, and needs room for a typical prompt. One that was
        asked for may also evict other models' automatic replicas.
        """
        pool, model = self._pool, first.model
        if first.offloads:  # More memory serves it better as a larger pool.
            return None

        def restrict(memory: ClusterMemory) -> ClusterMemory:
            extras = (each for each in memory.loaded_models if each.is_extra and not is_automatic)
            may_go = [each for each in extras if not pool.fixed_replicas(each.model)]
            return replace(
                memory, when_idle=after_evicting(memory.free, may_go), loaded_models=may_go
            )

        prompt = min(TYPICAL_CONTEXT, self._context(model, info))
        prompt = min(prompt, pool.longest_possible_context(first) // 2) if is_automatic else 0
        request = PlaceModel(model, first.min_nodes, mode=first.asked_mode, prompt=prompt)
        excluding = self._view.nodes.keys() - nodes
        try:
            new = await self.propose(request, info, excluding=excluding, restrict=restrict)
        except Failure:
            return None
        copies = (c for node in self._view.nodes.values() for c in node.inventory.copies)
        has_files = are_same_files(first.fingerprint, new.spec.fingerprint, copies)
        fewest = min(len(first.stages), self._min_nodes(request))
        is_alike = has_files and not new.spec.offloads and _numerics(new.spec) == _numerics(first)
        return new if is_alike and len(new.spec.stages) >= fewest else None

    def step_seconds(self, specs: Sequence[PipelineSpec]) -> list[float]:
        """The predicted time per token of each of one model's replicas, as measured now."""
        return list(map(self._profiler.placement_search().step_seconds, specs))

    def _min_nodes(self, request: PlaceModel) -> int:
        return request.min_nodes or max(node.min_nodes for node in self._view.nodes.values())

    def _memory_for(self, model: str, nodes: Mapping[str, NodeState]) -> ClusterMemory:
        free, when_idle = self._pool.available(model), self._pool.available_when_idle(model)
        memory = ClusterMemory(
            free={node: free[node] for node in nodes},
            when_idle={node: when_idle[node] for node in nodes},
            budgets={node: state.budget for node, state in nodes.items()},
            loaded_models=self._pool.loaded_models(model),
        )
        ahead = ahead_of(model, self._pool.queued_loads())
        return without_claims(memory, (load.claim for load in ahead))

    def _blame_absent_nodes(
        self, failure: Failure, profile: ModelProfile, present: Iterable[NodeState]
    ) -> None:
        """Raise NODE_MISSING if the memory that `failure` lacks is on lost or unreachable nodes."""
        absent = [*self._unreachable_workers(), *self._view.recently_departed()]
        total = sum(node.budget for node in (*present, *absent))
        needed = stage_bytes(profile, 0, len(profile.layers))
        if failure.kind is FailureKind.INSUFFICIENT_MEMORY and absent and needed <= total:
            names = ", ".join(sorted(repr(node.name) for node in absent))
            message = f"A needed node is gone or cannot be reached: {names}. {failure}"
            raise Failure(FailureKind.NODE_MISSING, message) from failure

    async def _groups(
        self, request: PlaceModel, info: ModelInfo, kv_bits: KvBits | None
    ) -> TensorGroupOptions | None:
        """The possible tensor-parallel groups. To have none is an error if the client insists."""
        if request.mode == "pipeline":
            return None
        try:
            return await find_groups(self._pool, self._registry, request.model, info, kv_bits)
        except Failure:
            if request.required_mode:
                raise
            return None

    async def _own_scratch(self, model: str) -> Scratch:
        return (await self._registry.describe(model)).profile.scratch

    def _kv_bits(self, model: str, profile: ModelProfile) -> KvBits | None:
        return self._pool.kv_bits(model) if profile.can_quantize_kv else None

    def _context(self, model: str, info: ModelInfo) -> int:
        """The tokens that cuts should leave room for."""
        own = info.context if info.kind.generates else 0
        return min(own, self._pool.context_setting(model) or own)

    def _unreachable_workers(self) -> list[NodeState]:
        """The nodes that would take work, but are not connected to all the other workers."""
        workers = self._view.workers()
        return [n for n in self._view.nodes.values() if n.takes_work and n.id not in workers]


def _costs_no_more(full: Proposal, lean: Proposal) -> bool:
    """Whether `full` needs no more nodes than `lean`, and evicts no model that `lean` spares."""
    evicted, anyway = ({victim.pipeline for victim in each.victims} for each in (full, lean))
    if any(footprint.experts for footprint in full.spec.footprints):
        return False  # The memory is better spent on experts.
    return len(full.spec.stages) <= len(lean.spec.stages) and evicted <= anyway


def _numerics(spec: PipelineSpec) -> object:
    """What, besides its files, decides the text that a pipeline gives."""
    return spec.dtype, spec.kv_bits, spec.speculation.sparse_prefill


def _held_layers(model: str, nodes: Iterable[NodeState]) -> dict[str, range]:
    """The layers of `model` that each node has loaded already."""
    leases = ((node.id, lease) for node in nodes for lease in node.leases)
    own = ((n, lease) for n, lease in leases if lease.model == model and not lease.is_prefill_only)
    return {node: range(*lease.layers) for node, lease in own}
