"""A mixture of experts that is larger than two nodes' memory."""

import pytest

from inference.backend.loader.shards import profile_model
from node.base.process import wait_for
from node.memory.expert_pools import USUAL_DEMAND
from scripts.dev.checkpoints import NEVER_END
from tests.support.commands import command, home_of
from tests.support.models import MIXTURE
from tests.support.nodes import cluster, complete, send

LARGE = MIXTURE | {"num_hidden_layers": 8, "num_experts": 64, "max_position_embeddings": 8192}
LARGE |= {"moe_intermediate_size": 128}


def offload(node):
    return next((p["offload"] for p in cluster(node)["placements"] if p["state"] == "ready"), {})


@pytest.mark.slow
def test_it_runs_when_asked_to_and_survives_a_node(nodes, make_model, on_mlx, tmp_path):
    folder = make_model(tmp_path / "models" / "moe", LARGE)
    footprint = on_mlx(profile_model, folder).offloaded().footprint(0, 8)
    budget = footprint.size(USUAL_DEMAND) + footprint.experts // 6
    first = nodes.start("--model-dir", folder, "--memory", budget)
    # The second has no folder, so it reads its experts from its store.
    second = nodes.start("--memory", budget)
    first.wait_for_members(2)

    status, refusal = send(first, "/v1/cluster/load", {"model": "moe"})
    assert status == 507 and "% of them would be in memory" in refusal["error"]["message"]
    port = "--url", first.url
    assert "With `node load --offload`" in command("plan", "moe", *port, home=home_of(first)).stdout
    loaded = command(
        "load", "moe", "--offload", "--min-nodes", 2, *port, home=home_of(first)
    ).stdout
    assert loaded.count("GB/s") == 2, loaded
    share = wait_for(lambda: offload(second).get("resident_share"), "the pools")
    assert 0.3 < share < 1

    text = complete(second, "moe")
    assert wait_for(lambda: offload(first)["hit_rate"], "a hit") < 1
    body = {"model": "moe", "prompt": "Once upon a time " * 8, "max_tokens": 1}
    usages = [first.ask("/v1/completions", body)["usage"] for _ in range(2)]
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] > 100

    body = {"model": "moe", "prompt": "x" * 3000, "max_tokens": 5000, "stream": True, **NEVER_END}
    with first.open("/v1/completions", body):
        wait_for(lambda: offload(first)["resident_share"] < share - 0.05, "the pools to give way")
    wait_for(lambda: offload(first)["resident_share"] >= share, "the pools to grow again")
    assert all(n["memory"]["peak"] <= budget for n in cluster(first)["nodes"]), cluster(first)

    second.process.kill()
    assert complete(first, "moe") == text
    assert offload(first)["resident_share"] < share / 1.5
    two = command("load", "moe", "--replicas", 2, *port, home=home_of(first))
    assert "has only one" in two.stderr

    first.ask("/v1/cluster/unload", {"model": "moe"})
    assert send(first, "/v1/cluster/load", {"model": "moe", "offload": False})[0] >= 500
    assert not first.ask("/v1/settings")["models"].get("moe", {}).get("offload")
