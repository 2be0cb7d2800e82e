"""LoRA adapters on a pipeline: the head leases memory for one, and each stage loads its part."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from inference.core.adapters import AdapterHolder, AdapterNeeds, AdapterRevision
from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind, pipeline_gone
from inference.core.spec import PipelineSpec
from inference.scheduler.memory import MAX_WAIT_SECONDS, RETRY_SECONDS
from node.base.config import format_size
from node.base.tasks import SingleFlight
from node.cluster.methods import Method
from node.memory.pool import MemoryPool, PipelineAllocator
from node.workers.stage import HeldStage
from node.workers.stage_manager import StageManager

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_IDLE_ADAPTERS = 16  # Of one pipeline.


@dataclass(frozen=True)
class StageAdapter:
    """Names an adapter on one pipeline's stage."""

    pipeline: str
    adapter: AdapterRevision


# To any stage. The first replies with the bytes that the stage's part would take.
MEASURE_ADAPTER = Method[StageAdapter, int]("measure_adapter", StageAdapter, int)
LOAD_ADAPTER = Method[StageAdapter, None]("load_adapter", StageAdapter, None)
UNLOAD_ADAPTER = Method[StageAdapter, None]("unload_adapter", StageAdapter, None)


class StageAdapters:
    """Serves the calls with which heads load adapters onto this node's stages."""

    def __init__(self, stages: StageManager) -> None:
        self._stages = stages
        stages.rpc.serve(MEASURE_ADAPTER, partial(self._on_stage, self._measure))
        stages.rpc.serve(LOAD_ADAPTER, partial(self._on_stage, self._load))
        stages.rpc.serve(UNLOAD_ADAPTER, partial(self._on_stage, self._unload))

    async def _on_stage(
        self, work: Callable[[HeldStage, AdapterRevision], Awaitable[T]], call: StageAdapter
    ) -> T:
        """Do `work`, unless the stage ends first."""

        async def until_ended() -> T:
            raise await stage.life.wait_for_end()

        stage = self._stages.get(call.pipeline)
        return await race(work(stage, call.adapter), until_ended())

    async def _needs(self, stage: HeldStage, adapter: AdapterRevision) -> AdapterNeeds:
        local = await self._stages.registry.adapters.manifest(adapter)
        return await stage.executor.run(_holder(stage).needs, local.path)

    async def _measure(self, stage: HeldStage, adapter: AdapterRevision) -> int:
        return (await self._needs(stage, adapter)).size

    async def _load(self, stage: HeldStage, adapter: AdapterRevision) -> None:
        files, needs = self._stages.registry.adapters, await self._needs(stage, adapter)
        local = await files.with_tensors(adapter, set(needs.tensors))
        try:
            await stage.executor.run(_holder(stage).load, adapter.key, local.path)
        finally:  # A trainer may have written over the file while it was read.
            await files.check_unchanged(local)

    async def _unload(self, stage: HeldStage, adapter: AdapterRevision) -> None:
        await stage.executor.run(_holder(stage).unload, adapter.key)


def _holder(stage: HeldStage) -> AdapterHolder:
    if stage.life.reason or not stage.shard:
        raise pipeline_gone()
    return stage.shard.adapters


class PipelineAdapters:
    """On a head: the adapters that every stage has loaded, and the requests that use each.

    An adapter is loaded by its first request. Once idle it stays, until its memory is needed, it is
    retrained, or MAX_IDLE_ADAPTERS others have been used since.
    """

    def __init__(self, spec: PipelineSpec, pool: MemoryPool, allocator: PipelineAllocator) -> None:
        self._spec, self._pool, self._allocator = spec, pool, allocator
        self._loaded: dict[AdapterRevision, None] = {}  # Least recently used first.
        self._requests = Counter[AdapterRevision]()
        self._loading, self._unloading = SingleFlight[None](), SingleFlight[None]()
        allocator.release_idle = self._unload_oldest

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted({adapter.model for adapter in self._loaded}))

    @asynccontextmanager
    async def use(self, adapter: AdapterRevision | None) -> AsyncIterator[None]:
        """Keep `adapter` loaded on every stage, if there is one."""
        if not adapter:
            yield
            return
        if self._spec.group:
            message = "In tensor mode this model takes no adapter. Load it with --mode pipeline."
            raise Failure(FailureKind.TENSOR_MODE_UNAVAILABLE, message, "model")
        self._requests[adapter] += 1
        try:
            if adapter not in self._loaded:
                await self._loading.run(adapter, partial(self._load, adapter))
            self._loaded[adapter] = self._loaded.pop(adapter)
            yield
        finally:
            self._requests -= Counter([adapter])

    async def _load(self, adapter: AdapterRevision) -> None:
        if adapter in self._unloading.keys:
            await self._unload(adapter)
        while outdated := next((old for old in self._idle() if old.model == adapter.model), None):
            await self._unload(outdated)
        while len(self._idle()) >= MAX_IDLE_ADAPTERS:
            await self._unload_oldest()
        sizes = await self._call_stages(MEASURE_ADAPTER, adapter)
        try:
            await self._lease(adapter, dict(zip(self._spec.nodes, sizes, strict=True)))
            await self._call_stages(LOAD_ADAPTER, adapter)
        except Failure:
            with suppress(Failure):  # A stage that cannot be reached ends the whole pipeline.
                await self._free(adapter)
            raise
        self._loaded[adapter] = None
        size = format_size(sum(sizes))
        log.info("%r has loaded the adapter %r (%s)", self._spec.model, adapter.model, size)

    async def _lease(self, adapter: AdapterRevision, sizes: dict[str, int]) -> None:
        """Add `sizes`, by node, to the leases. It waits a while for memory that is in use."""
        spec, pool, clock = self._spec, self._pool, asyncio.get_running_loop().time
        deadline, most = clock() + MAX_WAIT_SECONDS, pool.available_when_idle(spec.model)
        needs = f"The adapter {adapter.model!r} needs {format_size(sum(sizes.values()))}"
        if any(s.lease + sizes[s.node] > most[s.node] for s in spec.stages if s.node in most):
            # An extra replica's request goes to the first, whose nodes may have more.
            kind = (
                FailureKind.OUT_OF_MEMORY
                if pool.is_extra(spec)
                else FailureKind.INSUFFICIENT_MEMORY
            )
            message = f"{needs}, which does not fit beside {spec.model!r}. Raise --memory."
            raise Failure(kind, message, "model")
        while not await self._allocator.lease_adapter(adapter.key, sizes):
            if pool.is_extra(spec) or clock() > deadline:
                message = f"{needs}, and other requests hold that memory. Ask again later."
                raise Failure(FailureKind.OUT_OF_MEMORY, message, "model")
            await asyncio.sleep(RETRY_SECONDS)

    def _idle(self) -> list[AdapterRevision]:
        return [adapter for adapter in self._loaded if not self._requests[adapter]]

    async def _unload_oldest(self) -> bool:
        """Unload the least recently used idle adapter. Return whether there was one."""
        if idle := self._idle():
            await self._unload(idle[0])
        return bool(idle)

    async def _unload(self, adapter: AdapterRevision) -> None:
        self._loaded.pop(adapter, None)
        await self._unloading.run(adapter, partial(self._free, adapter))

    async def _free(self, adapter: AdapterRevision) -> None:
        await self._call_stages(UNLOAD_ADAPTER, adapter)
        await self._allocator.release_adapter(adapter.key)

    async def _call_stages(
        self, method: Method[StageAdapter, T], adapter: AdapterRevision
    ) -> list[T]:
        call = StageAdapter(self._spec.id, adapter)
        return await together(*(self._pool.rpc.call(n, method, call) for n in self._spec.nodes))
