"""The life of one stage on this node, from its lease through loading to its release."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from inference.backend.gateway import Backend
from inference.backend.loader.resident import ResidentWeights
from inference.core.concurrency import Mailbox, race, together, within
from inference.core.diffusion import DiffusionModel
from inference.core.failures import Failure, FailureKind, pipeline_gone
from inference.core.jobs import TaskModel
from inference.core.spec import PipelineSpec, Shard
from inference.core.step import Packet
from inference.engine.stage import StageShard, run_stage
from inference.prefix_cache.offloader import BlockFile, KVOffloader, WantedBlocks
from node.base.tasks import Lifetime
from node.cluster import messages
from node.cluster.messages import ExportBlocks, FetchBlocks, Lease
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.expert_pools import pool_size
from node.memory.leases import PrefixLeases
from node.models.registry import ModelRegistry
from node.workers.disk_tier import DiskTierService
from node.workers.tensor.process import RankProcess
from node.workers.tensor.protocol import WorkerConfig

log = logging.getLogger(__name__)

LEASE_SECONDS = 10.0  # A lease expires after this long without its head announcing the pipeline.
RETAIN_WEIGHTS_SECONDS = 10.0  # How long a lost pipeline's weights wait for its replacement.


class StageHost(Protocol):
    """What a stage needs of its node. `StageManager` implements it."""

    view: ClusterView
    rpc: Rpc
    backend: Backend
    registry: ModelRegistry
    prefixes: PrefixLeases
    disk_tiers: DiskTierService
    wire: bool

    def get(self, pipeline: str) -> "HeldStage": ...

    def borrowers_of(self, lender: "HeldStage") -> list["HeldStage"]: ...

    def forget(self, stage: "HeldStage") -> None: ...

    def publish(self) -> None: ...

    async def limit_memory(self) -> None: ...


class HeldStage:
    """One pipeline's stage on this node, from the grant of its lease until its memory is free.

    Once loaded it has a `shard` of layers, a `task_model` that does not generate, a diffusion
    `denoiser`, or a `rank` in a child process. If its pipeline is lost it retains its weights
    for RETAIN_WEIGHTS_SECONDS, so that the next pipeline need not read them again.

    A stage of a prefill pipeline may use the weights of a `lender`, and then ends before it does.
    """

    def __init__(self, spec: PipelineSpec, resident: ResidentWeights, host: StageHost) -> None:
        self.spec, self.resident, self._host = spec, resident, host
        self._index = spec.nodes.index(host.view.own.id)
        self.lender = spec.stages[self._index].lender
        self._footprint = spec.footprints[self._index]
        self._expert_pool = pool_size(self._footprint, spec.stages[self._index].lease)
        self.most_weights = self.weights  # A pool that has given way grows to this size again.
        self.shard: StageShard | None = None
        self.task_model: TaskModel | None = None
        self.denoiser: DiffusionModel | None = None
        self.rank: RankProcess | None = None
        self.offloader: KVOffloader | None = None
        self.executor = host.backend.executor.new_queue()  # For every call to the loaded model.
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
            self._host.publish()

    async def drop_draft(self, spec: PipelineSpec) -> None:
        """Free the drafter. `spec` is the pipeline's without it."""
        self.spec, self._footprint = spec, spec.footprints[self._index]
        self.most_weights = self.weights
        if self.shard:
            await self.executor.run(self.shard.drop_draft)
        await self._host.limit_memory()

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
        return self._host.rpc.stream(previous, messages.PACKETS, self.spec.id)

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
            return self._host.rpc.stream(node, messages.EXPORT_BLOCKS, call)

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
        spec, backend, registry = self.spec, self._host.backend, self._host.registry
        if spec.kind.is_autoregressive:
            stage, store = spec.stages[self._index], str(registry.store_folder)
            shard = Shard(stage.start, stage.stop, spec.dtype, spec.kv_bits, self._footprint, store)
            folder = await registry.shard_folder(spec, shard)
            draft_folder = await self._fetch_draft()
            if spec.group:
                await self._run_rank(folder, shard, draft_folder)
                return
            disk_tiers = self._host.disk_tiers
            disk = None if spec.is_prefill_only else disk_tiers.disk
            if self.lender:
                lent = self._host.get(self.lender).resident
                await backend.executor.run(self.resident.borrow, lent)
            # Wire memory first, or macOS would compress early weights while later ones are read.
            await self._host.limit_memory()
            self.shard = await backend.load(folder, shard, self.resident, disk)
            await self.resize_experts(self._expert_pool)
            if draft_folder:
                load_draft = self.shard.load_draft
                await self.executor.run(load_draft, draft_folder, spec.dtype, spec.speculation)
            self.offloader = KVOffloader(self.shard, self.executor, disk, disk_tiers)
        else:
            folder = await registry.whole_folder(spec.model)
            await self._host.limit_memory()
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
            return await self._host.registry.draft_folder(spec)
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

        host, disk = self._host, self._host.disk_tiers.disk
        config = WorkerConfig(
            self.spec,
            self._index,
            shard,
            str(folder.absolute()),
            host.view.own.budget,
            self.weights if host.wire else 0,
            host.backend.trusts_remote_code,
            (str(disk.folder.absolute()), disk.limit) if disk else None,
            str(draft_folder.absolute()) if draft_folder else None,
        )
        self.rank = rank = RankProcess(config)
        await rank.start(host.disk_tiers)
        await together(rank.supervise(), prepare())

    async def _run_steps(self, shard: StageShard) -> None:
        if self._index > 0:
            async with aclosing(self.inbox()) as inbox:
                await run_stage(shard, self.executor, inbox, self.outbox.put)
        await asyncio.Future()  # The head's shard is run by the Pipeline's engine.

    async def _hold_lease(self) -> None:
        """Raise once a node of the pipeline fails, or its head stops announcing the pipeline."""
        view, clock = self._host.view, asyncio.get_running_loop().time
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
        host, model = self._host, self.spec.model
        self.outbox.close(reason)
        self.executor.close()  # So that unloading, on the main queue, follows the last step.
        try:
            for borrower in host.borrowers_of(self):
                await borrower.release(keep_weights=False)
            if self.rank:
                with logging_errors(f"Stopping the rank of {model!r}"):
                    await self.rank.stop(reason)
            with logging_errors(f"Unloading {model!r}"):
                await self._unload(reason)
        finally:
            self._closed.set()  # Waiters run only after `forget`, since nothing is awaited between.
            host.forget(self)
        with logging_errors("Setting MLX's memory limits"):
            await host.limit_memory()

    async def _unload(self, reason: Failure) -> None:
        """Close the shard, and then the weights, which wait a while if the pipeline was lost."""
        host, loaded = self._host, self.shard or self.task_model or self.denoiser
        self.shard = self.task_model = self.denoiser = self.offloader = None
        try:
            may_retain = not (self._evicted.is_set() or self.spec.is_prefill_only)
            if loaded and reason.kind.is_loss and may_retain:
                await host.backend.unload(loaded)
                loaded, self.retains_weights = None, True
                host.prefixes.close(self.spec.id)
                host.publish()
                self._closed.set()
                await within(RETAIN_WEIGHTS_SECONDS, self._evicted.wait())
            await host.backend.unload(loaded, self.resident)
        except Exception:
            # The weights are most of the memory, and go even if the shard did not close.
            await host.backend.unload(self.resident)
            raise


@contextmanager
def logging_errors(action: str) -> Iterator[None]:
    """Log an error in one part of a clean-up, so that the other parts still run."""
    try:
        yield
    except Exception:
        log.exception("%s failed", action)
