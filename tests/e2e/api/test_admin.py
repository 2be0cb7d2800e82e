"""Conditional changes of settings, and a search with no Hub."""

from tests.support.commands import command
from tests.support.nodes import send


def test_a_change_is_refused_if_the_settings_are_not_those_that_were_read(pair):
    def change(node, target, etag):
        body, headers = {"aliases": {"guarded": target}}, {"If-Match": etag}
        return send(node, "/v1/settings", body, headers=headers, method="PATCH")

    with pair[0].open("/v1/settings") as response:
        etag = response.headers["ETag"]
    assert change(pair[1], "tiny", etag)[0] == 200
    status, answer = change(pair[0], "long", etag)
    assert (status, answer["error"]["code"]) == (412, "settings_changed")
    assert pair[0].ask("/v1/settings")["aliases"]["guarded"] == "tiny"
    assert change(pair[0], None, "*")[0] == 200


def test_a_search_says_that_the_node_is_offline(pair, tmp_path):
    result = command("search", "qwen", "--url", pair[0].url, home=tmp_path)
    assert result.exit_code == 1 and "this node may be offline" in result.stderr
    assert "expand=" not in result.stderr
