"""Gathers what planning a tensor-parallel group needs: rank profiles, and each node's links."""

import asyncio
import socket
import time
from contextlib import suppress
from dataclasses import replace

from inference.core.concurrency import together
from inference.core.footprint import KvBits, RankProfile
from inference.core.spec import ModelKind
from node.base.macos import this_mac
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.pool import MemoryPool
from node.models.describer import ModelInfo
from node.models.registry import ModelRegistry
from node.placement.policy.tensor_groups import (
    MAX_RANKS,
    RankOffer,
    Route,
    TensorGroupOptions,
    tensor_mode_unavailable,
)
from node.placement.thunderbolt import cables

RUNS = 5  # Handshakes timed for each route. The fastest counts.
CONNECT_TIMEOUT_SECONDS = 1.0

# The request has the ids of the nodes that may be in the group.
OFFER = Method[tuple[str, ...], RankOffer]("offer", tuple[str, ...], RankOffer)


async def find_groups(
    pool: MemoryPool, registry: ModelRegistry, model: str, info: ModelInfo, kv_bits: KvBits | None
) -> TensorGroupOptions:
    """The groups that `model` could run as. Raises a Failure that says why there can be none."""
    nodes = tuple(node for node in pool.view.workers() if pool.view.nodes[node].allows_tensor)
    if len(nodes) < 2:
        why = f"it takes two nodes started with --allow-tensor-parallel, and finds {len(nodes)}"
        raise tensor_mode_unavailable(model, why)
    if not info.kind.is_autoregressive:
        raise tensor_mode_unavailable(
            model, f"only models that generate text token by token can, and its kind is {info.kind}"
        )
    if info.speculation.model and not info.speculation.is_automatic:
        raise tensor_mode_unavailable(
            model, "its settings name a draft model, which needs a pipeline"
        )
    sizes = range(2, min(len(nodes), MAX_RANKS) + 1)
    by_size = {size: await registry.rank_profile(model, info, size) for size in sizes}
    rank_profiles = {
        n: _with_drafter(profile, info.speculation.size).with_kv_bits(kv_bits)
        for n, profile in by_size.items()
        if isinstance(profile, RankProfile)
    }
    if not rank_profiles:
        raise tensor_mode_unavailable(model, "; ".join(dict.fromkeys(map(str, by_size.values()))))
    calls = (pool.rpc.call(node, OFFER, nodes) for node in nodes)
    replies = zip(nodes, await asyncio.gather(*calls, return_exceptions=True), strict=True)
    offers = {node: offer for node, offer in replies if isinstance(offer, RankOffer)}
    takes_images = info.kind is ModelKind.VISION
    return TensorGroupOptions(
        model, info.profile.with_kv_bits(kv_bits), rank_profiles, offers, takes_images
    )


def _with_drafter(rank: RankProfile, size: int) -> RankProfile:
    """Every rank holds the whole of a draft head."""
    return replace(rank, profile=rank.profile.with_drafter(size))


def serve_offers(view: ClusterView, rpc: Rpc) -> None:
    """Answer OFFER with this node's routes and Thunderbolt cables, measured on each call."""

    async def offer(peers: tuple[str, ...]) -> RankOffer:
        members = [member for member in view.membership.members.values() if member.id in peers]
        found = await together(*(asyncio.to_thread(_route, m.client.address) for m in members))
        routes = {member.id: route for member, route in zip(members, found, strict=True) if route}
        own_cables = await asyncio.to_thread(cables, mac) if (mac := this_mac()) else ()
        return RankOffer(view.own.device_id, view.membership.own.hosts, routes, own_cables)

    rpc.serve(OFFER, offer)


def _route(address: str) -> Route | None:
    """The route to `address`, or None if it cannot be reached by IPv4.

    It is timed by TCP handshakes, since a heartbeat's round trip is mostly Python and TLS.
    """
    name, _, port = address.rpartition(":")
    with suppress(OSError):  # Also for an IPv6 address, which MLX cannot use.
        host = socket.gethostbyname(name)
        return Route(host, min(_handshake_seconds(host, int(port)) for _ in range(RUNS)))
    return None


def _handshake_seconds(host: str, port: int) -> float:
    with socket.socket() as probe:
        probe.settimeout(CONNECT_TIMEOUT_SECONDS)
        started = time.perf_counter()
        probe.connect((host, port))
        return time.perf_counter() - started
