"""Searching a local hub, and following its commits, with two nodes that have homes of their own."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file

from node.base.process import wait_for
from node.models.storage.files import INDEX
from node.models.storage.pieces import size_of
from tests.e2e.models.test_store import WEIGHTS, entries, start_with_own_homes, stored_bytes
from tests.support.commands import command, report
from tests.support.hub import Hub, commit_of
from tests.support.models import LLAMA
from tests.support.nodes import Nodes, chunks, cluster, complete, endless, send

pytestmark = pytest.mark.slow

SHARDS = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
PULL, SEARCH = "/v1/models/pull", "/v1/models/search"


@pytest.fixture(scope="module")
def hub():
    with Hub() as started:
        yield started


@pytest.fixture(scope="module")
def duo(tmp_path_factory, hub):
    with Nodes(tmp_path_factory.mktemp("duo")) as nodes:
        yield start_with_own_homes(nodes, hub, 2, "--memory", "30MB", "--min-nodes", 2)


def sharded(folder, source, negated=()):
    """A copy of `source` in four files. The files numbered in `negated` have other values."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    tensors = load_file(source / WEIGHTS)
    places = {name: index % 4 for index, name in enumerate(sorted(tensors))}
    for number, shard in enumerate(SHARDS):
        sign = -1 if number in negated else 1
        save_file({n: sign * t for n, t in tensors.items() if places[n] == number}, folder / shard)
    (folder / INDEX).write_text(
        json.dumps({"weight_map": {n: SHARDS[i] for n, i in places.items()}})
    )
    return folder


def commits(node, model):
    return [entry.revision.commit for entry in entries(node, model)]


def is_whole_copy(node, model, folder):
    (entry,) = (e for e in entries(node, model) if e.revision.commit == commit_of(folder))
    return all((entry.path / n).read_bytes() == (folder / n).read_bytes() for n in entry.names)


def test_a_search_says_what_fits_and_why_not(duo, hub, tiny, model_dir, make_model, tmp_path):
    def variant(name, **config):
        folder = shutil.copytree(tiny, tmp_path / name)
        (folder / "config.json").write_text(json.dumps(LLAMA | config))
        return folder

    (variant("cut") / WEIGHTS).write_bytes((tiny / WEIGHTS).read_bytes()[:-999])
    (variant("gguf") / WEIGHTS).rename(tmp_path / "gguf/q4.gguf")
    hub.repos |= {
        "org/find-long": model_dir / "long",
        "org/find-huge": make_model(tmp_path / "huge", LLAMA | {"vocab_size": 150_000}),
        "org/find-gated": tiny,
        "org/find-cut": tmp_path / "cut",
        "org/find-gguf": tmp_path / "gguf",
        "org/find-novel": variant("novel", model_type="novel"),
        "mlx/find-tiny": tiny,
    }
    hub.gated.add("org/find-gated")
    with duo[0].open(SEARCH, {"query": "FIND", "stream": True}) as response:
        first, *_, last = chunks(response)
    assert [r["id"] for r in first["data"]] == [r["id"] for r in last["data"]]
    assert not any(r["checked"] for r in first["data"]) and last["left_out"] == 2
    small, long, huge, gated, cut = last["data"]
    assert (small["id"], small["kind"], small["context"]) == ("mlx/find-tiny", "text", 512)
    assert (huge["fits"], huge["error"]) == (False, None)
    assert "is gated" in gated["error"] and "truncated" in cut["error"]
    assert not duo[0].store.entries()
    assert not any(name == "tokenizer.json" or size > 10_000 for _, name, size in hub.sent)

    sent = hub.bytes_sent("org/find-long")
    shown = command("search", "long", "org", "--url", duo[0].url, home=tmp_path).stdout
    assert f"{long['context']:,} of 100,000" in shown and "fits on n" in shown, shown
    assert hub.bytes_sent("org/find-long") == sent and "find-tiny" not in shown
    assert long["context"] == duo[0].ask("/v1/cluster/plan", {"model": long["id"]})["context"]
    print(command("search", "find", "--url", duo[0].url, home=tmp_path).stdout)
    assert "No model" in command("search", "absent", "--url", duo[0].url, home=tmp_path).stdout
    for body in ({"query": " "}, {"query": "a", "limit": 31}):
        assert send(duo[0], SEARCH, body)[0] == 400


def test_an_update_fetches_what_changed_and_loses_no_reply(duo, hub, model_dir, tmp_path):
    model, (first, second) = "org/moving", duo
    old = hub.repos[model] = sharded(tmp_path / "old", model_dir / "long")
    new = sharded(tmp_path / "new", model_dir / "long", negated=[1])
    (new / "generation_config.json").write_text('{"top_k": 7}')
    shutil.copytree(new, second.models / "expected")
    expected, before = complete(first, "expected"), complete(first, model)
    first.ask("/v1/cluster/unload", {"model": "expected"})
    assert before != expected
    first.ask(PULL, {"model": model})
    held, hub.repos[model], sent = stored_bytes(second, model), new, hub.bytes_sent(model)
    assert second.ask(SEARCH, {"query": model})["data"][0]["has_update"]

    with ThreadPoolExecutor() as pool:
        with endless(second, model) as reply:
            result = report("pull", model, "--update", "--url", first.url, home=tmp_path)
            assert (result["previous"], result["commit"]) == (commit_of(old), commit_of(new))
            waiting = pool.submit(complete, second, model)
            wait_for(lambda: cluster(first)["placements"][0]["state"] == "draining", "the drain")
            assert all("error" not in c for c, _ in zip(chunks(reply), range(50), strict=False))
            assert all(len(entries(node, model)) == 2 for node in duo)
        assert waiting.result() == expected
    changed = sum((new / name).stat().st_size for name in (SHARDS[1], "generation_config.json"))
    assert hub.bytes_sent(model) - sent == changed
    print(f"{changed} of {sum(p.stat().st_size for p in new.iterdir())} bytes were sent")
    wait_for(lambda: all(commits(n, model) == [commit_of(new)] for n in duo), "the old to go")
    assert is_whole_copy(first, model, new) and stored_bytes(second, model) >= held

    again = command("pull", model, "--update", "--url", second.url, home=tmp_path).stdout
    assert "is at its newest commit" in again and hub.bytes_sent(model) - sent == changed
    status, answer = send(first, PULL, {"model": "expected", "update": True})
    assert status == 400 and "--model-dir" in answer["error"]["message"]


def test_requests_that_race_updates_are_all_answered(duo, hub, tiny, tmp_path):
    model, done = "org/busy", threading.Event()

    def keep_asking(node):
        texts = set()
        while not done.is_set():
            texts.add(complete(node, model, max_tokens=3))
        return texts

    hub.repos[model] = sharded(tmp_path / "0", tiny)
    complete(duo[0], model)
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, node) for node in duo * 2]
        try:
            for number in (1, 2, 3):
                hub.repos[model] = sharded(tmp_path / str(number), tiny, negated=[number])
                duo[number % 2].ask(PULL, {"model": model, "update": True})
                complete(duo[0], model)
        finally:
            done.set()
    assert len(set().union(*(client.result() for client in clients))) > 1


def test_a_failed_update_leaves_the_old_revision_and_resumes(duo, hub, tiny, tmp_path, monkeypatch):
    model, (first, second) = "org/shaky", duo
    update = {"model": model, "update": True}
    old = hub.repos[model] = sharded(tmp_path / "old", tiny)
    before = complete(first, model)

    def still_serves_the_old():
        first.ask("/v1/cluster/unload", {"model": model})
        return complete(second, model) == before and all(
            commit_of(old) in commits(n, model) for n in duo
        )

    novel = hub.repos[model] = sharded(tmp_path / "novel", tiny, negated=[0])
    (novel / "config.json").write_text(json.dumps(LLAMA | {"model_type": "novel"}))
    status, answer = send(first, PULL, update)
    assert status == 400 and "novel" in answer["error"]["message"] and still_serves_the_old()

    new = hub.repos[model] = sharded(tmp_path / "new", tiny, negated=[2, 3])
    with monkeypatch.context() as patch:
        refusal = (400, {})
        patch.setattr(hub, "inject_fault", lambda _, n, at: n == SHARDS[3] and at > 8 and refusal)
        assert send(first, PULL, update)[0] == 503 and still_serves_the_old()
        refusal = (429, {"Retry-After": 600})
        with ThreadPoolExecutor() as pool:
            pull = pool.submit(send, first, PULL, update)
            wait_for(lambda: any(n["transfers"] for n in cluster(second)["nodes"]), "the fetch")
            second.ask("/v1/models/cancel", {"model": model})
        assert pull.result()[0] == 424 and still_serves_the_old()

    (staged,) = (entry for entry in entries(first, model) if entry.is_staged)
    left, sent = staged.copy.size - staged.copy.disk, hub.bytes_sent(model)
    assert size_of(staged.recorded_checksums())
    assert first.ask(PULL, update)["fetched"] == left >= hub.bytes_sent(model) - sent
    assert is_whole_copy(first, model, new) and complete(second, model) != before

    del hub.commits[commit_of(new)]  # As when a repo's history is squashed.
    hub.repos[model], sent = shutil.copytree(new, tmp_path / "squashed"), hub.bytes_sent(model)
    assert first.ask(PULL, update)["commit"] == commit_of(hub.repos[model])
    assert hub.bytes_sent(model) == sent


def test_a_folder_added_a_moment_ago_loads_through_any_node(duo, tiny):
    for number, node in enumerate(duo):
        shutil.copytree(tiny, duo[0].models / f"fresh{number}")
        assert node.ask("/v1/cluster/load", {"model": f"Fresh{number}"})["state"] == "ready"


def test_a_killed_leader_and_a_node_that_was_away_catch_up(nodes, hub, tiny, tmp_path, monkeypatch):
    def restart(*running):
        for node in running:
            node.process.kill()
            node.process.wait()
        return start_with_own_homes(nodes, hub, 1)[0]

    model, update = "org/late", {"model": "org/late", "update": True}
    old = hub.repos[model] = sharded(tmp_path / "old", tiny)
    first, second = start_with_own_homes(nodes, hub, 2)
    for node in (first, second):
        node.ask(PULL, {"model": model})
    before = complete(first, model)
    new = hub.repos[model] = sharded(tmp_path / "new", tiny, negated=[1, 2])
    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        wait = (429, {"Retry-After": 600})
        patch.setattr(hub, "inject_fault", lambda _, n, at: n == SHARDS[2] and at > 8 and wait)
        pool.submit(send, first, PULL, update)
        wait_for(lambda: any(n["transfers"] for n in cluster(second)["nodes"]), "the fetch")
        first = restart(first, second)
    assert complete(first, model) == before and is_whole_copy(first, model, old)

    assert first.ask(PULL, update)["commit"] == commit_of(new)
    after, sent = complete(first, model), hub.bytes_sent(model)
    first.stop()
    first, second = start_with_own_homes(nodes, hub, 2)
    assert complete(second, model) == after != before and is_whole_copy(second, model, old)
    first.ask(PULL, update)
    wait_for(lambda: commits(second, model) == [commit_of(new)], "the old revision to go")
    assert is_whole_copy(second, model, new) and hub.bytes_sent(model) == sent
