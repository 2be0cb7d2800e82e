"""A safetensors file as pieces: the byte ranges that are fetched, checksummed and recorded."""

import hashlib
import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from node.models.storage.files import MAX_SMALL_BYTES, unusable

LENGTH_BYTES = 8  # A file begins with the length of its JSON header.
PIECE_BYTES = 4 * 2**20
RUN_BYTES = 16 * 2**20  # The most that is held in memory, or sent to a peer, at once.
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


@dataclass(frozen=True, order=True)
class Piece:
    """A byte range within one tensor of a weight file, of at most PIECE_BYTES."""

    file: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Chunk:
    """A piece with its bytes, and the SHA-256 that they should have."""

    piece: Piece
    data: bytes
    checksum: str

    @property
    def intact(self) -> bool:
        return len(self.data) == self.piece.size and checksum(self.data) == self.checksum


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def pieces_in(tensors: Mapping[Any, list[Piece]]) -> set[Piece]:
    return {piece for parts in tensors.values() for piece in parts}


def header_length(name: str, first: bytes, size: int) -> int:
    """The offset at which tensor data begins, in a file of `size` bytes that starts with `first`.

    Raises a Failure that says what the file is if it is not safetensors.
    """
    length = LENGTH_BYTES + int.from_bytes(first[:LENGTH_BYTES], "little")
    if first.startswith(b"version "):
        raise unusable(f"{name} is a Git LFS pointer, and the weights are missing: `git lfs pull`.")
    if length > MAX_SMALL_BYTES or (length == LENGTH_BYTES <= size):
        raise unusable(f"{name} is damaged: it is not a safetensors file.")
    _check_size(name, size, length)
    return length


def tensors_in(name: str, header: bytes, size: int) -> dict[str, list[Piece]]:
    """The pieces of each tensor in one file, by tensor name.

    No piece spans two tensors, so every node divides a file alike, whatever its shard.
    """
    try:
        entries = json.loads(header[LENGTH_BYTES:])
        spans = {
            tensor: range(*(len(header) + offset for offset in fields["data_offsets"]))
            for tensor, fields in entries.items()
            if tensor != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise unusable(f"{name} is damaged: its header cannot be read.") from error
    if any(span.start < len(header) for span in spans.values()):
        raise unusable(f"{name} is damaged: a tensor lies inside its header.")
    _check_size(name, size, max((span.stop for span in spans.values()), default=0))
    return {
        tensor: [Piece(name, at, min(at + PIECE_BYTES, span.stop)) for at in span[::PIECE_BYTES]]
        for tensor, span in spans.items()
    }


def loaded_size(header: bytes, float_bytes: int | None, only: Container[str] | None = None) -> int:
    """The bytes of a file's tensors, or `only` some, in memory, with floats of `float_bytes`."""
    total = 0
    for tensor, fields in json.loads(header[LENGTH_BYTES:]).items():
        if tensor != "__metadata__" and (only is None or tensor in only):
            (start, stop), stored = fields["data_offsets"], _FLOAT_BYTES.get(fields.get("dtype"))
            total += (stop - start) // stored * (float_bytes or stored) if stored else stop - start
    return total


def runs(pieces: Iterable[Piece], limit: int = RUN_BYTES) -> list[list[Piece]]:
    """Group `pieces` into runs: adjacent pieces of one file, of up to `limit` bytes in all."""
    found: list[list[Piece]] = []
    for piece in sorted(pieces, key=attrgetter("file", "start")):
        run = found[-1] if found else None
        adjacent = run and (run[-1].file, run[-1].stop) == (piece.file, piece.start)
        if run and adjacent and piece.stop - run[0].start <= limit:
            run.append(piece)
        else:
            found.append([piece])
    return found


def _check_size(name: str, size: int, needed: int) -> None:
    if size < needed:
        remedy = "Copy or download it again."
        raise unusable(f"{name} is truncated: it has {size} of at least {needed} bytes. {remedy}")
