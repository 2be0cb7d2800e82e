"""Measures each node's speed and each link's bandwidth, from which plans are predicted.

Measuring a link also moves the connection to the peer's fastest address.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

from inference.backend.gateway import Backend
from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind
from networking.membership.members import Member
from networking.transport.peers import CallFailed, PeerClient, Unreachable
from node.cluster.messages import NodeState
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.placement.policy.plans import PlacementSearch
from node.placement.policy.rings import Candidate, Link

log = logging.getLogger(__name__)

SAMPLE_BYTES = 256 * 1024
RUNS = 3  # Probes timed for each measurement. The fastest counts.
PROBE_TIMEOUT_SECONDS = 3.0
REMEASURE_SECONDS = 300.0
RETRY_SECONDS = 1.0
CLEARLY_FASTER = 0.7  # Switch address only below this fraction of the time; more may be noise.

# The request is the id of the node expected to answer, and whether to reply with SAMPLE_BYTES.
PROBE = Method[tuple[str, bool], bytes]("probe", tuple[str, bool], bytes)


@dataclass(frozen=True)
class ProbeTiming:
    """The seconds that a probe takes with an empty reply, and with one of SAMPLE_BYTES."""

    empty: float = math.inf
    full: float = math.inf

    @property
    def bandwidth(self) -> float:
        # On a fast link the two times differ by little more than noise, hence the floor.
        return SAMPLE_BYTES / max(self.full - self.empty, self.full / 10)


def answer_probe(own_id: str, request: tuple[str, bool]) -> bytes:
    node, with_sample = request
    if node != own_id:
        raise Failure(FailureKind.LOST, "Another node answers at this address.")
    return bytes(SAMPLE_BYTES if with_sample else 0)


class LinkSelector(AsyncExitStack):
    """Probes each address of one peer, and points its `Member` at the fastest.

    Calls under way stay on the address that they began on, so no client closes until this exits.
    """

    def __init__(self, member: Member, connect: Callable[[str], PeerClient]) -> None:
        super().__init__()
        self._member, self._connect = member, connect
        self._clients = {member.client.address: member.client}

    async def choose(self) -> float | None:
        """Switch to the best address, and return its bytes a second. None if none answered."""
        member = self._member
        for address in set(member.addresses) - set(self._clients):
            self._clients[address] = self._connect(address)
            self.push_async_callback(self._clients[address].close)
        # Ping all at once, since a dead address is slow to fail. Samples go one at a time.
        clients = list(self._clients.values())
        pings = await asyncio.gather(*(self._time_probe(client, False) for client in clients))
        timings = {
            client: ProbeTiming(ping, await self._time_probe(client, True))
            for client, ping in zip(clients, pings, strict=True)
            if ping < math.inf
        }
        current_timing = timings.get(member.client, ProbeTiming())
        best = min(timings, key=lambda client: timings[client].full, default=None)
        if best and timings[best].full < CLEARLY_FASTER * current_timing.full:
            log.info("%r is quicker to reach at %s", member.name, best.address)
            member.client, current_timing = best, timings[best]
        return current_timing.bandwidth if current_timing.full < math.inf else None

    async def _time_probe(self, client: PeerClient, with_sample: bool) -> float:
        """The seconds of the fastest of RUNS probes; infinite if none succeeded."""
        body, best = PROBE.request.encode((self._member.id, with_sample)), math.inf
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                for _ in range(RUNS):
                    started = time.perf_counter()
                    size = sum([len(reply) async for reply in client.call(PROBE.name, body)])
                    if with_sample and size < SAMPLE_BYTES:
                        break  # Another node answered, and refused the probe.
                    best = min(best, time.perf_counter() - started)
        except (CallFailed, Unreachable, TimeoutError) as error:
            log.debug("Measuring %s was cut short: %r", client.address, error)
        return best


@dataclass(frozen=True)
class Measurements:
    """What one node has measured of its own device and incoming links."""

    node: str
    speed: float | None = None  # Bytes of weights a second.
    bandwidth: dict[str, float] = field(default_factory=dict)  # Bytes a second, from each peer.
    prefill_speed: float | None = None  # Bytes of weights times prompt tokens, a second.


MEASUREMENTS = Method[Measurements, None]("measured", Measurements, None)


class Profiler:
    """Measures this node's device and links while it is idle, and shares the figures with peers."""

    def __init__(
        self, view: ClusterView, rpc: Rpc, backend: Backend, connect: Callable[[str], PeerClient]
    ) -> None:
        self._view, self._rpc, self._backend, self._connect = view, rpc, backend, connect
        self._own = Measurements(view.own.id)
        self._from_peers: dict[str, Measurements] = {}
        self._probing = asyncio.Lock()  # One peer at a time, or they would share the wire.
        rpc.serve(PROBE, self._answer_probe)
        rpc.serve(MEASUREMENTS, self._receive)

    async def run(self) -> None:
        await together(self._measure_device(), self._follow_members(), self._publish())

    def speed(self, node: NodeState) -> float | None:
        """The bytes of weights that `node` reads a second, or None if it is not measured yet."""
        return max((each.speed or 0 for each in self._of_device(node)), default=0) or None

    def prefill_speed(self, node: NodeState) -> float | None:
        """Like `speed`, for a prefill, in which each byte counts once for every token."""
        return max((each.prefill_speed or 0 for each in self._of_device(node)), default=0) or None

    def _of_device(self, node: NodeState) -> list[Measurements]:
        """Nodes that share a device differ only by noise, so they pool their measurements."""
        known, device = self._from_peers | {self._own.node: self._own}, (node.machine, node.device)
        same_device = (n.id for n in self._view.nodes.values() if (n.machine, n.device) == device)
        return [known[n] for n in same_device if n in known]

    def bandwidth(self, sender: str, receiver: str) -> float | None:
        """The bytes a second from `sender` to `receiver`, or None if it is not measured yet."""
        measured = self._own if receiver == self._own.node else self._from_peers.get(receiver)
        return measured.bandwidth.get(sender) if measured else None

    def placement_search(self, held: Mapping[str, range] | None = None) -> PlacementSearch:
        """A search over the cluster as measured. `held` has the layers each node has loaded."""
        nodes = self._view.nodes.values()
        candidates = [
            Candidate(
                n.id,
                n.budget,
                n.device.kind != "cpu",
                self.speed(n),
                (held or {}).get(n.id, range(0)),
                n.name,
            )
            for n in nodes
        ]
        links = {
            (node.id, peer): Link(rtt_ms / 2000, self.bandwidth(node.id, peer) or Link.bandwidth)
            for node in nodes
            for peer, rtt_ms in node.rtt_ms.items()
        }
        return PlacementSearch(candidates, links)

    async def _measure_device(self) -> None:
        def job(prefill: bool) -> float:
            from inference.backend.base.device import measure_speed

            return measure_speed(self._view.own.budget // 4, prefill=prefill)

        run = self._backend.executor.run
        while True:
            if not self._view.own.leases:
                speed = max(await run(job, False), self._own.speed or 0)
                self._own = replace(self._own, speed=speed)
                speed = max(await run(job, True), self._own.prefill_speed or 0)
                self._own = replace(self._own, prefill_speed=speed)
            await asyncio.sleep(REMEASURE_SECONDS)

    async def _follow_members(self) -> None:
        followed: set[Member] = set()  # A peer that reconnects is a new Member.
        async with asyncio.TaskGroup() as followers:
            while True:
                members = set(self._view.membership.members.values())
                for member in members - followed:
                    followers.create_task(self._follow(member))
                followed = members
                await self._view.changed()

    async def _follow(self, member: Member) -> None:
        members = self._view.membership.members
        async with LinkSelector(member, self._connect) as selector:
            left = self._view.until(lambda: members.get(member.id) is not member)
            await race(left, self._measure_link(member, selector))

    async def _measure_link(self, member: Member, selector: LinkSelector) -> None:
        while True:
            async with self._probing:
                bandwidth = await selector.choose()
            if bandwidth:
                members = self._view.membership.members
                kept = {peer: b for peer, b in self._own.bandwidth.items() if peer in members}
                self._own = replace(self._own, bandwidth=kept | {member.id: bandwidth})
            await asyncio.sleep(REMEASURE_SECONDS if bandwidth else RETRY_SECONDS)
            await self._view.until(lambda: not self._view.own.sequences)

    async def _publish(self) -> None:
        """Send this node's measurements to each member that lacks the latest."""
        sent: dict[Member, Measurements] = {}

        async def send(member: Member, own: Measurements) -> None:
            with suppress(Failure):  # Sent again in the next round, if it is still a member.
                await self._rpc.call(member.id, MEASUREMENTS, own)
                sent[member] = own

        while True:
            members = self._view.membership.members.values()
            sent = {member: sent[member] for member in members if member in sent}
            await together(*(send(m, self._own) for m in members if sent.get(m) != self._own))
            await asyncio.sleep(RETRY_SECONDS)

    async def _receive(self, measured: Measurements) -> None:
        current = {node: m for node, m in self._from_peers.items() if not self._view.has_lost(node)}
        self._from_peers = current | {measured.node: measured}

    async def _answer_probe(self, request: tuple[str, bool]) -> bytes:
        return answer_probe(self._own.node, request)
