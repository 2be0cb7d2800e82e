"""The cluster as this node sees it: every live node's published state."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cachetools import FIFOCache

from inference.core.failures import Failure, FailureKind
from networking.membership.members import Membership
from node.cluster.events import ClusterEvent, EventKind, departures, digest_of, merged, one_line
from node.cluster.health import mutually_connected
from node.cluster.messages import Condition, NodeState, Phase, PipelineStatus
from node.cluster.methods import Codec

log = logging.getLogger(__name__)

NAMES_REMEMBERED = 1024
DEPARTED_RETENTION_SECONDS = 600.0
_STATE_CODEC = Codec[NodeState](NodeState)


class ClusterView:
    """This node's own state, which it publishes, and the latest state of each live peer.

    Nodes are given by id. A view may lag by a heartbeat, so two nodes can briefly disagree.
    """

    def __init__(self, own: NodeState, membership: Membership) -> None:
        self.membership = membership
        self.own = own = replace(own, started_at=time.time())
        self.events: tuple[ClusterEvent, ...] = ()  # The cluster's history, oldest first.
        self._peers: dict[str, tuple[bytes, NodeState]] = {}  # Each state, encoded and decoded.
        self._departed_names = FIFOCache[str, str](NAMES_REMEMBERED)  # By id, for messages.
        self._departed: dict[str, tuple[float, NodeState]] = {}  # By name, with when each left.
        self._changed = asyncio.Event()
        self._awaited = Counter[str]()  # By node: the clients' requests that it is running for us.
        membership.on_change, membership.is_awaited = self._read_peers, self._is_awaited
        membership.publish(_STATE_CODEC.encode(own), urgent=False)

    @property
    def nodes(self) -> dict[str, NodeState]:
        """Live members by id, this one included."""
        return {self.own.id: self.own} | {node: state for node, (_, state) in self._peers.items()}

    def workers(self) -> list[str]:
        """The nodes that take work, and all reach each other and this one."""
        nodes = self.nodes
        reaches = {node.id: node.reachable_peers for node in nodes.values()}
        return [n for n in mutually_connected(reaches, self.own.id) if nodes[n].takes_work]

    def placements(self, model: str | None = None) -> list[PipelineStatus]:
        """The pipelines of `model`, or of all models, lowest id first."""
        announced = (placement for node in self.nodes.values() for placement in node.placements)
        wanted = (p for p in announced if model in (None, p.spec.model))
        return sorted(wanted, key=lambda placement: placement.spec.id)

    def replicas(self, model: str) -> list[PipelineStatus]:
        """The pipelines of `model` that are not draining: ready ones first, then by number."""
        staying = (p for p in self.placements(model) if p.phase is not Phase.DRAINING)
        return sorted(staying, key=lambda p: (p.phase is not Phase.READY, p.spec.replica))

    def serving(self, model: str) -> PipelineStatus | None:
        """The first replica of `model`, which alone may evict other models or move."""
        return next(iter(self.replicas(model)), None)

    def one_placement_each(self) -> dict[str, PipelineStatus]:
        """For each loaded model, its first replica, or else a pipeline that is draining."""
        return {p.spec.model: self.serving(p.spec.model) or p for p in self.placements()}

    def update(self, *, urgent: bool = True, **changes: Any) -> None:
        """Change this node's state. Unless it is `urgent`, peers learn at the next heartbeat."""
        if (own := replace(self.own, **changes)) != self.own:
            self.own = own
            self.membership.publish(_STATE_CODEC.encode(own), urgent=urgent)
            self._signal()

    def record(
        self,
        kind: EventKind,
        subject: str,
        message: str,
        nodes: Iterable[str] = (),
        held: Iterable[str] = (),
    ) -> None:
        """Add a ClusterEvent. It follows all known ones, even if this node's clock is behind."""
        when = max([time.time(), *(event.time + 0.001 for event in self.events[-1:])])
        self.merge_events(
            [ClusterEvent(when, kind, subject, one_line(message), (*nodes,), (*held,))]
        )

    def merge_events(self, events: Iterable[ClusterEvent]) -> None:
        """Take `events` into the history, and log those that are news."""
        before, self.events = self.events, merged(self.events, events)
        # A new event that displaces another is the same occurrence, as a peer saw it sooner.
        told = {(e.kind, e.subject) for e in before if e not in self.events and e > self.events[0]}
        for event in self.events:
            is_news = event not in before and (event.kind, event.subject) not in told
            if is_news and event.time >= self.own.started_at:
                log.info("%s", one_line(event.message))
        self.update(urgent=False, history=digest_of(self.events))

    def departures(self) -> list[ClusterEvent]:
        """The events of the nodes that left recently and are still away. All nodes agree on it."""
        return departures(self.events, {node.name for node in self.nodes.values()}, time.time())

    async def changed(self) -> None:
        """Wait for the next change to any node's state."""
        await self._changed.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed()

    def recently_departed(self) -> list[NodeState]:
        """The nodes that left recently, and have not returned under their name."""
        now, here = asyncio.get_running_loop().time(), {node.name for node in self.nodes.values()}
        self._departed = {
            name: (when, state)
            for name, (when, state) in self._departed.items()
            if name not in here and now < when + DEPARTED_RETENTION_SECONDS
        }
        return [state for _, state in self._departed.values()]

    def has_met(self, node: str) -> bool:
        """Whether the node is a member, or has been one."""
        return node == self.own.id or node in self._peers or node in self._departed_names

    def has_lost(self, node: str) -> bool:
        """Whether the node was a member and no longer is."""
        return node in self._departed_names and node not in self._peers

    def name_of(self, node: str) -> str:
        state = self.nodes.get(node)
        return state.name if state else self._departed_names.get(node, node)

    def lost(self, node: str) -> Failure:
        """The Failure to raise for a node that is gone."""
        message = f"The node {self.name_of(node)!r} is gone or cannot be reached."
        return Failure(FailureKind.NODE_LOST, message)

    def is_failing(self, node: str) -> bool:
        """Whether the node is lost or stuck. One that has not been met yet is neither."""
        state = self.nodes.get(node)
        return state.condition is Condition.STUCK if state else self.has_lost(node)

    @contextmanager
    def awaiting(self, node: str) -> Iterator[None]:
        """Note that a client's reply depends on the node, so that it is soon lost if silent."""
        self._awaited[node] += 1
        try:
            yield
        finally:
            self._awaited -= Counter([node])

    def _is_awaited(self, node: str) -> bool:
        """Whether the node heads a request of this node's, or is in a busy pipeline of this one."""
        loaded = (p for p in self.own.placements if p.phase is not Phase.LOADING)
        busy = (spec for p in loaded if p.idle_since is None for spec in (p.spec, p.prefill))
        return node in self._awaited or any(spec and node in spec.nodes for spec in busy)

    def _read_peers(self) -> None:
        known, self._peers = self._peers, {}
        for node, member in self.membership.members.items():
            encoded, state = known.get(node, (None, None))
            try:
                if state is None or encoded is not member.state:
                    state = _STATE_CODEC.decode(member.state)
            except Failure:
                log.debug("Dropped a malformed state from %r", member.name)
                continue
            self._peers[node] = member.state, state
            if node in known and (before := known[node][1]) is not state:
                for lost in set(before.reachable_peers) - set(state.reachable_peers):
                    self.membership.report_lost(lost)
        for node in known.keys() - self._peers.keys():
            _, state = known[node]
            self._departed_names[node] = state.name
            self._departed[state.name] = asyncio.get_running_loop().time(), state
            self.recently_departed()  # Drops the expired entries.
        self.update(reachable_peers=tuple(sorted(self._peers)))
        self._signal()

    def _signal(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
