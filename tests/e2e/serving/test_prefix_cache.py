"""The prefix cache, on real nodes."""

import shutil

import pytest

from inference.backend.loader.shards import profile_model
from node.base.home import cluster_key
from node.base.process import wait_for
from node.placement.policy.plans import stage_bytes
from scripts.dev.checkpoints import NEVER_END
from tests.support.models import BY_CACHE, LLAMA
from tests.support.nodes import cluster, send

SYSTEM = {"role": "system", "content": "You are a careful assistant. " * 10}


def chat(node, model, *turns, key=None, **fields):
    """The reply, and how many of the prompt's tokens were computed."""
    roles = ["user", "assistant"] * len(turns)
    messages = [SYSTEM, *({"role": r, "content": t} for r, t in zip(roles, turns, strict=False))]
    body = {"model": model, "messages": messages, "max_tokens": 6, "temperature": 0, **NEVER_END}
    headers = {"X-Api-Key": key} if key else {}
    _, answer = send(node, "/v1/chat/completions", body | fields, headers=headers)
    usage = answer["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["message"]["content"], computed


def memory(node, part):
    return [member["memory"][part] for member in cluster(node)["nodes"]]


@pytest.fixture(scope="module")
def models(tmp_path_factory, make_model):
    root = tmp_path_factory.mktemp("kinds")
    for kind in ("plain", "sliding"):
        make_model(root / kind, BY_CACHE[kind] | {"head_dim": 32})
    return root


def test_prefixes_serve_every_node_and_outlive_a_restart_with_other_cuts(nodes, models):
    def start(name, *options):
        common = "--model-dir", models, "--key", cluster_key(nodes.home), "--min-nodes", 2
        return nodes.start(*common, *options, name=name, home=nodes.folder / name)

    a, b = start("a"), start("b")
    a.wait_for_members(2)
    cold = {}
    for model in ("plain", "sliding"):
        cold[model], computed = chat(a, model, "What is a ring?", n=2)
        assert computed > 300
        again, computed = chat(b, model, "What is a ring?")
        assert again == cold[model] and computed <= 16
        assert chat(b, model, "Another conversation")[1] < 40
    assert 'kind="cached",model="plain"} 6' in b.open("/metrics").read().decode()
    alice, bob = (a.ask("/v1/keys", {"name": name})["key"] for name in ("alice", "bob"))
    assert chat(a, "plain", "What is a ring?", key=alice)[1] > 300
    wait_for(lambda: all(memory(a, "prefixes")), "prefixes to be reported")
    assert b.stop() == 0
    a.wait_for_members(1)

    # One node now runs every layer, and gets half of them from the other's disk.
    b = start("b", "--memory", "100kB")
    a.wait_for_members(2)
    for model in ("plain", "sliding"):
        again, computed = chat(a, model, "What is a ring?")
        assert again == cold[model] and computed < 100
    again, computed = chat(a, "plain", "What is a ring?", key=alice)
    assert again == cold["plain"] and computed < 100
    assert chat(a, "plain", "What is a ring?", key=bob)[1] > 300

    assert b.ask("/clear-cache", {}) == {"status": "cleared", "nodes": 2}
    assert memory(b, "prefixes") == [0, 0] and not list(nodes.folder.glob("*/prefixes/*"))
    again, computed = chat(a, "plain", "What is a ring?")
    assert again == cold["plain"] and computed > 300


def test_prefixes_go_before_any_model_and_kv_bits_shrink_them(nodes, make_model, tmp_path, on_mlx):
    config = LLAMA | {"head_dim": 64, "vocab_size": 8192, "num_hidden_layers": 2}
    folder = make_model(tmp_path / "models" / "a", config)
    shutil.copytree(folder, folder.with_name("b"))
    profile = on_mlx(profile_model, folder)
    leases = stage_bytes(profile, 0, 2) + stage_bytes(profile.with_kv_bits("4"), 0, 2)
    options = "--memory", leases + 400_000, "--disk-cache", "off", "--kv-bits", 4
    node = nodes.start("--model-dir", folder.parent, *options)
    send(node, "/v1/settings", {"models": {"a": {"kv_bits": "off"}}}, method="PATCH")

    def fill(model, letter):
        body = {"model": model, "prompt": letter * 201, "max_tokens": 1}
        return node.ask("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [fill("a", letter) for letter in "wxyz"] == [0, 0, 0, 0]
    wait_for(lambda: memory(node, "prefixes") == [4 * 201 * 2048], "an exact lease")
    assert node.ask("/v1/cluster/load", {"model": "b"})["kv_bits"] == "4"
    assert len(cluster(node)["placements"]) == 2 and memory(node, "prefixes")[0] <= 400_000
    assert [fill("b", "w"), fill("b", "w"), fill("a", "w")] == [0, 200, 0]
    assert not (nodes.home / "prefixes").exists()
