"""Model files on disk: finding folders, fingerprints, the store, and what peers may read."""

import asyncio
import hashlib
import json
import os
import shutil
from itertools import pairwise
from unittest.mock import Mock, patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models import llama
from safetensors.numpy import load_file, save_file

from inference.backend.loader.tensor_origins import tensors_read_in_building, unneeded_tensors
from inference.core.failures import Failure
from inference.core.request import EngineRequest, SamplingParams
from inference.core.spec import Device, Shard
from inference.core.weight_files import is_numbered, main_weights
from networking.transport import hub
from node.base.config import Config
from node.cluster.inventory import ModelCopy, ModelRevision, are_same_files, is_outdated, preferred
from node.cluster.messages import NodeState
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.folder_comparison import FolderComparer
from node.models.local_store import CHECKSUMS, MANIFEST, READ, LocalModelStore, ReadPieces
from node.models.storage import files, pieces
from node.models.storage.folders import ModelFolder, find_folders
from node.models.storage.hub import OUTAGE_SECONDS, pause_after
from node.models.storage.manifest import ManifestFile, ModelManifest
from node.models.storage.skipped import find_skipped
from node.models.storage.store import WeightStore
from scripts.check.architectures import TINY_SCHEDULER
from scripts.dev.local_ring import local_ring
from tests.support.models import BASE

WEIGHTS = "model.safetensors"
ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def index_of(*names):
    return json.dumps({"weight_map": dict(enumerate(names))}).encode()


def manifest_of(folder, model="tiny"):
    return ModelManifest(
        ModelRevision(model, "f"), 0.0, tuple(ModelFolder(model, folder, "model-dir").files())
    )


def every_piece(entry):
    return sorted(piece for parts in entry.tensors().values() for piece in parts)


@pytest.mark.parametrize("total", ["00003", "000003"])
def test_a_numbered_set_names_its_missing_files(total):
    names = [f"model-0000{number}-of-{total}.safetensors" for number in (1, 2, 3)]
    assert main_weights(names[1:2], {}) == set(names) and all(map(is_numbered, names))


def folder_copy(stamp, fingerprint=None, modified=0, replaces=(), share="whole"):
    return ModelCopy("m", "model-dir", share, stamp, fingerprint, modified, replaces)


STORED = ModelCopy("m", "store", "part", "sha-a", "sha-a", 0)


@pytest.mark.parametrize(
    ("loaded", "copies", "expected"),
    [
        pytest.param("stat-a", [folder_copy("stat-a", "sha-a")], False, id="hashed after a join"),
        pytest.param(
            "stat-a",
            [folder_copy("stat-a"), folder_copy("stat-b", "sha-b", 1)],
            False,
            id="a twin joins",
        ),
        pytest.param("sha-a", [STORED, folder_copy("stat-a")], False, id="its node restarts"),
        pytest.param("sha-a", [STORED], False, id="its node leaves"),
        pytest.param("stat-a", [], False, id="deleted"),
        pytest.param(
            "stat-a",
            [folder_copy("stat-b", replaces=("stat-a",), share="none")],
            False,
            id="half written",
        ),
        pytest.param(
            "sha-a",
            [folder_copy("stat-b", "sha-a", replaces=("sha-a",))],
            False,
            id="a README added",
        ),
        pytest.param("stat-a", [folder_copy("stat-b")], True, id="replaced on a lone node"),
        pytest.param(
            "sha-a",
            [STORED, folder_copy("stat-b", replaces=("sha-a",))],
            True,
            id="replaced in a cluster",
        ),
    ],
)
def test_only_changed_files_outdate_a_loaded_model(loaded, copies, expected):
    assert is_outdated(loaded, copies) is expected


def test_a_folder_is_half_written_while_its_shards_are_replaced(tmp_path, tiny, monkeypatch):
    def scan():
        found[:] = [each for each in find_folders([path], found) if each.place == "model-dir"]
        return found[0].copy

    def replace_shard(number):
        shutil.copy(tiny / "model.safetensors", tmp_path / "new")
        (tmp_path / "new").replace(path / f"model-0000{number}-of-00003.safetensors")

    found, path = [], shutil.copytree(tiny, tmp_path / "m")
    (path / "model.safetensors").unlink()
    for number in (1, 2, 3):
        replace_shard(number)
    first = scan()
    (path / "notes.log").touch()
    assert scan() == first and first.share == "whole"
    for number, share in ((1, "none"), (2, "none"), (3, "whole"), (1, "none")):
        replace_shard(number)
        assert (scan().share, scan().share) == (share, share)
    monkeypatch.setattr("node.models.storage.folders.UPDATE_SECONDS", 0)
    assert scan().share == "whole"


def test_a_stamp_and_a_hash_are_the_same_files_only_if_one_copy_has_both():
    copies = [folder_copy("stat-a", "sha-a"), folder_copy("stat-b", "sha-b")]
    assert are_same_files("stat-a", "sha-a", copies)
    assert not are_same_files("stat-a", "sha-b", copies)


def test_small_files_hold_no_code_and_no_path_out():
    wanted = ["1_Pooling/config.json", "chat_template.jinja", "config.json", "modules.json"]
    others = ["README.md", "vocab.py", "onnx/config.json", "../config.json", "/config.json"]
    assert files.small_files([*others, "1_x/../../config.json", *wanted]) == wanted


@pytest.mark.parametrize(
    ("names", "index", "expected"),
    [
        ([WEIGHTS, "consolidated.safetensors", "original/model.safetensors"], None, [WEIGHTS]),
        ([WEIGHTS, ONE, TWO], index_of(ONE, TWO), [ONE, TWO]),
        pytest.param([WEIGHTS], index_of(ONE, TWO), [WEIGHTS], id="a converter's stale index"),
        (
            ["a.safetensors", "voices/b.safetensors"],
            None,
            ["a.safetensors", "voices/b.safetensors"],
        ),
        ([ONE], index_of(ONE, TWO), f"missing {TWO}"),
        ([TWO], None, f"missing {ONE}"),
        ([ONE], index_of(ONE, "../model.safetensors"), "missing"),
        ([WEIGHTS], b"[]", "damaged"),
        (["Q4.GGUF"], None, "only GGUF"),
        (["pytorch_model.bin"], None, "not supported"),
        ([], None, "missing its weights"),
    ],
)
def test_one_set_of_weights_or_the_reason_for_none(names, index, expected):
    if isinstance(expected, list):
        assert files.weight_files("m", ["config.json", *names], index) == expected
    else:
        with pytest.raises(Failure, match=expected):
            files.weight_files("m", ["config.json", *names], index)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        ((500).to_bytes(8, "little") + b"{", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"<!doctype html>", "not a safetensors file"),
        (bytes(64), "not a safetensors file"),
        ((2).to_bytes(8, "little") + b"[]", "header cannot be read"),
    ],
)
def test_a_bad_weights_file_is_named(tmp_path, content, cause):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / WEIGHTS).write_bytes(content)
    assert cause in ModelFolder("m", tmp_path, "model-dir").error_message


@given(st.lists(st.tuples(st.integers(0, 3 * pieces.RUN_BYTES), st.booleans()), max_size=8))
def test_runs_cover_just_the_wanted_tensors(tensors):
    ends = np.cumsum([0, *(size for size, _ in tensors)]).tolist()
    described = {str(i): {"data_offsets": span} for i, span in enumerate(pairwise(ends))}
    header = bytes(8) + json.dumps(described).encode()
    found = pieces.tensors_in("f", header, len(header) + ends[-1])
    wanted = [piece for name, parts in found.items() if tensors[int(name)][1] for piece in parts]
    spans = [run[-1].stop - run[0].start for run in pieces.runs(wanted)]
    assert sum(spans) == sum(size for size, chosen in tensors if chosen)
    assert all(span <= pieces.RUN_BYTES for span in spans)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (("model-dir", "none", 1), ("store", "whole", 2)),
        (("model-dir", "whole", 1), ("model-dir", "none", 2)),
        (("model-dir", "whole", 2), ("model-dir", "whole", 1)),
        (("cache", "whole", 1), ("store", "part", 2)),
    ],
)
def test_which_copy_is_used(better, worse):
    copies = [
        ModelCopy("m", place, share, "r", None, time) for place, share, time in (better, worse)
    ]
    assert preferred(copies) == preferred(reversed(copies)) == copies[0]


def test_folders_are_found_by_name_and_by_org_and_name(tmp_path):
    for name in ("a/plain", "a/plain/1_Pooling", "a/org/deep", "a/.trash/x", "b/plain", "itself"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text("{}")
    found = find_folders([tmp_path / name for name in ("a", "b", "itself", "absent")], [])
    paths = {f.model: str(f.path.relative_to(tmp_path)) for f in found if f.place == "model-dir"}
    assert paths == {"plain": "a/plain", "org/deep": "a/org/deep", "itself": "itself"}


def test_what_is_passed_over_is_reported_with_the_reason(tmp_path):
    models = ("a/fine", "a/fine/x/y", "a/org/fine", "a/hub/org/deep", "b/fine", "a/.trash/x/y")
    others = ("a/org/quant/q4.gguf", "a/loose.gguf", "a/bare/model.safetensors", "a/notes/a.txt")
    for name in (*(f"{model}/config.json" for model in models), *others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    (tmp_path / "a/linked").mkdir()
    for name in ("a/away", "a/linked/config.json"):
        (tmp_path / name).symlink_to(tmp_path / "unmounted")
    roots = [tmp_path / name for name in ("a", "b", "absent")]
    causes = {
        "a/away": "a link to something that is not there",
        "a/bare": "missing its config.json",
        "a/hub/org/deep": "too deep",
        "a/linked": "Its config.json is a link",
        "a/loose.gguf": "only GGUF",
        "a/org/quant": "only GGUF",
        "absent": "cannot be read",
        "b/fine": "An earlier --model-dir",
    }
    skipped = find_skipped(roots, find_folders(roots, []))
    assert [each.path for each in skipped] == list(causes)
    assert all(causes[each.path] in each.reason for each in skipped)


def test_a_fingerprint_changes_with_any_write_and_reads_no_weights(tmp_path, tiny):
    folder = shutil.copytree(tiny, tmp_path / "copy")

    def revision():
        return ModelFolder("m", folder, "model-dir").identify(lambda _: None).revision("m")

    first = revision()
    assert revision() == first
    (folder / "chat_template.jinja").write_text("abc")
    assert revision() != first and revision().has_weights_of(first)
    stat, data = (folder / WEIGHTS).stat(), bytearray((folder / WEIGHTS).read_bytes())
    data[len(data) // 3] ^= 1
    (folder / WEIGHTS).write_bytes(data)
    os.utime(folder / WEIGHTS, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not revision().has_weights_of(first)
    os.truncate(folder / WEIGHTS, 2**42)  # Sparse, and hours to read.
    assert not revision().has_weights_of(first)
    (folder / WEIGHTS).unlink()


def test_hashes_that_the_store_already_has_keep_a_folders_fingerprint(tmp_path, tiny):
    """Stored shards and prefixes may be under a fingerprint made of whole files' hashes."""

    def digest(*values):
        return hashlib.sha256(repr(values).encode()).hexdigest()[:32]

    folder, saved = ModelFolder("m", tiny, "model-dir"), tmp_path / "store/v1/hashes"
    hashes = {name: hashlib.sha256((tiny / name).read_bytes()).hexdigest() for name in folder.names}
    stat = (tiny / WEIGHTS).stat()
    saved.mkdir(parents=True)
    key = digest((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    (saved / key).write_text(hashes[WEIGHTS])
    expected = f"sha-{digest([(WEIGHTS, hashes[WEIGHTS])])}+{digest(hashes)}"
    assert folder.identify(WeightStore(tmp_path).file_id).revision("m").fingerprint == expected


def test_a_lookalike_folder_is_used_only_where_every_bit_is_equal(tmp_path, tiny):
    for name in ("origin", "lookalike"):
        shutil.copytree(tiny, tmp_path / name / "m")
    *equal, changed = sorted(pieces.pieces_in(ModelFolder("m", tiny, "model-dir").tensors()))
    data = bytearray((tiny / WEIGHTS).read_bytes())
    data[changed.stop - 1] ^= 1
    (tmp_path / "lookalike/m" / WEIGHTS).write_bytes(data)

    def node(name):
        view = ClusterView(NodeState(name, name, Device("cpu", "cpu", 0), "machine", 0), Mock())
        rpc, config = Rpc(view), Config(name, tmp_path, model_dirs=(tmp_path / name,))
        return view, rpc, LocalModelStore(config, view, rpc)

    async def main():
        (origin, origins_rpc, theirs), (view, _, ours) = node("origin"), node("lookalike")
        revision = ModelRevision("m", await theirs.fingerprint(await theirs.best("m")))
        await ours.rescan()
        comparer = FolderComparer(Mock(own=view.own, nodes=origin.nodes), origins_rpc, ours)
        lookalike = await comparer.find(revision)
        assert await comparer.matches(lookalike, revision, equal)
        assert not await comparer.matches(lookalike, revision, [changed])
        assert not await comparer.matches(lookalike, revision, equal)
        (tmp_path / "lookalike/m/chat_template.jinja").write_text("abc")
        await ours.rescan()
        assert await comparer.find(revision) is None

    asyncio.run(main())


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"retry-after": "7"}, 7),
        ({"retry-after": "Thu, 01 Jan 1970 00:01:40 GMT"}, 90),
        ({"retry-after": "soon"}, None),
        ({"ratelimit": '"resolvers";r=0;t=55', "retry-after": "7"}, 56),
        ({"ratelimit": '"resolvers";r=12;t=55'}, None),
    ],
)
def test_the_wait_that_the_hub_asks_for(headers, seconds):
    assert hub.retry_after(headers, now=10) == seconds


@pytest.mark.parametrize(
    ("error", "failing_for", "timeout", "seconds"),
    [
        (hub.Interrupted(""), 0, 60, 1),
        (hub.Interrupted(""), 8, 60, 8),
        (hub.Interrupted(""), 900, OUTAGE_SECONDS, 30),
        (hub.Interrupted(""), 59, 60, None),
        (hub.Interrupted(""), 0, 0, None),
        (hub.RateLimited("", 300), 0, 0, 300),
        (hub.RateLimited("", -5), 0, 0, 1),
        (hub.RateLimited("", 86_400), 0, 60, None),
    ],
)
def test_how_long_a_download_waits(error, failing_for, timeout, seconds):
    pause = pause_after(error, failing_for, timeout)
    assert (pause and pause.seconds) == seconds


def test_a_journal_is_not_parsed_again_as_it_grows(tmp_path, tiny):
    store, manifest = WeightStore(tmp_path), manifest_of(tiny)
    entry = store.add(manifest)
    chunks = ModelFolder("tiny", tiny, "model-dir").read(every_piece(entry))
    with patch("node.models.storage.entry.Piece", wraps=pieces.Piece) as parsed:
        for chunk in chunks:
            entry.write([chunk])
            share = store.find(manifest.revision).copy.share
    assert share == "whole" and parsed.call_count <= 3 * len(chunks)


def test_a_journal_cut_at_any_byte_resumes(tmp_path, tiny):
    source, manifest = ModelFolder("tiny", tiny, "model-dir"), manifest_of(tiny)
    entry = WeightStore(tmp_path).add(manifest)
    first, second, third = source.read(every_piece(entry)[:3])
    entry.write([first, second])
    journal = (entry.root / "journal").read_bytes()
    for length in range(journal.rindex(b"\n"), len(journal)):
        (entry.root / "journal").write_bytes(journal[:length])
        resumed = WeightStore(tmp_path).find(manifest.revision)
        resumed.write([third])
        assert resumed.read(every_piece(entry)) == [first, third]


def test_nodes_that_share_a_home_fill_one_entry(tmp_path, tiny):
    source, manifest = ModelFolder("tiny", tiny, "model-dir"), manifest_of(tiny)
    one, other = WeightStore(tmp_path).add(manifest), WeightStore(tmp_path).add(manifest)
    wanted = every_piece(one)
    one.write(source.read(wanted[:20]))
    assert other.copy.share == "part"
    other.write(source.read(wanted[10:]))
    assert one.copy.share == "whole"
    assert (one.path / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()


@pytest.mark.parametrize("name", ["manifest.json", "files/tokenizer.json", f"files/{WEIGHTS}"])
def test_a_damaged_entry_is_dropped(tmp_path, tiny, name):
    store, manifest = WeightStore(tmp_path), manifest_of(tiny)
    (store.add(manifest).root / name).write_text("{")
    assert store.find(manifest.revision) is None
    assert store.add(manifest).files() == list(manifest.files)


def test_no_id_or_file_name_escapes_the_store(tmp_path, tiny):
    store = WeightStore(tmp_path / "home")
    for model in ("..", "../../x", "/etc/x", "a\0b", "x" * 999, ""):
        assert store.add(manifest_of(tiny, model)).root.parent == tmp_path / "home/store/v1/models"
    for name in ("../../../../../config.json", str(tmp_path / "config.json"), "model.py"):
        with pytest.raises(Failure, match="no part of a model"):
            store.add(ModelManifest(ModelRevision("m", "f"), 0.0, (ManifestFile(name, 2, b"{}"),)))
    store.remove(lambda _: True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_peer_may_read_only_the_weights_of_known_models(tmp_path, tiny):
    (shutil.copytree(tiny, tmp_path / "models/m") / "notes.safetensors").write_text("private")

    async def main():
        view = ClusterView(NodeState("id", "n", Device("cpu", "cpu", 0), "machine", 0), Mock())
        rpc = Rpc(view)
        local_store = LocalModelStore(
            Config("n", tmp_path, model_dirs=(tmp_path / "models",)), view, rpc
        )
        known = ModelRevision("m", await local_store.fingerprint(await local_store.best("m")))

        def read(revision, name, start=0, stop=4):
            return rpc.call("id", READ, ReadPieces(revision, (pieces.Piece(name, start, stop),)))

        assert (await read(known, WEIGHTS))[0].data == (tiny / WEIGHTS).read_bytes()[:4]
        for refused in (
            *(read(known, name) for name in ("notes.safetensors", f"../m/{WEIGHTS}")),
            *(read(known, WEIGHTS, *span) for span in ((-4, 4), (4, 0), (0, 2**40))),
            read(ModelRevision("m", "another"), WEIGHTS),
            rpc.call(
                "id", CHECKSUMS, ReadPieces(known, (pieces.Piece("notes.safetensors", 0, 1),))
            ),
            rpc.call("id", MANIFEST, ModelRevision(str(tiny), known.fingerprint)),
        ):
            with pytest.raises(Failure, match=r"may read only|does not have"):
                await refused

    asyncio.run(main())


def test_free_disk_is_checked(tmp_path):
    with pytest.raises(Failure, match="not enough disk space"):
        WeightStore(tmp_path).check_free_space("m", shutil.disk_usage(tmp_path).total)


def test_loaders_see_no_code(tmp_path, tiny):
    store, folder = WeightStore(tmp_path), shutil.copytree(tiny, tmp_path / "coded")
    names = ModelFolder("m", folder, "model-dir").names
    assert store.without_code(folder, names, "before") == folder
    (folder / "own.py").write_text("")
    (folder / "tokenizer_config.json").write_text('{"a": {"auto_map": {"b": "org/x--own.B"}}}')
    view = store.without_code(folder, names, "after")
    assert sorted(path.name for path in view.iterdir()) == sorted(names)
    assert json.loads((view / "tokenizer_config.json").read_text()) == {"a": {}}
    assert (view / WEIGHTS).samefile(folder / WEIGHTS)


def test_a_model_that_reads_a_value_as_it_is_built(tmp_path, tiny, on_mlx, monkeypatch):
    def checking(self, weights):
        assert weights["model.norm.weight"].any().item()
        return weights

    monkeypatch.setattr(llama.Model, "sanitize", checking)
    sparse = WeightStore(tmp_path).add(manifest_of(tiny)).path
    assert on_mlx(tensors_read_in_building, sparse) == {(WEIGHTS, "model.norm.weight")}
    assert not any(on_mlx(unneeded_tensors, folder, Shard(1, 2)) for folder in (sparse, tiny))


def in_hugging_face_layout(folder):
    """Rewrite the weights with a tensor for each expert, in two files that cut across layers."""
    tensors = {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        layer, stacked, part = name.partition("switch_mlp.")
        if stacked:
            w = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[part.split(".")[0]]
            tensors |= {f"{layer}experts.{e}.{w}.weight": one for e, one in enumerate(tensor)}
        else:
            tensors[name] = tensor
    (folder / WEIGHTS).unlink()
    weight_map = {name: (ONE, TWO)[index % 2] for index, name in enumerate(sorted(tensors))}
    for file in (ONE, TWO):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / files.INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_experts_are_exact_with_every_unfetched_byte_nan(tmp_path, make_model, on_mlx, backend):
    config = BASE | {"model_type": "mixtral", "num_local_experts": 4}
    whole = make_model(tmp_path / "whole", config)
    in_hugging_face_layout(whole)
    source, bounds = ModelFolder("moe", whole, "model-dir"), (0, 1, 3, 4)
    folders, fetched = [], []
    for layers in pairwise(bounds):
        entry = WeightStore(tmp_path / str(layers)).add(manifest_of(whole))
        unneeded = on_mlx(unneeded_tensors, entry.path, Shard(*layers))
        for tensor, parts in entry.tensors().items():
            if tensor in unneeded:
                entry.write([pieces.Chunk(part, b"\xff" * part.size, "") for part in parts])
            else:
                entry.write(source.read(parts))
                fetched += parts
        folders.append(entry.path)
    assert sorted(fetched) == every_piece(entry)  # Each piece went to one stage.
    assert np.isnan(load_file(folders[1] / ONE)["lm_head.weight"]).all()

    async def reply(bounds):
        async with local_ring(backend, whole, bounds, TINY_SCHEDULER) as ring:
            return await ring.reply(EngineRequest((5, 6, 7, 8), 12, SamplingParams(temperature=0)))

    expected, load, sparse = asyncio.run(reply((0, 4))), backend.load, iter(folders)
    with patch.object(backend, "load", lambda _, *a, **k: load(next(sparse), *a, **k)):
        assert asyncio.run(reply(bounds)) == expected
    assert not list(sparse)
