"""The model files on this node: finding them, announcing them and serving them to peers."""

import asyncio
import errno
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from inference.core.failures import Failure, FailureKind
from node.base.config import Config
from node.cluster.inventory import ModelCopy, ModelRevision, preferred
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.storage import files
from node.models.storage.entry import Damaged, StoreEntry
from node.models.storage.folders import FolderIdentity, ModelFolder, find_folders
from node.models.storage.manifest import (
    ModelManifest,
    ModelSummary,
    malformed_as_unusable,
    summarize,
)
from node.models.storage.pieces import RUN_BYTES, Chunk, Piece, size_of
from node.models.storage.skipped import find_skipped
from node.models.storage.store import WeightStore, disk_full

T = TypeVar("T")
Args = TypeVarTuple("Args")
LocalModel = ModelFolder | StoreEntry

DISK_THREADS = 16
MAX_CHECKSUMMED_BYTES = 64 * 2**20  # The most that one CHECKSUMS call may cover.


@dataclass(frozen=True)
class ReadPieces:
    """A request for some byte ranges of a revision's weights, or for their checksums."""

    revision: ModelRevision
    pieces: tuple[Piece, ...]


# Where the request is a string, it is a model's id.
SUMMARY = Method[str, ModelSummary]("summary", str, ModelSummary)
FINGERPRINT = Method[str, str]("fingerprint", str, str)
REMOVE = Method[str, int]("remove", str, int)
MANIFEST = Method[ModelRevision, ModelManifest]("manifest", ModelRevision, ModelManifest)
# The reply leaves out the pieces that the peer lacks.
READ = Method[ReadPieces, list[Chunk]]("read", ReadPieces, list[Chunk])
# These two are answered only for a ModelFolder, not for an entry of the store.
IDENTIFY = Method[ModelRevision, FolderIdentity]("identify", ModelRevision, FolderIdentity)
CHECKSUMS = Method[ReadPieces, list[str]]("checksums", ReadPieces, list[str])


class LocalModelStore:
    """This node's copies of models: the user's folders, and the entries of its `WeightStore`.

    It also owns the threads on which all model files are read and written.
    """

    def __init__(self, config: Config, view: ClusterView, rpc: Rpc) -> None:
        self._model_dirs, self._view = config.model_dirs, view
        self._trusts_remote_code = config.trust_remote_code
        self.store = WeightStore(config.home)
        self._folders: list[ModelFolder] = []
        self._copies: list[tuple[ModelCopy, LocalModel]] = []
        self._scanning, self._scans_asked, self._scans_answered = asyncio.Lock(), 0, 0
        # Not the loop's default executor, which requests need while a disk or the Hub is slow.
        self._threads = ThreadPoolExecutor(DISK_THREADS, "disk")
        rpc.serve(SUMMARY, self._summary)
        rpc.serve(FINGERPRINT, self._fingerprint)
        rpc.serve(REMOVE, self._remove)
        rpc.serve(MANIFEST, self._manifest)
        rpc.serve(READ, self._read)
        rpc.serve(IDENTIFY, self._identify)
        rpc.serve(CHECKSUMS, self._checksums)

    async def on_disk(self, job: Callable[[*Args], T], *args: *Args) -> T:
        """Run the blocking `job` on a disk thread, turning its I/O errors into Failures."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job, *args)
        except (OSError, Damaged) as error:
            name = self._view.own.name
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full(f"the disk of {name!r} is full") from error
            gone = isinstance(error, FileNotFoundError)
            what = "were removed while in use" if gone else f"cannot be read or written: {error!r}"
            message = f"A model's files on {name!r} {what}."
            raise Failure(FailureKind.DISK_ERROR, message, "model") from error

    async def parse(self, read: Callable[[Path], T], folder: Path) -> T:
        """Run `read` on a disk thread. A malformed file makes the model unusable."""
        with malformed_as_unusable():
            return await self.on_disk(read, folder)

    async def loadable_path(self, local: LocalModel) -> Path:
        """The path to give a loader: one without code, unless --trust-remote-code covers it."""
        if self._trusts_remote_code and not isinstance(local, StoreEntry):
            return local.path
        return await self.on_disk(self.store.without_code, local.path, local.names, local.stamp)

    async def refresh(self, model: str) -> None:
        """Like `rescan`, but it looks no further if `model` is in a --model-dir and unchanged."""
        folder = self.own_folder(model)
        if folder is None or not await self.on_disk(folder.is_current):
            await self.rescan()

    async def rescan(self) -> None:
        """Look at the disk again, and announce the copies found in this node's inventory.

        Callers that wait together share the next scan.
        """

        def scan() -> tuple[list[tuple[ModelCopy, LocalModel]], dict[str, Any]]:
            previous, self._folders = self._folders, find_folders(self._model_dirs, self._folders)
            _note_replacements(self._folders, previous, loaded)
            found: list[LocalModel] = [*self._folders, *self.store.entries()]
            listed = {local.model for local in found if local.listed}
            skipped = find_skipped(self._model_dirs, self._folders)
            changes = {"models": tuple(sorted(listed)), "skipped": skipped}
            return [(local.copy, local) for local in found], changes

        self._scans_asked = asked = self._scans_asked + 1
        async with self._scanning:
            if asked <= self._scans_answered:
                return
            answering = self._scans_asked
            loaded = [
                ModelRevision(p.spec.model, p.spec.fingerprint) for p in self._view.placements()
            ]
            copies, changes = await self.on_disk(scan)
            self._scans_answered = answering
            self._announce(copies, **changes)

    def _announce(self, found: list[tuple[ModelCopy, LocalModel]], **changes: Any) -> None:
        self._copies, copies = found, tuple(copy for copy, _ in found)
        self._view.update(inventory=self._view.own.inventory.revised(copies=copies, **changes))

    async def best(self, model: str) -> LocalModel:
        """This node's preferred copy of `model`. Raises a Failure if it is missing or unusable."""
        await self.refresh(model)
        by_copy = {copy: local for copy, local in self._copies if copy.model == model}
        if not (copy := preferred(by_copy)):
            raise self.missing_files(model)
        if isinstance(local := by_copy[copy], ModelFolder):
            local.check()
        return local

    async def find(self, revision: ModelRevision) -> LocalModel | None:
        """This node's copy of exactly `revision`, preferring a folder to an entry of the store."""
        await self.refresh(revision.model)
        return await self.folder_of(revision) or await self.on_disk(self.store.find, revision)

    async def fingerprint(self, local: LocalModel) -> str:
        """The fingerprint of `local`. A folder's is computed and announced on first use."""
        if isinstance(local, ModelFolder) and not local.fingerprint:
            identity = await self.identity(local)
            local.fingerprint = local.fingerprint or identity.revision(local.model).fingerprint
            async with self._scanning:  # A scan under way may have read the copy without it.
                self._announce([(e.copy if e is local else copy, e) for copy, e in self._copies])
        assert local.fingerprint
        return local.fingerprint

    async def identity(self, folder: ModelFolder) -> FolderIdentity:
        return await self.on_disk(folder.identify, self.store.file_id)

    async def adopt(self, folder: ModelFolder, identity: FolderIdentity) -> None:
        """Give `folder` the fingerprint of another that it is known to equal in every byte."""
        weights = filter(files.is_weights, folder.names)
        ids = {folder.version_of(name): identity.file_ids[name] for name in weights}
        await self.on_disk(self.store.save_file_ids, ids)
        folder.fingerprint = identity.revision(folder.model).fingerprint
        await self.rescan()

    def copies_of(self, model: str) -> list[LocalModel]:
        """This node's copies of `model`, as of the last scan."""
        return [local for copy, local in self._copies if copy.model == model]

    def own_folder(self, model: str) -> ModelFolder | None:
        """The usable folder of `model` in a --model-dir, if there is one."""
        return next((f for f in self._usable_folders(model) if f.place == "model-dir"), None)

    async def folder_of(self, revision: ModelRevision) -> ModelFolder | None:
        """The usable folder whose stamp or fingerprint is that of `revision`, if there is one."""
        for folder in self._usable_folders(revision.model):
            if folder.stamp == revision.fingerprint:
                return folder
            if not revision.commit and await self.fingerprint(folder) == revision.fingerprint:
                return folder
        return None

    def _usable_folders(self, model: str) -> list[ModelFolder]:
        folders = (local for _, local in self._copies if isinstance(local, ModelFolder))
        return [folder for folder in folders if folder.model == model and not folder.error_message]

    async def _summary(self, model: str) -> ModelSummary:
        local = await self.best(model)
        return await self.on_disk(summarize, local.path, local.names)

    async def _fingerprint(self, model: str) -> str:
        return await self.fingerprint(await self.best(model))

    async def _remove(self, model: str) -> int:
        freed = await self.on_disk(self.store.remove, lambda entry: entry.model == model)
        await self.rescan()
        return freed

    async def _manifest(self, revision: ModelRevision) -> ModelManifest:
        if not (local := await self.find(revision)):
            raise self.missing_files(revision.model)
        return ModelManifest(revision, local.modified, tuple(await self.on_disk(local.files)))

    async def _read(self, request: ReadPieces) -> list[Chunk]:
        revision, pieces = request.revision, request.pieces
        entries = (each for _, each in self._copies if isinstance(each, StoreEntry))
        matching = (entry for entry in entries if entry.revision == revision)
        if not (local := await self.folder_of(revision) or next(matching, None)):
            raise self.missing_files(revision.model)
        _check_read(local, pieces, RUN_BYTES)
        return await self.on_disk(local.read, pieces)

    async def _identify(self, revision: ModelRevision) -> FolderIdentity:
        if not (folder := await self.folder_of(revision)):
            raise self.missing_files(revision.model)
        await self.fingerprint(folder)  # Announced, so that all know the stamp and hash for one.
        return await self.identity(folder)

    async def _checksums(self, request: ReadPieces) -> list[str]:
        if not (folder := await self.folder_of(request.revision)):
            raise self.missing_files(request.revision.model)
        _check_read(folder, request.pieces, MAX_CHECKSUMMED_BYTES)
        return await self.on_disk(folder.checksums, request.pieces)

    def missing_files(self, model: str) -> Failure:
        message = f"{self._view.own.name!r} does not have these files of {model[:200]!r}."
        return Failure(FailureKind.WEIGHTS_UNAVAILABLE, message, "model")


def _note_replacements(
    folders: list[ModelFolder], previous: list[ModelFolder], loaded: list[ModelRevision]
) -> None:
    """Record in each folder that is new or has changed which revisions it replaces."""
    by_place = {(folder.model, folder.place): folder for folder in previous}
    for folder in folders:
        before = by_place.get((folder.model, folder.place))
        if before and before.stamp == folder.stamp:
            folder.replaces = before.replaces
            continue
        in_use = {revision.fingerprint for revision in loaded if revision.model == folder.model}
        if before:  # A pipeline of these files may be about to be announced.
            in_use |= {before.stamp, before.fingerprint or before.stamp}
        folder.replaces = tuple(sorted(in_use))


def _check_read(local: LocalModel, pieces: tuple[Piece, ...], limit: int) -> None:
    """Refuse a peer's read unless it is of the model's weight files, and within `limit` bytes."""
    names = {piece.file for piece in pieces}
    known = names.issubset(local.names) and all(map(files.is_weights, names))
    in_range = all(0 <= piece.start < piece.stop < 2**62 for piece in pieces)
    if not (known and in_range) or size_of(pieces) > limit:
        raise Failure(FailureKind.FORBIDDEN, "A peer may read only parts of a model's weights.")
