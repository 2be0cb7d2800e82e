"""Starting and stopping a node."""

import asyncio
import logging
import secrets
import signal
import socket
from contextlib import AsyncExitStack
from functools import partial

from inference.backend.gateway import Backend
from inference.tasks import race
from networking import PROTOCOL_VERSION
from networking.discovery import Announcement, discovering
from networking.identity import OPEN_KEY, Identity
from networking.interfaces import addresses_of, interfaces_up
from networking.membership import Membership
from networking.server import Server
from node import home
from node.api.access import Access
from node.api.server import bind, make_app, serving
from node.banner import banner
from node.cluster.messages import NodeState
from node.cluster.services import Services
from node.cluster.view import ClusterView
from node.config import Config, UsageError

log = logging.getLogger(__name__)

EVERYWHERE = "0.0.0.0"


async def run_node(config: Config) -> None:
    """Until SIGINT or SIGTERM."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    addresses = _addresses(config.interface)
    hosts = addresses if config.interface else [EVERYWHERE]
    sockets = bind([config.host] if config.host else hosts, config.port)
    identity, api_key = _keys(config)
    try:
        server = Server(identity.credentials(), hosts, config.peer_port)
    except OSError as error:
        message = f"Port {config.peer_port} is taken. Choose another with --peer-port."
        raise UsageError(message) from error
    own = Announcement(
        id=secrets.token_hex(4),
        name=config.name,
        fingerprint=identity.fingerprint,
        protocol=PROTOCOL_VERSION,
        hosts=tuple(addresses),
        port=server.port,
    )
    membership = Membership(own, identity, config.peers)
    services = await _services(config, membership)

    async with AsyncExitStack() as running:
        await server.start(membership.greeted, services.rpc.answer)
        running.push_async_callback(server.stop)
        if config.mdns:
            await running.enter_async_context(discovering(own, addresses, membership.announced))
        app = make_app(services, _access(config, api_key))
        await running.enter_async_context(serving(app, sockets))
        host, port = sockets[0].getsockname()[:2]
        print(banner(config, own, host, port, services.library.ids()), flush=True)
        await race(stop.wait(), membership.run(), services.run())


def _addresses(interface: str | None) -> list[str]:
    if addresses := addresses_of(interface):
        return addresses
    up = ", ".join(interfaces_up()) or "none"
    wanted = f"Interface {interface!r} is not" if interface else "No interface is"
    raise UsageError(f"{wanted} up with an IPv4 address. Those that are: {up}.")


def _keys(config: Config) -> tuple[Identity, str]:
    if config.key is not None:
        home.set_cluster_key(config.home, config.key)
    private = Identity(home.cluster_key(config.home))
    if config.open:
        log.warning("--open: anyone on this network can join, read prompts and change replies.")
    # Everyone knows the open key, so the API key never comes from it.
    return Identity(OPEN_KEY) if config.open else private, config.api_key or private.api_key


async def _services(config: Config, membership: Membership) -> Services:
    backend = Backend(trust_remote_code=config.trust_remote_code)
    device = await backend.start()
    state = NodeState(
        id=membership.own.id,
        name=config.name,
        device=device,
        machine=socket.gethostname(),
        budget=config.memory or device.memory,
        min_nodes=config.min_nodes,
        dtype=config.dtype,
        default_model=config.model,
    )
    services = Services(config, ClusterView(state, membership), backend)
    await services.library.rescan()
    return services


def _access(config: Config, api_key: str) -> Access:
    machine = socket.gethostname()
    short = machine.partition(".")[0]
    names = {"localhost", EVERYWHERE, machine, short, f"{short}.local", *config.allowed_hosts}
    if config.host:
        names.add(config.host)
    return Access(
        api_key,
        loopback_needs_key=config.api_key is not None,
        names={name.lower() for name in names},
        addresses=partial(addresses_of, None),
        origins={origin.lower().rstrip("/") for origin in config.allowed_origins},
    )
