"""Announces this node over mDNS, and reports the others. It says who may be there, never who is."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from zeroconf import IPVersion, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

log = logging.getLogger(__name__)

SERVICE = "_ringlet._tcp.local."
RESOLVE_MILLISECONDS = 3000
NAME_SHOWN = 60  # A TXT value holds 255 bytes.


@dataclass(frozen=True)
class Announcement:
    id: str
    name: str
    fingerprint: str
    protocol: int
    hosts: tuple[str, ...]
    port: int

    @property
    def addresses(self) -> list[str]:
        return [f"{host}:{self.port}" for host in self.hosts]


@asynccontextmanager
async def discovering(
    own: Announcement, interfaces: Sequence[str], found: Callable[[Announcement], None]
) -> AsyncIterator[None]:
    """`interfaces` are the addresses to send from and listen on."""
    tasks: set[asyncio.Task[None]] = set()

    async def resolve(name: str) -> None:
        info = AsyncServiceInfo(SERVICE, name)
        if await info.async_request(mdns.zeroconf, RESOLVE_MILLISECONDS):
            announcement = _read(info)
            if announcement and announcement.id != own.id:
                found(announcement)

    def on_change(
        zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        if state_change is not ServiceStateChange.Removed:
            task = asyncio.create_task(resolve(name))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    async with AsyncZeroconf(list(interfaces), ip_version=IPVersion.V4Only) as mdns:
        browser = AsyncServiceBrowser(mdns.zeroconf, SERVICE, handlers=[on_change])
        # Ids are random, so skip the second that probing for a clash would take.
        await mdns.async_register_service(_write(own), cooperating_responders=True)
        try:
            yield
        finally:
            await browser.async_cancel()
            for task in tasks:
                task.cancel()


def _write(own: Announcement) -> AsyncServiceInfo:
    return AsyncServiceInfo(
        SERVICE,
        f"{own.id}.{SERVICE}",
        port=own.port,
        properties={
            "name": own.name[:NAME_SHOWN],
            "cluster": own.fingerprint,
            "protocol": str(own.protocol),
        },
        server=f"ringlet-{own.id}.local.",
        parsed_addresses=list(own.hosts),
    )


def _read(info: AsyncServiceInfo) -> Announcement | None:
    fields = info.decoded_properties
    name, fingerprint, protocol = (fields.get(key) for key in ("name", "cluster", "protocol"))
    if not (name and fingerprint and protocol and protocol.isdecimal() and info.port):
        log.debug("Dropped a malformed mDNS record: %r", info.name)
        return None
    hosts = tuple(info.parsed_addresses(IPVersion.V4Only))
    node = info.name.removesuffix(f".{SERVICE}")
    return Announcement(node, name, fingerprint, int(protocol), hosts, info.port)
