"""Metrics, the log, warming up and stopping."""

import json
import signal
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from networking.security.identity import Identity
from node.base.home import cluster_key
from node.base.process import wait_for
from scripts.dev import namespaces
from scripts.dev.checkpoints import NEVER_END
from tests.support.commands import command_line
from tests.support.nodes import chunks, complete, endless, send


def metric(node, name, **labels):
    with node.open("/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_request_is_counted_and_logged_once_without_its_prompt(pair):
    node = pair[0]
    assert node.ask("/warmup", {"model": "tiny"})["state"] == "ready"
    counted = [
        ("ringlet_requests_total", {"route": "/v1/completions", "status": "200"}, 1),
        ("ringlet_requests_total", {"route": "unknown", "status": "404"}, 1),
        ("ringlet_tokens_total", {"model": "tiny", "kind": "completion"}, 7),
        ("ringlet_first_token_seconds_count", {"model": "tiny"}, 1),
    ]
    before = [metric(node, name, **labels) for name, labels, _ in counted]
    start = len(node.log)
    complete(node, prompt="confidential", max_tokens=7)
    send(node, "/made%0Aup")
    for (name, labels, added), was in zip(counted, before, strict=True):
        assert metric(node, name, **labels) == was + added
    assert metric(node, "ringlet_cluster_nodes") == 2
    assert metric(node, "ringlet_lease_bytes", model="tiny") > 0
    (line,) = (line for line in node.log[start:].splitlines() if "/v1/completions" in line)
    assert " 200 in " in line and "'tiny'" in line and "7 out" in line
    assert "confidential" not in node.log and "'/made%0Aup' 404" in node.log


def test_a_reply_that_its_client_stops_is_counted(pair):
    node, start = pair[0], len(pair[0].log)
    before = metric(node, "ringlet_tokens_total", model="long", kind="completion")
    endless(node).close()
    wait_for(lambda: "'long', " in node.log[start:], "its line in the log")
    assert metric(node, "ringlet_tokens_total", model="long", kind="completion") > before


def test_warmup_needs_no_body_and_shutdown_stops_the_node(nodes, model_dir):
    node = nodes.start("--no-mdns", "--model-dir", model_dir, "--model", "tiny")
    status, warmed = send(node, "/warmup", method="POST")
    assert (status, warmed["model"]) == (200, "tiny")
    assert send(node, "/shutdown", {}, headers={"X-Forwarded-For": "192.0.2.1"})[0] == 401
    assert send(node, "/shutdown", {}) == (200, {"status": "stopping"})
    assert node.process.wait(60) == 0 and "Traceback" not in node.log


def test_ctrl_c_lets_a_reply_finish(nodes, model_dir):
    node = nodes.start("--no-mdns", "--model-dir", model_dir)
    node.ask("/warmup", {"model": "long"})
    body = {"model": "long", "prompt": "Once", "max_tokens": 200, "stream": True, **NEVER_END}
    with node.open("/v1/completions", body) as response:
        stream = chunks(response)
        next(stream)
        node.process.send_signal(signal.SIGINT)
        assert "length" in [c["finish_reason"] for chunk in stream for c in chunk["choices"]]
    assert node.process.wait(60) == 0


def test_a_second_ctrl_c_does_not_wait(nodes, model_dir):
    node = nodes.start("--no-mdns", "--model-dir", model_dir)
    node.ask("/warmup", {"model": "long"})
    with endless(node):
        node.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Ctrl-C again" in node.log, "the hint")
        node.process.send_signal(signal.SIGINT)
        assert node.process.wait(60) == 130


POST = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("POST", "/shutdown", headers={"X-Api-Key": sys.argv[2]})
print(connection.getresponse().status)
"""


@pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
@pytest.mark.slow
def test_a_node_that_changes_address_rejoins_and_is_not_stopped_from_afar(nodes):
    here, there = nodes.enter_context(namespaces.lan(2))
    on_lan = ("--interface", namespaces.INTERFACE)
    stays, moves = (nodes.start(*on_lan, prefix=host.prefix) for host in (here, there))
    wait_for(lambda: "joined" in stays.log and "joined" in moves.log, "the cluster")
    for change in (f"delete {there.address}/24", "add 10.99.0.77/24"):
        ip = f"ip address {change} dev {namespaces.INTERFACE}"
        subprocess.run([*there.prefix, *ip.split()], check=True)
    wait_for(lambda: "'n2' joined, at 10.99.0.77" in stays.log, "its return")
    wait_for(lambda: moves.log.count("'n1' joined") > 1, "its peer")

    port = moves.url.rpartition(":")[2]
    status = [*command_line("status", "--json", "--port", port, home=nodes.home), *on_lan]
    assert len(json.loads(subprocess.check_output([*there.prefix, *status]))["nodes"]) == 2
    post = [sys.executable, "-c", POST, f"10.99.0.77:{port}"]
    key = Identity(cluster_key(nodes.home)).api_key
    assert subprocess.check_output([*here.prefix, *post, key]) == b"403\n"
    assert subprocess.check_output([*there.prefix, *post, key]) == b"200\n"
    assert moves.process.wait(60) == 0 and "Traceback" not in moves.log
