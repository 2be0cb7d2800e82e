"""Two nodes, each with room for a model and part of its context."""

import resource
import shutil

import pytest

from inference.backend.loader.shards import profile_model
from inference.scheduler.batching import demand_of_prompt
from node.base.process import wait_for
from scripts.dev.checkpoints import NEVER_END
from tests.support.commands import command, report
from tests.support.models import LLAMA
from tests.support.nodes import Nodes, chunks, cluster, complete, holders, send

DEEP = LLAMA | {"num_hidden_layers": 8, "max_position_embeddings": 8192}
ONE_NODE = 1000  # The longest prompt, in tokens, that fits on one node.


@pytest.fixture(scope="module")
def folder(tmp_path_factory, make_model):
    return make_model(tmp_path_factory.mktemp("context") / "deep", DEEP)


@pytest.fixture(scope="module")
def budget(folder, on_mlx):
    return on_mlx(profile_model, folder).footprint(0, 8).size(demand_of_prompt(ONE_NODE))


@pytest.fixture(scope="module")
def running(tmp_path_factory, folder, budget):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        yield nodes.cluster(2, "--model-dir", folder.parent, "--memory", budget)


@pytest.fixture
def node(running):
    running[0].ask("/v1/cluster/unload", {"model": "deep"})
    complete(running[0], "deep")
    assert len(holders(running[0], "deep")) == 1
    return running[0]


def send_prompt(node, tokens, max_tokens=1):
    body = {"model": "deep", "prompt": [7] * tokens, "max_tokens": max_tokens, "temperature": 0}
    return send(node, "/v1/completions", body | NEVER_END)


def test_the_listed_context_is_served_by_moving_the_model_and_no_more_is(node):
    listed = wait_for(lambda: node.ask("/v1/models/deep")["context"], "the context")
    assert 1.5 * ONE_NODE < listed < 8192
    placed = cluster(node)["placements"][0]["id"]
    status, answer = send_prompt(node, listed + 1)
    assert status == 400 and f"is {listed} tokens" in answer["error"]["message"]
    assert cluster(node)["placements"][0]["id"] == placed
    assert send_prompt(node, listed - 1)[0] == 200
    assert len(holders(node, "deep")) == 2
    assert node.ask("/api/show", {"model": "deep"})["model_info"]["llama.context_length"] == listed


def test_a_reply_that_outgrows_its_node_goes_on_over_two(node):
    status, moved = send_prompt(node, ONE_NODE - 10, 280)
    assert status == 200 and moved["usage"]["completion_tokens"] == 280
    assert len(holders(node, "deep")) == 2
    assert send_prompt(node, ONE_NODE - 10, 280)[1]["choices"] == moved["choices"]


def test_a_move_keeps_running_replies_and_the_ttl(node):
    node.ask("/v1/cluster/load", {"model": "deep", "ttl": 600})
    body = {"model": "deep", "prompt": "Once", "max_tokens": 200, "temperature": 0, **NEVER_END}
    with node.open("/v1/completions", body | {"stream": True}) as response:
        parts = chunks(response)
        first = next(parts)
        assert send_prompt(node, ONE_NODE + 10)[0] == 200
        text = "".join(part["choices"][0]["text"] for part in (first, *parts))
    assert text == complete(node, "deep", max_tokens=200)
    (placement,) = cluster(node)["placements"]
    assert (len(placement["stages"]), placement["ttl"]) == (2, 600)


def test_plans_agree_with_and_without_a_node_and_need_no_weights(running, folder, budget, tmp_path):
    live = running[1].ask("/v1/cluster/plan", {"model": "deep"})
    assert (live["fits"], len(live["stages"]), live["at_first"]["context"]) == (True, 2, ONE_NODE)

    weights = shutil.copytree(folder, tmp_path / "models/deep") / "model.safetensors"
    size, header = weights.stat().st_size, int.from_bytes(weights.read_bytes()[:8], "little")
    with weights.open("r+b") as file:
        file.truncate(8 + header)
        file.truncate(size)
    plan = "plan", "deep", "--model-dir", tmp_path / "models", "--budgets"
    assert report(*plan, f"{budget}, {budget}", home=tmp_path)["context"] == live["context"]
    assert "It starts on mac1" in command(*plan, f"{budget},{budget}", home=tmp_path).stdout
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    refusal = command(*plan, "1MB", home=tmp_path)
    raised = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert raised > 1024  # macOS gives 256, which the largest models' files exceed.
    assert refusal.exit_code == 0 and "does not fit" in refusal.stdout
