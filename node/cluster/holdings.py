"""The model files on this node: it finds them, announces them and lends them to its peers."""

import asyncio
import errno
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar, TypeVarTuple

from inference.failure import Failure, Kind
from node.cluster.codec import Method
from node.cluster.lifetime import SingleFlight
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.config import Config
from node.weights import files
from node.weights.entry import Damaged, Entry
from node.weights.folders import Folder, find_folders
from node.weights.inventory import Copy, preferred
from node.weights.outline import Edition, Outline, Summary, summarize
from node.weights.pieces import RUN_BYTES, Chunk, Piece, size_of
from node.weights.store import Store, disk_full

log = logging.getLogger(__name__)

T = TypeVar("T")
Args = TypeVarTuple("Args")
Holding = Folder | Entry

DISK_THREADS = 16


@dataclass(frozen=True)
class Read:
    edition: Edition
    pieces: tuple[Piece, ...]


# Where the request is a string, it is a model's id.
SUMMARY = Method[str, Summary]("summary", str, Summary)
FINGERPRINT = Method[str, str]("fingerprint", str, str)
REMOVE = Method[str, int]("remove", str, int)
OUTLINE = Method[Edition, Outline]("outline", Edition, Outline)
READ = Method[Read, list[Chunk]]("read", Read, list[Chunk])  # Answers with those that it has.


class Holdings:
    def __init__(self, config: Config, view: ClusterView, rpc: Rpc) -> None:
        self._model_dirs, self._view = config.model_dirs, view
        self.store = Store(config.home)
        self._folders: list[Folder] = []
        self._held: list[tuple[Copy, Holding]] = []
        self._scanning = asyncio.Lock()
        self._hashing = SingleFlight[str]()
        # Not the loop's own threads, which requests need while a disk or the Hub is slow.
        self._threads = ThreadPoolExecutor(DISK_THREADS, "disk")
        rpc.serve(SUMMARY, self._summary)
        rpc.serve(FINGERPRINT, self._fingerprint)
        rpc.serve(REMOVE, self._remove)
        rpc.serve(OUTLINE, self._outline)
        rpc.serve(READ, self._read)

    async def on_disk(self, job: Callable[[*Args], T], *args: *Args) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job, *args)
        except (OSError, Damaged) as error:
            name = self._view.own.name
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise disk_full(f"the disk of {name!r} is full") from error
            gone = isinstance(error, FileNotFoundError)
            what = "were removed while in use" if gone else "cannot be read or written"
            message = f"A model's files on {name!r} {what}: {error!r}"
            raise Failure(Kind.UNAVAILABLE, message, "model", "disk_error") from error

    async def rescan(self) -> None:
        def scan() -> tuple[list[tuple[Copy, Holding]], set[str]]:
            self._folders = find_folders(self._model_dirs, self._folders)
            held: list[Holding] = [*self._folders, *self.store.entries()]
            return [(h.copy, h) for h in held], {h.model for h in held if h.listed}

        async with self._scanning:
            self._held, listed = await self.on_disk(scan)
        copies, models = tuple(copy for copy, _ in self._held), tuple(sorted(listed))
        self._view.update(inventory=replace(self._view.own.inventory, models=models, copies=copies))

    async def best(self, model: str) -> Holding:
        """This node's preferred copy, or a Failure that says what is wrong with it."""
        await self.rescan()
        held = {copy: holding for copy, holding in self._held if copy.model == model}
        if not (copy := preferred(held)):
            raise self._lacks(model)
        if isinstance(holding := held[copy], Folder):
            holding.check()
        return holding

    async def find(self, edition: Edition) -> Holding | None:
        await self.rescan()
        return await self._folder_of(edition) or await self.on_disk(self.store.find, edition)

    async def fingerprint(self, holding: Holding) -> str:
        return await self._hash(holding) if isinstance(holding, Folder) else holding.fingerprint

    async def hash_folders(self, model: str) -> None:
        for folder in self._sound_folders(model):
            await self._hash(folder)

    def _sound_folders(self, model: str) -> list[Folder]:
        folders = (holding for _, holding in self._held if isinstance(holding, Folder))
        return [folder for folder in folders if folder.model == model and not folder.fault]

    async def _folder_of(self, edition: Edition) -> Folder | None:
        for folder in self._sound_folders(edition.model):
            if folder.revision == edition.fingerprint:
                return folder
            if not edition.commit and await self._hash(folder) == edition.fingerprint:
                return folder
        return None

    async def _hash(self, folder: Folder) -> str:
        async def compute() -> str:
            log.info("Taking the fingerprint of %r, which reads its new files once", folder.model)
            folder.fingerprint = await self.on_disk(folder.hash, self.store.remembered_hash)
            await self.rescan()
            return folder.fingerprint

        return folder.fingerprint or await self._hashing.run(folder.revision, compute)

    async def _summary(self, model: str) -> Summary:
        holding = await self.best(model)
        return await self.on_disk(summarize, holding.path, holding.names)

    async def _fingerprint(self, model: str) -> str:
        return await self.fingerprint(await self.best(model))

    async def _remove(self, model: str) -> int:
        freed = await self.on_disk(self.store.remove, lambda entry: entry.model == model)
        await self.rescan()
        return freed

    async def _outline(self, edition: Edition) -> Outline:
        if not (holding := await self.find(edition)):
            raise self._lacks(edition.model)
        return Outline(edition, holding.modified, tuple(await self.on_disk(holding.files)))

    async def _read(self, ask: Read) -> list[Chunk]:
        edition, pieces = ask.edition, ask.pieces
        entries = (h for _, h in self._held if isinstance(h, Entry) and h.edition == edition)
        if not (holding := await self._folder_of(edition) or next(entries, None)):
            raise self._lacks(edition.model)
        sound = all(
            0 <= p.start < p.stop < 2**62 and p.file in holding.names and files.is_weights(p.file)
            for p in pieces
        )
        if not sound or size_of(pieces) > RUN_BYTES:
            raise Failure(Kind.FORBIDDEN, "A peer may read only parts of a model's weights.")
        return await self.on_disk(holding.read, pieces)

    def _lacks(self, model: str) -> Failure:
        message = f"{self._view.own.name!r} does not have these files of {model[:200]!r}."
        return Failure(Kind.UNAVAILABLE, message, "model", "weights_unavailable")
