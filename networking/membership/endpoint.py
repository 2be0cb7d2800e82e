"""This node's presence on the network: its peer server and its mDNS announcement."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from networking.discovery.mdns import discovering
from networking.discovery.survey import is_lan_denied
from networking.membership.members import Membership
from networking.membership.rejected import lan_denied
from networking.security.identity import Identity
from networking.transport.peers import Handler, PeerServer

log = logging.getLogger(__name__)

PROBE_SECONDS = 15.0  # Between checks of macOS's Local Network permission.


class PeerEndpoint:
    """Owns the peer server and the mDNS announcement, and follows changes of address or key."""

    def __init__(
        self, membership: Membership, server: PeerServer, handler: Handler, *, mdns: bool
    ) -> None:
        self._membership, self._handler, self._mdns = membership, handler, mdns
        self._server = server
        self._announcing, self._announce_lock = AsyncExitStack(), asyncio.Lock()

    async def start(self) -> None:
        await self._server.start(self._membership.on_greeting, self._handler)
        await self._announce()

    async def stop(self) -> None:
        await self._announcing.aclose()
        await self._server.stop()

    async def renew(self, identity: Identity, addresses: Sequence[str]) -> None:
        """Listen on `addresses` with `identity`, announce them, and look for peers afresh."""
        membership = self._membership
        rekeyed = identity.fingerprint != membership.own.fingerprint
        try:
            if rekeyed:
                deadline = membership.rotation_deadline
                await self._server.rekey(identity.credentials(), addresses, deadline)
            else:
                await self._server.move_to(addresses)
        except OSError:
            await self._restart(identity, addresses)
        membership.own = replace(membership.own, hosts=tuple(addresses), port=self._server.port)
        if rekeyed:
            await membership.rekey(identity)
        await self._announce()

    async def watch_permission(self) -> None:
        """On a Mac, report while Local Network access is denied, and re-announce once granted."""
        membership, notice, denied = self._membership, lan_denied(), False
        while True:
            should_probe = self._mdns and (denied or not membership.members)
            was_denied, denied = denied, should_probe and is_lan_denied(membership.own.hosts)
            if denied:
                membership.rejected.record(notice.who, notice, time.monotonic())
            elif was_denied:
                log.info("This node is no longer denied Local Network access.")
                membership.rejected.forget(notice.who)
                with suppress(OSError):  # An address was removed. `renew` will announce again.
                    await self._announce()
            await asyncio.sleep(PROBE_SECONDS)

    async def _restart(self, identity: Identity, hosts: Sequence[str]) -> None:
        """Replace the peer server, on the same port if that is still free."""
        await self._server.stop()
        try:
            self._server = PeerServer(identity.credentials(), hosts, self._server.port)
        except OSError:
            log.warning("Port %d has been taken. Peers get another.", self._server.port)
            self._server = PeerServer(identity.credentials(), hosts, 0)
        await self._server.start(self._membership.on_greeting, self._handler)

    async def _announce(self) -> None:
        """Start announcing and browsing, or start over if already doing so."""
        # zeroconf watches neither interfaces nor sleep. Restarting it gives it sockets on the
        # current interfaces, and repeats the announcements and queries of a first start.
        async with self._announce_lock:
            await self._announcing.aclose()
            own = self._membership.own
            if self._mdns and own.hosts:
                on_found, on_removed = (
                    self._membership.on_announcement,
                    self._membership.rejected.forget,
                )
                await self._announcing.enter_async_context(
                    discovering(own, own.hosts, on_found, on_removed=on_removed)
                )
