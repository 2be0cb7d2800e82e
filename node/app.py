"""Starting and stopping a node: wires together the backend, the peers, the services and HTTP."""

import asyncio
import json
import logging
import os
import secrets
import shlex
import signal
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

from inference.backend.gateway import Backend
from inference.core.concurrency import race, together, within
from networking import PROTOCOL_VERSION
from networking.discovery.interfaces import addresses_of
from networking.discovery.mdns import Announcement
from networking.membership.endpoint import PeerEndpoint
from networking.membership.members import Membership
from networking.transport.peers import PeerServer
from node.api.access import Access
from node.api.admin.routes import KEYS, STOP
from node.api.common.caller import API_KEYS
from node.api.common.metrics import METRICS, Metrics
from node.api.openai.response_store import ClusterResponses
from node.api.openai.routes import RESPONSES
from node.api.server import MAX_CONNECTIONS, HttpServer, make_app
from node.base.config import DEFAULT_HOME, SMALL_MODEL, Config, UsageError, usable_addresses
from node.base.home import RunningNode, local_url, register_running
from node.base.macos import Mac, boot_id, host_names, this_mac
from node.base.process import allow_open_files
from node.base.sockets import bind
from node.base.tls import ServerTls
from node.cluster.api_keys import ApiKeys
from node.cluster.keys import Keyring, KeyRotation, NetworkState, rejoin_on_change
from node.cluster.messages import NodeState, Phase
from node.cluster.view import ClusterView
from node.serving.services import DRAIN_SECONDS, Services
from node.workers.standby import stand_by

log = logging.getLogger(__name__)

AWAKE_POLL_SECONDS = 1.0
ALL_INTERFACES = "0.0.0.0"


async def run_node(config: Config, announce: Callable[[str], None]) -> None:
    """Run a node until SIGINT, SIGTERM or POST /shutdown, and then drain it.

    `announce` is given the banner once the node serves.
    """
    stop = _stop_on_signals()
    allow_open_files(4 * MAX_CONNECTIONS)
    mac, addresses = this_mac(), usable_addresses(config.interface)
    names = host_names(mac)
    sockets = bind([config.host] if config.host else _http_hosts(config, addresses), config.port)
    keyring = Keyring(config)
    tls = ServerTls(partial(_latest_key, keyring), config.tls)
    if config.open:
        log.warning("--open: anyone on this network can join, read prompts and change replies.")
    try:
        server = PeerServer(keyring.identity.credentials(), addresses, config.peer_port)
    except OSError as error:
        message = f"Port {config.peer_port} is taken. Choose another with --peer-port."
        raise UsageError(message) from error
    own = Announcement(
        id=secrets.token_hex(4),
        name=config.name,
        fingerprint=keyring.identity.fingerprint,
        protocol=PROTOCOL_VERSION,
        hosts=tuple(addresses),
        port=server.port,
    )
    membership = Membership(own, keyring.identity, config.peers)
    services = await _make_services(config, membership, mac)
    endpoint = PeerEndpoint(membership, server, services.rpc.answer, mdns=config.mdns)
    keys = KeyRotation(config, keyring, services.view, services.rpc)
    app = make_app(services, _make_access(config, keyring, lambda: names | set(tls.names)))
    app[STOP], app[KEYS] = stop, keys
    app[API_KEYS] = ApiKeys(config, services.view, services.rpc)
    app[RESPONSES] = ClusterResponses(own.id, services.rpc)
    http = HttpServer(app, tls)

    async def rejoin(state: NetworkState) -> None:
        """Listen and announce again, after the cluster key or the addresses have changed."""
        nonlocal names
        names = await asyncio.to_thread(host_names, mac)  # A new network may rename the machine.
        async with keys.rotating:  # A rotation sends the new key over the old connections.
            await endpoint.renew(keyring.identity, state.addresses)
        if not config.host:
            await http.move_to(_http_hosts(config, state.addresses))

    host, port = sockets[0].getsockname()[:2]
    record = RunningNode(own.id, own.name, config.host, config.interface, port, config.open)
    async with AsyncExitStack() as running:
        # `node stop` waits for the record to go, so it outlasts both ports.
        running.enter_context(register_running(config.home, record))
        running.push_async_callback(endpoint.stop)
        await endpoint.start()
        await http.start(sockets)
        running.push_async_callback(http.stop)
        announce(banner(config, own, host, port, services.registry.ids(), tls.names))
        initial = NetworkState(own.fingerprint, own.hosts)
        tasks = [
            membership.run(),
            services.run(),
            app[API_KEYS].run(services.ingress.requests.cancel_revoked),
            stand_by(services.view, services.backend),
            rejoin_on_change(initial, config.interface, keyring, rejoin),
        ]
        if mac:
            tasks.append(endpoint.watch_permission())
            tasks.append(stay_awake(mac, lambda: app[METRICS].active > 0 or is_working(services)))
        await race(_drain_on(stop, services, app[METRICS]), *tasks)


def _latest_key(keyring: Keyring) -> str:
    """The key on disk. A command may use a new one before the node's next poll would see it."""
    keyring.reread()
    return keyring.key


def _stop_on_signals() -> asyncio.Event:
    """An event that SIGINT or SIGTERM sets. Once it is set, either signal exits at once."""
    stop = asyncio.Event()

    def signalled(number: int) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled, number)
    return stop


async def _drain_on(stop: asyncio.Event, services: Services, metrics: Metrics) -> None:
    """Wait for `stop`, and then give the requests in flight `DRAIN_SECONDS` to finish."""

    async def requests_finished() -> None:
        while metrics.active:  # Includes requests that are outside the engine, such as uploads.
            await asyncio.sleep(0.05)

    await stop.wait()
    log.info("Stopping. Press Ctrl-C again to stop at once.")
    await together(services.drain(), within(DRAIN_SECONDS, requests_finished()))


def _http_hosts(config: Config, addresses: Sequence[str]) -> Sequence[str]:
    return addresses if config.interface else [ALL_INTERFACES]


async def _make_services(config: Config, membership: Membership, mac: Mac | None) -> Services:
    """Start the backend, build the node's services on it, and scan for local models."""
    backend = Backend(trust_remote_code=config.trust_remote_code)
    device = await backend.start()
    state = NodeState(
        id=membership.own.id,
        name=config.name,
        device=device,
        machine=boot_id(mac) or membership.own.id,
        budget=config.memory or device.memory,
        min_nodes=config.min_nodes,
        dtype=config.dtype,
        kv_bits=config.kv_bits,
        default_model=config.model,
        allows_tensor=config.allow_tensor_parallel,
    )
    services = Services(config, ClusterView(state, membership), backend)
    await services.registry.rescan()
    return services


def _make_access(
    config: Config, keyring: Keyring, own_host_names: Callable[[], set[str]]
) -> Access:
    given = ("localhost", ALL_INTERFACES, config.host, *config.allowed_hosts)
    allowed = {name.lower() for name in given if name}
    return Access(
        lambda: keyring.api_key,
        loopback_needs_key=config.api_key is not None,
        names=lambda: allowed | own_host_names(),
        addresses=partial(addresses_of, None),
        origins={origin.lower().rstrip("/") for origin in config.allowed_origins},
    )


def is_working(services: Services) -> bool:
    """Whether this node is loading a shard, transferring weights or holding a sequence."""
    own = services.view.own
    loading = (p.spec for p in services.view.placements() if p.phase is Phase.LOADING)
    loads = any(stage.node == own.id for spec in loading for stage in spec.stages)
    return loads or bool(own.inventory.transfers) or services.stages.sequences > 0


async def stay_awake(mac: Mac, working: Callable[[], bool]) -> None:
    """Keep the Mac from sleeping whenever `working()` is true, until cancelled."""
    try:
        while True:
            mac.stay_awake(working())
            await asyncio.sleep(AWAKE_POLL_SECONDS)
    finally:
        mac.stay_awake(False)


def banner(
    config: Config,
    own: Announcement,
    host: str,
    port: int,
    models: Sequence[str],
    tls_names: Sequence[str],
) -> str:
    """The text printed at start: the URL, a request to try, and how to add a machine."""
    home = "" if config.home == DEFAULT_HOME.expanduser() else f" --home {_quoted(config.home)}"
    url = local_url(host, None, port).replace("http", "https" if config.tls else "http", 1)
    certified = f"Its certificate is for {', '.join(tls_names)}.\n" if tls_names else ""
    header = ""
    if config.api_key:
        header = ' -H "Authorization: Bearer $RINGLET_API_KEY"'
    elif host not in ("127.0.0.1", "::1", "0.0.0.0", "::"):
        header = f' -H "Authorization: Bearer $(node key --api{home})"'
    body = {
        "model": config.model or next(iter(models), SMALL_MODEL),
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 32,
    }
    peer = "" if config.mdns else f" --peer {own.addresses[0]}"
    if config.open:
        joining = f"there: node start --open{peer}"
    elif peer:
        joining = f"here:  node key{home}\n  there: node start --key KEY{peer}"
    else:
        joining = f"here:  node invite{home}\n  there: node join CODE && node start"
    return (
        f"{config.name} is serving at {url} (peers: port {own.port})\n{certified}\n"
        f"Open that address in a browser, run `node chat{home}`, or try:\n"
        f"  curl {url}/v1/chat/completions{header} -d {_quoted(json.dumps(body))}\n\n"
        f"Add a second machine:\n  {joining}\n"
    )


def _quoted(value: object) -> str:
    return shlex.quote(str(value))
