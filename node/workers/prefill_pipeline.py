"""A pipeline that only prefills, for the copy of its model that is whole on its head's node."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from inference.core.concurrency import race, together, within
from inference.core.failures import Failure, FailureKind, pipeline_gone
from inference.core.request import EngineRequest
from inference.core.spec import PipelineSpec
from inference.core.step import Block
from inference.engine.head import Engine
from inference.engine.stage import StageShard
from inference.prefix_cache.manager import PrefillHelper
from inference.scheduler.scheduler import SchedulerConfig
from node.base.tasks import Lifetime
from node.cluster import messages
from node.cluster.messages import Condition, FetchBlocks, Reserve
from node.cluster.rpc import Rpc
from node.memory.eviction import UsageTracker
from node.workers.stage import HeldStage
from node.workers.stage_manager import StageManager, release_everywhere

log = logging.getLogger(__name__)

IDLE_SECONDS = 300.0  # After which it is unloaded.


@dataclass(frozen=True)
class DecodingCopy:
    """A pipeline that is whole on this node, and that a prefill pipeline may help."""

    stage: HeldStage
    shard: StageShard
    config: SchedulerConfig
    salt: str  # Of its blocks' ids.
    usage: UsageTracker


class PrefillSharing(PrefillHelper, Protocol):
    """Decides when a decoding copy gets help, and keeps its prefill pipeline."""

    @property
    def spec(self) -> PipelineSpec | None:
        """That of the prefill pipeline, if there is one."""

    async def run(self) -> None:
        """Run for as long as the copy does."""

    def record_prefill(self, request: EngineRequest, cached: int, began: float) -> None:
        """Note that a request, which has run alone since `began`, has just got its first token."""


@dataclass
class _DecoderBlocks:
    """The engine's DiskTier: the blocks that the decoding copy has of the current prompt."""

    salt: str
    spec: PipelineSpec
    decoder: PipelineSpec
    rpc: Rpc
    blocks: Sequence[Block] = ()

    async def names(self) -> set[str]:
        return {block.id for block in self.blocks}

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        request = FetchBlocks(self.spec.id, sequence, blocks, self.decoder)
        calls = (self.rpc.call(node, messages.FETCH_BLOCKS, request) for node in self.spec.nodes)
        return min(await together(*calls))


class PrefillPipeline:
    """Leases, loads and runs a prefill pipeline, on its head.

    It takes one prompt at a time. Its leases grow for that prompt, and afterwards it keeps only its
    weights. It ends when it has been idle for IDLE_SECONDS, when one of its nodes is unwell or
    lost, or when any of them needs the memory.
    """

    def __init__(
        self,
        spec: PipelineSpec,
        copy: DecodingCopy,
        stages: StageManager,
        on_end: Callable[[Failure], None],
    ) -> None:
        self.spec, self.is_ready, self.is_busy = spec, False, False
        self._decoder, self._stages, self._on_end = copy.stage, stages, on_end
        self._view, self._rpc = stages.view, stages.rpc
        self._decoder_blocks = _DecoderBlocks(copy.salt, spec, copy.stage.spec, stages.rpc)
        self._engine: Engine | None = None
        self._ready, self._used = asyncio.Event(), asyncio.Event()
        self.life = Lifetime(lambda: race(self._run(), self._until_unwell()), self._clean_up)

    async def ready(self) -> None:
        await race(self._ready.wait(), self._until_ended())

    async def prefill(
        self, request: EngineRequest, cached: Sequence[Block], working: Mapping[str, int]
    ) -> AsyncGenerator[tuple[Block, ...]]:
        """Yield ever longer prefixes of the prompt, as their blocks can be fetched.

        The decoding copy has `cached`. `working` is the bytes to add to each node's lease.
        """
        assert self._engine and not self.is_busy
        self.is_busy, self._decoder_blocks.blocks = True, cached
        try:
            await race(self._resize(working), self._until_ended())
            async with aclosing(self._engine.prefill(request)) as prefixes:
                async for blocks in prefixes:
                    yield blocks
        finally:
            self._used.set()

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Give `blocks` to a sequence of the decoding copy. Return how many leading ones came."""
        request = FetchBlocks(self._decoder.spec.id, sequence, blocks, self.spec)
        return await race(self._decoder.fetch_blocks(request), self._until_ended())

    async def _run(self) -> None:
        spec, rpc = self.spec, self._rpc
        for stage in spec.stages:
            await rpc.call(stage.node, messages.RESERVE, Reserve(spec, stage.lease))
        head = self._stages.get(spec.id)
        await race(self._serve(head), _raise_at_end(head.life))

    async def _serve(self, head: HeldStage) -> None:
        async def receive_from_ring() -> None:
            async with aclosing(head.inbox()) as inbox:
                async for packet in inbox:
                    engine.receive(packet)

        spec = self.spec
        await together(*(self._rpc.call(node, messages.LOAD, spec.id) for node in spec.nodes))
        if not head.shard:
            raise pipeline_gone()
        config = SchedulerConfig.of(
            stages=len(spec.stages),
            devices=spec.devices,
            supports_batching=False,
            on_cpu=self._view.own.device.kind == "cpu",
        )
        executor, send = head.executor, head.outbox.put
        self._engine = engine = Engine(
            head.shard, executor, config, send, disk_tier=self._decoder_blocks
        )
        await race(engine.run(), receive_from_ring(), self._between_prompts(engine))

    async def _between_prompts(self, engine: Engine) -> None:
        """Give back each prompt's memory, without delaying its reply. Raise once long idle."""
        await engine.warm_up()
        await engine.shrink_prefix_cache(1, offload=False)
        self.is_ready = True
        self._ready.set()
        parts = (f"{self._view.name_of(s.node)!r} [{s.start}, {s.stop})" for s in self.spec.stages)
        log.info("%r can share prefill, with layers on %s", self.spec.model, ", ".join(parts))
        while await within(IDLE_SECONDS, self._used.wait()) or self.is_busy:
            if self._used.is_set():
                self._used.clear()
                await engine.shrink_prefix_cache(1, offload=False)
                await self._resize({})
                self.is_busy = False
        raise pipeline_gone()

    async def _resize(self, working: Mapping[str, int]) -> None:
        sizes = {s.node: s.lease + working.get(s.node, 0) for s in self.spec.stages}
        resize = partial(Reserve, self.spec)
        await together(*(self._rpc.call(n, messages.RESIZE, resize(sizes[n])) for n in sizes))

    async def _until_unwell(self) -> None:
        def is_unwell(node: str) -> bool:
            state = self._view.nodes.get(node)
            return not state or state.condition is not Condition.WELL

        await self._view.until(lambda: any(map(is_unwell, self.spec.nodes)))
        raise Failure(FailureKind.NODE_LOST, "One of its nodes is gone, or short of memory.")

    async def _until_ended(self) -> int:
        raise await self.life.wait_for_end()

    async def _clean_up(self, reason: Failure) -> None:
        log.info("%r stops sharing prefill: %s", self.spec.model, reason)
        self.is_ready = False
        if self._engine:
            self._engine.fail(reason)
        self._on_end(reason)
        await release_everywhere(self._view, self._rpc, self.spec)


async def _raise_at_end(life: Lifetime) -> None:
    raise await life.wait_for_end()
