"""How real nodes on loopback find, admit, reject and lose each other."""

import asyncio
import signal
import socket
import sys
import time
from dataclasses import replace

import pytest

from networking import PROTOCOL_VERSION
from networking.discovery.mdns import Announcement, discovering
from networking.membership.candidates import FORGET_AFTER_SECONDS, PeerCandidates
from networking.proto import peer_pb2 as pb
from networking.security.identity import Identity
from networking.transport.peers import PeerClient, PeerServer, Unreachable
from node.base.home import cluster_key
from node.base.process import wait_for
from node.cluster.keys import ASLEEP_SECONDS
from tests.support.nodes import cluster, send


@pytest.mark.slow
def test_nodes_see_each_other_come_and_go(nodes):
    first, second, third = nodes.cluster(3)
    assert len({cluster(node)["self"] for node in (first, second, third)}) == 3
    links = wait_for(lambda: len(found := cluster(first)["links"]) == 6 and found, "links")
    assert all(link["rtt_ms"] > 0 for link in links)
    assert third.stop() == 0
    assert "Traceback" not in third.log
    first.wait_for_members(2)
    second.process.send_signal(signal.SIGSTOP)
    frozen_at = time.monotonic()
    first.wait_for_members(1)
    time.sleep(max(0, frozen_at + ASLEEP_SECONDS + 1 - time.monotonic()))
    second.process.send_signal(signal.SIGCONT)
    wait_for(lambda: "Awake again" in second.log, "it to notice")
    first.wait_for_members(2)


def test_one_known_peer_leads_to_all_without_mdns(nodes, tmp_path):
    first = nodes.start("--no-mdns")
    options = ("--no-mdns", "--peer", f"localhost:{first.peer_port}")
    second = nodes.start(*options)
    third = nodes.start(*options, "--key", cluster_key(nodes.home), home=tmp_path / "other")
    for node in (first, second, third):
        node.wait_for_members(3)
    assert cluster_key(tmp_path / "other") == cluster_key(nodes.home)


def test_open_nodes_join_each_other_and_no_keyed_cluster(nodes, tmp_path):
    keyed = nodes.start(name="keyed")
    address = f"127.0.0.1:{keyed.peer_port}"
    first = nodes.start("--open", "--peer", address, home=tmp_path / "a")
    nodes.start("--open", home=tmp_path / "b")
    first.wait_for_members(2)
    for who in ("'keyed' at 127.0.0.1", address):
        wait_for(lambda who=who: f"{who}: it has another cluster key" in first.log, "the reason")
    assert "anyone on this network" in first.log
    assert send(first, "/v1/cluster/rotate-key", {"key": cluster_key(tmp_path / "a")})[0] == 400
    assert len(cluster(keyed)["nodes"]) == 1


def test_another_protocol_or_key_is_left_out(nodes):
    node = nodes.start()
    address, identity = f"127.0.0.1:{node.peer_port}", Identity(cluster_key(nodes.home))
    newer = PROTOCOL_VERSION + 1

    async def scenario():
        own = Announcement("x", "announcer", identity.fingerprint, newer, ("127.0.0.1",), 9)
        async with discovering(own, own.hosts, lambda _: None):
            await asyncio.to_thread(wait_for, lambda: "'announcer'" in node.log, "the reason")
        greeting = pb.Greeting(protocol=newer, name="greeter")
        reply = await PeerClient(address, identity.credentials()).greet(greeting, 10)
        assert (reply.protocol, reply.state) == (PROTOCOL_VERSION, b"")
        # This client trusts the cluster's CA, so only the node's own check can refuse it.
        authority = identity.credentials().authority
        forged = replace(Identity("guess").credentials(), authority=authority)
        with pytest.raises(Unreachable):
            await PeerClient(address, forged).greet(greeting, 10)

    asyncio.run(scenario())
    for who in ("'announcer' at 127.0.0.1", "'greeter'"):
        assert f"{who}: it speaks protocol version {newer}" in node.log
    assert len(cluster(node)["nodes"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_change_of_address_keeps_the_calls_on_the_others():
    credentials, (old, kept, new) = Identity("key").credentials(), (f"127.0.0.{n}" for n in "213")

    async def scenario():
        server, moved = PeerServer(credentials, [old, kept], 0), asyncio.Event()

        async def answer(method, body):
            yield b"before"
            await moved.wait()
            yield b"after"

        def call(host):
            return PeerClient(f"{host}:{server.port}", credentials).call("any", b"")

        await server.start(None, answer)
        running = call(kept)
        assert await anext(running) == await anext(call(old)) == b"before"
        await server.move_to([kept, new])
        moved.set()
        assert await anext(running) == b"after" and await anext(call(new)) == b"before"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((old, server.port))
        await server.stop()

    asyncio.run(scenario())


def test_candidates_back_off_and_only_static_ones_never_expire():
    candidates = PeerCandidates(["static:1"])
    candidates.add("n", "discovered:1", now=0)
    assert candidates.due([], now=0) == ["static:1", "discovered:1"]
    assert candidates.due([], now=0.1) == []
    assert candidates.due(["n"], now=5) == ["static:1"]
    assert candidates.due([], now=5 + FORGET_AFTER_SECONDS) == ["static:1"]
