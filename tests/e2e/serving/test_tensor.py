"""Tensor mode, on real nodes with real ranks."""

import signal

import psutil
import pytest

from inference.backend.base.folders import has_vision
from inference.backend.loader.tensor_parallel import rank_profile
from inference.core.failures import Failure
from inference.core.request import EngineRequest
from node.base.home import cluster_key
from node.base.process import wait_for
from node.workers.tensor.group import GroupEngine
from scripts.check.architectures import reference
from scripts.dev.tiny_configs import tiny_configs, write_checkpoint
from tests.e2e.serving.test_failover import SEEDED, texts, wait_until_moved
from tests.e2e.serving.test_prefix_cache import chat, memory
from tests.support.models import BASE, BY_CACHE, LLAMA
from tests.support.nodes import Nodes, chunks, cluster, holders, send

EXPERTS = BASE | {"model_type": "qwen3_moe", "head_dim": 16, "tie_word_embeddings": False}
EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
CONFIGS = {
    "dense": LLAMA | {"max_position_embeddings": 100_000},
    "experts": EXPERTS,
    "odd heads": LLAMA | {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 16},
    "one key head": LLAMA | {"num_key_value_heads": 1},
    "no shard": BY_CACHE["recurrent"],
}
ENDLESS = SEEDED | {"model": "dense", "max_tokens": 90_000, "stream": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory, make_model):
    root = tmp_path_factory.mktemp("divisible")
    for name, config in CONFIGS.items():
        make_model(root / name.replace(" ", "-"), config)
    return root


@pytest.fixture(scope="module")
def two(tmp_path_factory, models):
    """Two nodes, each with its own home. The last test kills one."""
    with Nodes(tmp_path_factory.mktemp("ranks")) as nodes:
        key = cluster_key(nodes.home)
        options = "--model-dir", models, "--key", key, "--allow-tensor-parallel"
        started = [nodes.start(*options, name=name, home=nodes.folder / name) for name in "ab"]
        for node in started:
            node.wait_for_members(2)
        yield started


def load(node, model, mode="tensor"):
    return node.ask("/v1/cluster/load", {"model": model, "mode": mode})


def children(*nodes):
    children = (each for node in nodes for each in psutil.Process(node.process.pid).children())
    return [each for each in children if each.name() != "caffeinate"]


def rank_on(node):
    (rank,) = (child for child in children(node) if "node.workers.tensor.worker" in child.cmdline())
    return rank


def wait_until_ended(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    wait_for(lambda: not any(map(runs, processes)), "the ranks to end", seconds=10)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ("odd-heads", "3 attention heads do not divide by 2"),
        ("one-key-head", "1 key-value heads do not divide by 2"),
        ("no-shard", "no shard() for mamba"),
    ],
)
@pytest.mark.slow
def test_a_model_that_does_not_divide_is_refused_and_stays_loaded(two, model, why):
    before = two[0].ask("/v1/cluster/load", {"model": model})
    status, answer = send(two[0], "/v1/cluster/load", {"model": model, "mode": "tensor"})
    assert (status, answer["error"]["param"]) == (400, "mode")
    assert why in answer["error"]["message"]
    assert [placement["id"] for placement in cluster(two[0])["placements"]] == [before["id"]]
    two[0].ask("/v1/cluster/unload", {"model": model})


def test_nodes_must_allow_it(pair):
    status, answer = send(pair[0], "/v1/cluster/load", {"model": "tiny", "mode": "tensor"})
    assert status == 400 and "--allow-tensor-parallel" in answer["error"]["message"]


def test_a_vision_model_divides_as_text_and_its_group_refuses_images(on_mlx, tmp_path):
    ((_, config),) = tiny_configs(only=["vlm/kimi_k25"])
    assert has_vision(on_mlx(write_checkpoint, tmp_path, config))
    assert on_mlx(rank_profile, tmp_path, None, 2).sums == 2 * config["num_hidden_layers"]
    with pytest.raises(Failure, match="takes no images"):
        GroupEngine.generate(None, EngineRequest((5, 6, 7), 6, media=("any",)))


@pytest.mark.parametrize("model", ["experts", "dense"])
def test_a_group_gives_the_unsplit_models_tokens(two, models, model, on_mlx):
    a, b = two
    assert load(a, model, mode=None)["mode"] == "pipeline"  # Too small to gain from a group.
    prompt = a.ask("/tokenize", {"model": model, "prompt": "Once upon a time"})["tokens"]
    body = {"model": model, "prompt": prompt, "max_tokens": 20, "temperature": 0, "logprobs": 1}
    (whole,) = a.ask("/v1/completions", body)["choices"]
    placed = load(a, model)
    assert (placed["mode"], placed["backend"]) == ("tensor", "ring")
    assert [stage["layers"] for stage in placed["stages"]] == [[0, 4], [0, 4]]
    expected = on_mlx(reference, models / model, EngineRequest(tuple(prompt), 20))
    for choice in b.ask("/v1/completions", body | {"n": 3})["choices"]:
        assert choice["text"] == whole["text"]
        logprobs = choice["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx([token.logprob for token in expected], abs=1e-4)
    size = (models / model / "model.safetensors").stat().st_size
    assert all(0.5 * size < weights < 0.7 * size for weights in memory(a, "weights"))
    links = rank_on(a).net_connections()
    assert {(link.laddr.ip, link.status) for link in links} == {("127.0.0.1", "ESTABLISHED")}
    if model == "experts":
        a.ask("/v1/cluster/unload", {"model": model})
        assert not children(a, b) and memory(a, "used") == [0, 0]


def test_prefixes_are_reused_and_outlive_their_group(two):
    a, b = two
    load(a, "dense")
    cold, computed = chat(a, "dense", "What is a ring?")
    assert computed > 300
    again, computed = chat(b, "dense", "What is a ring?")
    assert again == cold and computed <= 16
    wait_for(lambda: all(memory(a, "prefixes")), "prefixes to be reported")
    # A pipeline cannot use the ranks' slices of the KV cache.
    assert load(a, "dense", "pipeline")["mode"] == "pipeline" and not children(a, b)
    again, computed = chat(a, "dense", "What is a ring?")
    assert again == cold and computed > 300
    load(a, "dense")
    again, computed = chat(a, "dense", "What is a ring?")
    assert again == cold and computed < 100  # The disk holds whole blocks.


@pytest.mark.slow
def test_a_reply_survives_a_killed_rank_a_frozen_one_and_a_killed_node(two):
    by_name, pipeline = {node.name: node for node in two}, load(two[0], "dense")["id"]
    ingress, other = two
    with ingress.open("/v1/completions", ENDLESS) as stream:
        for position, fault in [(1, signal.SIGKILL), (0, signal.SIGSTOP)]:
            wait_for(lambda: cluster(ingress)["placements"][0]["activity"]["running"], "the reply")
            old = children(*two)
            rank_on(by_name[holders(ingress, "dense")[position]]).send_signal(fault)
            pipeline = wait_until_moved(ingress, pipeline)
            assert cluster(ingress)["placements"][0]["mode"] == "tensor"
            wait_until_ended(old)
        old = children(*two)
        rank_on(other).suspend()  # So that only the guard process can end it.
        other.process.kill()
        wait_until_moved(ingress, pipeline)
        wait_until_ended(old)
        assert holders(ingress, "dense") == [ingress.name]
        ingress.ask("/v1/cluster/unload", {"model": "dense", "force": True})
        *parts, last = chunks(stream)
    assert last["error"]["code"] == "model_unloaded"
    text = "".join(choice["text"] for part in parts for choice in part["choices"])
    with ingress.open("/v1/completions", ENDLESS) as stream:
        undisturbed = ""
        for piece in texts(stream):
            if len(undisturbed := undisturbed + piece) >= len(text):
                break
    assert len(text) > 60 and undisturbed.startswith(text)
