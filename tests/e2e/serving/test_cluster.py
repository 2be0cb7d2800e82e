"""Placing, loading and unloading a model that is split over nodes."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from safetensors.numpy import load_file

from inference.backend.loader.resident import ResidentWeights
from inference.backend.loader.shards import profile_model
from inference.core.spec import Shard
from node.base.process import wait_for
from node.placement.policy.plans import stage_bytes
from tests.support.models import LLAMA
from tests.support.nodes import cluster, complete, endless, holders


def total(node, read):
    return sum(read(member) for member in cluster(node)["nodes"])


def test_racing_first_requests_load_one_copy_and_unload_frees_it(pair):
    pair[0].ask("/v1/cluster/unload", {"model": "long"})
    used = total(pair[0], lambda member: member["memory"]["used"])
    loads = sum(node.log.count("'long' is ready") for node in pair)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda node: complete(node, "long"), pair * 3))) == 1
    assert sum(node.log.count("'long' is ready") for node in pair) == loads + 1
    assert sorted(holders(pair[1], "long")) == ["n1", "n2"]
    assert pair[1].ask("/v1/cluster/unload", {"model": "long"})["was_loaded"]
    assert total(pair[1], lambda member: member["memory"]["used"]) == used


@pytest.mark.parametrize("ingress", [0, 1])
def test_a_client_disconnect_frees_every_stage(pair, ingress):
    def sequences():
        return [member["sequences"] for member in cluster(pair[0])["nodes"]]

    with endless(pair[ingress]):
        wait_for(lambda: sequences() == [1, 1], "a cache on each stage")
    wait_for(lambda: sequences() == [0, 0], "the caches to go")
    assert complete(pair[ingress], "long")


@pytest.mark.slow
def test_placement_by_memory_and_heads_on_opposite_nodes(nodes, make_model, on_mlx):
    # The embedding dominates, so the head is the fuller node and the next head the other.
    root, config = nodes.folder / "models", LLAMA | {"vocab_size": 4096}
    for seed, name in enumerate(("one", "two")):
        make_model(root / name, config, seed=seed)
    whole = stage_bytes(on_mlx(profile_model, root / "one"), 0, 4)
    first, second = nodes.cluster(2, "--model-dir", root, "--memory", int(whole * 1.3))

    unsplit = {model: complete(first, model, max_tokens=40) for model in ("one", "two")}
    assert sorted(holders(first, "one") + holders(first, "two")) == ["n1", "n2"]

    for model in unsplit:
        first.ask("/v1/cluster/unload", {"model": model})
    for model in unsplit:
        assert len(first.ask("/v1/cluster/load", {"model": model, "min_nodes": 2})["stages"]) == 2
    assert holders(second, "one") == holders(second, "two")[::-1]
    jobs = [(node, model) for node in (first, second) for model in unsplit] * 2
    with ThreadPoolExecutor(len(jobs)) as pool:
        texts = list(pool.map(lambda job: complete(*job, max_tokens=40), jobs))
    assert texts == [unsplit[model] for _, model in jobs]


def test_a_shard_reuses_the_weights_that_are_in_memory(backend, on_mlx, tiny):
    resident, names = ResidentWeights(), load_file(tiny / "model.safetensors").keys()
    on_mlx(asyncio.run(backend.load(tiny, Shard(1, 3), resident)).close)
    before = dict(resident.keep_only(names))
    on_mlx(asyncio.run(backend.load(tiny, Shard(2, 4), resident)).close)
    after = dict(resident.keep_only(names))
    assert {name.split(".")[2] for name in after} == {"2", "3"}
    assert {name.split(".")[2] for name in after if after[name] is before.get(name)} == {"2"}
    on_mlx(resident.close)


def test_profiling_and_unloading_leave_no_growing_graph_of_random_keys(backend, on_mlx, tiny):
    def graph_of_next_draw():
        mx.export_to_dot(graph := io.StringIO(), mx.random.uniform())
        return graph.getvalue().count("RandomBits")

    def draws_after_profile():
        profile_model(tiny, None)
        return graph_of_next_draw()

    assert on_mlx(draws_after_profile) == on_mlx(draws_after_profile)
    shard = asyncio.run(backend.load(tiny, Shard(0, 4)))
    assert on_mlx(graph_of_next_draw) > 10
    asyncio.run(backend.unload(shard))
    assert on_mlx(graph_of_next_draw) <= 2
