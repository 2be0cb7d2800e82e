"""One revision of a model in the store. Calls block.

Its safetensors files are sparse: real headers, and holes where no piece has been written. A piece
counts once the journal has a line for it, which is appended after its bytes are on disk. Several
processes may fill one entry, since they write the same bytes and only append lines.
"""

import json
import os
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from node.cluster.inventory import Completeness, ModelCopy, ModelRevision
from node.models.storage import files
from node.models.storage.manifest import ManifestFile, ModelManifest, read_file, tensors_of
from node.models.storage.pieces import Chunk, Piece, checksum, pieces_in, size_of

_RECORD = re.compile(r"^([0-9a-f]{64}) (\d+) (\d+) (.+);$", re.MULTILINE)


class PieceJournal:
    """An append-only file with a line for each written piece. Other processes may append too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._checksums: dict[Piece, str] = {}
        self._size = 0
        self._last_line_at, self._last_line = 0, b""

    def append(self, chunks: Iterable[Chunk]) -> None:
        with self.path.open("ab") as file:
            file.write(_journal_lines({chunk.piece: chunk.checksum for chunk in chunks}))

    def checksums(self) -> dict[Piece, str]:
        """Each recorded piece's checksum. Not a copy: later calls, on any thread, add to it."""
        with self._lock:
            self._read_new_lines()
            return self._checksums

    def size(self) -> int:
        """The bytes of all recorded pieces."""
        with self._lock:
            self._read_new_lines()
            return self._size

    def _read_new_lines(self) -> None:
        """Parse from the start of the last line seen, which may have been half written then."""
        with self.path.open("rb") as file:
            file.seek(self._last_line_at)
            if not (data := file.read()).startswith(self._last_line):  # The file was replaced.
                self._checksums, self._size, self._last_line_at = {}, 0, 0
                file.seek(0)
                data = file.read()
        for digest, start, stop, name in _RECORD.findall(data.decode("utf-8", "replace")):
            piece = Piece(name, int(start), int(stop))
            self._size += 0 if piece in self._checksums else piece.size
            self._checksums[piece] = digest
        last = max(0, data.rfind(b"\n"))
        self._last_line_at, self._last_line = self._last_line_at + last, data[last:]


class Damaged(Exception):
    """An entry's manifest or small files are not as they were written."""


class StoreEntry:
    """The directory of one revision: manifest.json, the model's files, and the piece journal.

    It has the same reading methods as `ModelFolder`. `path` is the folder to give a loader. The
    files `pulled`, `staged` and `updated` are optional, and back the properties named after them.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.path = root, root / "files"
        self._journal = PieceJournal(root / "journal")
        try:
            manifest = json.loads((root / "manifest.json").read_bytes())
            self.revision = ModelRevision(str(manifest["model"]), str(manifest["fingerprint"]))
            self.modified, self._size = float(manifest["modified"]), int(manifest["size"])
            self._signatures = dict(manifest["files"])
            self._manifest_size = sum(length for _, length, _ in self._signatures.values())
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(root) from error
        self.model, self.names = self.revision.model, list(self._signatures)
        self.stamp = self.fingerprint = self.revision.fingerprint

    @staticmethod
    def create(
        root: Path, manifest: ModelManifest, donors: Mapping[str, "Donor"], *, is_staged: bool
    ) -> None:
        """Write an entry. A weight file starts as a hard link to its donor, or else empty."""
        names = [file.name for file in manifest.files]
        if set(names) != {*files.small_files(names), *filter(files.is_weights, names)}:
            raise files.unusable("It lists a file that is no part of a model.")
        root.mkdir()
        shared: dict[Piece, str] = {}
        size = size_of(pieces_in(tensors_of(manifest.files)))
        for file in manifest.files:
            path = root / "files" / file.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.name in donors:
                donor, name = donors[file.name]
                path.hardlink_to(donor.path / name)
                for piece, digest in donor.checksums_of(name).items():
                    shared[Piece(file.name, piece.start, piece.stop)] = digest
            else:
                _write_file(path, file.head, file.size)
        stored = vars(manifest.revision) | {
            "modified": manifest.modified,
            "size": size,
            "files": {file.name: _signature(file) for file in manifest.files},
        }
        _write_file(root / "manifest.json", json.dumps(stored).encode())
        _write_file(root / "journal", _journal_lines(shared))
        if is_staged:
            _write_file(root / "staged", b"")

    @property
    def copy(self) -> ModelCopy:
        """This entry as the node's inventory announces it."""
        written = self._journal.size()
        share: Completeness = "whole" if written >= self._size else "part" if written else "none"
        return ModelCopy(
            self.model,
            "store",
            share,
            self.stamp,
            self.fingerprint,
            self.modified,
            size=self._manifest_size + self._size,
            disk=self._manifest_size + written,
            is_staged=self.is_staged,
            updated_at=self.updated_at,
        )

    @property
    def listed(self) -> bool:
        """Whether model lists show it: it has some weights, and can get the others."""
        return self.copy.share != "none" and self.copy.may_be_completed

    @property
    def pulled(self) -> bool:
        """Whether it was pulled explicitly, which protects it from pruning."""
        return (self.root / "pulled").exists()

    def mark_pulled(self) -> None:
        (self.root / "pulled").touch()

    @property
    def is_staged(self) -> bool:
        """Whether an update made it, and has yet to move the cluster to it."""
        return (self.root / "staged").exists() and not self.updated_at

    @property
    def updated_at(self) -> float:
        """When an update moved the cluster to this revision, in Unix time. 0 if none did."""
        with suppress(OSError, ValueError):
            return float((self.root / "updated").read_bytes())
        return 0.0

    def mark_updated(self, when: float) -> None:
        draft = self.root / f"updated.{os.getpid()}.{threading.get_ident()}"
        _write_file(draft, repr(when).encode())
        draft.replace(self.root / "updated")

    def files(self) -> list[ManifestFile]:
        """The small files and headers. Raises Damaged if any is not as it was written."""
        found = []
        for name, (size, length, expected) in self._signatures.items():
            try:
                with (self.path / name).open("rb") as file:
                    found.append(
                        ManifestFile(name, os.fstat(file.fileno()).st_size, file.read(length))
                    )
            except FileNotFoundError as error:
                raise Damaged(self.root) from error
            if _signature(found[-1]) != [size, length, expected]:
                raise Damaged(self.root)
        return found

    def tensors(self) -> dict[tuple[str, str], list[Piece]]:
        """The pieces of each tensor, by file and tensor name, whether written or not."""
        return tensors_of(read_file(self.path, n) for n in filter(files.is_weights, self.names))

    def recorded_checksums(self) -> dict[Piece, str]:
        """The checksum of each piece that has been written."""
        return self._journal.checksums()

    def checksums_of(self, name: str) -> dict[Piece, str]:
        """Like `recorded_checksums`, for one file."""
        return {
            p: digest for p, digest in dict(self._journal.checksums()).items() if p.file == name
        }

    def read(self, pieces: Sequence[Piece]) -> list[Chunk]:
        """The chunks of those `pieces` that are written and still match their checksums."""
        recorded_checksums, chunks = self.recorded_checksums(), []
        for piece in filter(recorded_checksums.__contains__, pieces):
            with (self.path / piece.file).open("rb") as file:
                data = os.pread(file.fileno(), piece.size, piece.start)
            chunks.append(Chunk(piece, data, recorded_checksums[piece]))
        return [chunk for chunk in chunks if chunk.intact]

    def write(self, chunks: Sequence[Chunk]) -> None:
        """Write `chunks`, and record them in the journal once they are safely on disk."""
        for name in {chunk.piece.file for chunk in chunks}:
            with (self.path / name).open("r+b") as file:
                for chunk in chunks:
                    if chunk.piece.file == name:
                        file.seek(chunk.piece.start)
                        file.write(chunk.data)
                file.flush()
                os.fsync(file.fileno())
        self._journal.append(chunks)


Donor = tuple[StoreEntry, str]  # An entry, and the name of one of its weight files.


def _journal_lines(checksums: Mapping[Piece, str]) -> bytes:
    # Each line begins with its newline, so that it survives a torn one before it.
    lines = (f"\n{digest} {p.start} {p.stop} {p.file};" for p, digest in checksums.items())
    return "".join(lines).encode()


def _signature(file: ManifestFile) -> list[object]:
    """What manifest.json records of a file: its size, and the length and checksum of its head."""
    return [file.size, len(file.head), checksum(file.head)]


def _write_file(path: Path, head: bytes, size: int = 0) -> None:
    """Write `head`, followed by a hole up to `size` bytes."""
    with path.open("wb") as file:
        file.write(head)
        file.truncate(max(size, len(head)))
        os.fsync(file.fileno())
