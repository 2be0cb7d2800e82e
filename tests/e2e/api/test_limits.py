"""Bad and outsized input gets a refusal, and costs the node little."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.error import HTTPError

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inference.core.failures import Failure
from node.api.openai.chat import ChatCompletion
from node.base.process import wait_for
from node.cluster import messages
from scripts.dev.checkpoints import NEVER_END
from tests.e2e.api.test_clients import HI, mutated
from tests.support.nodes import Nodes, cluster, complete, send

OTHER_BODIES = {
    "/tokenize": {"messages": HI, "add_special_tokens": False},
    "/detokenize": {"tokens": [1, 2]},
    "/v1/messages/count_tokens": {"messages": HI, "system": "S"},
    "/v1/embeddings": {"input": ["a"], "dimensions": 2},
    "/v1/rerank": {"query": "a", "documents": [{"text": "b"}], "top_n": 1},
    "/v1/audio/speech": {"input": "a", "voice": "b", "speed": 1},
    "/v1/cluster/load": {"min_nodes": 1, "pin": False, "ttl": 600},
    "/v1/cluster/unload": {"model": "long", "force": True},
    "/v1/cluster/rotate-key": {"key": "a"},
    "/v1/models/pull": {},
    "/v1/models/remove": {},
    "/api/show": {},
    "/api/pull": {"stream": False},
    "/warmup": {},
}


@pytest.fixture(scope="module")
def node(tmp_path_factory, model_dir):
    with Nodes(tmp_path_factory.mktemp("limits")) as started:
        yield started.start("--model-dir", model_dir, "--no-mdns")


@settings(max_examples=200)
@given(path=st.sampled_from(list(OTHER_BODIES)), data=st.data())
def test_no_body_breaks_a_route_that_does_not_generate(node, path, data):
    body = mutated({"model": "tiny"} | OTHER_BODIES[path], data)
    status, answer = send(node, path, body | {"stream": False})
    assert status in (200, 400, 403, 404), answer


def test_only_the_first_of_many_bad_items_is_looked_at():
    many = {"messages": [{"role": "assistant", "tool_calls": [1] * 99}]}
    with pytest.raises(Failure) as from_client:
        ChatCompletion(many | {"logit_bias": dict.fromkeys(range(99), 500)})
    with pytest.raises(Failure) as from_peer:
        request = {"prompt": [None] * 99, "max_tokens": 1}
        messages.GENERATE.request.decode(msgpack.packb({"pipeline": "a", "request": request}))
    assert [each.value.__cause__.error_count() for each in (from_client, from_peer)] == [2, 1]


def test_too_much_to_tokenize_is_refused(node):
    status, answer = send(node, "/tokenize", {"model": "tiny", "prompt": "x" * (2**20 + 1)})
    assert status == 413 and "1048576 at most" in answer["error"]["message"]


@pytest.mark.slow
def test_a_full_queue_refuses_and_empties_when_its_clients_leave(node):
    def stats():
        return [p["activity"] for p in cluster(node)["placements"] if p["model"] == "long"]

    body = {"model": "long", "prompt": "a", "n": 32, "max_tokens": 90_000, **NEVER_END}
    expected = complete(node, "long")
    with ExitStack() as clients, ThreadPoolExecutor(66) as pool:
        for client in pool.map(node.open, ["/v1/completions"] * 66, [body | {"stream": True}] * 66):
            clients.enter_context(client)
        wait_for(lambda: stats()[0]["waiting"] == 2048, "the queue to fill")
        with pytest.raises(HTTPError) as refusal:
            node.open("/v1/completions", body)
    with refusal.value as response:
        assert response.status == 429 and response.headers["Retry-After"]
    wait_for(lambda: stats()[0]["waiting"] == 0, "the queue to empty")
    assert complete(node, "long") == expected
