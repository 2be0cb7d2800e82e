"""Cluster membership by heartbeat, with no leader and no consensus.

Each node dials every other, and counts as members those that answer. A heartbeat is one exchange of
greetings. A greeting carries the sender's published state if the receiver lacks that version, and a
reply lists the sender's members if the two nodes' member lists differ, so one known peer leads to
all the others. A member is lost when a heartbeat fails, or is late while probes go unanswered.
"""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from networking.discovery.mdns import Announcement, is_valid_contact
from networking.membership.candidates import MAX_CANDIDATES, MIN_RETRY_SECONDS, PeerCandidates
from networking.membership.detector import FailureDetector, wait_for_event
from networking.membership.rejected import (
    RejectedPeer,
    RejectedPeers,
    no_route,
    not_a_peer,
    other_key,
    other_version,
)
from networking.proto import peer_pb2 as pb
from networking.security.identity import Identity
from networking.transport.peers import PeerClient, Unreachable

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
AWAITED_HEARTBEAT_SECONDS = 0.25  # For a member that a client's reply depends on.
HEARTBEAT_TIMEOUT_SECONDS = 90.0  # For a member that answers probes, but whose Python is held up.
DIAL_TIMEOUT_SECONDS = 8.0
REFRESH_TIMEOUT_SECONDS = 2.0
ROTATION_SECONDS = 10.0  # How long members have to take up a new key.

# Limits on what a greeting may hold.
MAX_MEMBERS = 256
MAX_NAME_LENGTH = 256
MAX_STATE_BYTES = 4 * 2**20


@dataclass(eq=False)
class Member:
    """A peer that answers this node's heartbeats. A peer that rejoins is a new Member."""

    id: str
    name: str
    addresses: list[str]
    client: PeerClient
    rtt: float = 0.0  # Seconds, smoothed.
    state: bytes = b""  # The latest that the member has published.
    version: int = 0  # The version of `state`.
    acked_version: int = 0  # The version of this node's state that the member holds.
    detector: FailureDetector = field(default_factory=FailureDetector)
    # Set it to send a heartbeat now.
    wake_heartbeat: asyncio.Event = field(default_factory=asyncio.Event)


class Membership:
    """This node's view of who is in the cluster, and the state that it publishes to them.

    Published states are opaque bytes here. `static_peers` are the addresses given with --peer.
    """

    def __init__(
        self, own: Announcement, identity: Identity, static_peers: Collection[str]
    ) -> None:
        self.own = own
        self.members: dict[str, Member] = {}  # By id, not including this node.
        # Called when a member publishes a new state or leaves.
        self.on_change: Callable[[], None] = lambda: None
        # Takes a member's id, and says whether a client's reply depends on that member.
        self.is_awaited: Callable[[str], bool] = lambda node: False
        self.rejected = RejectedPeers()
        self.rotation_deadline = -math.inf  # On the event loop's clock.
        self._all_clients = WeakSet[PeerClient]()
        self._credentials = identity.credentials()
        self._candidates = PeerCandidates(static_peers)
        self._clients: dict[str, PeerClient] = {}  # By address: being dialled, or a member's.
        self._state, self._version = b"", 0
        self._new_candidates = asyncio.Event()

    @property
    def rejected_peers(self) -> list[RejectedPeer]:
        """The peers that this node knows of but cannot admit."""
        return self.rejected.listed(1 + len(self.members), time.monotonic())

    async def run(self) -> None:
        """Dial each candidate address when it is due, and send heartbeats, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._new_candidates.clear()
                for address in self._candidates.due({self.own.id, *self.members}, time.monotonic()):
                    if address not in self._clients and len(self._clients) < MAX_CANDIDATES:
                        self._clients[address] = self.connect(address)
                        tasks.create_task(self._run_connection(self._clients[address]))
                await wait_for_event(self._new_candidates, MIN_RETRY_SECONDS)

    def connect(self, address: str) -> PeerClient:
        """Open a new channel to `address`. The caller closes it."""
        client = PeerClient(address, self._credentials)
        client.rotation_deadline = self.rotation_deadline
        self._all_clients.add(client)
        return client

    def expect_rotation(self) -> None:
        """Keep members and their calls for ROTATION_SECONDS, while each takes up a new key."""
        self.rotation_deadline = asyncio.get_running_loop().time() + ROTATION_SECONDS
        for client in self._all_clients:
            client.rotation_deadline = self.rotation_deadline

    async def rekey(self, identity: Identity) -> None:
        """Switch to a new cluster key. Members that lack it by `rotation_deadline` are lost."""
        self.own = replace(self.own, fingerprint=identity.fingerprint)
        self._credentials = identity.credentials()
        self.rejected = RejectedPeers()
        for client in list(self._all_clients):
            await client.rekey(self._credentials)
        for member in self.members.values():
            member.wake_heartbeat.set()

    def report_lost(self, node: str) -> None:
        """Check on a member now, and with less patience, because another member has lost it."""
        if member := self.members.get(node):
            member.detector.report_lost()
            member.wake_heartbeat.set()

    def publish(self, state: bytes, *, urgent: bool) -> None:
        """Send `state` to each member with the next heartbeat, or right away if `urgent`."""
        if state != self._state:
            self._state, self._version = state, self._version + 1
            for member in self.members.values() if urgent else ():
                member.wake_heartbeat.set()

    async def refresh(self) -> None:
        """Exchange states with every member now, waiting at most REFRESH_TIMEOUT_SECONDS."""

        async def exchange(member: Member) -> None:
            try:
                await self._heartbeat(member, REFRESH_TIMEOUT_SECONDS)
            except Unreachable:
                member.wake_heartbeat.set()

        await asyncio.gather(*map(exchange, self.members.values()))

    def on_announcement(self, peer: Announcement) -> None:
        """Handle an mDNS announcement: queue its addresses for dialling, or reject the peer."""
        who = f"{peer.name!r} at {', '.join(peer.hosts)}"
        if peer.protocol != self.own.protocol:
            rejection = other_version(who, peer.protocol, self.own.protocol)
            self.rejected.record(peer.id, rejection, time.monotonic(), peer.fingerprint)
        elif peer.fingerprint != self.own.fingerprint:
            self.rejected.record(peer.id, other_key(who), time.monotonic(), peer.fingerprint)
        else:
            self.rejected.forget(peer.id)
            self._add_candidates([pb.Contact(id=peer.id, addresses=peer.addresses)])

    def on_greeting(self, greeting: pb.Greeting) -> pb.Greeting:
        """Handle a peer's greeting and return the reply.

        An unknown sender only becomes a candidate. It is a member once it answers this node's call.
        """
        who = repr(greeting.name[:MAX_NAME_LENGTH])
        if not (self._check_protocol(who, greeting.protocol) and _is_valid_greeting(greeting)):
            return pb.Greeting(protocol=self.own.protocol, name=self.own.name[:MAX_NAME_LENGTH])
        member = self.members.get(greeting.sender.id)
        if member:
            self._apply_greeting(member, greeting)
        else:
            self._add_candidates([greeting.sender])
        reply = self._make_greeting(greeting.your_version, member)
        if reply.roster != greeting.roster:
            contacts = (pb.Contact(id=m.id, addresses=m.addresses) for m in self.members.values())
            reply.members.extend(contacts)
        return reply

    async def _run_connection(self, client: PeerClient) -> None:
        """Own the channel to one address, from the first greeting until the peer is lost."""
        try:
            if member := await self._admit(client):
                await self._heartbeat_loop(member)
        finally:
            del self._clients[client.address]
            await client.close()

    async def _admit(self, client: PeerClient) -> Member | None:
        """Greet an address, and add the node that answers if it is compatible and new.

        All of a peer's addresses are dialled at once, and the first to answer is kept.
        """
        try:
            reply = await client.greet(self._make_greeting(0, None), DIAL_TIMEOUT_SECONDS)
        except Unreachable as error:
            if self._candidates.is_static(client.address):
                self.rejected.record(
                    client.address, _rejection_for(client.address, error), time.monotonic()
                )
            return None
        self.rejected.forget(client.address)
        who = f"{reply.name[:MAX_NAME_LENGTH]!r} at {client.address}"
        if not (self._check_protocol(who, reply.protocol) and _is_valid_greeting(reply)):
            return None
        node = reply.sender.id
        self._candidates.add(node, client.address, time.monotonic())
        if node == self.own.id or node in self.members or len(self.members) >= MAX_MEMBERS:
            return None
        member = Member(node, reply.name, list(reply.sender.addresses), client)
        self.members[node] = member
        self.rejected.forget(node)
        log.info("%r joined, at %s", member.name, client.address)
        self._apply_greeting(member, reply)
        return member

    async def _heartbeat_loop(self, member: Member) -> None:
        """Send heartbeats until one fails, then remove the member."""
        try:
            while True:
                member.wake_heartbeat.clear()
                await self._heartbeat_with_probes(member)
                await wait_for_event(member.wake_heartbeat, AWAITED_HEARTBEAT_SECONDS)
                if not self.is_awaited(member.id):
                    await wait_for_event(
                        member.wake_heartbeat, HEARTBEAT_SECONDS - AWAITED_HEARTBEAT_SECONDS
                    )
        except Unreachable as error:
            log.info("%r left", member.name)
            log.debug("The heartbeat to %r failed: %s", member.name, error)
            del self.members[member.id]
            self.on_change()

    async def _heartbeat_with_probes(self, member: Member) -> None:
        """Send one heartbeat, and probe the member for as long as it is overdue."""

        def allowed_silence() -> float:
            return detector.allowed_silence(member.rtt, is_awaited=self.is_awaited(member.id))

        detector = member.detector
        heartbeat = asyncio.create_task(self._heartbeat(member, HEARTBEAT_TIMEOUT_SECONDS))
        probing = asyncio.create_task(detector.until_silent(member.client.probe, allowed_silence))
        try:
            await asyncio.wait([heartbeat, probing], return_when=asyncio.FIRST_COMPLETED)
            if not heartbeat.done():
                probing.result()
                raise Unreachable("it answers neither heartbeats nor probes")
            heartbeat.result()
        finally:
            heartbeat.cancel()
            probing.cancel()

    async def _heartbeat(self, member: Member, timeout: float) -> None:
        sent_at = time.perf_counter()
        reply = await member.client.greet(
            self._make_greeting(member.acked_version, member), timeout
        )
        if reply.sender.id != member.id:
            raise Unreachable("another node answers at its address")
        if not _is_valid_greeting(reply):
            raise Unreachable("its greeting is malformed")
        rtt = time.perf_counter() - sent_at
        # The estimate falls at once and rises slowly, since a busy event loop only adds delay.
        member.rtt = min(rtt, 0.9 * member.rtt + 0.1 * rtt) if member.rtt else rtt
        member.detector.note_answer()
        self._apply_greeting(member, reply)

    def _make_greeting(self, acked_version: int, member: Member | None) -> pb.Greeting:
        """Build a greeting. It omits this node's state if `acked_version` is the current one."""
        ids = " ".join(sorted([self.own.id, *self.members]))
        return pb.Greeting(
            protocol=self.own.protocol,
            name=self.own.name[:MAX_NAME_LENGTH],
            sender=pb.Contact(id=self.own.id, addresses=self.own.addresses),
            version=self._version,
            state=None if acked_version == self._version else self._state,
            your_version=member.version if member else 0,
            roster=hashlib.blake2b(ids.encode(), digest_size=8).digest(),
        )

    def _apply_greeting(self, member: Member, greeting: pb.Greeting) -> None:
        member.acked_version = greeting.your_version
        member.addresses = list(greeting.sender.addresses)
        self._add_candidates([greeting.sender, *greeting.members])
        if greeting.HasField("state") and greeting.version > member.version:
            member.state, member.version = greeting.state, greeting.version
            self.on_change()

    def _add_candidates(self, contacts: Iterable[pb.Contact]) -> None:
        for contact in contacts:
            for address in contact.addresses:
                self._candidates.add(contact.id, address, time.monotonic())
            if contact.id not in self.members:
                self._new_candidates.set()

    def _check_protocol(self, who: str, protocol: int) -> bool:
        """Whether `protocol` is this node's version. If not, record the peer as rejected."""
        if protocol != self.own.protocol:
            rejection = other_version(who, protocol, self.own.protocol)
            self.rejected.record(who, rejection, time.monotonic())
        return protocol == self.own.protocol


def _is_valid_greeting(greeting: pb.Greeting) -> bool:
    return (
        len(greeting.name) <= MAX_NAME_LENGTH
        and len(greeting.state) <= MAX_STATE_BYTES
        and len(greeting.members) <= MAX_MEMBERS
        and all(is_valid_contact(c.id, c.addresses) for c in (greeting.sender, *greeting.members))
    )


def _rejection_for(address: str, error: Unreachable) -> RejectedPeer:
    """Explain to the user why dialling a --peer address failed."""
    if error.has_another_key:
        return other_key(address)
    if error.has_no_route:
        return no_route(address)
    return not_a_peer(address, answers=error.failed_handshake)
