"""Downloading and serving a real model, which is fetched from the Hub on first use."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from node.models.storage.hub import download_manifest, download_pieces
from node.models.storage.manifest import tensors_of
from tests.e2e.models.test_store import entries, start_with_own_homes, stored_bytes
from tests.support.hub import Hub
from tests.support.models import REAL_MODEL
from tests.support.nodes import holders, sdk


@pytest.fixture(scope="module")
def snapshot():
    patterns = ["*.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=patterns))


@pytest.mark.slow
def test_three_empty_nodes_download_the_model_once_and_answer_from_any_port(nodes, snapshot):
    with Hub() as hub:
        hub.repos[REAL_MODEL] = snapshot
        trio = start_with_own_homes(nodes, hub, 3, "--memory", "400MB", "--min-nodes", 3)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": REAL_MODEL, "messages": question, "temperature": 0, "max_tokens": 20}
        (choice,) = sdk(trio[0]).chat.completions.create(**options).choices
        stream = sdk(trio[1]).chat.completions.create(**options, stream=True)
        streamed = "".join(part.choices[0].delta.content or "" for part in stream)
    assert choice.message.content.startswith("The capital of France is Paris.")
    assert streamed == choice.message.content
    assert sorted(holders(trio[0], REAL_MODEL)) == ["n1", "n2", "n3"]

    size, sent = (snapshot / "model.safetensors").stat().st_size, hub.bytes_sent(REAL_MODEL)
    shards = [stored_bytes(node, REAL_MODEL) for node in trio]
    files = [entries(node, REAL_MODEL)[0].root.rglob("*") for node in trio]
    on_disk = [sum(path.stat().st_blocks * 512 for path in paths) for paths in files]
    print(f"weights {size}, sent {sent}, shards {shards}, on disk {on_disk}")
    assert sent <= 1.1 * size and sum(shards) <= size
    assert all(used < shard + 5_000_000 for used, shard in zip(on_disk, shards, strict=True))


def test_the_real_hub_serves_a_tensor_by_its_range(snapshot):
    manifest = download_manifest(REAL_MODEL, snapshot.name)
    pieces = tensors_of(manifest.files)["model.safetensors", "model.layers.9.mlp.up_proj.weight"]
    (chunk,) = download_pieces(manifest.revision, pieces)
    with (snapshot / "model.safetensors").open("rb") as file:
        file.seek(chunk.piece.start)
        assert chunk.data == file.read(chunk.piece.size)
