"""Loading a pipeline's stages, and running the engine that suits its model, on its head."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from inference.core.concurrency import together
from inference.core.failures import (
    Failure,
    FailureKind,
    native_error_kind,
)
from inference.engine.diffusion import DiffusionEngine
from inference.engine.head import Engine
from inference.engine.stage import StageShard
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.proposers import Drafting
from node.cluster import messages
from node.memory.eviction import UsageTracker
from node.memory.pool import PipelineAllocator
from node.workers.prefill_pipeline import DecodingCopy, PrefillSharing
from node.workers.stage import HeldStage
from node.workers.stage_manager import StageManager
from node.workers.tensor.group import GroupEngine, form_group


class EngineRunner:
    """Starts and runs one pipeline's engine. A failure to start names the node that caused it."""

    def __init__(
        self,
        stage: HeldStage,
        stages: StageManager,
        allocator: PipelineAllocator,
        usage: UsageTracker,
        share_prefill: Callable[[DecodingCopy], PrefillSharing],
    ) -> None:
        self._spec, self._stage, self._stages, self._view = stage.spec, stage, stages, stages.view
        self._allocator, self._usage, self._share_prefill = allocator, usage, share_prefill
        # None until the stages have loaded, and always for a model that only runs jobs.
        self.engine: Engine | GroupEngine | DiffusionEngine | None = None
        self.sharing: PrefillSharing | None = None
        self._is_reading_weights = True
        self._failed_node: str | None = None  # Where a step first failed, as the ring reported it.

    async def run(self, once_started: Callable[[], Awaitable[None]]) -> None:
        """Load every stage, and then run the engine and `once_started` together."""
        rpc, spec = self._stages.rpc, self._spec
        await together(*map(self._load_stage, spec.nodes))
        self._is_reading_weights = False
        loops = [self._run_engine(self._stage.shard)] if self._stage.shard else []
        if rank := self._stage.rank:
            disk_tier = self._stages.disk_tiers.for_pipeline(spec)
            self.engine = await form_group(spec, rank, rpc, self._allocator, disk_tier)
            loops = [self.engine.run()]
        if denoiser := self._stage.denoiser:
            self.engine = DiffusionEngine(denoiser, self._stage.executor, self._allocator)
            loops = [self.engine.run()]
        await together(*loops, once_started())

    async def warm_up(self) -> None:
        if self.engine:
            try:
                await self.engine.warm_up()
            except Failure as failure:  # A step's error goes round the ring as MLX's own words.
                is_internal = failure.kind is FailureKind.INTERNAL
                kind = native_error_kind(failure.message) if is_internal else None
                failure = replace(failure, kind=kind or failure.kind)
                raise self._blaming(self._failed_node or self._spec.head, failure) from None

    async def until_stage_ends(self) -> None:
        """Raise once the head's own stage has ended."""
        reason = await self._stage.life.wait_for_end()
        raise self._blaming(self._spec.head, reason) if self._is_reading_weights else reason

    async def _load_stage(self, node: str) -> None:
        try:
            await self._stages.rpc.call(node, messages.LOAD, self._spec.id)
        except Failure as failure:
            raise self._blaming(node, failure) from None

    async def _run_engine(self, shard: StageShard) -> None:
        async def receive_from_ring() -> None:
            async with aclosing(self._stage.inbox()) as inbox:
                async for packet in inbox:
                    if packet.error and not self._failed_node:
                        self._failed_node = spec.nodes[packet.failed_stage % len(spec.nodes)]
                    engine.receive(packet)

        spec, split = self._spec, len(self._spec.stages) > 1
        on_cpu = self._view.own.device.kind == "cpu"
        executor = self._stage.executor
        config = SchedulerConfig.of(
            stages=len(spec.stages),
            devices=spec.devices,
            supports_batching=shard.supports_batching,
            on_cpu=on_cpu,
        )
        disk_tier = self._stages.disk_tiers.for_pipeline(spec)
        if not split:
            salt = disk_tier.salt if disk_tier else ""
            copy = DecodingCopy(self._stage, shard, config, salt, self._usage)
            self.sharing = self._share_prefill(copy)
        self.engine = engine = Engine(
            shard,
            executor,
            config,
            self._stage.outbox.put if split else None,
            self._allocator,
            disk_tier,
            Drafting.of(spec, shard, executor, on_cpu=on_cpu),
            helper=self.sharing,
        )
        await together(engine.run(), self.sharing.run() if self.sharing else receive_from_ring())

    def _blaming(self, node: str, failure: Failure) -> Failure:
        """The failure of a stage's load, with its node if another node might do better.

        One might even with an unusable model, since a node can lack a package or a flag.
        """
        if failure.kind.is_loss or failure.kind is FailureKind.MODEL_CHANGED:
            return failure
        return replace(failure, message=f"On {self._view.name_of(node)!r}: {failure}", node=node)
