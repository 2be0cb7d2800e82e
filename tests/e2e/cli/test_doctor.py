"""Each cause that `node doctor` names is produced here. A Mac's programs are stand-ins."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from networking import PROTOCOL_VERSION
from networking.discovery.mdns import Announcement, discovering
from networking.security.identity import Identity
from node.base.home import cluster_key, set_cluster_key
from node.base.process import wait_for
from node.cli.doctor import machine
from scripts.dev import namespaces
from scripts.dev.slow_lan import slow_lan
from tests.support.commands import command_line, fake_mac

needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")


@pytest.fixture
def taken_port():
    """A port that is bound, but accepts no connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def complaints(findings, about=""):
    """The level of each finding that is not ok and mentions `about`, by check.

    `about` filters out other tests' nodes, which may be on loopback too.
    """
    found = [f if isinstance(f, dict) else vars(f) for f in findings]
    assert all(f["fix"] for f in found if f["level"] != "ok")
    return {f["check"]: f["level"] for f in found if f["level"] != "ok" and about in f["message"]}


def test_peers_with_another_key_another_version_or_a_closed_port(nodes, pair, taken_port, tmp_path):
    closed, http = f"127.0.0.1:{taken_port}", pair[0].url.removeprefix("http://")
    own = nodes.start("--peer", closed, "--peer", http, name="own")
    # On a Mac, a port that is only bound refuses no connection, which must time out instead.
    wait_for(lambda: f"{closed}: it does not answer" in own.log, "the failure")
    ours = Identity(cluster_key(nodes.home)).fingerprint

    def announcing(name, fingerprint, protocol, port=taken_port):
        peer = Announcement(
            f"{name}{taken_port}", name, fingerprint, protocol, ("127.0.0.1",), port
        )
        return discovering(peer, peer.hosts, lambda _: None)

    def run(home):
        arguments = command_line("doctor", "--port", taken_port, "--json", home=home)
        return subprocess.run(arguments, stdout=subprocess.PIPE)

    idle = tmp_path / "idle"  # It has the key, and no node that could have members.
    set_cluster_key(idle, cluster_key(nodes.home))

    async def examine(open_port):
        async with (
            announcing("stranger", "0" * 16, PROTOCOL_VERSION),
            announcing("newer", ours, PROTOCOL_VERSION + 1),
            announcing("firewalled", ours, PROTOCOL_VERSION),
            announcing("healthy", ours, PROTOCOL_VERSION, open_port),
        ):
            homes = (nodes.home, idle)
            return await asyncio.gather(*(asyncio.to_thread(run, home) for home in homes))

    with socket.create_server(("127.0.0.1", 0)) as listening:
        result, without_node = asyncio.run(examine(listening.getsockname()[1]))
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert complaints(findings, "'stranger'") == {"key": "warning"}
    assert complaints(findings, "'newer'") == {"version": "problem"}
    assert complaints(findings, "'firewalled'") == {"unreachable": "problem"}
    assert complaints(findings, f"Port {taken_port}") == {"port": "warning"}
    assert complaints(findings, "'healthy'") == {"member": "problem"}
    assert complaints(findings, f"{closed} does not answer") == {"address": "problem"}
    assert complaints(findings, f"{http} does not answer") == {"address": "problem"}
    seen_idle = json.loads(without_node.stdout)["findings"]
    assert [f["level"] for f in seen_idle if "'healthy'" in f["message"]] == ["ok"]
    wait_for(
        lambda: "'stranger'" not in str(own.ask("/v1/cluster")), "its announcement to be withdrawn"
    )
    assert not complaints(findings).keys() & {"multicast", "node"}


@needs_namespaces
@pytest.mark.skipif(not Path("/dev/net/tun").exists(), reason="needs TUN devices")
@pytest.mark.slow
def test_a_slow_link_and_members_that_multicast_does_not_reach(nodes):
    hosts, link = nodes.enter_context(slow_lan(2))
    link.delay = 0.01
    options = ("--interface", namespaces.INTERFACE, "--no-mdns", "--peer-port", 7001)
    first = nodes.start(*options, "--open", prefix=hosts[0].prefix)
    joining = ("--open", "--peer", f"{hosts[0].address}:7001")
    nodes.start(*options, *joining, home=nodes.folder / "second", prefix=hosts[1].prefix)
    wait_for(lambda: "joined" in first.log, "the cluster")
    findings = wait_for(
        lambda: "link" in complaints(found := doctor_on_host(hosts[0], nodes.home)) and found,
        "slowness",
    )
    assert complaints(findings, "'n1' and 'n2'") == {"link": "warning"}
    assert complaints(findings, "'n1'")["multicast"] == "warning"


def doctor_on_host(host, home, mac=None):
    """The findings of `node doctor` in a network namespace, optionally on a fake Mac."""
    arguments = [*command_line("doctor", "--json", home=home), "--interface", namespaces.INTERFACE]
    if mac:
        faking = f"import node.base.macos as m; m.this_mac = lambda: m.Mac(m.Path('{mac.root}'))"
        arguments[1:3] = ["-c", f"{faking}; import node.__main__"]
    return json.loads(subprocess.run([*host.prefix, *arguments], stdout=subprocess.PIPE).stdout)[
        "findings"
    ]


@needs_namespaces
def test_blocked_multicast(tmp_path):
    with namespaces.lan(1) as (host,):
        forbid = "echo 0 > /proc/sys/net/ipv4/igmp_max_memberships"  # In this namespace only.
        subprocess.run([*host.prefix, "sh", "-c", forbid], check=True)
        found = complaints(doctor_on_host(host, tmp_path))
    assert (found["multicast"], found["peers"], found["node"]) == ("problem", "warning", "warning")


@needs_namespaces
@pytest.mark.slow
def test_no_route_to_a_peer_on_a_mac_names_the_local_network_permission(nodes, tmp_path):
    here, there = nodes.enter_context(namespaces.lan(2))
    peer = nodes.start("--interface", namespaces.INTERFACE, prefix=there.prefix)
    assert peer.peer_port
    no_route = f"ip route add unreachable {there.address}"
    subprocess.run([*here.prefix, *no_route.split()], check=True)
    home = tmp_path / "here"
    home.mkdir()
    shutil.copy(nodes.home / "key.json", home)
    given = ("--no-mdns", "--peer", f"{there.address}:{peer.peer_port}")
    node = nodes.start(*given, "--interface", namespaces.INTERFACE, prefix=here.prefix)
    found = complaints(
        doctor_on_host(here, home, fake_mac(tmp_path / "mac", firewall=2, memory_gib=128))
    )
    assert found["local_network"] == found["unreachable"] == found["firewall"] == "problem"
    assert found["gpu_memory"] == "warning"
    wait_for(lambda: "no route to it" in node.log and "Local Network" in node.log, "the advice")


@pytest.mark.parametrize(
    ("state", "expected"), [(0, {}), (1, {"firewall": "warning"}), (2, {"firewall": "problem"})]
)
def test_firewall(tmp_path, state, expected):
    assert complaints(machine.firewall(fake_mac(tmp_path, firewall=state))) == expected


@pytest.mark.parametrize(
    ("memory_gib", "wired_mb", "advised"),
    [(16, 0, None), (128, 0, 114688), (128, 114688, None), (32, 8192, 24576)],
)
def test_gpu_memory_limit(tmp_path, memory_gib, wired_mb, advised):
    (found,) = machine.gpu_memory(fake_mac(tmp_path, memory_gib=memory_gib, wired_mb=wired_mb))
    assert f"iogpu.wired_limit_mb={advised}`" in found.fix if advised else found.fix is None


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        ({}, False),
        ({"https_proxy": "http://u:secret@proxy.invalid"}, False),
        ({"HTTP_PROXY": "http://u:secret@proxy.invalid"}, True),
        ({"all_proxy": "socks5://proxy.invalid", "no_proxy": "localhost"}, True),
        ({"http_proxy": "http://proxy.invalid", "no_proxy": "localhost, 127.0.0.1"}, False),
    ],
)
def test_proxy_variables(monkeypatch, variables, warned):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (found,) = machine.proxy()
    assert bool(complaints([found])) == warned and "secret" not in str(found)


@pytest.mark.parametrize(("free", "warned"), [(10**9, True), (10**11, False)])
def test_little_disk_or_memory(monkeypatch, tmp_path, free, warned):
    disk, memory = shutil.disk_usage(tmp_path), psutil.virtual_memory()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(free=free))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=free))
    found = complaints([*machine.disk(tmp_path / "not/yet/made"), *machine.memory()])
    assert found == ({"disk": "warning", "memory": "warning"} if warned else {})


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac has Accelerate")
def test_a_slow_blas_is_shown_with_its_fix(tmp_path, taken_port):
    (tmp_path / "libopenblas.so.0").touch()  # Found first, and not a valid library.
    arguments = command_line("doctor", "--port", taken_port, home=tmp_path)
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    shown = subprocess.run(arguments, env=variables, capture_output=True, text=True).stdout
    assert "warning  OpenBLAS does not load" in shown and "Fix: sudo apt install" in shown
