"""The stages that this node holds. Each has a lease on its memory, from this node alone."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path

from inference.backend.gateway import Backend
from inference.backend.loader.resident import ResidentWeights
from inference.core.concurrency import Mailbox, race, together, within
from inference.core.diffusion import DiffusionModel
from inference.core.failures import Failure, FailureKind, lease_refused, pipeline_gone
from inference.core.jobs import TaskModel
from inference.core.spec import MemoryUse, PipelineSpec, Shard
from inference.core.step import Packet
from inference.engine.stage import StageShard, run_stage
from inference.prefix_cache.disk import DiskCache
from inference.prefix_cache.offloader import BlockFile, KVOffloader, WantedBlocks
from node.base.config import format_size
from node.base.tasks import Lifetime
from node.cluster import messages
from node.cluster.messages import ExportBlocks, FetchBlocks, Lease, Release, Reserve
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.expert_pools import RESIZE_EXPERTS, pool_size
from node.memory.leases import LeaseLedger, PrefixLeases
from node.models.registry import ModelRegistry
from node.workers.disk_tier import DiskTierService
from node.workers.tensor.group import serve_ranks
from node.workers.tensor.process import RankProcess
from node.workers.tensor.protocol import WorkerConfig

log = logging.getLogger(__name__)

LEASE_SECONDS = 10.0  # A lease expires after this long without its head announcing the pipeline.
RETAIN_WEIGHTS_SECONDS = 10.0  # How long a lost pipeline's weights wait for its replacement.


class HeldStage:
    """One pipeline's stage on this node, from the grant of its lease until its memory is free.

    Once loaded it has a `shard` of layers, a `task_model` that does not generate, a diffusion
    `denoiser`, or a `rank` in a child process. If its pipeline is lost it retains its weights
    for RETAIN_WEIGHTS_SECONDS, so that the next pipeline need not read them again.

    A stage of a prefill pipeline may use the weights of a `lender`, and then ends before it does.
    """

    def __init__(
        self, spec: PipelineSpec, resident: ResidentWeights, manager: "StageManager"
    ) -> None:
        self.spec, self.resident, self._manager = spec, resident, manager
        self._index = spec.nodes.index(manager.view.own.id)
        self.lender = spec.stages[self._index].lender
        self._footprint = spec.footprints[self._index]
        self._expert_pool = pool_size(self._footprint, spec.stages[self._index].lease)
        self.most_weights = self.weights  # A pool that has given way grows to this size again.
        self.shard: StageShard | None = None
        self.task_model: TaskModel | None = None
        self.denoiser: DiffusionModel | None = None
        self.rank: RankProcess | None = None
        self.offloader: KVOffloader | None = None
        self.executor = manager.backend.executor.new_queue()  # For every call to the loaded model.
        self.outbox = Mailbox[Packet]()
        self.retains_weights = False
        self.draft_failure = ""  # Why it lacks the draft head that was planned for it.
        self._load_requested, self._loaded = asyncio.Event(), asyncio.Event()
        self._closed, self._evicted = asyncio.Event(), asyncio.Event()
        self.life = Lifetime(lambda: race(self._run(), self._hold_lease()), self._clean_up)

    @property
    def weights(self) -> int:
        """The part of its lease for weights, with the pool of any experts that it offloads."""
        return 0 if self.lender else self._footprint.weights + self._expert_pool

    async def resize_experts(self, size: int) -> None:
        self._expert_pool = size
        if experts := self.resident.experts:
            await self.executor.run(experts.resize, size)
            self._manager.publish()

    async def drop_draft(self, spec: PipelineSpec) -> None:
        """Free the drafter. `spec` is the pipeline's without it."""
        self.spec, self._footprint = spec, spec.footprints[self._index]
        self.most_weights = self.weights
        if self.shard:
            await self.executor.run(self.shard.drop_draft)
        await self._manager.limit_memory()

    def lease(self, size: int, prefixes: int) -> Lease:
        spec, stage = self.spec, self.spec.stages[self._index]
        layers = stage.start, stage.stop
        loaded = self.rank.report.loaded if self.rank else self.resident.size
        return Lease(
            spec.id,
            spec.model,
            size,
            layers,
            self.weights,
            loaded,
            self.retains_weights,
            prefixes,
            spec.is_prefill_only,
            experts=experts.use() if (experts := self.resident.experts) else None,
        )

    async def load(self) -> None:
        """Start loading, and wait until that is done."""
        self._load_requested.set()
        await race(self._loaded.wait(), self.life.wait_for_end())
        if self.life.reason:
            raise self.life.reason

    def inbox(self) -> AsyncGenerator[Packet]:
        """The packets from the stage before this one. The head's come from the last stage."""
        previous = self.spec.nodes[self._index - 1]
        return self._manager.rpc.stream(previous, messages.PACKETS, self.spec.id)

    async def fetch_blocks(self, request: FetchBlocks) -> int:
        """Read blocks for a sequence. Return how many leading ones it has."""
        sequence, blocks = request.sequence, request.blocks
        if self.rank and self.rank.is_running:
            return await self.rank.fetch_blocks(sequence, blocks)
        if not self.offloader:
            return 0
        if not (source := request.source):
            return await self.offloader.fetch(sequence, blocks)

        def read(node: str, wanted: WantedBlocks) -> AsyncGenerator[BlockFile]:
            call = ExportBlocks(source.id, wanted)
            return self._manager.rpc.stream(node, messages.EXPORT_BLOCKS, call)

        return await self.offloader.pull(sequence, blocks, [partial(read, n) for n in source.nodes])

    def export_blocks(self, wanted: WantedBlocks) -> AsyncGenerator[BlockFile]:
        if not self.offloader:
            raise pipeline_gone()
        return self.offloader.export(wanted)

    async def release(self, *, keep_weights: bool) -> None:
        """End the stage, and wait until it is unloaded. With `keep_weights`, those stay."""
        self.life.end(pipeline_gone())
        if keep_weights:
            await self._closed.wait()
        else:
            self._evicted.set()
            await self.life.wait_cleaned_up()

    async def _run(self) -> None:
        await self._load_requested.wait()
        spec, backend, registry = self.spec, self._manager.backend, self._manager.registry
        if spec.kind.is_autoregressive:
            stage, store = spec.stages[self._index], str(registry.store_folder)
            shard = Shard(stage.start, stage.stop, spec.dtype, spec.kv_bits, self._footprint, store)
            folder = await registry.shard_folder(spec, shard)
            draft_folder = await self._fetch_draft()
            if spec.group:
                await self._run_rank(folder, shard, draft_folder)
                return
            disk_tiers = self._manager.disk_tiers
            disk = None if spec.is_prefill_only else disk_tiers.disk
            if self.lender:
                lent = self._manager.get(self.lender).resident
                await backend.executor.run(self.resident.borrow, lent)
            # Wire memory first, or macOS would compress early weights while later ones are read.
            await self._manager.limit_memory()
            self.shard = await backend.load(folder, shard, self.resident, disk)
            await self.resize_experts(self._expert_pool)
            if draft_folder:
                load_draft = self.shard.load_draft
                await self.executor.run(load_draft, draft_folder, spec.dtype, spec.speculation)
            self.offloader = KVOffloader(self.shard, self.executor, disk, disk_tiers)
        else:
            folder = await registry.whole_folder(spec.model)
            await self._manager.limit_memory()
            if spec.kind.generates:
                self.denoiser = await backend.load_diffusion_model(folder, spec.dtype)
            else:
                self.task_model = await backend.load_task_model(folder, spec.kind, spec.dtype)
        self._loaded.set()
        if self.shard and self.offloader:
            await race(self._run_steps(self.shard), self.offloader.offload_forever())
        await asyncio.Future()

    async def _fetch_draft(self) -> Path | None:
        """The folder of the drafter that this stage loads, if any.

        A head that nobody named may be missing, except on a rank, since all must draft alike.
        """
        spec = self.spec
        if not (spec.speculation.has_weights and (self._index == 0 or spec.group)):
            return None
        try:
            return await self._manager.registry.draft_folder(spec)
        except Failure as failure:
            is_cancelled = failure.kind is FailureKind.DOWNLOAD_CANCELLED
            if is_cancelled or spec.group or not spec.speculation.is_automatic:
                raise
            self.draft_failure = f"Its draft head could not be fetched. {failure}"
            log.warning("%r: %s", spec.model, self.draft_failure)
            return None

    async def _run_rank(self, folder: Path, shard: Shard, draft_folder: Path | None) -> None:
        """Run a rank's process. It counts as loaded once it is ready to join its group."""

        async def prepare() -> None:
            await rank.prepare()
            self._loaded.set()

        manager, disk = self._manager, self._manager.disk_tiers.disk
        config = WorkerConfig(
            self.spec,
            self._index,
            shard,
            str(folder.absolute()),
            manager.view.own.budget,
            self.weights if manager.wire else 0,
            manager.backend.trusts_remote_code,
            (str(disk.folder.absolute()), disk.limit) if disk else None,
            str(draft_folder.absolute()) if draft_folder else None,
        )
        self.rank = rank = RankProcess(config)
        await rank.start(manager.disk_tiers)
        await together(rank.supervise(), prepare())

    async def _run_steps(self, shard: StageShard) -> None:
        if self._index > 0:
            async with aclosing(self.inbox()) as inbox:
                await run_stage(shard, self.executor, inbox, self.outbox.put)
        await asyncio.Future()  # The head's shard is run by the Pipeline's engine.

    async def _hold_lease(self) -> None:
        """Raise once a node of the pipeline fails, or its head stops announcing the pipeline."""
        view, clock = self._manager.view, asyncio.get_running_loop().time
        renewed = clock()
        while not (lost := next(filter(view.is_failing, self.spec.nodes), None)):
            announced = (spec for p in view.placements() for spec in (p.spec, p.prefill) if spec)
            if any(spec.id == self.spec.id for spec in announced):
                renewed = clock()
            elif clock() - renewed > LEASE_SECONDS:
                raise pipeline_gone()
            await within(1, view.changed())
        raise view.lost(lost)

    async def _clean_up(self, reason: Failure) -> None:
        """Free the stage's memory. Whatever fails, the lease is released and waiters return."""
        manager, model = self._manager, self.spec.model
        self.outbox.close(reason)
        self.executor.close()  # So that unloading, on the main queue, follows the last step.
        try:
            for borrower in manager.borrowers_of(self):
                await borrower.release(keep_weights=False)
            if self.rank:
                with logging_errors(f"Stopping the rank of {model!r}"):
                    await self.rank.stop(reason)
            with logging_errors(f"Unloading {model!r}"):
                await self._unload(reason)
        finally:
            self._closed.set()  # Waiters run only after `forget`, since nothing is awaited between.
            manager.forget(self)
        with logging_errors("Setting MLX's memory limits"):
            await manager.limit_memory()

    async def _unload(self, reason: Failure) -> None:
        """Close the shard, and then the weights, which wait a while if the pipeline was lost."""
        manager, loaded = self._manager, self.shard or self.task_model or self.denoiser
        self.shard = self.task_model = self.denoiser = self.offloader = None
        try:
            may_retain = not (self._evicted.is_set() or self.spec.is_prefill_only)
            if loaded and reason.kind.is_loss and may_retain:
                await manager.backend.unload(loaded)
                loaded, self.retains_weights = None, True
                manager.prefixes.close(self.spec.id)
                manager.publish()
                self._closed.set()
                await within(RETAIN_WEIGHTS_SECONDS, self._evicted.wait())
            await manager.backend.unload(loaded, self.resident)
        except Exception:
            # The weights are most of the memory, and go even if the shard did not close.
            await manager.backend.unload(self.resident)
            raise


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
        spec, resident = request.spec, ResidentWeights()
        if not self.view.own.takes_work or self.view.own.id not in spec.nodes:
            raise self.view.lost(self.view.own.id)
        if spec.group and not self.view.own.allows_tensor:
            raise lease_refused(f"{self.view.own.name!r} does not allow tensor mode.")
        for old in [stage for stage in self._held.values() if stage.spec.model == spec.model]:
            if old.life.reason and (old.spec.is_prefill_only or not spec.is_prefill_only):
                await old.release(keep_weights=True)
                same = (old.spec.fingerprint, old.spec.dtype) == (spec.fingerprint, spec.dtype)
                # Weights that the stage does not need are held until it loads, maybe for minutes.
                fits = old.weights <= request.size
                if same and fits and not (spec.group or spec.is_prefill_only):
                    resident, old.resident = old.resident, resident
                await old.release(keep_weights=False)
        await self._grant(request)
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


@contextmanager
def logging_errors(action: str) -> Iterator[None]:
    """Log an error in one part of a clean-up, so that the other parts still run."""
    try:
        yield
    except Exception:
        log.exception("%s failed", action)


async def release_everywhere(
    view: ClusterView, rpc: Rpc, spec: PipelineSpec, *, keep_weights: bool = False
) -> None:
    """Release a pipeline's stage on each node. One that cannot be reached lets its lease expire."""

    async def release(node: str) -> None:
        call = rpc.call(node, messages.RELEASE, Release(spec.id, keep_weights))
        await race(call, view.until(lambda: view.is_failing(node)))

    await asyncio.gather(*map(release, spec.nodes), return_exceptions=True)
