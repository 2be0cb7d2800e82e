"""The stages that this node holds. Each has a lease on its memory, from this node alone."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from inference.backend.gateway import Backend
from inference.failure import Failure, Kind
from inference.shards import LoadedShard
from inference.spec import PipelineSpec, Shard
from inference.stage import run_stage
from inference.step import Packet
from inference.tasks import Mailbox, race
from node.cluster import messages
from node.cluster.library import Library
from node.cluster.lifetime import Lifetime
from node.cluster.messages import Lease
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.config import format_size

LEASE_SECONDS = 10.0


def pipeline_gone() -> Failure:
    message = "The model's pipeline has ended. Send the request again, and it is placed anew."
    return Failure(Kind.LOST, message, code="pipeline_lost")


class HeldStage:
    def __init__(self, spec: PipelineSpec, owner: "Stages") -> None:
        self.spec, self._owner = spec, owner
        self._index = spec.nodes.index(owner.view.own.id)
        self.lease = Lease(spec.id, spec.model, spec.stages[self._index].lease)
        self.shard: LoadedShard | None = None
        self.outbox = Mailbox[Packet]()
        self._wanted, self._loaded = asyncio.Event(), asyncio.Event()
        self.life = Lifetime(lambda: race(self._work(), self._hold_lease()), self._clean_up)

    async def load(self) -> None:
        self._wanted.set()
        await self.life.reach(self._loaded)

    def inbox(self) -> AsyncGenerator[Packet]:
        """Each stage pulls from the one before it, and the head from the last."""
        previous = self.spec.nodes[self._index - 1]
        return self._owner.rpc.stream(previous, messages.PACKETS, self.spec.id)

    async def _work(self) -> None:
        await self._wanted.wait()
        backend, stage = self._owner.backend, self.spec.stages[self._index]
        shard = Shard(stage.start, stage.stop, self.spec.dtype)
        folder = await self._owner.library.shard_folder(self.spec, shard)
        self.shard = await backend.load(folder, shard)
        self._loaded.set()
        if self._index == 0:
            await asyncio.Future()  # The engine drives the head's shard.
        async with aclosing(self.inbox()) as inbox:
            await run_stage(self.shard, backend.executor, inbox, self.outbox.put)

    async def _hold_lease(self) -> None:
        """The head renews the lease by announcing the pipeline in its heartbeats."""
        view, renewed = self._owner.view, time.monotonic()
        while not (lost := next(filter(view.has_lost, self.spec.nodes), None)):
            if any(placement.spec.id == self.spec.id for placement in view.placements()):
                renewed = time.monotonic()
            elif time.monotonic() - renewed > LEASE_SECONDS:
                raise pipeline_gone()
            await race(view.changed(), asyncio.sleep(1))
        raise view.lost(lost)

    async def _clean_up(self, reason: Failure) -> None:
        self.outbox.close(reason)
        shard, self.shard = self.shard, None
        await self._owner.backend.unload(shard)
        self._owner.forget(self)


class Stages:
    def __init__(self, view: ClusterView, rpc: Rpc, backend: Backend, library: Library) -> None:
        self.view, self.rpc, self.backend, self.library = view, rpc, backend, library
        self._held: dict[str, HeldStage] = {}
        rpc.serve(messages.RESERVE, self._reserve)
        rpc.serve(messages.LOAD, lambda pipeline: self.get(pipeline).load())
        rpc.serve_stream(messages.PACKETS, self._packets)
        rpc.serve(messages.RELEASE, self._release)

    @property
    def sequences(self) -> int:
        return sum(stage.shard.sequences for stage in self._held.values() if stage.shard)

    def get(self, pipeline: str) -> HeldStage:
        if pipeline not in self._held:
            raise pipeline_gone()
        return self._held[pipeline]

    def forget(self, stage: HeldStage) -> None:
        del self._held[stage.spec.id]
        self._publish()

    async def _reserve(self, spec: PipelineSpec) -> None:
        for ending in [stage for stage in self._held.values() if stage.life.reason]:
            await ending.life.over()
        own = self.view.own
        wanted, free = spec.stages[spec.nodes.index(own.id)].lease, own.budget - own.used
        if wanted > free:
            message = (
                f"{own.name!r} has {format_size(free)} free, and its part of {spec.model!r} needs "
                f"{format_size(wanted)}. Unload another model."
            )
            raise Failure(Kind.UNAVAILABLE, message, code="lease_refused")
        if spec.id not in self._held:
            self._held[spec.id] = HeldStage(spec, self)
            self._publish()

    async def _packets(self, pipeline: str) -> AsyncGenerator[Packet]:
        async for packet in self.get(pipeline).outbox:
            yield packet

    async def _release(self, pipeline: str) -> None:
        if stage := self._held.get(pipeline):
            stage.life.end(pipeline_gone())
            await stage.life.over()

    def _publish(self) -> None:
        self.view.update(leases=tuple(stage.lease for stage in self._held.values()))


async def release_everywhere(rpc: Rpc, spec: PipelineSpec) -> None:
    """A node that cannot be told lets its lease expire."""
    calls = (rpc.call(node, messages.RELEASE, spec.id) for node in spec.nodes)
    await asyncio.gather(*calls, return_exceptions=True)
