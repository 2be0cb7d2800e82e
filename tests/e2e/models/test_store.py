"""Fetching weights between real nodes and a local hub. Each node has a home of its own."""

import json
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from node.base.home import cluster_key
from node.base.process import wait_for
from node.cli.display import bars
from node.models.storage.folders import ModelFolder
from node.models.storage.pieces import RUN_BYTES, size_of
from node.models.storage.store import WeightStore
from tests.support.commands import command
from tests.support.hub import Hub, SocksProxy
from tests.support.models import LLAMA
from tests.support.nodes import Nodes, cluster, complete, holders, send

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def hub():
    with Hub() as started:
        yield started


@pytest.fixture(scope="module")
def trio(tmp_path_factory, hub):
    with Nodes(tmp_path_factory.mktemp("trio")) as nodes:
        yield start_with_own_homes(nodes, hub, 3, "--memory", "30MB")


def start_with_own_homes(nodes, hub, count, *options, environment=()):
    started = []
    for index in range(count):
        home, models = nodes.folder / f"home{index}", nodes.folder / f"models{index}"
        models.mkdir(exist_ok=True)
        own = ("--key", cluster_key(nodes.home), "--model-dir", models)
        variables = hub.environment() | dict(environment)
        started.append(nodes.start(*own, *options, home=home, environment=variables))
        started[-1].models, started[-1].store = models, WeightStore(home)
    for node in started:
        node.wait_for_members(count)
    return started


def entries(node, model):
    return [entry for entry in node.store.entries() if entry.model == model]


def stored_bytes(node, model):
    return sum(size_of(entry.recorded_checksums()) for entry in entries(node, model))


def tensor_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / WEIGHTS).values())


def listed(node):
    return [model["id"] for model in node.ask("/v1/models")["data"]]


def wait_until_listed(nodes, model):
    wait_for(lambda: all(model in listed(node) for node in nodes), f"{model} to be listed")


def reload_and_complete(node, model, count):
    """Load `model` anew on `count` nodes, and return its completion."""
    send(node, "/v1/cluster/unload", {"model": model})
    status, answer = send(node, "/v1/cluster/load", {"model": model, "min_nodes": count})
    assert status == 200 and len(answer["stages"]) == count, answer
    return complete(node, model)


def model_of_size(folder, tiny, size):
    """A copy of `tiny` whose weights are one tensor of `size` bytes."""
    shutil.copytree(tiny, folder)
    save_file({"bulk": np.arange(size // 4, dtype=np.uint32)}, folder / WEIGHTS)
    return folder


def refusal(node, model, path="/v1/cluster/load"):
    status, answer = send(node, path, {"model": model})
    return status, answer["error"]["message"]


def test_the_hub_serves_each_weight_once_however_the_model_is_placed(trio, hub, tiny):
    hub.repos["org/tiny"] = tiny
    text = reload_and_complete(trio[0], "org/tiny", 3)
    assert sum(stored_bytes(node, "org/tiny") for node in trio) == tensor_bytes(tiny)
    assert all(stored_bytes(node, "org/tiny") for node in trio)
    once = sum(path.stat().st_size for path in tiny.iterdir())
    assert hub.bytes_sent("org/tiny") == once

    del hub.repos["org/tiny"]
    assert reload_and_complete(trio[1], "org/tiny", 2) == text
    missing = tensor_bytes(tiny) - stored_bytes(trio[2], "org/tiny")
    assert trio[2].ask("/v1/models/pull", {"model": "org/tiny"})["fetched"] == missing

    (entry,) = entries(trio[2], "org/tiny")
    with (entry.path / WEIGHTS).open("r+b") as file:
        file.seek(min(entry.recorded_checksums()).start)
        file.write(b"rot")
    hub.repos["org/tiny"] = tiny
    repaired = trio[2].ask("/v1/models/pull", {"model": "org/tiny"})["fetched"]
    assert repaired == min(entry.recorded_checksums()).size
    assert (entry.path / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()

    trio[0].ask("/v1/cluster/load", {"model": "org/tiny", "pin": True})
    assert "pin" in str(trio[0].ask("/v1/settings")["models"])
    assert trio[0].ask("/v1/models/remove", {"model": "org/tiny"})["freed"] > tensor_bytes(tiny)
    assert "pin" not in str(trio[0].ask("/v1/settings").get("models"))
    assert not any(entries(node, "org/tiny") or "org/tiny" in listed(node) for node in trio)


def test_a_folder_on_one_node_serves_all_and_is_never_deleted(trio, tiny):
    folder = shutil.copytree(tiny, trio[0].models / "lab" / "lent")
    wait_until_listed(trio, "lab/lent")
    assert reload_and_complete(trio[1], "lab/lent", 3) == complete(trio[2], "lab/lent")
    assert not entries(trio[0], "lab/lent")
    assert all(0 < stored_bytes(node, "lab/lent") < tensor_bytes(tiny) for node in trio[1:])

    def count():
        chat = {"model": "lab/lent", "messages": [{"role": "user", "content": "Hi"}]}
        return trio[1].ask("/tokenize", chat)["count"]

    assert count() > 3
    (folder / "chat_template.jinja").write_text("abc")
    wait_for(lambda: count() == 3, "the new template")
    trio[1].ask("/v1/cluster/unload", {"model": "lab/lent"})
    missing = tensor_bytes(tiny) - max(
        size_of(e.recorded_checksums()) for e in entries(trio[1], "lab/lent")
    )
    assert trio[1].ask("/v1/models/pull", {"model": "lab/lent"})["fetched"] == missing
    assert missing < tensor_bytes(tiny) and len(entries(trio[1], "lab/lent")) == 1

    assert "--model-dir" in trio[1].ask("/v1/models/remove", {"model": "lab/lent"})["kept"][0]
    status, message = refusal(trio[1], "lab/lent", "/v1/models/remove")
    assert status == 400 and "never deletes" in message
    assert tensor_bytes(folder) == tensor_bytes(tiny)
    shutil.rmtree(folder)
    wait_for(lambda: "lab/lent" not in listed(trio[2]), "the folder to be missed")


def test_a_replaced_folder_is_reloaded_with_its_own_tokenizer(trio, tiny, make_model, tmp_path):
    def reply(node, model):
        body = {"model": model, "prompt": "Once", "max_tokens": 4, "temperature": 0, "logprobs": 0}
        answer = node.ask("/v1/completions", body)
        return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["tokens"]

    new = make_model(tmp_path / "new", seed=7)
    tokenizer = json.loads((new / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Prepend", "prepend": "xyz"}
    (new / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copytree(new, trio[0].models / "successor")
    folder = shutil.copytree(tiny, trio[0].models / "replaced")
    wait_until_listed(trio, "replaced")
    before, after = reply(trio[1], "replaced"), reply(trio[1], "successor")
    assert before[0] != after[0] and before[1] != after[1]

    def has_changed():
        found = reply(trio[1], "replaced")
        assert found in (before, after)
        return found == after

    folder.rename(tmp_path / "old")
    new.rename(folder)
    assert trio[0].ask("/v1/models/replaced")["state"] == "outdated"
    wait_for(has_changed, "the new files")


@pytest.mark.slow
def test_folders_that_share_a_name_are_never_mixed(trio, tiny):
    def has_saved_id(node):
        version = ModelFolder("twins", node.models / "twins", "model-dir").version_of(WEIGHTS)
        return bool(node.store.file_id(version))

    for node in trio:
        shutil.copytree(tiny, node.models / "twins")
        node.ask("/v1/models")
    wait_until_listed(trio, "twins")
    before = reload_and_complete(trio[0], "twins", 3)
    assert not any(entries(node, "twins") for node in trio)
    # Once wholly compared they have one fingerprint, which each saves for its weights.
    wait_for(lambda: sum(has_saved_id(node) for node in trio) == 2, "the twins to be compared")

    # One number in each layer: the files' sizes and headers stay as they are.
    path = trio[1].models / "twins" / WEIGHTS
    weights, data = load_file(path), path.read_bytes()
    for layer in range(LLAMA["num_hidden_layers"]):
        norm = weights[f"model.layers.{layer}.input_layernorm.weight"]
        data = data.replace(norm.tobytes()[4:12], np.float32([99, norm[2]]).tobytes())
    path.write_bytes(data)
    shutil.copytree(path.parent, trio[1].models / "alone")
    wait_until_listed(trio, "alone")
    assert (
        reload_and_complete(trio[0], "twins", 3)
        == reload_and_complete(trio[0], "alone", 1)
        != before
    )
    assert [bool(stored_bytes(node, "twins")) for node in trio] == [True, False, True]


def test_errors_name_what_is_wrong_and_no_weights_are_downloaded(trio, hub, tiny, make_model):
    root = trio[0].models.parent / "broken"
    for name in ("cut", "lacking", "gguf", "novel", "gated", "typo", "coded"):
        shutil.copytree(tiny, root / name)
    (root / "cut" / WEIGHTS).write_bytes((tiny / WEIGHTS).read_bytes()[:-999])
    (root / "lacking" / WEIGHTS).rename(root / "lacking/model-00001-of-00002.safetensors")
    (root / "gguf" / WEIGHTS).rename(root / "gguf/q4.gguf")
    (root / "novel/config.json").write_text(json.dumps(LLAMA | {"model_type": "novel"}))
    (root / "coded/config.json").write_text(json.dumps(LLAMA | {"model_file": "own.py"}))
    (root / "typo/config.json").write_text(json.dumps(LLAMA | {"max_position_embeddings": "six"}))
    (root / "coded/own.py").write_text(f"open({str(root / 'ran')!r}, 'w')")
    causes = {
        "cut": "truncated",
        "lacking": "missing model-00002-of-00002",
        "gguf": "only GGUF",
        "novel": "its architecture, novel,",
        "typo": "malformed",
        "coded": "--trust-remote-code",
    }
    for name in causes:
        shutil.copytree(root / name, trio[0].models / name)
    wait_until_listed(trio, "coded")
    make_model(root / "huge", LLAMA | {"vocab_size": 70_000})
    hub.repos |= {f"org/{folder.name}": folder for folder in root.iterdir()}
    hub.gated.add("org/gated")
    causes |= {f"org/{name}": cause for name, cause in causes.items()} | {"org/gated": "is gated"}
    for model, cause in causes.items():
        status, message = refusal(trio[1], model)
        assert status == 400 and cause in message, model
    assert refusal(trio[1], "org/huge")[0] == 507
    assert all(
        hub.bytes_sent(model, ".safetensors") < 10_000 for model in hub.repos.keys() - {"org/tiny"}
    )
    assert not (root / "ran").exists()
    for model in ("org/absent", "..", "../home0", "org/..", str(tiny)):
        for path in ("/v1/cluster/load", "/v1/models/pull", "/v1/models/remove"):
            assert refusal(trio[1], model, path)[0] == 404


def test_a_pull_shows_progress_and_resumes_after_a_kill_through_a_socks_proxy(nodes, hub, tiny):
    folder = hub.repos["big/one"] = model_of_size(nodes.folder / "big", tiny, 2 * RUN_BYTES)
    killed = threading.Event()

    def inject_fault(repo, name, start):
        if start > RUN_BYTES:
            killed.wait()

    def progress():
        (member,) = cluster(first)["nodes"]
        return [(t["model"], t["done"], t["total"]) for t in member["transfers"]]

    (first,) = start_with_own_homes(nodes, hub, 1, "--no-download")
    status, message = refusal(first, "big/one")
    assert status == 503 and "downloads on request are off" in message
    assert not hub.bytes_sent("big/one")

    hub.inject_fault = inject_fault
    with ThreadPoolExecutor() as pool:
        pool.submit(first.ask, "/v1/models/pull", {"model": "big/one"})
        try:
            wait_for(lambda: progress() == [("big/one", RUN_BYTES, 2 * RUN_BYTES)], "one half")
        finally:
            first.process.kill()
            killed.set()
    with SocksProxy(hub) as proxy:
        (second,) = start_with_own_homes(nodes, hub, 1, environment=proxy.environment())
        assert second.ask("/v1/models/pull", {"model": "big/one"})["fetched"] == RUN_BYTES
    assert sum(proxy.relayed) > RUN_BYTES
    (entry,) = entries(second, "big/one")
    assert (entry.path / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert not list((nodes.folder / "hub").rglob("*.safetensors*"))


def test_a_pull_waits_out_the_hub_and_says_so(trio, hub, tiny, tmp_path, monkeypatch):
    folder = hub.repos["big/flaky"] = model_of_size(tmp_path / "flaky", tiny, RUN_BYTES)
    mishaps, request_times = ["drop", "break", (429, {"RateLimit": '"resolvers";r=0;t=1'})], []

    def inject_fault(repo, name, start):
        if start > 8:  # Past the header.
            request_times.append(time.monotonic())
            return mishaps.pop(0) if mishaps else None
        return None

    def shown():
        return [bar.detail for bar in bars(cluster(trio[0]))]

    monkeypatch.setattr(hub, "inject_fault", inject_fault)
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(trio[0].ask, "/v1/models/pull", {"model": "big/flaky"})
        wait_for(lambda: "Hugging Face is limiting requests" in "".join(shown()), "the notice")
    assert pull.result()["fetched"] == RUN_BYTES
    assert request_times[3] - request_times[2] >= 2
    assert hub.bytes_sent("big/flaky", WEIGHTS) == (folder / WEIGHTS).stat().st_size
    (entry,) = entries(trio[0], "big/flaky")
    assert (entry.path / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()


def test_a_download_that_waits_ends_by_cancelling_or_removal(
    trio, hub, tiny, tmp_path, monkeypatch
):
    hub.repos["org/limited"], limited = tiny, (429, {"Retry-After": 600})
    monkeypatch.setattr(
        hub, "inject_fault", lambda repo, name, start: limited if start > 8 else None
    )
    with ThreadPoolExecutor() as pool:
        body = {"model": "org/limited", "min_nodes": 2}
        load = pool.submit(send, trio[0], "/v1/cluster/load", body)
        wait_for(lambda: sum(len(n["transfers"]) for n in cluster(trio[1])["nodes"]) == 2, "both")
        cancelled = command("pull", "org/limited", "--cancel", "--url", trio[1].url, home=tmp_path)
        assert "Cancelled the download of org/limited on n" in cancelled.stdout
        status, answer = load.result()
        assert (status, answer["error"]["code"]) == (424, "download_cancelled")

        pull = pool.submit(refusal, trio[0], "org/limited", "/v1/models/pull")
        wait_for(lambda: any("again in" in b.detail for b in bars(cluster(trio[0]))), "the wait")
        trio[0].ask("/v1/models/remove", {"model": "org/limited"})
    assert "removed" in pull.result()[1]


def test_simultaneous_pulls_download_once(trio, hub, tiny, tmp_path, monkeypatch):
    folder = hub.repos["big/wanted"] = model_of_size(tmp_path / "wanted", tiny, 2 * RUN_BYTES)
    monkeypatch.setattr(hub, "inject_fault", lambda *_: time.sleep(0.1))  # So that they overlap.
    with ThreadPoolExecutor(4) as pool:
        pulls = [pool.submit(n.ask, "/v1/models/pull", {"model": "big/wanted"}) for n in trio * 2]
    assert all(pull.result()["size"] for pull in pulls)
    assert hub.bytes_sent("big/wanted") == sum(path.stat().st_size for path in folder.iterdir())
    for node in trio:
        (entry,) = entries(node, "big/wanted")
        assert (entry.path / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()


@pytest.mark.slow
def test_when_the_source_peer_is_lost_the_hub_or_a_pulled_copy_replaces_it(trio, hub, tiny):
    """This test must come last, since it kills a node of the shared cluster."""
    source, *others = trio
    for name in ("pulled", "partial"):
        shutil.copytree(tiny, source.models / name)
        wait_until_listed(trio, name)
    text = reload_and_complete(others[0], "partial", 3)
    others[0].ask("/v1/models/pull", {"model": "pulled"})
    hub.repos["org/spare"] = tiny
    source.ask("/v1/models/pull", {"model": "org/spare"})
    others[1].ask("/tokenize", {"model": "org/spare", "prompt": ""})
    sent = hub.bytes_sent("org/spare")

    def transfers():
        return [transfer for node in cluster(others[1])["nodes"] for transfer in node["transfers"]]

    with ThreadPoolExecutor() as pool:
        source.process.send_signal(signal.SIGSTOP)
        try:
            pull = pool.submit(others[1].ask, "/v1/models/pull", {"model": "org/spare"})
            wait_for(lambda: transfers() or pull.done(), "the fetch to begin")
        finally:
            asked = pool.submit(complete, others[0], "pulled")  # While the source is a member.
            source.process.kill()
    assert asked.result() == text
    assert pull.result()["fetched"] == hub.bytes_sent("org/spare") - sent == tensor_bytes(tiny)
    for node in others:
        node.wait_for_members(2)
    assert reload_and_complete(others[1], "pulled", 2) == text
    assert sorted(holders(others[1], "pulled")) == [node.name for node in others]
    status, message = refusal(others[1], "partial")
    assert status == 503 and "cannot be had" in message
