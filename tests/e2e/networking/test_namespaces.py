"""Nodes on separate hosts of one LAN, made of Linux network namespaces."""

import json
import re
import subprocess
import sys

import pytest

from networking.security.identity import Identity
from node.base.home import cluster_key
from node.base.process import wait_for
from scripts.dev import namespaces

CLIENT = """
import sys, openai
url, key = sys.argv[1:]
client = openai.OpenAI(
    base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
)
try:
    reply = client.completions.create(model="tiny", prompt="Once", temperature=0)
    print(reply.choices[0].model_dump_json())
except openai.APIStatusError as error:
    print(error.status_code)
"""


@pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
@pytest.mark.slow
def test_two_hosts_on_a_bridge(nodes, model_dir):
    *hosts, laptop = nodes.enter_context(namespaces.lan(3))
    options = ("--interface", namespaces.INTERFACE, "--model-dir", model_dir, "--min-nodes", 2)
    pair = [nodes.start(*options, "--model", "tiny", prefix=host.prefix) for host in hosts]
    wait_for(lambda: any("'n1' [" in node.log and "'n2' [" in node.log for node in pair), "a split")

    def complete(node, key):
        command = [*laptop.prefix, sys.executable, "-c", CLIENT, f"{node.url}/v1", key]
        return json.loads(subprocess.check_output(command))

    first, second = (complete(node, Identity(cluster_key(nodes.home)).api_key) for node in pair)
    assert first["text"] and first == second
    assert complete(pair[0], "wrong") == 401

    # A command needs no API key, and no certificate.
    status = [sys.executable, "-m", "node", "status", "--home", nodes.home, "--url", pair[1].url]
    assert b"tiny" in subprocess.check_output([*laptop.prefix, *status])


@pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
def test_with_no_interface_given_a_node_listens_on_ipv4_alone(tmp_path):
    with namespaces.lan(1) as (host,):
        start = [sys.executable, "-m", "node", "start", "--home", tmp_path, "--peer-port", "7001"]
        with subprocess.Popen([*host.prefix, *start], stdout=subprocess.PIPE) as node:
            try:
                assert b"is serving" in node.stdout.readline()
                listening = subprocess.check_output([*host.prefix, "ss", "-Hltn"], text=True)
            finally:
                node.kill()
    # gRPC writes an IPv4 address as ::ffff:ADDRESS.
    found = {re.sub(r"\[::ffff:(.*)\]", r"\1", row.split()[3]) for row in listening.splitlines()}
    assert found == {"0.0.0.0:5280", f"{host.address}:7001", "127.0.0.1:7001"}
