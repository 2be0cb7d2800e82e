"""Who may call the API: the Host, Origin and key checks, and the limits on connections."""

import asyncio
import re
import socket
import urllib.request
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest
from aiohttp import web

from networking.security.identity import Identity
from node.api.server import HttpServer, make_app
from node.base.home import stored_key
from node.base.process import DIRECT_OPENER
from node.base.sockets import bind
from node.base.tls import ServerTls
from tests.support.nodes import send


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Host": "localhost:1", "Origin": "http://evil.example:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(pair, headers, status):
    assert send(pair[0], "/v1/models", headers=headers)[0] == status


def test_api_key_and_allowed_names(nodes):
    site = "https://chat.example"
    node = nodes.start("--api-key", "s3cret", "--allow-host", "AI.lan", "--allow-origin", site)
    assert send(node, "/health") == (200, {"status": "ok"})
    assert send(node, "/v1/completions", raw=b"not JSON")[0] == 401
    assert send(node, "/v1/cluster", headers={"Authorization": "Bearer wröng"})[0] == 401
    assert send(node, "/v1/cluster", headers={"Authorization": "Bearer s3cret"})[0] == 200
    assert send(node, "/v1/cluster", headers={"X-Api-Key": "s3cret", "Host": "ai.lan"})[0] == 200
    preflight = urllib.request.Request(f"{node.url}/v1/models", None, {"Origin": site})
    preflight.method = "OPTIONS"
    with DIRECT_OPENER.open(preflight) as response:
        assert response.headers["Access-Control-Allow-Origin"] == site
        allowed = {"HEAD", *response.headers["Access-Control-Allow-Methods"].split(", ")}
    assert allowed == {route.method for route in make_app(None, None).router.routes()}
    with socket.create_connection(node.url.removeprefix("http://").split(":")) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer s3cret\x01\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "malformed HTTP" in node.log
    assert "s3cret" not in node.log and "Traceback" not in node.log


def test_a_forwarded_request_needs_the_key_and_cannot_stop_the_node(pair):
    forwarded = {"X-Real-IP": "192.0.2.1"}
    status, answer = send(pair[0], "/v1/cluster", headers=forwarded)
    assert status == 401 and "node key --api" in answer["error"]["message"]
    arguments = pair[0].process.args
    home = Path(arguments[arguments.index("--home") + 1])
    forwarded["X-Api-Key"] = Identity(stored_key(home)).api_key
    assert send(pair[0], "/v1/cluster", headers=forwarded)[0] == 200
    assert send(pair[0], "/shutdown", {}, headers=forwarded)[0] == 403


def status_of(node, method, path, **headers):
    with closing(HTTPConnection(node.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def test_every_route_follows_the_rules(nodes):
    node = nodes.start("--api-key", "s3cret", "--no-mdns")
    key = {"Authorization": "Bearer s3cret"}
    routes = list(make_app(services=None, access=None).router.routes())
    assert len(routes) > 20
    keyless = set()
    for route in routes:
        method, pattern = route.method.replace("*", "POST"), route.resource.canonical
        path = re.sub(r"\{.*?\}", "x", pattern)
        assert status_of(node, method, path, Host="other.example", **key) == 403, pattern
        assert status_of(node, method, path, Origin="http://other.example", **key) == 403, pattern
        wrong = status_of(node, method, path, Authorization="Bearer s3cre")
        if {wrong, status_of(node, method, path)} != {401}:
            keyless.add((method, pattern))
        if pattern != "/shutdown":
            assert status_of(node, method, path, **key) not in (401, 403, 500), pattern
    public = ("/", "/health", "/viewer/{name}")
    assert keyless == {(method, pattern) for method in ("GET", "HEAD") for pattern in public}
    for path in ("/viewer/../v1/cluster", "/viewer/%2e%2e/v1/cluster", "/viewer%2Fx", "//health"):
        assert status_of(node, "GET", path) in (401, 404), path
    assert status_of(node, "GET", "/health?key=s3cret") == 200
    assert "s3cret" not in node.log


def empty_server():
    return HttpServer(web.Application(), ServerTls(lambda: "key", None))


def test_past_the_limit_on_connections_the_answer_is_429(monkeypatch):
    monkeypatch.setattr("node.api.server.MAX_CONNECTIONS", 3)

    async def scenario():
        server, sockets = empty_server(), bind(["127.0.0.1"], 0)
        address = sockets[0].getsockname()
        await server.start(sockets)

        async def ask():
            reader, writer = await asyncio.open_connection(*address)
            writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return await reader.readuntil(b"\r\n\r\n"), writer

        answers = sorted(await asyncio.gather(*(ask() for _ in range(5))), key=lambda a: a[0])
        assert [head.split()[1] for head, _ in answers] == [b"404"] * 3 + [b"429"] * 2
        assert b"Retry-After: 1" in answers[-1][0]
        for _, writer in answers:
            writer.close()
        while b" 429 " in (await ask())[0]:  # There is room again once those have gone.
            await asyncio.sleep(0.05)
        await server.stop()

    asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHo"])
def test_a_connection_without_a_request_is_closed(monkeypatch, sent):
    monkeypatch.setattr("node.api.server.IDLE_SECONDS", 0.1)

    async def scenario():
        server, sockets = empty_server(), bind(["127.0.0.1"], 0)
        await server.start(sockets)
        reader, writer = await asyncio.open_connection(*sockets[0].getsockname())
        writer.write(sent)
        assert await reader.read() == b""
        await server.stop()

    asyncio.run(asyncio.wait_for(scenario(), 20))
