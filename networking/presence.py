"""This node on the network: its server and its announcement, kept true as it moves."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from networking.discovery import discovering
from networking.identity import Identity
from networking.membership import Membership
from networking.server import Handler, Server

log = logging.getLogger(__name__)


class Presence:
    def __init__(
        self, membership: Membership, server: Server, handler: Handler, *, mdns: bool
    ) -> None:
        self._membership, self._handler, self._mdns = membership, handler, mdns
        self._server = server
        self._announcing = AsyncExitStack()

    async def start(self) -> None:
        await self._server.start(self._membership.greeted, self._handler)
        await self._announce()

    async def stop(self) -> None:
        await self._announcing.aclose()
        await self._server.stop()

    async def renew(
        self, identity: Identity, hosts: Sequence[str], addresses: Sequence[str]
    ) -> None:
        """Listen on `hosts` with `identity`, announce `addresses`, and look for peers afresh."""
        membership = self._membership
        rekeyed = identity.fingerprint != membership.own.fingerprint
        if rekeyed or list(hosts) != self._server.hosts:
            # A new server also ends every connection that the old key had opened.
            await self._server.stop()
            self._server = self._listen(identity, hosts)
            await self._server.start(membership.greeted, self._handler)
        membership.own = replace(membership.own, hosts=tuple(addresses), port=self._server.port)
        if rekeyed:
            await membership.rekey(identity)
        await self._announce()

    def _listen(self, identity: Identity, hosts: Sequence[str]) -> Server:
        with suppress(OSError):
            return Server(identity.credentials(), hosts, self._server.port)
        log.warning("Port %d has been taken. Peers get another.", self._server.port)
        return Server(identity.credentials(), hosts, 0)

    async def _announce(self) -> None:
        # zeroconf watches neither interfaces nor sleep. Starting it anew gives it sockets on
        # today's interfaces, and repeats the announcements and queries of a first start.
        await self._announcing.aclose()
        own = self._membership.own
        if self._mdns and own.hosts:
            found, gone = self._membership.announced, self._membership.outsiders.forget
            await self._announcing.enter_async_context(
                discovering(own, own.hosts, found, gone=gone)
            )
