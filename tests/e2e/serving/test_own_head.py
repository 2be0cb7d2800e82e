"""With no settings, a model drafts with its own head, and says so or says why it does not."""

import time

import pytest

from node.base.home import cluster_key
from tests.support.draft_heads import QWEN, add_head_file, bundle_head, write_head
from tests.support.hub import Hub
from tests.support.nodes import Nodes, cluster, complete, send

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 1.5, "seed": 1, "max_tokens": 40}


@pytest.fixture(scope="module")
def models(tmp_path_factory, make_model, on_mlx):
    root = tmp_path_factory.mktemp("heads")
    for name in ("absent", "apart-4bit", "bundled", "damaged", "beside", "truncated"):
        make_model(root / name, QWEN)
    on_mlx(write_head, root / "apart-MTP-bf16", "qwen3_5_mtp")
    on_mlx(bundle_head, root / "bundled")
    on_mlx(bundle_head, root / "damaged", without=["fc.weight"])
    on_mlx(add_head_file, root / "beside", "optiq/mtp.safetensors")
    (root / "truncated/mtp.safetensors").write_bytes(b"cut")
    return root


def placement(node, model):
    (found,) = (each for each in cluster(node)["placements"] if each["model"] == model)
    return found


def test_a_head_is_found_and_fetched_and_changes_no_text(models, tmp_path):
    with Nodes(tmp_path) as nodes:
        options = "--key", cluster_key(nodes.home), "--allow-tensor-parallel"
        owner = nodes.start(*options, "--model-dir", models)
        other = nodes.start(*options, home=tmp_path / "other")  # It must fetch the head's tensors.
        owner.wait_for_members(2)
        texts = set()
        for model, how, draft, why in [
            ("absent", {}, "lookup", "which its checkpoint lacks"),
            ("apart-4bit", {}, "apart-MTP-bf16", "is its draft head"),
            ("beside", {"min_nodes": 2, "mode": "pipeline"}, "mtp", "Its checkpoint has"),
            ("truncated", {}, "lookup", "which its checkpoint lacks"),
            ("damaged", {}, "lookup", "draft cannot be loaded"),
            ("bundled", {"min_nodes": 2, "mode": "pipeline"}, "mtp", "Its checkpoint has"),
            ("bundled", {"mode": "tensor"}, "mtp", "Its checkpoint has"),
        ]:
            owner.ask("/v1/cluster/load", {"model": model} | how)
            texts.add(complete(owner, model, **SAMPLED))
            placed = placement(owner, model)
            assert placed["draft"] == draft and why in placed["draft_why"]
            owner.ask("/v1/cluster/unload", {"model": model})
        assert len(texts) == 1
        assert not any("The drafter failed" in node.log for node in (owner, other))


def test_a_head_is_left_out_before_it_costs_a_model_its_place(models, tmp_path):
    with Nodes(tmp_path) as nodes:
        node = nodes.start("--model-dir", models, "--memory", "8MB")
        assert complete(node, "bundled")
        placed = placement(node, "bundled")
        assert placed["draft"] == "lookup" and "left out" in placed["draft_why"]


def test_a_loaded_head_is_dropped_to_make_room(models, tmp_path):
    with Nodes(tmp_path) as nodes:
        node = nodes.start("--model-dir", models, "--memory", "17MB")
        node.ask("/v1/cluster/load", {"model": "bundled", "pin": True})
        text = complete(node, "bundled", **SAMPLED)
        assert placement(node, "bundled")["draft"] == "mtp"
        for model in ("absent", "truncated", "apart-4bit"):
            node.ask("/v1/cluster/load", {"model": model, "pin": True})
            assert complete(node, model, **SAMPLED) == text
        assert "was dropped" in placement(node, "bundled")["draft_why"]
        assert complete(node, "bundled", **SAMPLED) == text


def test_a_head_on_the_hub_comes_with_its_model_and_is_never_needed(models, tmp_path):
    def load(model):
        placed = node.ask("/v1/cluster/load", {"model": model})
        assert complete(node, model)
        node.ask("/v1/cluster/unload", {"model": model})
        return placed["draft"], placed["draft_why"]

    def set_draft(model, draft):
        settings = {"models": {model: {"draft": draft}}}
        assert send(node, "/v1/settings", settings, method="PATCH")[0] == 200

    with Hub() as hub, Nodes(tmp_path) as nodes:
        for name in ("new", "old", "pulled"):
            hub.repos[f"org/{name}-4bit"] = models / "apart-4bit"
            hub.repos[f"org/{name}-MTP-4bit"] = models / "bundled"  # A whole model.
            hub.repos[f"org/{name}-MTP-bf16"] = models / "apart-MTP-bf16"
        hub.repos |= {"org/absent": models / "absent", "org/beside": models / "beside"}
        node = nodes.start(environment=hub.environment())

        assert load("org/new-4bit")[0] == "org/new-MTP-bf16"
        assert not hub.bytes_sent("org/new-MTP-4bit")
        assert [load("org/absent")[0] for _ in range(2)] == ["lookup"] * 2
        assert [query["search"] for query in hub.searches] == [["org/new-MTP"], ["org/absent-MTP"]]

        node.ask("/v1/models/pull", {"model": "org/pulled-4bit"})
        size = (models / "apart-MTP-bf16/model.safetensors").stat().st_size
        assert hub.bytes_sent("org/pulled-MTP-bf16", ".safetensors") == size

        # These two get their weights without a head's.
        for model in ("org/old-4bit", "org/beside"):
            set_draft(model, "lookup")
            assert load(model)[0] == "lookup"
            set_draft(model, "auto")
        assert load("org/old-4bit")[0] == "lookup"  # It does not wait.
        while hub.bytes_sent("org/old-MTP-bf16", ".safetensors") < size:
            time.sleep(0.05)
        node.ask("/v1/models/pull", {"model": "org/old-MTP-bf16"})  # Joins that download.
        assert load("org/old-4bit")[0] == "org/old-MTP-bf16"

        hub.inject_fault = lambda *_: "drop"
        draft, why = load("org/beside")
        assert draft == "lookup" and "could not be fetched" in why
        hub.inject_fault = lambda *_: None
        assert load("org/beside")[0] == "mtp"
