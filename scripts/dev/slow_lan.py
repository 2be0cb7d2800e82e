"""Hosts whose packets are delayed, throttled or lost. Needs Linux, root and `ip`, but no netem."""

import ctypes
import fcntl
import heapq
import multiprocessing
import os
import random
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scripts.dev.namespaces import INTERFACE, Host, ip

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 65000  # So that relaying costs little CPU.
_DESTINATION = slice(16, 20)  # In an IPv4 header.


class Link(ctypes.Structure):
    """What happens to each packet, in either direction. It can be changed while packets flow."""

    _fields_ = (
        ("delay", ctypes.c_double),  # The delay, in seconds.
        ("jitter", ctypes.c_double),  # Up to this many seconds more, which reorders packets.
        ("loss", ctypes.c_double),  # The share of packets that are dropped.
        ("bandwidth", ctypes.c_double),  # Bytes a second, which all hosts share. 0 is no limit.
    )


def enter_private_network() -> None:
    """Start this program again in a namespace that has only loopback, unless it is in one."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv])
    ip("link set lo up")


@contextmanager
def slow_lan(count: int, *, joins: bool = False) -> Iterator[tuple[list[Host], Link]]:
    """Yield `count` hosts, and the link between them.

    With `joins`, this process's network namespace becomes the first host, so it must be a
    private one that has only loopback.
    """
    name, forking = f"ringlet-{secrets.token_hex(3)}", multiprocessing.get_context("fork")
    hosts = [Host(f"{name}-{index}", f"10.99.0.{index + 1}") for index in range(count)]
    link, tunnels = forking.RawValue(Link), {}
    with ExitStack() as cleanup:
        for index, host in reversed(list(enumerate(hosts))):
            is_here = joins and index == 0
            ip(f"netns attach {name}-0 {os.getpid()}" if is_here else f"netns add {host.namespace}")
            cleanup.callback(ip, f"netns delete {host.namespace}")
            tunnel = tunnels[socket.inet_aton(host.address)] = os.open("/dev/net/tun", os.O_RDWR)
            cleanup.callback(os.close, tunnel)
            request = struct.pack("16sH22x", INTERFACE.encode(), _TUN_WITHOUT_HEADER)
            fcntl.ioctl(tunnel, _TUNSETIFF, request)
            ip(f"link set {INTERFACE} mtu {_MTU} netns {host.namespace}")
            host.connect()
        relay = forking.Process(target=_relay, args=(tunnels, link), daemon=True)
        relay.start()
        cleanup.callback(relay.kill)
        yield hosts, link


def _relay(tunnels: dict[bytes, int], link: Link) -> None:
    """Forward each packet to its destination's TUN device after the delay. Never returns."""
    os.nice(-20)  # The relay must not wait for a core that a node is using.
    queue: list[
        tuple[float, int, bytes]
    ] = []  # A heap of the time due, the TUN device and the packet.
    sent = 0.0  # When the last packet has left.
    while True:
        wait = max(0.0, queue[0][0] - time.perf_counter()) if queue else None
        for tunnel in select.select(list(tunnels.values()), [], [], wait)[0]:
            packet = os.read(tunnel, _MTU)
            if (destination := tunnels.get(packet[_DESTINATION])) and random.random() >= link.loss:
                sent = max(sent, time.perf_counter())
                sent += len(packet) / link.bandwidth if link.bandwidth else 0
                due = sent + link.delay + random.uniform(0, link.jitter)
                heapq.heappush(queue, (due, destination, packet))
        while queue and queue[0][0] <= time.perf_counter():
            os.write(*heapq.heappop(queue)[1:])
