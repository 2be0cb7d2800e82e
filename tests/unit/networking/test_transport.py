"""Real gRPC on loopback: replies in parts, keepalive, probes, a new key, and lost nodes."""

import asyncio
import os
import random
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress

import pytest

from inference.core.concurrency import race, within
from inference.core.failures import Failure, FailureKind
from inference.core.spec import Device
from inference.core.step import Packet, Row, Step, StepKind, Timing
from networking.discovery.mdns import Announcement
from networking.membership.members import Member, Membership
from networking.proto import peer_pb2 as pb
from networking.security.identity import Identity
from networking.transport import framing, peers, probe
from networking.transport.framing import INLINE_BYTES
from networking.transport.peers import PeerClient, PeerServer, Unreachable
from node.cluster.messages import PACKETS, NodeState
from node.cluster.methods import Codec, Method, RpcServer, single_reply, stream_over
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

IDENTITY = Identity("key")
PART, MESSAGE, REPLY = 1000, 2000, 10_000
ECHO = Method[bytes, bytes]("echo", bytes, bytes)


def change_options(monkeypatch, change):
    options = tuple((name, change(name, value)) for name, value in peers.GRPC_OPTIONS)
    monkeypatch.setattr(peers, "GRPC_OPTIONS", options)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    change_options(monkeypatch, lambda name, value: MESSAGE if "message_length" in name else value)
    monkeypatch.setattr(framing, "PART_BYTES", PART)
    monkeypatch.setattr(framing, "INLINE_BYTES", PART // 2)
    monkeypatch.setattr(peers, "MAX_MESSAGE_BYTES", MESSAGE)
    monkeypatch.setattr(framing, "MAX_REPLY_BYTES", REPLY)


class Link:
    """A TCP relay. Once cut, it drops bytes and stays open."""

    def __init__(self):
        self.is_cut = False
        self._closed = asyncio.Event()

    async def open_to(self, port):
        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer), closing(far_writer), suppress(asyncio.CancelledError):
                await race(self._copy(reader, far_writer), self._copy(far_reader, writer))

        self._server = await asyncio.start_server(relay, "127.0.0.1", 0)
        return self._server.sockets[0].getsockname()[1]

    def close(self):
        self._server.close()
        self._closed.set()

    async def _copy(self, reader, writer):
        with suppress(ConnectionError):
            while (data := await reader.read(2**16)) and not self.is_cut:
                writer.write(data)
        if self.is_cut:
            await self._closed.wait()


@asynccontextmanager
async def connected(handler, link=None):
    server = PeerServer(IDENTITY.credentials(), ["127.0.0.1"], 0)
    await server.start(None, handler)
    port = await link.open_to(server.port) if link else server.port
    client = PeerClient(f"127.0.0.1:{port}", IDENTITY.credentials())
    try:
        async with asyncio.timeout(60):
            yield server, client
    finally:
        await client.close()
        await server.stop()
        if link:
            link.close()


def rpc_through(client):
    """The Rpc of a node that reaches the node "far" through `client`."""
    near, far = (NodeState(name, name, Device("cpu", "", 1), name, 1) for name in ("near", "far"))
    membership = Membership(Announcement("near", "near", "key", 0, (), 1), IDENTITY, ())
    view = ClusterView(near, membership)
    membership.members["far"] = Member("far", "far", [], client, state=Codec(NodeState).encode(far))
    membership.on_change()
    return Rpc(view)


def test_replies_of_any_size_arrive_whole_and_in_order():
    sizes = [0, 1, PART // 2, PART, PART + 1, 3 * PART, 1, REPLY, 0]
    bodies = [random.Random(size).randbytes(size) for size in sizes]

    async def handler(method, request):
        for body in bodies:
            yield body

    async def scenario():
        async with connected(handler) as (_, client):
            return [reply async for reply in client.call("any", b"")]

    assert asyncio.run(scenario()) == bodies


@pytest.mark.parametrize("size", [0, INLINE_BYTES, INLINE_BYTES + 1])
def test_large_bytes_in_a_reply_are_never_copied(size):
    data, server = bytes(size), RpcServer()
    packet = Packet(Step(1, StepKind.PREFILL, (Row(2, 3, (4,)),)), data, timings=(Timing(1, 2),))

    async def round_trip(method, request, reply):
        server.serve(method, lambda _: asyncio.sleep(0, reply))
        return await single_reply(stream_over(server.answer, method, request))

    whole = asyncio.run(round_trip(ECHO, b"", data))
    returned = asyncio.run(round_trip(PACKETS, "", packet))
    assert (whole, returned) == (data, packet)
    assert size <= INLINE_BYTES or whole is returned.hidden is data


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("large request", FailureKind.TOO_LARGE, "a request may take"),
        ("large reply", FailureKind.INTERNAL, "a reply may take"),
        ("too many parts", FailureKind.INTERNAL, "a reply may take"),
        ("no last part", FailureKind.INTERNAL, "before its last part"),
        ("large part", FailureKind.INTERNAL, "larger than max"),
        ("handler raises", FailureKind.INTERNAL, "a bug"),
        ("handler cancelled", FailureKind.INTERNAL, "cancelled"),
        ("server stops", FailureKind.NODE_LOST, "is gone"),
        ("channel closes", FailureKind.NODE_LOST, "is gone"),
    ],
)
def test_only_a_broken_connection_is_a_lost_node(fault, kind, text, monkeypatch):
    def header(size):
        return b"\1" + size.to_bytes(8, "little")

    bad_frames = {
        "too many parts": [header(REPLY + 1)],
        "no last part": [header(2 * PART), bytes(PART)],
        "large part": [bytes(MESSAGE + 1)],
    }
    if fault in bad_frames:
        monkeypatch.setattr(peers, "to_frames", lambda body: bad_frames[fault])

    async def scenario():
        answering = asyncio.Event()

        async def handler(method, request):
            if fault == "handler raises":
                raise ValueError("a bug")
            if fault == "handler cancelled":
                raise asyncio.CancelledError
            if kind is FailureKind.NODE_LOST:
                answering.set()
                await asyncio.Future()
            yield bytes(REPLY + 1)

        async with connected(handler) as (server, client):
            request = bytes(MESSAGE if fault == "large request" else 0)
            call = asyncio.ensure_future(rpc_through(client).call("far", ECHO, request))
            if kind is FailureKind.NODE_LOST:
                await answering.wait()
                await (server.stop() if fault == "server stops" else client.close())
            await call

    with pytest.raises(Failure, match=text) as raised:
        asyncio.run(scenario())
    assert raised.value.kind is kind


def test_both_ends_give_up_a_call_whose_link_goes_silent(monkeypatch):
    change_options(monkeypatch, lambda name, value: value // 50 if name.endswith("_ms") else value)

    async def scenario():
        link, handling = Link(), set()

        async def handler(method, request):
            link.is_cut = True
            handling.add(asyncio.current_task())
            yield b"lost on the way"
            await asyncio.Future()

        async with connected(handler, link) as (_, client):
            with pytest.raises(Unreachable):
                await anext(client.call("any", b""))
            for task in handling:
                await asyncio.wait([task])

    asyncio.run(scenario())


def test_pings_never_stop_and_a_server_allows_them():
    # gRPC pings once a second at most, so to see a server hang up would take several seconds.
    options = dict(peers.GRPC_OPTIONS)
    allowed_interval = options["grpc.http2.min_ping_interval_without_data_ms"]
    assert allowed_interval < options["grpc.keepalive_time_ms"]
    assert options["grpc.keepalive_permit_without_calls"]
    assert options["grpc.http2.max_pings_without_data"] == 0


HOLDS_THE_GIL = """
import asyncio, ctypes
from networking.security.identity import Identity
from networking.transport.framing import INLINE_BYTES
from networking.transport.peers import PeerServer

async def main():
    server = PeerServer(Identity("key").credentials(), ["127.0.0.1"], 0)
    await server.start(None, None)
    print(server.port, flush=True)
    ctypes.PyDLL(None).sleep(60)  # A PyDLL keeps the GIL.

asyncio.run(main())
"""


def test_a_probe_is_answered_while_the_gil_is_held_but_not_by_a_frozen_process(monkeypatch):
    async def scenario(process):
        client = PeerClient(f"127.0.0.1:{int(process.stdout.readline())}", IDENTITY.credentials())
        with pytest.raises(Unreachable):
            await client.greet(pb.Greeting(), 0.2)
        assert await client.probe()
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        monkeypatch.setattr(probe, "PROBE_TIMEOUT_SECONDS", 0.2)
        assert not await client.probe()
        await client.close()

    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_GIL], stdout=subprocess.PIPE) as process:
        try:
            asyncio.run(scenario(process))
        finally:
            process.kill()


async def ticks(method, request):
    while True:
        yield b"tick"
        await asyncio.sleep(0.01)


async def drain(replies):
    async for _ in replies:
        pass


@pytest.mark.parametrize("first", ["server", "client"])
def test_a_new_key_keeps_the_calls_of_those_who_have_it_and_ends_the_others(first):
    new = Identity("new key").credentials()

    async def scenario():
        async with connected(ticks) as (server, member):
            stale = PeerClient(member.address, IDENTITY.credentials())
            kept, ended = member.call("any", b""), stale.call("any", b"")
            assert await anext(kept) == await anext(ended)
            member.rotation_deadline = deadline = asyncio.get_running_loop().time() + 0.8
            switches = {
                "server": server.rekey(new, ["127.0.0.1"], deadline),
                "client": member.rekey(new),
            }
            await switches.pop(first)
            meanwhile = asyncio.ensure_future(anext(member.call("any", b"")))
            await asyncio.sleep(0.05)
            await switches.popitem()[1]
            assert await meanwhile == b"tick"
            with pytest.raises(Unreachable):
                await anext(stale.call("any", b""))
            with pytest.raises(Unreachable, match="key has changed"):
                await drain(ended)
            assert not await within(0.1, drain(kept))
            await stale.close()

    asyncio.run(scenario())


def test_a_client_with_a_new_key_ends_its_calls_to_a_server_without_it():
    async def scenario():
        async with connected(ticks) as (_, client):
            await anext(replies := client.call("any", b""))
            await client.rekey(Identity("new key").credentials())
            with pytest.raises(Unreachable):
                await drain(replies)

    asyncio.run(scenario())
