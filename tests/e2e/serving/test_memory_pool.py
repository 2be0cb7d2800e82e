"""Two nodes, each with room for one of the models a, b and c."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from inference.backend.loader.shards import profile_model
from node.base.process import wait_for
from node.placement.policy.plans import stage_bytes
from scripts.dev.checkpoints import NEVER_END
from tests.support.models import LLAMA
from tests.support.nodes import Nodes, chunks, cluster, complete, endless, holders, send

MEDIUM = LLAMA | {"max_position_embeddings": 100_000, "num_hidden_layers": 2, "vocab_size": 8192}


@pytest.fixture(scope="module")
def models(tmp_path_factory, make_model):
    root = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        make_model(root / name, MEDIUM, seed=seed)
    make_model(root / "large", MEDIUM | {"num_hidden_layers": 28, "vocab_size": 320})
    make_model(root / "huge", MEDIUM | {"vocab_size": 65536})
    return root


@pytest.fixture(scope="module")
def running(tmp_path_factory, models, on_mlx):
    budget = int(stage_bytes(on_mlx(profile_model, models / "a"), 0, 2) * 1.3)
    with Nodes(tmp_path_factory.mktemp("pool")) as nodes:
        yield nodes.cluster(2, "--model-dir", models, "--memory", budget)


@pytest.fixture
def node(running):
    yield running[0]
    for model in loaded(running[0]):
        running[1].ask("/v1/cluster/unload", {"model": model, "force": True})
    assert [member["memory"]["used"] for member in cluster(running[1])["nodes"]] == [0, 0]


def loaded(node):
    return sorted(placement["model"] for placement in cluster(node)["placements"])


def load(node, model, **fields):
    return send(node, "/v1/cluster/load", {"model": model, **fields})


@pytest.mark.slow
def test_the_least_recently_used_idle_model_makes_room(node):
    for model in "aba":
        complete(node, model)
    complete(node, "c")
    assert loaded(node) == ["a", "c"]
    status, answer = load(node, "huge")
    assert status == 507 and "--memory" in answer["error"]["message"]
    assert loaded(node) == ["a", "c"]
    assert complete(node, "large") and loaded(node) == ["large"]
    assert len(holders(node, "large")) == 2


def test_a_pinned_model_stays_and_a_busy_one_is_waited_for(node):
    assert load(node, "a", pin=True)[1]["pinned"]
    with ThreadPoolExecutor() as pool, endless(node, "b") as response:
        status, answer = load(node, "large")
        assert status == 503 and "'a' (pinned)" in answer["error"]["message"]
        waiting = pool.submit(complete, node, "c")
        wait_for(lambda: "draining" in str(cluster(node)["placements"]), "b's turn to end")
        assert not waiting.done()
        node.ask("/v1/cluster/unload", {"model": "b", "force": True})
        assert list(chunks(response))[-1]["error"]["code"] == "model_unloaded"
        assert waiting.result() and loaded(node) == ["a", "c"]


def test_unloading_waits_for_running_requests(node):
    with ThreadPoolExecutor() as pool, ExitStack() as client:
        client.enter_context(endless(node, "a"))
        unloading = pool.submit(node.ask, "/v1/cluster/unload", {"model": "a"})
        wait_for(lambda: cluster(node)["placements"][0]["state"] == "draining", "the drain")
        assert not unloading.done()
        client.close()
        assert unloading.result()["was_loaded"]


def test_an_idle_model_expires_unless_pinned(node):
    load(node, "a", ttl=0, pin=True)
    load(node, "b")
    assert load(node, "b", ttl=0.5)[1]["ttl"] == 0.5
    wait_for(lambda: loaded(node) == ["a"], "b to expire")


def test_concurrent_requests_for_more_than_fits(running, node):
    def request(job):
        body = {"model": job[1], "prompt": "Once", "temperature": 0, "max_tokens": 8}
        status, answer = send(job[0], "/v1/completions", body)
        assert all(n["memory"]["used"] <= n["memory"]["budget"] for n in cluster(job[0])["nodes"])
        return job[1], status, answer["choices"][0]["text"] if status == 200 else None

    with ThreadPoolExecutor(6) as pool:
        results = set(pool.map(request, [(each, model) for each in running for model in "abc"] * 3))
    assert sorted(result[:2] for result in results) == [(model, 200) for model in "abc"]


def test_leases_grow_for_a_long_prompt_and_shrink_after(node):
    def used():
        return sum(n["memory"]["used"] - n["memory"]["prefixes"] for n in cluster(node)["nodes"])

    load(node, "a")
    idle = used()
    status, answer = send(node, "/v1/completions", {"model": "a", "prompt": "x" * 50_000})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    longest = int(answer["error"]["message"].split()[6])
    assert longest > 1024
    # Each alone needs all that there is, so they queue.
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda _: complete(node, "a", prompt="x" * longest), range(2)))
    assert texts[0] == texts[1]
    wait_for(lambda: used() == idle, "the lease to shrink")
    body = {"model": "a", "prompt": "x" * longest, "max_tokens": 5000, **NEVER_END}
    status, answer = send(node, "/v1/completions", body | {"temperature": 0})
    assert (status, answer["error"]["code"]) == (503, "out_of_memory")


def test_a_long_prompt_evicts_an_idle_model(nodes, model_dir, on_mlx):
    both = 2 * stage_bytes(on_mlx(profile_model, model_dir / "long"), 0, 4)
    node = nodes.start("--model-dir", model_dir, "--memory", both + 1000)
    for model in ("tiny", "long"):
        complete(node, model)
    assert loaded(node) == ["long", "tiny"]
    assert complete(node, "long", prompt="x" * 700) and loaded(node) == ["long"]


def test_a_failed_load_is_remembered_until_the_files_change(running, node, models):
    def attempts():
        return sum(each.log.count("Dropping 'broken'") for each in running)

    folder = models / "broken"
    shutil.copytree(models / "a", folder)
    weights = (folder / "model.safetensors").read_bytes()
    half = len(weights) // 8
    (folder / "model.safetensors").write_bytes(weights[:half] + b"\xff" * (len(weights) - half))
    wait_for(lambda: "broken" in str(node.ask("/v1/models")), "the folder to be noticed")
    body = {"model": "broken", "prompt": "Once"}
    first, again = (send(node, "/v1/completions", body) for _ in range(2))
    assert first == again and "NaN" in first[1]["error"]["message"]
    assert attempts() == 2  # Once on each node, since the first might be the one at fault.
    assert load(node, "broken")[0] == first[0] and attempts() == 4
    (folder / "model.safetensors").write_bytes(weights)
    wait_for(lambda: send(node, "/v1/completions", body)[0] == 200, "the repair to be noticed")


def test_pins_load_at_start_and_a_machine_short_of_memory_stops_requests(nodes, model_dir):
    nodes.home.mkdir()
    (nodes.home / "settings.toml").write_text("[models.long]\npin = true\n")
    node = nodes.start("--model-dir", model_dir, environment={"RINGLET_KEEP_FREE": "900TB"})
    wait_for(lambda: "'long' is ready" in node.log, "the pin to load")
    with endless(node) as response:
        assert list(chunks(response))[-1]["error"]["code"] == "out_of_memory"
    assert loaded(node) == ["long"]


def test_a_profiles_ttl_holds_until_the_next_request(node):
    tables = {"models": {"a": {"profiles": {"brief": {"ttl": 500}}}}}
    assert send(node, "/v1/settings", tables, method="PATCH")[0] == 200
    for name, ttl in (("a:brief", 500), ("a", None)):
        complete(node, name)
        assert load(node, "a")[1]["ttl"] == ttl
