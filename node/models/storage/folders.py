"""Models in the user's folders and the Hugging Face cache, which are only read. Calls block."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from inference.backend.base.model_kinds import kind_of
from inference.core.failures import Failure, FailureKind
from inference.core.weight_files import is_numbered
from networking.transport import hub
from node.cluster.inventory import ModelCopy, ModelRevision, Place
from node.models.storage import files
from node.models.storage.manifest import (
    ManifestFile,
    malformed_as_unusable,
    own_weights,
    read_file,
    read_head_files,
    summarize,
    tensors_of,
)
from node.models.storage.pieces import Chunk, Piece, checksum

# How long a folder in which only some shards have been replaced counts as still being updated.
UPDATE_SECONDS = 600.0


@dataclass(frozen=True)
class FolderIdentity:
    """What tells one folder's content from another's without reading its weights."""

    manifest: str  # A checksum of the small files and headers.
    file_ids: dict[str, str]  # By name. Files with one id have the same bytes.

    def revision(self, model: str) -> ModelRevision:
        weights = [(name, id_) for name, id_ in self.file_ids.items() if files.is_weights(name)]
        return ModelRevision.hashed(model, _digest(weights), _digest(self.file_ids))


class ModelFolder:
    """A model's folder as it was when this object was made. Reads fail if it has changed since.

    A --model-dir folder's `stamp` comes from its files' stats, and its `fingerprint` is None until
    it is first needed. For a snapshot in the Hugging Face cache, both name the commit.
    """

    def __init__(self, model: str, path: Path, place: Place) -> None:
        self.model, self.path, self.place = model, path, place
        self._present = _names_in(path)
        used = (*files.small_files(self._present), *filter(files.is_weights, self._present))
        self._stats = {name: (path / name).stat() for name in used}
        self._stat_digest = _digest(
            path, sorted(self._present), *map(_stat_key, self._stats.values())
        )
        self.modified = max((stat.st_mtime for stat in self._stats.values()), default=0.0)
        self.fingerprint = (
            ModelRevision.on_hub(model, path.name).fingerprint if place == "cache" else None
        )
        self.stamp = self.fingerprint or f"stat-{self._stat_digest}"
        self.replaces: tuple[str, ...] = ()  # As in ModelCopy.
        self.had_read_error = False  # Which may pass, so the next scan reads the folder again.
        self.old_shards: set[str] = set()  # Those that an update in progress has yet to replace.

    @property
    def copy(self) -> ModelCopy:
        """This folder as the node's inventory announces it."""
        size = sum(stat.st_size for stat in self._stats.values())
        return ModelCopy(
            self.model,
            self.place,
            "none" if self.error_message else "whole",
            self.stamp,
            self.fingerprint,
            self.modified,
            self.replaces,
            size=size,
            disk=size,
        )

    @property
    def listed(self) -> bool:
        """Whether model lists show it, which they do even if it is unusable."""
        return not self._present.isdisjoint(files.CONFIGS)

    @property
    def is_settled(self) -> bool:
        """Whether a later scan can find something new only if the files have changed."""
        return not (self.had_read_error or self.old_shards)

    @cached_property
    def names(self) -> list[str]:
        """The model's small files and weight files. Raises a Failure if some are missing."""
        weights = own_weights(self.model, self.path, self._present)
        head = read_head_files(self._present, weights, partial(read_file, self.path))
        return files.small_files(self._present) + weights + [file.name for file in head]

    @cached_property
    def error_message(self) -> str | None:
        """Why the model cannot be used, or None if its files are in order."""
        if self.old_shards:
            why = (
                f"{self.model!r} is being updated: {min(self.old_shards)} has not been replaced. "
                "If it is meant to stay, `touch` all the shards."
            )
            return files.unusable(why).message
        try:
            with malformed_as_unusable():
                self.tensors()
        except Failure as failure:
            return failure.message
        except OSError as error:
            self.had_read_error = True
            return files.unusable(f"{self.model!r} cannot be read: {error}").message
        return None

    @cached_property
    def is_complete(self) -> bool:
        """Whether it has all of its weights, and a tokenizer if it generates text."""
        if self.error_message or files.has_vocabulary(self.names) or files.is_adapter(self.names):
            return not self.error_message
        with suppress(Failure, OSError), malformed_as_unusable():
            config = summarize(self.path, self.names).config
            return not kind_of(config, self.names, self.model).generates
        return False

    def check(self) -> None:
        """Raise a Failure if the model cannot be used."""
        if self.error_message:
            raise Failure(FailureKind.MODEL_UNUSABLE, self.error_message, "model")

    def is_same(self, other: "ModelFolder") -> bool:
        """Whether the model's files are unchanged. Other files matter only to explain an error."""
        if self.error_message:
            return self._stat_digest == other._stat_digest
        ours, theirs = ({n: _stat_key(s) for n, s in f._stats.items()} for f in (self, other))
        return ours == theirs

    def is_current(self) -> bool:
        """Whether the model is usable, and its files are still as they were."""
        with suppress(OSError):
            is_usable = self.is_settled and not self.error_message
            return is_usable and self.is_same(ModelFolder(self.model, self.path, self.place))
        return False

    def note_update(self, before: "ModelFolder") -> None:
        """Notice shards being replaced one by one, so that old and new never load together."""

        def is_unchanged(name: str) -> bool:  # Without the ctime, which chmod changes.
            return _stat_key(self._stats[name])[:-1] == _stat_key(before._stats[name])[:-1]

        shards = set(filter(is_numbered, self._stats.keys() & before._stats.keys()))
        old = set(filter(is_unchanged, shards & (before.old_shards or shards)))
        written_at = max((self._stats[name].st_ctime for name in shards - old), default=0.0)
        self.old_shards = old if time.time() < written_at + UPDATE_SECONDS else set()

    def files(self) -> list[ManifestFile]:
        found = [read_file(self.path, name) for name in self.names]
        self._check_unchanged(*self.names)
        return found

    def tensors(self) -> dict[tuple[str, str], list[Piece]]:
        """The pieces of each tensor, by file and tensor name."""
        return tensors_of(read_file(self.path, n) for n in filter(files.is_weights, self.names))

    def read(self, pieces: Sequence[Piece]) -> list[Chunk]:
        return list(self._chunks(pieces))

    def checksums(self, pieces: Sequence[Piece]) -> list[str]:
        return [chunk.checksum for chunk in self._chunks(pieces)]

    def version_of(self, name: str) -> str:
        """A key that changes whenever the file is written to or replaced."""
        return _digest(_stat_key(self._stats[name]))

    def identify(self, saved_id: Callable[[str], str | None]) -> FolderIdentity:
        """Give each file an id, without reading any weights.

        A small file's id is its checksum. A weight file's is derived from `version_of`, unless
        `saved_id` has one for that version because the file proved equal to a peer's.
        """
        ids, manifest = {}, []
        for name in self.names:
            file, version = read_file(self.path, name), self.version_of(name)
            ids[name] = checksum(file.head)
            manifest.append((name, file.size, ids[name]))
            if files.is_weights(name):
                ids[name] = saved_id(version) or checksum(f"{version} {ids[name]}".encode())
        self._check_unchanged(*self.names)
        return FolderIdentity(_digest(manifest), ids)

    def _chunks(self, pieces: Sequence[Piece]) -> Iterator[Chunk]:
        for piece in pieces:
            with (self.path / piece.file).open("rb") as file:
                data = os.pread(file.fileno(), piece.size, piece.start)
            yield Chunk(piece, data, checksum(data))
        self._check_unchanged(*{piece.file for piece in pieces})

    def _check_unchanged(self, *names: str) -> None:
        if any(_stat_key((self.path / n).stat()) != _stat_key(self._stats[n]) for n in names):
            message = f"The files of {self.model!r} changed while they were read. Try again."
            raise Failure(FailureKind.MODEL_CHANGED, message, "model")


def find_folders(model_dirs: Sequence[Path], previous: Sequence[ModelFolder]) -> list[ModelFolder]:
    """The models in `model_dirs` and in the Hugging Face cache.

    Where two of `model_dirs` have the same id, the first wins. Unchanged folders of `previous` are
    reused, with what they have cached.
    """
    known = {(folder.model, folder.path): folder for folder in previous}

    def opened(paths: dict[str, Path], place: Place) -> Iterator[ModelFolder]:
        for model, path in paths.items():
            with suppress(OSError):  # It is being moved or deleted.
                folder, before = ModelFolder(model, path, place), known.get((model, path))
                if before and before.is_same(folder) and before.is_settled:
                    yield before
                    continue
                if before and place == "model-dir":
                    folder.note_update(before)
                yield folder

    local = dict(found for root in reversed(model_dirs) for found in _models_in(root))
    snapshots = hub.cached_snapshots(files.ADAPTER_CONFIG) | hub.cached_snapshots(files.CONFIG)
    cached = opened(snapshots, "cache")
    # A snapshot that another program left unfinished is no obstacle to downloading the model.
    return [*opened(local, "model-dir"), *(folder for folder in cached if folder.is_complete)]


def _models_in(root: Path) -> Iterator[tuple[str, Path]]:
    """The id and path of `root` if it is a model, else of its `name` and `org/name` folders."""
    if any(child.name in files.CONFIGS for child in children(root)):
        yield root.name, root
        return
    for folder in children(root):
        if is_model(folder):
            yield folder.name, folder
        else:
            inner = filter(is_model, children(folder))
            yield from ((f"{folder.name}/{model.name}", model) for model in inner)


def is_model(folder: Path) -> bool:
    """Whether `folder` looks like a model. Broken ones count, so that errors can name the fault."""
    inside = children(folder)
    return any(c.name in files.CONFIGS or c.suffix in (".safetensors", ".gguf") for c in inside)


def children(folder: Path) -> list[Path]:
    """What is in `folder`, without hidden names and those that cannot be printed."""
    try:
        return [c for c in folder.iterdir() if c.name.isprintable() and c.name[0] != "."]
    except OSError:  # No folder, or not ours to read.
        return []


def _names_in(folder: Path) -> set[str]:
    """The relative paths of the files in `folder` and in its direct subfolders."""
    paths = (path for child in children(folder) for path in (child, *children(child)))
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def _stat_key(stat: os.stat_result) -> tuple[int, ...]:
    # A copy can keep the size and mtime of the file that it overwrites, but not its ctime.
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _digest(*values: object) -> str:
    return checksum(repr(values).encode())[:32]
