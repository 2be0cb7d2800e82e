"""This node's answer when a group is being planned: its links, measured there and then."""

import asyncio
import socket
import time
from contextlib import suppress

from inference.tasks import together
from node.cluster.codec import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.macos import this_mac
from node.policy.groups import Offer, Route
from node.tensor.thunderbolt import cables

RUNS = 5
PATIENCE_SECONDS = 1.0

OFFER = Method[tuple[str, ...], Offer]("offer", tuple[str, ...], Offer)  # Asked with the peers.


def serve_offers(view: ClusterView, rpc: Rpc) -> None:
    async def offer(peers: tuple[str, ...]) -> Offer:
        members = [member for member in view.membership.members.values() if member.id in peers]
        found = await together(*(asyncio.to_thread(_route, m.client.address) for m in members))
        routes = {member.id: route for member, route in zip(members, found, strict=True) if route}
        wired = await asyncio.to_thread(cables, mac) if (mac := this_mac()) else ()
        return Offer(view.own.device_id, view.membership.own.hosts, routes, wired)

    rpc.serve(OFFER, offer)


def _route(address: str) -> Route | None:
    """A TCP handshake is one round trip. A heartbeat's is mostly Python and TLS."""
    name, _, port = address.rpartition(":")
    with suppress(OSError):  # Also for an IPv6 address, which MLX cannot use.
        host = socket.gethostbyname(name)
        return Route(host, min(_handshake_seconds(host, int(port)) for _ in range(RUNS)))
    return None


def _handshake_seconds(host: str, port: int) -> float:
    with socket.socket() as probe:
        probe.settimeout(PATIENCE_SECONDS)
        started = time.perf_counter()
        probe.connect((host, port))
        return time.perf_counter() - started
