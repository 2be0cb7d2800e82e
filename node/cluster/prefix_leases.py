"""The memory that kept prefixes take on this node: whatever no lease needs, until one does."""

import math
from collections.abc import Callable

from inference.failure import Failure
from inference.tasks import Signal, race
from node.cluster import messages
from node.cluster.messages import PrefixLease, Shed
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.policy.ledger import Ledger


class PrefixLeases:
    def __init__(
        self, view: ClusterView, rpc: Rpc, ledger: Ledger, on_change: Callable[[], None]
    ) -> None:
        self._view, self._rpc, self._ledger, self._on_change = view, rpc, ledger, on_change
        self.sizes: dict[str, int] = {}  # By pipeline.
        self._heads: dict[str, str] = {}
        self._closed = Signal()
        rpc.serve(messages.LEASE_PREFIXES, self._lease)
        rpc.serve(messages.VACATE, self._vacate)

    @property
    def free(self) -> int:
        return self._ledger.budget - self._ledger.used - sum(self.sizes.values())

    def open(self, pipeline: str, head: str) -> None:
        self.sizes[pipeline], self._heads[pipeline] = 0, head

    def close(self, pipeline: str) -> None:
        self.sizes.pop(pipeline, None)
        self._heads.pop(pipeline, None)
        self._closed.ring()

    async def make_way(self) -> None:
        """Return once the ledger's leases have all their memory."""
        while self.free < 0:
            holders = (pipeline for pipeline, size in self.sizes.items() if size)
            await self._shed(min(holders, key=self._idle_since), -self.free)

    async def _lease(self, ask: PrefixLease) -> int:
        if (held := self.sizes.get(ask.pipeline)) is None:
            return 0
        self.sizes[ask.pipeline] = size = min(ask.size, held + max(0, self.free))
        self._on_change()
        return size

    async def _vacate(self, ask: PrefixLease) -> None:
        for other in sorted(self.sizes.keys() - {ask.pipeline}, key=self._idle_since):
            lacking = ask.size - self.sizes.get(ask.pipeline, ask.size) - self.free
            if lacking > 0 and self.sizes.get(other) and self._idle_since(other) < math.inf:
                await self._shed(other, lacking)

    async def _shed(self, pipeline: str, size: int) -> None:
        head, shed = self._heads[pipeline], Shed(pipeline, min(1, size / self.sizes[pipeline]))

        async def closed() -> None:
            await self._closed.until(lambda: pipeline not in self.sizes)

        async def ask() -> None:
            try:
                await self._rpc.call(head, messages.SHED, shed)
            except Failure:
                await closed()  # Its head is gone, so its stage here will go.

        await race(ask(), closed())

    def _idle_since(self, pipeline: str) -> float:
        since = (p.idle_since for p in self._view.placements() if p.spec.id == pipeline)
        return next(since, None) or math.inf
