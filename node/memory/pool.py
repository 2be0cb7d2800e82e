"""The cluster's memory as one pool: who holds it, and how a pipeline gets more."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat

from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.footprint import KV_BITS, KvBits, MemoryDemand
from inference.core.spec import PipelineSpec
from inference.scheduler.memory import Shortage
from node.cluster import messages
from node.cluster.events import EventKind
from node.cluster.messages import Phase, PrefixLease, QueuedLoad, Reserve
from node.cluster.methods import Method, ReplyT
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.eviction import (
    BytesByNode,
    LoadedModel,
    after_evicting,
    choose_victims,
    evictable,
    longest_context,
    with_use_of_extras,
)
from node.memory.expert_pools import ExpertPools
from node.settings.sync import Settings


class MemoryPool:
    """Reads all nodes' budgets and leases from the cluster view, and claims memory across them."""

    def __init__(self, view: ClusterView, rpc: Rpc, settings: Settings) -> None:
        self.view, self.rpc, self._settings = view, rpc, settings

    def available(self, model: str) -> dict[str, int]:
        """The bytes on each node that `model` could have without evicting, its own included."""
        return {
            node.id: node.budget
            - sum(
                lease.size
                for lease in node.leases
                if lease.model != model and not lease.counts_as_free
            )
            for node in self.view.nodes.values()
        }

    def loaded_models(self, excluding: str) -> list[LoadedModel]:
        """The pipelines of all other models, as candidates for eviction."""
        sizes: dict[str, dict[str, int]] = {}
        for node in self.view.nodes.values():
            for lease in node.leases:
                if not lease.is_retained:
                    sizes.setdefault(lease.pipeline, {})[node.id] = lease.size
        loaded = [
            LoadedModel(
                placement.spec.id,
                placement.spec.model,
                sizes.get(placement.spec.id, {}),
                placement.idle_since if placement.phase is Phase.READY else None,
                self.is_kept(placement.spec),
                placement.ready_since,
                placement.phase is Phase.DRAINING,
                self.is_extra(placement.spec),
            )
            for placement in self.view.placements()
            if placement.spec.model != excluding
        ]
        return with_use_of_extras(loaded)

    def queued_loads(self) -> list[QueuedLoad]:
        """The loads that wait for memory, on all nodes."""
        return [load for node in self.view.nodes.values() for load in node.queued_loads]

    def is_claimed(self, pipeline: str) -> bool:
        """Whether a queued load waits for the pipeline's memory."""
        return any(pipeline in load.claim.victims for load in self.queued_loads())

    def is_pinned(self, model: str) -> bool:
        return bool(self._settings.of(model).pin)

    def may_offload(self, model: str) -> bool:
        return self._settings.of(model).offload

    def fixed_replicas(self, model: str) -> int | None:
        """The number of replicas that a load or the settings ask for. None if it is automatic."""
        given = (placement.replicas for placement in self.view.placements(model))
        replicas = next(filter(None, given), None) or self._settings.of(model).replicas
        return None if replicas == "auto" else replicas

    def is_extra(self, spec: PipelineSpec) -> bool:
        """Whether it is a replica beyond the first, or beyond a pinned model's fixed number."""
        if len(replicas := self.view.replicas(spec.model)) < 2:
            return False
        needed = (self.is_pinned(spec.model) and self.fixed_replicas(spec.model)) or 1
        return any(replica.spec.id == spec.id for replica in replicas[needed:])

    def is_kept(self, spec: PipelineSpec) -> bool:
        """Whether a pin protects the pipeline from eviction."""
        return self.is_pinned(spec.model) and not self.is_extra(spec)

    def kv_bits(self, model: str) -> KvBits | None:
        """The model's own KV quantization, or else the mildest that any node was started with."""
        if own := self._settings.of(model).kv_bits:
            return None if own == "off" else own
        requested = {node.kv_bits for node in self.view.nodes.values()}
        return next((bits for bits in KV_BITS if bits in requested), None)

    def available_when_idle(self, model: str) -> dict[str, int]:
        """The bytes on each node that `model` could have if only pinned models stayed, all idle."""
        available = {node.id: node.budget for node in self.view.nodes.values()}
        for spec in (placement.spec for placement in self.view.placements()):
            if spec.model != model and self.is_kept(spec):
                for stage in (stage for stage in spec.stages if stage.node in available):
                    available[stage.node] -= stage.lease
        return available

    def longest_possible_context(self, spec: PipelineSpec) -> int:
        """The longest prompt, in tokens, that the pipeline could take after any eviction."""
        return _longest_context(spec, self.available_when_idle(spec.model))

    def is_too_small(self, spec: PipelineSpec, prompt: int) -> bool:
        """Whether a prompt of `prompt` tokens can never fit the pipeline.

        False for a pipeline that has lost a node, which is about to end anyway.
        """
        is_intact = all(node in self.view.nodes for node in spec.nodes)
        return is_intact and prompt > 0 and self.longest_possible_context(spec) < prompt

    def has_room(self, spec: PipelineSpec, prompt: int) -> bool:
        """Whether the pipeline can make room for a prompt. An extra replica evicts nothing."""
        if self.is_extra(spec):
            return _longest_context(spec, self.available(spec.model)) >= prompt
        return not self.is_too_small(spec, prompt)

    def context_setting(self, model: str) -> int | None:
        return self._settings.of(model).context

    async def claim(
        self,
        method: Method[Reserve, None],
        spec: PipelineSpec,
        sizes: Mapping[str, int],
        victims: Sequence[LoadedModel] = (),
    ) -> None:
        """Lease `sizes` bytes by node through RESERVE or RESIZE, and evict `victims` for them.

        Nothing is evicted until every node has granted its lease. After a Failure, the caller must
        undo the leases that were granted.
        """
        heads = {placement.spec.id: placement.spec.head for placement in self.view.placements()}
        marked: list[str] = []
        try:
            # In id order, so that of two claims on the same memory one wins.
            for victim in sorted(loaded.pipeline for loaded in victims if loaded.pipeline in heads):
                await self.rpc.call(heads[victim], messages.MARK_FOR_EVICTION, victim)
                marked.append(victim)
            for node in sorted(sizes):
                await self.rpc.call(node, method, Reserve(spec, sizes[node], tuple(marked)))
            await together(*(self.rpc.call(heads[v], messages.EVICT, v) for v in marked))
        except Failure:
            cancellations = (self.rpc.call(heads[v], messages.CANCEL_EVICTION, v) for v in marked)
            await asyncio.gather(*cancellations, return_exceptions=True)
            raise
        for evicted in (v for v in victims if v.pipeline in marked and v.model != spec.model):
            what = f"A replica of {evicted.model}" if evicted.is_extra else evicted.model
            purpose = f"the requests to {spec.model}" if method is messages.RESIZE else spec.model
            message = f"{what} was evicted, to make room for {purpose}."
            self.view.record(EventKind.EVICTED, evicted.model, message)


class PipelineAllocator:
    """The engine's MemoryAllocator: resizes one pipeline's leases on all its nodes.

    A lease never shrinks below the size with which it was placed. It also covers the stage's part
    of each loaded adapter. Offloaded experts fill that size, and give way before the lease grows.
    """

    def __init__(self, spec: PipelineSpec, pool: MemoryPool) -> None:
        self._spec, self._pool = spec, pool
        self._initial = {stage.node: stage.lease for stage in spec.stages}
        self._sizes = dict(self._initial)  # Without the adapters.
        self._expert_pools = ExpertPools(spec, pool.rpc)
        self._adapters: dict[str, BytesByNode] = {}  # By key.
        self._resizing = asyncio.Lock()  # Adapters are loaded while the engine runs.
        # Unloads an idle adapter, and returns whether there was one.
        self.release_idle: Callable[[], Awaitable[bool]] | None = None

    async def try_grow(self, demand: MemoryDemand) -> bool:
        wanted = self._growth(demand)
        if wanted and not (_fits(wanted, self._available()) and await self._grow(wanted, [])):
            return False
        await self._expert_pools.give_way(demand)
        return True

    async def grow_evicting(self, demand: MemoryDemand) -> Shortage | None:
        if not (shortage := await self._evict_for(demand)):
            await self._expert_pools.give_way(demand)
        return shortage

    async def _evict_for(self, demand: MemoryDemand) -> Shortage | None:
        pool, model, wanted = self._pool, self._spec.model, self._growth(demand)
        await pool.view.membership.refresh()
        if await self._release_idle_for(wanted) and await self._grow(wanted, []):
            return None
        available, loaded_models = self._available(), pool.loaded_models(model)
        if pool.is_extra(self._spec):  # It evicts nothing, and its requests have somewhere else.
            return Shortage(_longest_context(self._spec, available), is_temporary=False)
        victims = choose_victims(available, loaded_models, partial(_fits, wanted))
        if victims is not None and await self._grow(wanted, victims):
            return None
        longest = _longest_context(self._spec, after_evicting(available, evictable(loaded_models)))
        return Shortage(longest, is_temporary=_fits(wanted, pool.available_when_idle(model)))

    async def lease_adapter(self, key: str, sizes: BytesByNode) -> bool:
        """Grow the leases by `sizes`, evicting what is idle. Return whether they have grown."""
        pool, spec = self._pool, self._spec
        await self._release_idle_for({node: self._sizes[node] + sizes[node] for node in sizes})
        async with self._resizing:
            fits = partial(_fits, {node: self._sizes[node] + sizes[node] for node in sizes})
            others = [] if pool.is_extra(spec) else pool.loaded_models(spec.model)
            if (victims := choose_victims(self._available(), others, fits)) is None:
                return False
            return await self._resize(self._sizes, self._adapters | {key: sizes}, victims)

    async def release_adapter(self, key: str) -> None:
        async with self._resizing:
            if self._adapters.pop(key, None):
                await self._set_leases(self._sizes)

    async def shrink(self, demand: MemoryDemand) -> None:
        """Shrink each lease once over half of what it has grown by is unused, to avoid churn."""
        needed = self._needed(demand)
        for node, initial in self._initial.items():
            size = max(initial, needed[node])
            if size - initial < (self._sizes[node] - initial) / 2:
                async with self._resizing:
                    self._sizes[node] = size
                    await self._set_leases([node])
        await self._expert_pools.fit(demand)

    async def shrink_head(self, spec: PipelineSpec) -> None:
        """Give back the memory that `spec`, the same pipeline, no longer needs on its head."""
        async with self._resizing:
            self._spec, head, lease = spec, spec.head, spec.stages[0].lease
            self._sizes[head] -= self._initial[head] - lease
            self._initial[head] = lease
            await self._set_leases([head])

    async def lease_prefixes(self, size: int) -> int:
        granted = await self._call_with_shares(messages.LEASE_PREFIXES, size)
        shares = (footprint.prefix_share for footprint in self._spec.footprints)
        totals = (round(got / share) for got, share in zip(granted, shares, strict=True) if share)
        usable = min([size, *totals])
        if usable < size:  # A block needs room on every stage, so the others return their excess.
            await self._call_with_shares(messages.LEASE_PREFIXES, usable)
        return usable

    async def reclaim_prefixes(self, size: int) -> None:
        await self._call_with_shares(messages.RECLAIM_PREFIXES, size)

    async def _call_with_shares(
        self, method: Method[PrefixLease, ReplyT], size: int
    ) -> list[ReplyT]:
        """Call `method` on every stage, with that stage's share of `size` bytes of prefix cache."""
        spec, call = self._spec, self._pool.rpc.call
        requests = (PrefixLease(spec.id, math.ceil(size * f.prefix_share)) for f in spec.footprints)
        return await together(*map(call, spec.nodes, repeat(method), requests))

    def _needed(self, demand: MemoryDemand) -> dict[str, int]:
        stages = zip(self._spec.nodes, self._spec.footprints, strict=True)
        return {node: footprint.size(demand) for node, footprint in stages}

    def _growth(self, demand: MemoryDemand) -> dict[str, int]:
        """The new size of each lease that is too small for `demand`, by node."""
        return {n: size for n, size in self._needed(demand).items() if size > self._sizes[n]}

    def _available(self) -> dict[str, int]:
        """The bytes on each node that the leases could have, besides the adapters' part."""
        available = self._pool.available(self._spec.model)
        return {node: size - _total(self._adapters, node) for node, size in available.items()}

    async def _release_idle_for(self, wanted: BytesByNode) -> bool:
        """Unload idle adapters until `wanted` fits. Return whether that is what made it fit."""
        while not _fits(wanted, self._available()) and self.release_idle:
            if not await self.release_idle():
                break
            if _fits(wanted, self._available()):
                return True
        return False

    async def _grow(self, wanted: BytesByNode, victims: Sequence[LoadedModel]) -> bool:
        async with self._resizing:
            return await self._resize(wanted, self._adapters, victims)

    async def _resize(
        self, sizes: BytesByNode, adapters: dict[str, BytesByNode], victims: Sequence[LoadedModel]
    ) -> bool:
        totals = {node: size + _total(adapters, node) for node, size in sizes.items()}
        try:
            await self._pool.claim(messages.RESIZE, self._spec, totals, victims)
        except Failure:
            await self._set_leases(sizes)  # If a node is lost, this raises and ends the pipeline.
            return False
        self._sizes, self._adapters = self._sizes | dict(sizes), adapters
        return True

    async def _set_leases(self, nodes: Iterable[str]) -> None:
        """Tell `nodes` the sizes on record, which are no more than they have granted."""
        for node in nodes:
            size = self._sizes[node] + _total(self._adapters, node)
            await self._pool.rpc.call(node, messages.RESIZE, Reserve(self._spec, size))


def _total(adapters: Mapping[str, BytesByNode], node: str) -> int:
    return sum(sizes.get(node, 0) for sizes in adapters.values())


def _fits(wanted: BytesByNode, available: BytesByNode) -> bool:
    return all(size <= available.get(node, 0) for node, size in wanted.items())


def _longest_context(spec: PipelineSpec, available: BytesByNode) -> int:
    return longest_context(spec.footprints, [available.get(node, 0) for node in spec.nodes])
