"""One node's part in the cluster, wired together."""

import asyncio
import logging

from inference.backend.gateway import Backend
from inference.failure import Failure, Kind
from inference.tasks import race, together
from node.cluster.heads import Heads
from node.cluster.ingress import Ingress
from node.cluster.library import Library
from node.cluster.naming import Naming
from node.cluster.placer import Placer
from node.cluster.rpc import Rpc
from node.cluster.stages import Stages
from node.cluster.view import ClusterView
from node.config import Config

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0


class Services:
    def __init__(self, config: Config, view: ClusterView, backend: Backend) -> None:
        self.config, self.view, self.backend = config, view, backend
        self.rpc = Rpc(view)
        self.library = Library(config, view, self.rpc, backend)
        self.naming = Naming(view)
        self.stages = Stages(view, self.rpc, backend, self.library)
        self.heads = Heads(self.stages)
        self.placer = Placer(view, self.rpc, backend, self.library)
        self.ingress = Ingress(self.rpc, self.library, self.naming, self.placer)

    async def run(self) -> None:
        await together(self._report(), self.library.run(), self._preload())

    async def _report(self) -> None:
        while True:
            memory = await self.backend.memory_use()
            members = self.view.membership.members.values()
            rtt_ms = {member.id: round(member.rtt * 1000, 2) for member in members if member.rtt}
            self.view.update(
                urgent=False, memory=memory, sequences=self.stages.sequences, rtt_ms=rtt_ms
            )
            await race(asyncio.sleep(REPORT_SECONDS), self._members_change())

    async def _preload(self) -> None:
        own = self.view.own
        if not own.default_model:
            return
        await self.view.until(lambda: len(self.view.nodes) >= own.min_nodes)
        while True:
            tried_with = set(self.view.nodes)
            try:
                await self.placer.pipeline(own.default_model)
                return
            except Failure as failure:
                log.warning("--model is not loaded yet: %s", failure)
                if failure.kind is Kind.INVALID:
                    return
            while self.view.nodes.keys() <= tried_with:
                await self.view.changed()

    async def _members_change(self) -> None:
        before = set(self.view.nodes)
        await self.view.until(lambda: set(self.view.nodes) != before)

    async def drain(self) -> None:
        """Return once this node's work is finished."""
        await self.view.until(lambda: not self.view.own.sequences)
