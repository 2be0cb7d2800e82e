"""Keeps the cluster's history the same on every node, and records the nodes that join and leave."""

import asyncio
from contextlib import suppress

from inference.core.concurrency import together
from inference.core.failures import Failure
from node.base.config import format_size
from node.cluster.events import ClusterEvent, EventKind, listed
from node.cluster.messages import Condition, NodeState
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

FETCH_SECONDS = 2.0  # How long a peer may take to send its history.
PAUSE_SECONDS = 0.2  # Between fetches. Peers merge too, so a few fetches bring everyone's events.

HISTORY = Method[None, tuple[ClusterEvent, ...]]("history", None, tuple[ClusterEvent, ...])


class HistorySync:
    """Merges its peers' histories into this node's view, and adds the changes of membership.

    Every node holds the whole history, so it outlasts the node that recorded an event. A heartbeat
    carries only a digest, and a node fetches a peer's history when that is new to it.
    """

    def __init__(self, view: ClusterView, rpc: Rpc) -> None:
        self._view, self._rpc = view, rpc
        self._merged = set[bytes]()  # Peers' present digests whose events this node has taken.
        self._asked_at: dict[str, float] = {}  # By peer.
        rpc.serve(HISTORY, self._own_history)

    async def run(self) -> None:
        await together(self._follow_peers(), self._follow_members())

    async def _own_history(self, _: None) -> tuple[ClusterEvent, ...]:
        return self._view.events

    def _peers_with_news(self) -> list[NodeState]:
        known = {b"", self._view.own.history, *self._merged}
        return [node for node in self._view.nodes.values() if node.history not in known]

    async def _follow_peers(self) -> None:
        """Peers take turns, so that one which is silent or busy does not shut out the others."""
        view = self._view
        while True:
            await view.until(self._peers_with_news)
            peer = min(self._peers_with_news(), key=lambda node: self._asked_at.get(node.id, 0))
            self._asked_at = {node: at for node, at in self._asked_at.items() if node in view.nodes}
            self._asked_at[peer.id] = asyncio.get_running_loop().time()
            with suppress(Failure, TimeoutError):
                async with asyncio.timeout(FETCH_SECONDS):
                    events = await self._rpc.call(peer.id, HISTORY, None)
                view.merge_events(events)
                self._merged.add(peer.history)
            self._merged &= {node.history for node in view.nodes.values()}
            await asyncio.sleep(PAUSE_SECONDS)

    async def _follow_members(self) -> None:
        """A node counts as having left from the moment that it takes no more work."""
        view, away = self._view, set[str]()
        before = {view.own.id: view.own}
        while True:
            now = {node.id: node for node in view.nodes.values() if node.takes_work}
            for node in sorted(before.keys() - now.keys()):
                away.add(node)
                self._record_departure(before[node])
            for node in sorted(now.keys() - before.keys()):
                # To a node that has just started, all the others are new.
                if node in away or now[node].started_at >= view.own.started_at:
                    self._record_arrival(now[node])
                away.discard(node)
            before = now
            await view.changed()

    def _record_arrival(self, node: NodeState) -> None:
        message = f"{node.name} joined, with {format_size(node.budget)}."
        self._view.record(EventKind.JOINED, node.id, message, [node.name])

    def _record_departure(self, node: NodeState) -> None:
        why = f"it no longer answers {self._view.own.name}"
        if latest := self._view.nodes.get(node.id):
            why = "it is stuck" if latest.condition is Condition.STUCK else "it was stopped"
        held = sorted({lease.model for lease in node.leases if not lease.is_retained})
        message = f"{node.name} left: {why}." + (
            f" It held layers of {listed(held)}." if held else ""
        )
        self._view.record(EventKind.LEFT, node.id, message, [node.name], held)
