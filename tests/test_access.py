import urllib.request

import pytest

from inference.failure import Failure
from node.api.access import Access
from node.process import DIRECT
from tests.nodes import send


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
    with DIRECT.open(preflight) as response:
        assert response.headers["Access-Control-Allow-Origin"] == site
    assert "s3cret" not in node.log


def test_only_loopback_needs_no_key():
    access = Access(lambda: "key", loopback_needs_key=False, names=(), addresses=list)
    access.check_key([], "::ffff:127.0.0.1")
    access.check_key(["key"], "192.0.2.1")
    with pytest.raises(Failure, match="node key --api"):
        access.check_key([], "192.0.2.1")
