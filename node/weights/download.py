"""Outlines and pieces from the Hub. Calls block."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from inference.failure import Failure, Kind
from networking import hub
from node.weights import files, pieces
from node.weights.outline import Edition, File, Outline
from node.weights.pieces import Chunk, Piece

THREADS = 8


def download_outline(repo: str, commit: str | None) -> Outline | None:
    """Of the main branch, unless given a commit. None if there is no such repo."""
    with _explained(repo):
        try:
            commit, names = hub.list_files(repo, commit)
        except hub.NoSuchRepo:
            return None
        edition = Edition.on_hub(repo, commit)

        def small(name: str) -> File:
            data, size = _read(edition, name, range(files.MAX_SMALL_BYTES), ranged=False)
            return File(name, size, data)

        def weights(name: str) -> File:
            first, size = _read(edition, name, range(pieces.LENGTH_BYTES))
            length = pieces.header_length(name, first, size)
            return File(name, size, first + _read(edition, name, range(len(first), length))[0])

        with ThreadPoolExecutor(THREADS) as pool:
            found = list(pool.map(small, files.small_files(names)))
            index = next((file.head for file in found if file.name == files.INDEX), None)
            found += pool.map(weights, files.weight_files(repo, names, index))
        return Outline(edition, time.time(), tuple(found))


def download_pieces(edition: Edition, wanted: Sequence[Piece]) -> list[Chunk]:
    chunks = []
    with _explained(edition.model):
        for run in pieces.runs(wanted):
            first = run[0].start
            data, _ = _read(edition, run[0].file, range(first, run[-1].stop))
            for piece in run:
                part = data[piece.start - first : piece.stop - first]
                chunks.append(Chunk(piece, part, pieces.checksum(part)))
    return chunks


def _read(edition: Edition, name: str, span: range, *, ranged: bool = True) -> tuple[bytes, int]:
    assert edition.commit
    for _ in range(hub.RETRIES):
        with suppress(hub.BrokeOff):
            return hub.read(edition.model, edition.commit, name, span, ranged=ranged)
    return hub.read(edition.model, edition.commit, name, span, ranged=ranged)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except hub.HubRefused as error:
        raise files.unusable(f"Hugging Face refuses {repo!r}: {error}.") from error
    except (hub.HubUnavailable, hub.NoSuchRepo) as error:
        message = (
            f"Some files of {repo!r} cannot be had: no node that is up has them, "
            f"and downloading from Hugging Face failed: {str(error)[:300]}"
        )
        raise Failure(Kind.UNAVAILABLE, message, "model", "weights_unavailable") from error
