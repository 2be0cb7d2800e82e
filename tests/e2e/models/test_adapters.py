"""LoRA adapters on real nodes, as users meet them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from inference.backend.checkpoint.tokenizers import load_tokenizer
from inference.core.request import EngineRequest
from node.base.process import wait_for
from scripts.dev.adapters import mlx_lm_reply, write_adapter
from scripts.dev.checkpoints import END_TOKEN, NEVER_END, write_tokenizer
from tests.support.hub import Hub
from tests.support.models import LLAMA
from tests.support.nodes import chunks, cluster, complete, holders, send

pytestmark = pytest.mark.slow

PROMPT = "Once upon a time, in a land that was far from here"
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0}


def leased(node):
    """The bytes that all nodes have leased, without their prefix caches."""
    return sum(n["memory"]["used"] - n["memory"]["prefixes"] for n in cluster(node)["nodes"])


def test_adapters_share_a_split_base_and_equal_mlx_lm(nodes, on_mlx, make_model, tmp_path):
    root, hub = tmp_path / "models", nodes.enter_context(Hub())
    base = make_model(root / "base")
    make_model(root / "narrow", LLAMA | {"intermediate_size": 64})
    tokenizer = load_tokenizer(base, trust_remote_code=False)
    on_mlx(write_adapter, root / "poet", base, seed=1)
    on_mlx(write_adapter, root / "lawyer", base, "dora", seed=2)
    hub.repos["org/pirate"] = on_mlx(write_adapter, tmp_path / "pirate", base, seed=3)
    for name, wrong in (("misfit", "narrow"), ("orphan", "/gone/for/good")):
        config = shutil.copytree(root / "poet", root / name) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"model": wrong}))
    options = {
        "hub": True,
        "environment": hub.environment() | {"HF_HUB_CACHE": str(tmp_path / "c")},
    }
    holder = nodes.start("--model-dir", root, "--min-nodes", 2, **options)
    holder.wait_for_members(1)
    home = shutil.copytree(nodes.home, tmp_path / "other", ignore=shutil.ignore_patterns("running"))
    other = nodes.start("--min-nodes", 2, home=home, **options)
    for node in (holder, other):
        node.wait_for_members(2)

    def expected(folder):
        request = EngineRequest(tokenizer.encode(PROMPT), 8)
        tokens = [token.id for token in on_mlx(mlx_lm_reply, base, folder, request)]
        assert END_TOKEN not in tokens
        return tokenizer.decode(tokens)

    def ask(model):
        answer = other.ask("/v1/completions", BODY | {"model": model})
        return answer["choices"][0]["text"], answer["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    for model, words in (("misfit", "64 inputs and 64 outputs"), ("orphan", "which no node has")):
        status, answer = send(other, "/v1/completions", BODY | {"model": model})
        assert status == 400 and words in answer["error"]["message"], answer
    assert not cluster(other)["placements"]

    folders = {"base": None, "poet": root / "poet", "lawyer": root / "lawyer"} | hub.repos
    texts = {model: expected(folder) for model, folder in folders.items()}
    assert len(set(texts.values())) == 4
    other.ask("/v1/cluster/load", {"model": "base"})
    alone = leased(other)
    assert ask("base") == (texts["base"], 0)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, list(texts)[1:])) == [(t, 0) for t in list(texts.values())[1:]]
        assert list(pool.map(ask, texts)) == [(t, len(PROMPT) - 1) for t in texts.values()]
    assert len(holders(other, "base")) == 2
    wait_for(lambda: len(cluster(other)["placements"][0]["adapters"]) == 3, "three adapters")
    sizes = sum((f / "adapters.safetensors").stat().st_size for f in folders.values() if f)
    wait_for(lambda: 0.8 < (leased(other) - alone) / sizes < 1.2, "their memory to be leased")

    listed = {entry["id"]: entry for entry in other.ask("/v1/models")["data"]}
    assert (listed["poet"]["parent"], listed["poet"]["state"]) == ("base", "ready")
    assert "64 inputs" in listed["misfit"]["error"] and listed["misfit"]["state"] == "broken"
    assert sorted(copy["state"] for copy in listed["poet"]["copies"]) == ["partial", "whole"]

    profile = {"models": {"base": {"profiles": {"verse": {"adapter": "orphan"}}}}}
    assert send(other, "/v1/settings", profile, method="PATCH")[0] == 200
    assert ask("base:verse")[0] == texts["poet"]

    on_mlx(write_adapter, root / "poet", base, seed=4)
    assert ask("poet") == (expected(root / "poet"), 0) != (texts["poet"], 0)

    chat = {"model": "lawyer", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    assert other.ask("/v1/chat/completions", chat)["model"] == "lawyer"
    assert "completion" in other.ask("/api/show", {"model": "lawyer"})["capabilities"]
    write_tokenizer(root / "lawyer", LLAMA["vocab_size"])
    (root / "lawyer" / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    assert other.ask("/v1/chat/completions", chat)["usage"]["prompt_tokens"] == len("Q: Hi")
    assert other.ask("/v1/cluster/unload", {"model": "poet"})["was_loaded"]
    assert other.ask("/v1/cluster/load", {"model": "poet"})["model"] == "base"


def test_a_reply_with_an_adapter_survives_a_crash(nodes, on_mlx, make_model, tmp_path):
    base = make_model(tmp_path / "models" / "base", LLAMA | {"max_position_embeddings": 10_000})
    on_mlx(write_adapter, base.with_name("poet"), base)
    started = nodes.cluster(2, "--model-dir", base.parent, "--min-nodes", 2)
    body = {"model": "poet", "prompt": "Once", "max_tokens": 500, "seed": 5, **NEVER_END}
    undisturbed = started[0].ask("/v1/completions", body)["choices"][0]["text"]
    with started[0].open("/v1/completions", body | {"stream": True}) as stream:
        parts, before = chunks(stream), cluster(started[0])["placements"][0]["id"]
        text = next(parts)["choices"][0]["text"]
        started[1].process.kill()
        text += "".join(choice["text"] for part in parts for choice in part["choices"])
    assert text == undisturbed and cluster(started[0])["placements"][0]["id"] != before


def test_idle_adapters_make_room_for_others(nodes, on_mlx, make_model, tmp_path):
    wide = LLAMA | {"hidden_size": 256, "intermediate_size": 2048}
    base = make_model(tmp_path / "models" / "base", wide)
    for name, layers in (("a", 2), ("b", 2), ("huge", 4)):
        on_mlx(write_adapter, base.with_name(name), base, "full", layers=layers, seed=ord(name[0]))
    budget = int(2.05 * (base / "model.safetensors").stat().st_size)
    node = nodes.start("--model-dir", base.parent, "--memory", budget)
    first, second, again = (complete(node, model) for model in "aba")
    assert first == again != second
    wait_for(lambda: cluster(node)["placements"][0]["adapters"] == ["a"], "one adapter to stay")
    status, answer = send(node, "/v1/completions", BODY | {"model": "huge"})
    assert status == 507 and "does not fit beside 'base'" in answer["error"]["message"]
