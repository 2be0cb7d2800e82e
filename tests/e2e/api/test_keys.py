"""Named API keys on two nodes: their rights, what is their own, and how they spread."""

import json
import re
import urllib.request
from contextlib import closing
from http.client import HTTPConnection

import pytest

from node.api.server import make_app
from node.base.process import DIRECT_OPENER, wait_for
from scripts.dev.checkpoints import NEVER_END
from tests.support.browser import Tab, expect, launch
from tests.support.commands import command, home_of, report
from tests.support.nodes import chunks, send

# Written out apart from the server's own list, so that opening a route takes two decisions.
GENERATING = """/v1/chat/completions /v1/completions /v1/responses /v1/messages /tokenize
    /v1/messages/count_tokens /detokenize /v1/embeddings /v1/rerank /v2/rerank /v1/audio/speech
    /api/chat /api/generate /api/embed /api/embeddings /api/show""".split()  # noqa: SIM905
UPLOADING = [
    f"/v1/audio/{name}" for name in ("transcriptions", "translations", "process", "dialogue")
]
LISTING = """/ /health /viewer/{name} /openapi.json /v1/models /v1/models/{model} /api/tags /api/ps
    /api/version /v1/responses/{id} /v1/cluster /v1/cluster/events
    /v1/cluster/requests""".split()  # noqa: SIM905


def add_key(node, name, *options):
    """The headers of a new key."""
    result = command("key", "add", name, *options, home=home_of(node))
    assert re.fullmatch(r"ringlet-\w+\n", result.stdout) and not result.stderr, result.output
    return {"Authorization": f"Bearer {result.stdout.strip()}"}


@pytest.fixture
def alice(pair):
    yield add_key(pair[0], "alice")
    for key in pair[0].ask("/v1/keys")["keys"]:
        pair[0].ask("/v1/keys/revoke", key)


def test_a_plain_key_may_only_generate_and_list(pair, alice):
    allowed = set()
    for route in make_app(None, None).router.routes():
        pattern = route.resource.canonical
        with closing(HTTPConnection(pair[1].url.removeprefix("http://"), timeout=60)) as connection:
            connection.request(route.method, re.sub(r"\{.*?\}", "x", pattern), headers=alice)
            status = connection.getresponse().status
        assert status not in (401, 500), pattern
        if status != 403:
            allowed.add((route.method.replace("HEAD", "GET"), pattern))
    assert allowed == {
        *(("POST", path) for path in GENERATING + UPLOADING),
        *(("GET", path) for path in LISTING),
        ("DELETE", "/v1/responses/{id}"),
    }
    texts = dict.fromkeys(("prompt", "input", "query"), "Hi") | {"documents": ["Hi"], "tokens": [1]}
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    for path in GENERATING:
        body = chat if "chat" in path or "messages" in path else texts
        body = {"/v1/responses": {"input": "Hi"}, "/tokenize": {"prompt": "Hi"}}.get(path, body)
        body = body | {"model": "example/absent", "max_tokens": 1}
        status, answer = send(pair[1], path, body, headers=alice)
        assert status == 403 and "may not download" in str(answer), (path, answer)
    assert send(pair[1], "/api/chat", {"model": "example/absent"}, headers=alice)[0] == 403
    assert send(pair[1], "/api/chat", {"model": "tiny", "keep_alive": 0}, headers=alice)[0] == 403
    assert send(pair[1], "/v1/completions", texts | {"model": "tinny"}, headers=alice)[0] == 404
    assert send(pair[1], "/v1/keys", headers=add_key(pair[0], "root", "--admin"))[0] == 200


def test_what_a_key_leaves_behind_is_its_own(pair, alice):
    one, other = pair

    def cached(key):
        body = {"model": "tiny", "prompt": "What only one key may find. " * 3, "max_tokens": 1}
        status, answer = send(one, "/v1/completions", body | {"ttl": 7777}, headers=key)
        assert status == 200, answer
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    bob = add_key(other, "bob")
    assert [cached(alice), cached(alice), cached(bob)] == [False, True, False]
    assert all(each["ttl"] != 7777 for each in one.ask("/v1/cluster")["placements"])
    body = {"model": "tiny", "input": "Hi", "max_output_tokens": 2, **NEVER_END}
    stored = "/v1/responses/" + send(one, "/v1/responses", body, headers=alice)[1]["id"]
    assert [send(other, stored, headers=key)[0] for key in (alice, bob, {})] == [200, 404, 404]

    def usage(key):
        listed = send(other, "/v1/cluster", headers=key)[1]["usage"]
        return {each["key"]: each["requests"] for each in listed}

    wait_for(lambda: usage(alice) == {"alice": 3} and usage({}).get("bob") == 1, "their usage")
    for key, sees_totals in ((bob, False), ({}, True)):
        activity = send(other, "/v1/cluster", headers=key)[1]["placements"][0]["activity"]
        assert any(name.endswith("tokens") for name in activity) == sees_totals
    for path in ("/v1/cluster", "/v1/cluster/requests"):
        requests = send(other, path, headers=bob)[1]["requests"]
        assert [each["client"] for each in requests] == ["bob at 127.0.0.1 Python-urllib"]
    assert 'ringlet_key_tokens_total{key="bob",kind="completion"} 1' in str(
        one.open("/metrics").read()
    )
    assert "bob at 127.0.0.1 POST '/v1/completions' 200" in one.log
    assert bob["Authorization"].split()[1] not in one.log + other.log

    assert not command("key", "revoke", "alice", home=home_of(one)).exit_code
    assert send(other, "/v1/models", headers=alice)[0] == 401
    successor = add_key(one, "alice")
    assert not cached(successor) and send(other, stored, headers=successor)[0] == 404


def test_a_request_whose_body_comes_after_a_revocation_does_nothing(pair):
    node, body = pair[0], b'{"name": "heir", "admin": true}'
    headers = add_key(node, "leaver", "--admin") | {"Content-Length": str(len(body))}
    with closing(HTTPConnection(node.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("POST", "/v1/keys", headers=headers)
        wait_for(lambda: b"requests_active 1" in node.open("/metrics").read(), "its headers")
        node.ask("/v1/keys/revoke", {"name": "leaver"})
        connection.send(body)
        assert connection.getresponse().status == 401
    assert not node.ask("/v1/keys")["keys"]


@pytest.mark.slow
def test_keys_reach_a_node_that_was_off_and_outlast_a_rotation(nodes, model_dir, tmp_path):
    offline = command("key", "add", "early", home=nodes.home).stdout.strip()
    first, early = nodes.start("--model-dir", model_dir), {"X-Api-Key": offline}
    cluster_key = command("key", home=nodes.home).stdout.strip()

    def start_second():
        return nodes.start("--key", cluster_key, home=tmp_path / "second")

    second = start_second()
    assert send(second, "/v1/models", headers=early)[0] == 200
    second.stop()

    body = {"model": "long", "prompt": "Once", "max_tokens": 90_000, "stream": True, **NEVER_END}
    request = urllib.request.Request(
        f"{first.url}/v1/completions", json.dumps(body).encode(), early
    )
    with DIRECT_OPENER.open(request) as response:
        command("key", "revoke", "early", home=nodes.home)
        *_, last = chunks(response)
    assert "its key was revoked" in last["error"]["message"]
    late = add_key(first, "late")

    second = start_second()
    assert [send(second, "/v1/models", headers=key)[0] for key in (early, late)] == [401, 200]
    first.wait_for_members(2)
    assert not command("key", "--rotate", home=nodes.home).exit_code
    first.stop(), second.stop()
    second = start_second()
    assert [send(second, "/v1/models", headers=key)[0] for key in (early, late)] == [401, 200]
    assert [key["name"] for key in report("key", "list", home=nodes.home)] == ["late"]


@pytest.mark.slow
def test_the_viewer_shows_usage_and_offers_a_plain_key_only_what_it_may_do(
    pytestconfig, pair, alice
):
    pair[0].ask("/warmup", {"model": "tiny"})
    with launch(pytestconfig) as browser, browser.new_context() as context:
        tab = Tab(context)
        page, rows = tab.page, tab.page.locator("#usage tbody th")
        page.goto(pair[1].url)
        secret = alice["Authorization"].split()[1]
        page.evaluate("key => localStorage.setItem('ringlet.v1.key', key)", secret)
        page.goto(pair[1].url)
        expect(page.locator("#caller")).to_contain_text("alice")
        tab.add_chat_fields(max_tokens=3, **NEVER_END)
        tab.send_message("Hello")
        expect(rows).to_have_text(["alice"])
        assert not page.locator("#models button:visible, #requests button:visible").count()
        assert not tab.errors
        tab.button("Forget key").click()
        expect(rows.filter(has_text="default")).to_be_visible()
        expect(rows.filter(has_text="alice")).to_be_visible()
        expect(page.locator("#model-list button").first).to_be_visible()
