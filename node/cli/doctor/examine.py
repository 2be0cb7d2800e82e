"""Runs every check that applies to this machine."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

from networking.discovery.survey import survey
from networking.security.identity import OPEN_KEY, Identity
from node.base.config import DEFAULT_PORT, UsageError, usable_addresses
from node.base.home import running_nodes, stored_key
from node.base.macos import Mac
from node.cli.client import find_node
from node.cli.doctor import machine, network
from node.cli.doctor.finding import Finding, ok, warning

LISTEN_SECONDS = 3.0


def examine(
    home: Path, interface: str | None, port: int | None, api_key: str | None, mac: Mac | None
) -> Iterator[Finding]:
    """Yield each finding as soon as it is known. Checks of the cluster need a running node."""
    addresses, running = usable_addresses(interface), running_nodes(home)
    cluster = None
    key = OPEN_KEY if any(node.open for node in running) else stored_key(home)
    fingerprint = key and Identity(key).fingerprint
    # The survey comes first, so that each peer that it finds has had time to become a member.
    surveyed = asyncio.run(survey(addresses, fingerprint, LISTEN_SECONDS))
    if running:
        try:
            node = find_node(home, interface=interface, api_key=api_key)
            cluster = node.request_json("/v1/cluster")
            yield ok("node", f"A node runs at {node.url}. Its cluster has {len(cluster['nodes'])}.")
            settings = node.request_json("/v1/settings")
            for unused in settings["warnings"]:
                yield warning("settings", unused, "Correct the name, or pull the model.")
            if why := settings["problem"]:
                advice = "Correct the file, or make room on its disk. The node then tries again."
                yield warning("settings", why, advice)
        except UsageError as error:
            yield warning("node", str(error), "Its links can be checked only once it answers.")
    else:
        yield warning("node", f"No node is running in {home}.", "Run `node start`.")

    if mac:
        yield from network.local_network(surveyed)
        yield from machine.firewall(mac)
    yield from network.multicast(surveyed, cluster)
    own_ids = {cluster["self"]} if cluster else {node.id for node in running}
    yield from network.peers(surveyed, fingerprint, own_ids, cluster)
    if cluster:
        yield from network.rejected(cluster, surveyed)
        yield from network.links(cluster)
    hosts = addresses if interface else ["0.0.0.0"]
    yield from machine.port(hosts, port or DEFAULT_PORT, [node.port for node in running])
    if key and key != OPEN_KEY:
        yield from machine.chosen_key(key)
    yield from machine.proxy()
    yield from machine.disk(home)
    yield from machine.memory()
    yield from machine.gpu_memory(mac) if mac else machine.blas()
    if mac:
        members = cluster["nodes"] if cluster else ()
        allows_tensor = any(node["allows_tensor"] for node in members if node["id"] in own_ids)
        yield from machine.rdma(mac, wanted=allows_tensor)
