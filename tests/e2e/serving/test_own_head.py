"""With no settings, a model drafts with its own head, and says so or says why it does not."""

import pytest

from node.base.home import cluster_key
from tests.support.draft_heads import QWEN, bundle_head, write_head
from tests.support.nodes import Nodes, cluster, complete

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 1.5, "seed": 1, "max_tokens": 40}


@pytest.fixture(scope="module")
def models(tmp_path_factory, make_model, on_mlx):
    root = tmp_path_factory.mktemp("heads")
    for name in ("absent", "apart-4bit", "bundled", "damaged"):
        make_model(root / name, QWEN)
    on_mlx(write_head, root / "apart-MTP-bf16", "qwen3_5_mtp")
    on_mlx(bundle_head, root / "bundled")
    on_mlx(bundle_head, root / "damaged", without=["fc.weight"])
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
