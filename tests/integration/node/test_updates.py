"""Which revision an update leaves in use, what it reuses, and which repos a search shows."""

import asyncio
import hashlib
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import AsyncMock, MagicMock

import pytest

from inference.core.failures import Failure, FailureKind
from networking.transport.hub import FoundRepo, RepoFile, RepoListing
from node.cluster.inventory import ModelCopy, ModelRevision, is_outdated, preferred
from node.models.hub_results import choose
from node.models.storage import reuse
from node.models.storage.folders import ModelFolder
from node.models.storage.manifest import ModelManifest
from node.models.storage.pieces import pieces_in
from node.models.storage.store import WeightStore
from node.models.updates import superseded
from node.serving.ingress import Reply, TokenizedRequest

WEIGHTS = "model.safetensors"


def copy(commit, share="whole", place="store", **fields):
    stamp = ModelRevision.on_hub("m", commit).fingerprint
    return ModelCopy("m", place, share, stamp, stamp, ord(commit[0]), **fields)


OLD, STAGED, MOVED = copy("a"), copy("b", is_staged=True), copy("b", "part", updated_at=5)


@pytest.mark.parametrize(
    ("copies", "used"),
    [
        pytest.param([replace(OLD, share="part"), STAGED], "hub-a", id="downloaded, not moved"),
        pytest.param([OLD, MOVED], "hub-b", id="a node that was away has all of the old"),
        pytest.param([copy("c", place="cache"), MOVED], "hub-b", id="so has the cache"),
        pytest.param([replace(OLD, updated_at=6), MOVED], "hub-a", id="the repo went back"),
    ],
)
def test_only_a_finished_update_moves_the_cluster(copies, used):
    assert preferred(copies).stamp == used
    assert {loaded for loaded in ("hub-a", "hub-b") if is_outdated(loaded, copies)} == (
        {"hub-a", "hub-b"} - {used} if MOVED in copies else set()
    )


@pytest.mark.parametrize(
    ("own", "others", "loaded", "expected"),
    [
        pytest.param([OLD, STAGED], [], [], set(), id="not moved"),
        pytest.param([OLD, STAGED], [MOVED], [], {"hub-a"}, id="the leader has moved"),
        pytest.param([OLD, STAGED], [MOVED], ["hub-a"], set(), id="still loaded"),
        pytest.param([OLD, MOVED], [], [], set(), id="a whole copy for a part"),
        pytest.param([replace(OLD, share="part"), MOVED], [], [], {"hub-a"}, id="a shard"),
        pytest.param([copy("c", is_staged=True), STAGED], [MOVED], [], set(), id="the next update"),
    ],
)
def test_when_the_old_revision_is_deleted(own, others, loaded, expected):
    assert superseded(own, own + others, loaded) == expected


@pytest.mark.parametrize("place", ["store", "cache"])
def test_an_unchanged_file_is_reused_even_if_renamed(tmp_path, tiny, place):
    def manifest(commit, name):
        found = (replace(f, name=name) if f.name == WEIGHTS else f for f in folder.files())
        return ModelManifest(ModelRevision.on_hub("m", commit), 0.0, tuple(found))

    store, old = WeightStore(tmp_path), ModelFolder("m", tiny, "cache")
    folder, data = old, (tiny / WEIGHTS).read_bytes()
    if place == "store":
        old = store.add(manifest("a", WEIGHTS))
        old.write(folder.read(sorted(pieces_in(old.tensors()))))
    listed = RepoFile(len(data), hashlib.sha256(data).hexdigest())
    new = RepoListing("m", "b", {"new.safetensors": listed, "other.safetensors": RepoFile()})
    same = reuse.same_weights(new, reuse.hash_weights(old, new))
    assert same == {"new.safetensors": WEIGHTS}

    entry = reuse.stage(store, manifest("b", "new.safetensors"), [old], {old.stamp: same})
    assert (entry.copy.share, entry.is_staged) == ("whole", True)
    assert (entry.path / "new.safetensors").read_bytes() == data
    assert (entry.path / "new.safetensors").samefile(old.path / WEIGHTS) == (place == "store")
    before = len(store.entries())
    for each in store.entries():
        store.prune(each)
    assert len(store.entries()) == before
    entry.mark_updated(1.5)
    reopened = WeightStore(tmp_path).find(entry.revision)
    assert (reopened.updated_at, reopened.is_staged) == (1.5, False)


def test_a_search_leaves_out_only_what_cannot_load():
    def repo(name, model_type=None, weights=WEIGHTS):
        return FoundRepo(f"org/{name}", 0, ("config.json", weights), {"model_type": model_type})

    usable = [repo("a", "llama"), repo("b", "bert"), repo("c", "whisper"), repo("d")]
    usable.append(FoundRepo("org/unlisted", 0, (), {}))
    others = [repo("e", "novel"), repo("f", "llama", "q4.gguf")]
    assert choose(others + usable * 2, "org", 9) == (usable, 2)
    assert choose(usable, "ORG/C", 2) == ([usable[2], usable[0]], 0)


@pytest.mark.parametrize("written", [[], [7]], ids=["not begun", "begun"])
def test_a_reply_that_has_not_begun_moves_to_the_new_revision(written):
    def tokenized(fingerprint, reply):
        return TokenizedRequest(fingerprint, [MagicMock(reply=reply)], [3])

    async def run(model, attempt, progress, fingerprint, request):
        tried.append(fingerprint)
        loaded.fingerprint = "new"  # The update ends between `ready` and the first attempt.
        if fingerprint != "new":
            raise Failure(FailureKind.MODEL_CHANGED, "changed")

    async def events():
        reply = Reply("m", MagicMock(adapter=None), tokenized("old", written), None, "", ingress)
        return [event async for event in reply.events()]

    tried, loaded, ingress = [], MagicMock(fingerprint="old"), MagicMock()
    ingress.placer.pipeline = AsyncMock(return_value=loaded)
    ingress.tokenize_for = AsyncMock(return_value=tokenized("new", []))
    ingress.requests.track.return_value = nullcontext(MagicMock(cancellable=nullcontext))
    ingress.pool.is_too_small.return_value = False
    ingress.failover.run = run
    ingress.failover.router.has_files = lambda spec, fingerprint: spec.fingerprint == fingerprint
    with pytest.raises(Failure, match="changed") if written else nullcontext():
        asyncio.run(events())
    assert tried == (["old"] if written else ["old", "new"])
