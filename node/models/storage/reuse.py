"""Which files of a repo's new commit an older revision has already. Calls block."""

import hashlib
from collections.abc import Mapping, Sequence

from networking.transport.hub import RepoListing
from node.models.storage import files
from node.models.storage.entry import Donor, StoreEntry
from node.models.storage.folders import ModelFolder
from node.models.storage.manifest import ManifestFile, ModelManifest
from node.models.storage.pieces import Chunk, Piece, checksum, pieces_in, runs, size_of
from node.models.storage.store import WeightStore

LocalModel = ModelFolder | StoreEntry
# By an older revision's fingerprint, then by a weight file of the new commit: the file of that
# revision which has the same bytes.
SameFiles = dict[str, dict[str, str]]


def same_weights(new: RepoListing, old_ids: Mapping[str, str | None]) -> dict[str, str]:
    """For each weight file of `new`, the name in `old_ids` that has its content id, if any."""
    by_id = {id_: name for name, id_ in old_ids.items() if id_ and files.is_weights(name)}
    weights = (
        (name, file.content_id) for name, file in new.files.items() if files.is_weights(name)
    )
    return {name: by_id[id_] for name, id_ in weights if id_ and id_ in by_id}


def hash_weights(local: LocalModel, new: RepoListing) -> dict[str, str | None]:
    """The SHA-256 of each weight file whose size occurs in `new`. It reads all of those files."""
    sizes, ids = {file.size for file in new.files.values()}, dict[str, str | None]()
    for name in filter(files.is_weights, local.names):
        if (path := local.path / name).stat().st_size in sizes:
            with path.open("rb") as file:
                ids[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return ids


def unchanged_files(
    new: RepoListing, old: Sequence[ManifestFile], weights: Mapping[str, str]
) -> dict[str, ManifestFile]:
    """The small files and headers of `new` that are in `old`. `weights` is from `same_weights`."""
    by_name, found = {file.name: file for file in old}, {}
    for name, listed in new.files.items():
        if not (file := by_name.get(weights.get(name, name))):
            continue
        if name in weights or (not files.is_weights(name) and listed.content_id in _ids(file.head)):
            found[name] = ManifestFile(name, file.size, file.head)
    return found


def _ids(data: bytes) -> tuple[str, str]:
    """The content ids that `data` would have in Git LFS and in Git."""
    blob = b"blob %d\0%s" % (len(data), data)
    return checksum(data), hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def stage(
    store: WeightStore, manifest: ModelManifest, older: Sequence[LocalModel], same: SameFiles
) -> StoreEntry:
    """Add `manifest` to `store` as a staged entry, with all that the `older` copies have of it.

    The store's files are shared by hard links. Those of the Hugging Face cache are copied, since a
    repair would write through a link.
    """
    donors, cached = dict[str, Donor](), dict[str, tuple[ModelFolder, str]]()
    for file in manifest.files:
        pairs = ((local, same.get(local.stamp, {}).get(file.name)) for local in older)
        having = [(local, name) for local, name in pairs if name and name in local.names]
        stored = [(e, name) for e, name in having if isinstance(e, StoreEntry)]
        if stored:
            donors[file.name] = max(stored, key=lambda d: size_of(d[0].checksums_of(d[1])))
        if folders := [(f, name) for f, name in having if isinstance(f, ModelFolder)]:
            cached[file.name] = folders[0]
    entry = store.add(manifest, donors, is_staged=True)
    missing = pieces_in(entry.tensors()).difference(entry.recorded_checksums())
    if to_copy := [piece for piece in missing if piece.file in cached]:
        store.check_free_space(entry.model, size_of(to_copy))
    for run in runs(to_copy):
        folder, name = cached[run[0].file]
        read = folder.read([Piece(name, piece.start, piece.stop) for piece in run])
        entry.write([Chunk(p, c.data, c.checksum) for p, c in zip(run, read, strict=True)])
    return entry


def pieces_to_keep(entry: StoreEntry, older: Sequence[LocalModel]) -> set[Piece]:
    """The pieces of `entry` that replace the `older` copies: all, or the tensors that they hold."""
    tensors = entry.tensors()
    if any(local.copy.share == "whole" for local in older):
        return pieces_in(tensors)
    held: set[str] = set()
    for old in (local for local in older if isinstance(local, StoreEntry) and not local.is_staged):
        written = old.recorded_checksums()
        held |= {
            name for (_, name), parts in old.tensors().items() if parts and parts[0] in written
        }
    return pieces_in({key: parts for key, parts in tensors.items() if key[1] in held})
