"""Keeps the cluster's history the same on every node, and records the nodes that join and leave."""

import asyncio
from contextlib import suppress

from inference.core.concurrency import together, within
from inference.core.failures import Failure
from node.base.config import format_size
from node.cluster.events import ClusterEvent, EventKind, listed
from node.cluster.messages import Condition, NodeState
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

FETCH_SECONDS = 2.0  # How long a peer may take to send its history.
RETRY_SECONDS = 1.0

HISTORY = Method[None, tuple[ClusterEvent, ...]]("history", None, tuple[ClusterEvent, ...])


class HistorySync:
    """Merges its peers' histories into this node's view, and adds the changes of membership.

    Every node holds the whole history, so it outlasts the node that recorded an event. A heartbeat
    carries only a digest, and a node fetches a peer's history when that is new to it.
    """

    def __init__(self, view: ClusterView, rpc: Rpc) -> None:
        self._view, self._rpc = view, rpc
        self._fetched: dict[str, bytes] = {}  # By peer: its digest at the last fetch.
        rpc.serve(HISTORY, self._own_history)

    async def run(self) -> None:
        await together(self._follow_peers(), self._follow_members())

    async def _own_history(self, _: None) -> tuple[ClusterEvent, ...]:
        return self._view.events

    def _peers_with_news(self) -> list[NodeState]:
        own = self._view.own.history
        nodes = self._view.nodes.values()
        return [n for n in nodes if n.history and n.history not in (own, self._fetched.get(n.id))]

    async def _follow_peers(self) -> None:
        while True:
            await self._view.until(self._peers_with_news)
            self._fetched = {n: d for n, d in self._fetched.items() if n in self._view.nodes}
            if not all(await together(*map(self._fetch, self._peers_with_news()))):
                await asyncio.sleep(RETRY_SECONDS)

    async def _fetch(self, peer: NodeState) -> bool:
        """Merge the peer's history, and return whether it answered."""

        async def fetch() -> None:
            self._view.merge_events(await self._rpc.call(peer.id, HISTORY, None))
            self._fetched[peer.id] = peer.history

        with suppress(Failure):
            return await within(FETCH_SECONDS, fetch())
        return False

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
