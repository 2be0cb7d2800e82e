"""The stages that this node holds. Each has a lease on its memory, from this node alone."""

import asyncio
from collections.abc import AsyncGenerator

from inference.backend.gateway import Backend
from inference.backend.loader.resident import ResidentWeights
from inference.core.concurrency import race
from inference.core.failures import lease_refused, pipeline_gone
from inference.core.spec import MemoryUse, PipelineSpec
from inference.core.step import Packet
from inference.prefix_cache.disk import DiskCache
from inference.prefix_cache.offloader import BlockFile
from node.base.config import format_size
from node.cluster import messages
from node.cluster.messages import ExportBlocks, FetchBlocks, Release, Reserve
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.expert_pools import RESIZE_EXPERTS
from node.memory.leases import LeaseLedger, PrefixLeases
from node.models.registry import ModelRegistry
from node.workers.disk_tier import DiskTierService
from node.workers.stage import HeldStage
from node.workers.tensor.group import serve_ranks
from node.workers.tensor.process import RankProcess


class StageManager:
    """Grants leases on this node's memory, and holds a HeldStage for each, by pipeline id."""

    def __init__(
        self,
        view: ClusterView,
        rpc: Rpc,
        backend: Backend,
        registry: ModelRegistry,
        disk: DiskCache,
        *,
        wire: bool,
    ) -> None:
        self.view, self.rpc, self.backend, self.registry = view, rpc, backend, registry
        self.wire = wire
        self._ledger = LeaseLedger(view.own.budget)
        self._held: dict[str, HeldStage] = {}
        self.prefixes = PrefixLeases(view, rpc, self._ledger, lambda: self.publish(urgent=False))
        self.disk_tiers = DiskTierService(view, rpc, disk)
        serve_ranks(rpc, self._rank_of)
        rpc.serve(messages.RESERVE, self._reserve)
        rpc.serve(messages.RESIZE, self._resize)
        rpc.serve(RESIZE_EXPERTS, lambda call: self.get(call.pipeline).resize_experts(call.size))
        rpc.serve(messages.LOAD, lambda pipeline: self.get(pipeline).load())
        rpc.serve_stream(messages.PACKETS, self._packets)
        rpc.serve(messages.FETCH_BLOCKS, self._fetch_blocks)
        rpc.serve_stream(messages.EXPORT_BLOCKS, self._export_blocks)
        rpc.serve(messages.RELEASE, self._release)

    @property
    def sequences(self) -> int:
        """How many sequences have a KV cache on this node."""
        own = sum(stage.shard.sequences for stage in self._held.values() if stage.shard)
        return own + sum(rank.report.sequences for rank in self._ranks())

    def ranks_memory(self) -> list[MemoryUse]:
        return [rank.report.memory for rank in self._ranks()]

    def get(self, pipeline: str) -> HeldStage:
        if pipeline not in self._held:
            raise pipeline_gone()
        return self._held[pipeline]

    def borrowers_of(self, lender: HeldStage) -> list[HeldStage]:
        return [stage for stage in self._held.values() if stage.lender == lender.spec.id]

    def forget(self, stage: HeldStage) -> None:
        del self._held[stage.spec.id]
        self._ledger.release(stage.spec.id)
        self.prefixes.close(stage.spec.id)
        self.publish()

    def publish(self, *, urgent: bool = True) -> None:
        ledger, prefixes = self._ledger, self.prefixes.sizes
        leases = (s.lease(ledger.sizes[key], prefixes.get(key, 0)) for key, s in self._held.items())
        # The sum may exceed the budget while prefix caches shrink for a new lease.
        used = min(ledger.budget, ledger.used + sum(prefixes.values()))
        self.view.update(urgent=urgent, leases=tuple(leases), used=used)

    async def offload(self) -> None:
        """Write the prefix-cache blocks that are not yet on disk."""
        for stage in list(self._held.values()):
            if stage.offloader:  # A rank's process offloads by itself as it ends.
                await stage.offloader.offload()

    async def limit_memory(self) -> None:
        """Give MLX the budget, and have it wire the weights that are held in this process."""
        own = sum(stage.most_weights for stage in self._held.values() if not stage.spec.group)
        await self.backend.limit_memory(self._ledger.budget, own if self.wire else 0)

    def _ranks(self) -> list[RankProcess]:
        return [stage.rank for stage in self._held.values() if stage.rank]

    def _rank_of(self, pipeline: str) -> RankProcess:
        stage = self.get(pipeline)
        if not (stage.rank and stage.rank.is_running):
            raise pipeline_gone()
        return stage.rank

    async def _reserve(self, request: Reserve) -> None:
        """Grant a new stage its lease. It takes over retained weights of the same files."""
        spec = request.spec
        resident = empty = ResidentWeights()
        if not self.view.own.takes_work or self.view.own.id not in spec.nodes:
            raise self.view.lost(self.view.own.id)
        if spec.group and not self.view.own.allows_tensor:
            raise lease_refused(f"{self.view.own.name!r} does not allow tensor mode.")
        try:
            for old in [stage for stage in self._held.values() if stage.spec.model == spec.model]:
                if old.life.reason and (old.spec.is_prefill_only or not spec.is_prefill_only):
                    await old.release(keep_weights=True)
                    if _may_take_weights(request, old):
                        resident, old.resident = old.resident, resident
                    await old.release(keep_weights=False)
            await self._grant(request)
        except BaseException:
            if resident is not empty:  # No lease covers these weights any more.
                await self.backend.unload(resident)
            raise
        lender = spec.stages[spec.nodes.index(self.view.own.id)].lender
        if lender and (lender not in self._held or self._held[lender].life.reason):
            self._ledger.release(spec.id)
            raise pipeline_gone()
        if spec.id not in self._held:
            self._held[spec.id] = HeldStage(spec, resident, self)
            self.prefixes.open(spec.id, spec.head)
        self.publish()
        await self.prefixes.shrink_to_fit()

    async def _resize(self, request: Reserve) -> None:
        stage = self.get(request.spec.id)
        await self._grant(request, stage)
        self.publish()
        await self.prefixes.shrink_to_fit()

    async def _grant(self, request: Reserve, stage: HeldStage | None = None) -> None:
        """Grant a lease. `stage` is the one being resized.

        To make room it releases ended stages, and then those of prefill pipelines. A prefill
        pipeline takes only free memory.
        """
        while not (stage and stage.life.reason):
            if self._ledger.grant(request.spec.id, request.size, request.replacing):
                return
            held = self._held.values()
            spare = [s for s in held if s.life.reason] + [s for s in held if s.spec.is_prefill_only]
            if not spare or request.spec.is_prefill_only:
                needs = f"the {format_size(request.size)} that {request.spec.model!r} needs there"
                raise lease_refused(f"{self.view.own.name!r} has not got {needs}.")
            await spare[0].release(keep_weights=False)
        raise pipeline_gone()

    async def _packets(self, pipeline: str) -> AsyncGenerator[Packet]:
        async for packet in self.get(pipeline).outbox:
            yield packet

    async def _fetch_blocks(self, request: FetchBlocks) -> int:
        return await self.get(request.pipeline).fetch_blocks(request)

    def _export_blocks(self, request: ExportBlocks) -> AsyncGenerator[BlockFile]:
        return self.get(request.pipeline).export_blocks(request.wanted)

    async def _release(self, request: Release) -> None:
        if stage := self._held.get(request.pipeline):
            await stage.release(keep_weights=request.keep_weights)


def _may_take_weights(request: Reserve, old: HeldStage) -> bool:
    spec = request.spec
    same = (old.spec.fingerprint, old.spec.dtype) == (spec.fingerprint, spec.dtype)
    # Weights that the stage does not need are held until it loads, maybe for minutes.
    fits = old.weights <= request.size
    return same and fits and not (spec.group or spec.is_prefill_only)


async def release_everywhere(
    view: ClusterView, rpc: Rpc, spec: PipelineSpec, *, keep_weights: bool = False
) -> None:
    """Release a pipeline's stage on each node. One that cannot be reached lets its lease expire."""

    async def release(node: str) -> None:
        call = rpc.call(node, messages.RELEASE, Release(spec.id, keep_weights))
        await race(call, view.until(lambda: view.is_failing(node)))

    await asyncio.gather(*map(release, spec.nodes), return_exceptions=True)
