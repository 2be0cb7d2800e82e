"""The directory in the home with all that a node has fetched. Nodes may share it. Calls block.

Everything but a piece appears and disappears by one rename, so a kill leaves nothing half made.
"""

import errno
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from inference.core.failures import Failure, FailureKind
from node.base.config import format_size
from node.cluster.inventory import ModelRevision
from node.models.storage.entry import Damaged, Donor, StoreEntry
from node.models.storage.files import is_weights, unusable
from node.models.storage.manifest import ModelManifest, summarize
from node.models.storage.pieces import checksum

FORMAT = "v1"
SPARE_BYTES = 64 * 2**20  # Disk space that downloads leave free.
ABANDONED_SECONDS = 3600  # The age at which a scratch folder is taken for a killed process's.


class WeightStore:
    """The directory `store/v1` of one home.

    `models/` has a `StoreEntry` for each revision, `hashes/` the saved ids of files in the user's
    folders, `views/` symlinked copies of models without their code, and `scratch/` whatever is
    being created or deleted.
    """

    def __init__(self, home: Path) -> None:
        self._root = home.expanduser() / "store" / FORMAT
        self._models, self._scratch = self._root / "models", self._root / "scratch"
        self._open_entries: dict[tuple[Path, int], StoreEntry] = {}

    @property
    def folder(self) -> Path:
        return self._root

    def entries(self) -> list[StoreEntry]:
        found = {}
        for root in sorted(self._models.glob("*")):
            with suppress(Damaged, OSError):  # A damaged one is replaced when it is next needed.
                key, entry = self._open_entry(root)
                found[key] = entry
        self._open_entries = found
        return list(found.values())

    def find(self, revision: ModelRevision) -> StoreEntry | None:
        """The entry of `revision`, if any. One with damaged small files or headers is deleted."""
        if not (root := self._root_of(revision)).exists():
            return None
        try:
            _, entry = self._open_entry(root)
            entry.files()
        except (Damaged, FileNotFoundError):
            self._delete(root)
            return None
        return entry

    def add(
        self,
        manifest: ModelManifest,
        donors: Mapping[str, Donor] | None = None,
        is_staged: bool = False,
    ) -> StoreEntry:
        """The entry of the manifest's revision, created if need be.

        A new entry shares weight files with `donors`, by default with any revision that has the
        same weights.
        """
        revision, root = manifest.revision, self._root_of(manifest.revision)
        if entry := self.find(revision):
            return entry
        self.check_free_space(revision.model, sum(len(file.head) for file in manifest.files))
        shared = self._with_same_weights(revision) if donors is None else donors
        self._create_atomically(
            root, lambda draft: StoreEntry.create(draft, manifest, shared, is_staged=is_staged)
        )
        return self._open_entry(root)[1]

    def _with_same_weights(self, revision: ModelRevision) -> dict[str, Donor]:
        others = [e for e in self.entries() if e.model == revision.model]
        found = (self.find(e.revision) for e in others if e.revision.has_weights_of(revision))
        donor = max(filter(None, found), key=lambda e: len(e.recorded_checksums()), default=None)
        return {name: (donor, name) for name in filter(is_weights, donor.names)} if donor else {}

    def prune(self, entry: StoreEntry) -> None:
        """Delete the other revisions of the entry's model, except pulled ones and updates."""

        def is_unwanted(other: StoreEntry) -> bool:
            is_kept = other.pulled or other.is_staged or other.updated_at > entry.updated_at
            return other.model == entry.model and other.root != entry.root and not is_kept

        if not entry.is_staged:
            self.remove(is_unwanted)

    def remove(self, unwanted: Callable[[StoreEntry], bool]) -> int:
        """Delete the entries for which `unwanted` is true, and return the bytes freed."""
        return sum(self._delete(entry.root) for entry in self.entries() if unwanted(entry))

    def check_free_space(self, model: str, needed: int) -> None:
        """Raise a Failure unless the disk has `needed` bytes free, and SPARE_BYTES more."""
        self._root.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self._root).free
        if needed + SPARE_BYTES > free:
            sizes = f"{format_size(needed + SPARE_BYTES)}, and {format_size(free)} are free"
            raise disk_full(f"{model!r} needs {sizes}")

    def file_id(self, key: str) -> str | None:
        """The id saved for a file in a user's folder. `key` is from `ModelFolder.version_of`."""
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", saved := (self._root / "hashes" / key).read_text()):
                return saved
        return None

    def save_file_ids(self, ids: Mapping[str, str]) -> None:
        (self._root / "hashes").mkdir(parents=True, exist_ok=True)
        for key, saved in ids.items():
            (self._root / "hashes" / key).write_text(saved)

    def without_code(self, folder: Path, names: Sequence[str], stamp: str) -> Path:
        """A view of `folder` in which no loader can find code to run; `folder` if it has none.

        Some loaders ignore trust_remote_code=False, and an auto_map can name code in another repo.
        """
        if summarize(folder, names).config.get("model_file"):
            raise unusable(
                "It brings code of its own, which runs only with --trust-remote-code, and only on "
                "nodes that have its folder in a --model-dir."
            )
        configs = {n: _without_auto_map(folder / n) for n in names if n.endswith("config.json")}
        if not any(configs.values()) and not any(folder.rglob("*.py")):
            return folder

        def fill(staging: Path) -> None:
            for name in names:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                if text := configs.get(name):
                    (staging / name).write_text(text)
                else:
                    (staging / name).symlink_to(folder.absolute() / name)

        view = self._root / "views" / checksum(repr((folder, names, stamp)).encode())[:32]
        if not view.exists():
            self._create_atomically(view, fill)
        return view

    def remove_leftovers(self) -> None:
        """Delete what killed processes left, and views of models that are gone."""
        for view in self._root.glob("views/*"):
            if not all(link.exists() for link in view.rglob("*")):
                self._delete(view)
        for leftover in self._scratch.glob("*"):
            with suppress(FileNotFoundError):
                if time.time() - leftover.stat().st_mtime > ABANDONED_SECONDS:
                    shutil.rmtree(leftover, ignore_errors=True)

    def _open_entry(self, root: Path) -> tuple[tuple[Path, int], StoreEntry]:
        """The cache key and entry at `root`. Entries stay open, so a journal is parsed once."""
        key = root, (root / "manifest.json").stat().st_mtime_ns
        entry = self._open_entries.get(key) or self._open_entries.setdefault(key, StoreEntry(root))
        entry.recorded_checksums()
        return key, entry

    def _root_of(self, revision: ModelRevision) -> Path:
        """The directory of `revision`: one plain name, whatever id or fingerprint a peer sent."""
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", revision.model)[-80:].strip("-")
        key = checksum(json.dumps([revision.model, revision.fingerprint]).encode())[:32]
        return self._models / f"{readable}@{key}"

    def _create_atomically(self, target: Path, fill: Callable[[Path], None]) -> None:
        """Have `fill` make a directory in scratch, then rename it to `target`."""
        with self._scratch_folder() as staging:
            fill(staging)
            target.parent.mkdir(exist_ok=True)
            try:
                staging.rename(target)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # Another process won.
                    raise

    def _delete(self, root: Path) -> int:
        """Delete a directory, and return the bytes that it took on disk."""
        try:
            size = sum(path.lstat().st_blocks * 512 for path in root.rglob("*"))
            # Straight into scratch: a full disk has no room for one more folder.
            trash = root.rename(self._scratch / f"{root.name}-{time.time_ns()}")
        except FileNotFoundError:  # Another process won.
            return 0
        shutil.rmtree(trash, ignore_errors=True)
        return size

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        self._scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            yield Path(scratch, "draft")


def disk_full(detail: str) -> Failure:
    remedy = "Free some, or remove a model with `node rm`; what was fetched is kept."
    message = f"There is not enough disk space in the node's home: {detail}. {remedy}"
    return Failure(FailureKind.INSUFFICIENT_DISK, message, "model")


def _without_auto_map(path: Path) -> str | None:
    """The JSON of a config with every auto_map removed, or None if it has none."""
    found = False

    def cleaned(fields: dict[str, object]) -> dict[str, object]:
        nonlocal found
        found |= fields.pop("auto_map", None) is not None
        return fields

    with suppress(ValueError, RecursionError):  # The loader will report a malformed config.
        config = json.loads(path.read_bytes(), object_hook=cleaned)
        return json.dumps(config) if found else None
    return None
