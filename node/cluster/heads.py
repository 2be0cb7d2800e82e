"""The pipelines of which this node is the head. It loads, announces and ends them."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from inference.engine import Engine
from inference.events import Progress
from inference.failure import Failure
from inference.scheduling.scheduler import Pace
from inference.spec import PipelineSpec
from inference.tasks import race, together
from node.cluster import messages
from node.cluster.lifetime import Lifetime
from node.cluster.messages import Generate, Phase, Placement
from node.cluster.stages import HeldStage, Stages, pipeline_gone, release_everywhere

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, stage: HeldStage, owner: "Heads") -> None:
        self.spec, self.phase = stage.spec, Phase.LOADING
        self._stage, self._owner = stage, owner
        self._engine: Engine | None = None
        self._ready, self._retiring = asyncio.Event(), asyncio.Event()
        self._life = Lifetime(
            lambda: race(self._work(), self._follow_own_stage(), self._retire()), self._clean_up
        )

    async def ready(self) -> None:
        await self._life.reach(self._ready)

    def generate(self, request: Generate) -> AsyncGenerator[Progress]:
        if self.phase is not Phase.READY or not self._engine:
            raise pipeline_gone()
        return self._engine.generate(request.journal)

    async def unload(self) -> None:
        self._retiring.set()
        await self._life.over()

    async def _work(self) -> None:
        spec, stage, stages = self.spec, self._stage, self._owner.stages
        await together(*(stages.rpc.call(node, messages.LOAD, spec.id) for node in spec.nodes))
        assert stage.shard
        pace = Pace.of(
            stages=len(spec.stages),
            devices=spec.devices,
            batches=stage.shard.batches,
            on_cpu=stages.view.own.device.kind == "cpu",
        )
        split = len(spec.stages) > 1
        send = stage.outbox.put if split else None
        self._engine = engine = Engine(stage.shard, stages.backend.executor, pace, send)
        ring = [self._close_ring(engine)] if split else []
        await together(engine.run(), self._warm_up(engine), *ring)

    async def _close_ring(self, engine: Engine) -> None:
        async with aclosing(self._stage.inbox()) as inbox:
            async for packet in inbox:
                engine.receive(packet)

    async def _warm_up(self, engine: Engine) -> None:
        await engine.warm_up()
        if self.phase is Phase.LOADING:
            self._enter(Phase.READY)
        view = self._owner.stages.view
        await view.membership.refresh()  # So that every node knows before any caller does.
        self._ready.set()
        parts = (f"{view.name_of(s.node)!r} [{s.start}, {s.stop})" for s in self.spec.stages)
        log.info("%r is ready, with layers on %s", self.spec.model, ", ".join(parts))

    async def _follow_own_stage(self) -> None:
        raise await self._stage.life.ending()

    async def _retire(self) -> None:
        """Drain when asked to, or when the model has a second pipeline with a lower id."""
        view = self._owner.stages.view

        def superseded() -> bool:
            serving = view.serving(self.spec.model)
            return serving is not None and serving.spec.id < self.spec.id

        await race(self._retiring.wait(), view.until(superseded))
        self._enter(Phase.DRAINING)
        if self._engine:
            await self._engine.drain()
        raise pipeline_gone()

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._owner.publish()

    async def _clean_up(self, reason: Failure) -> None:
        if self.phase is Phase.DRAINING:
            log.info("Unloading %r", self.spec.model)
        else:
            log.warning("Dropping %r: %s", self.spec.model, reason)
        self._enter(Phase.DRAINING)
        if self._engine:
            self._engine.fail(reason)
        await release_everywhere(self._owner.stages.rpc, self.spec)
        self._owner.forget(self)


class Heads:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self._pipelines: dict[str, Pipeline] = {}
        rpc = stages.rpc
        rpc.serve(messages.START, self._start)
        rpc.serve(messages.AWAIT_READY, lambda pipeline: self._get(pipeline).ready())
        rpc.serve_stream(messages.GENERATE, lambda ask: self._get(ask.pipeline).generate(ask))
        rpc.serve(messages.UNLOAD, self._unload)

    def publish(self) -> None:
        placements = (Placement(p.spec, p.phase) for p in self._pipelines.values())
        self.stages.view.update(placements=tuple(placements))

    def forget(self, pipeline: Pipeline) -> None:
        del self._pipelines[pipeline.spec.id]
        self.publish()

    def _get(self, pipeline: str) -> Pipeline:
        if pipeline not in self._pipelines:
            raise pipeline_gone()
        return self._pipelines[pipeline]

    async def _start(self, spec: PipelineSpec) -> None:
        if spec.id not in self._pipelines:
            self._pipelines[spec.id] = Pipeline(self.stages.get(spec.id), self)
            self.publish()
        await self._pipelines[spec.id].ready()

    async def _unload(self, pipeline: str) -> None:
        if pipeline in self._pipelines:
            await self._pipelines[pipeline].unload()
