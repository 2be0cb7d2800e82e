"""Manifests and pieces from the Hugging Face Hub, and the backoff when it fails. Calls block."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from inference.core.failures import Failure, FailureKind
from networking.transport import hub
from networking.transport.hub import RepoListing
from node.cluster.inventory import ModelRevision
from node.models.storage import files, pieces
from node.models.storage.manifest import ManifestFile, ModelManifest, read_head_files
from node.models.storage.pieces import Chunk, Piece

T = TypeVar("T")

THREADS = 8
OUTAGE_SECONDS = 30 * 60.0  # A download that is under way ends after this long without a byte.
FIRST_CONTACT_SECONDS = 60.0  # The limit before the first byte: the node may be offline.
MAX_BACKOFF_SECONDS = 30.0


@dataclass(frozen=True)
class Pause:
    """A wait before the Hub is asked again."""

    seconds: float
    reason: str


def pause_after(error: hub.Interrupted, failing_for: float, timeout: float) -> Pause | None:
    """The backoff after `error`, or None to give up because it would end after `timeout` seconds.

    Unless the Hub names a wait, each is as long as all before it (`failing_for`), up to a cap. A
    rate limit is always given OUTAGE_SECONDS.
    """
    seconds = max(1.0, error.retry_after or min(failing_for, MAX_BACKOFF_SECONDS))
    limited = isinstance(error, hub.RateLimited)
    if failing_for + seconds > (OUTAGE_SECONDS if limited else timeout):
        return None
    reason = "is limiting requests" if limited else "is not answering"
    return Pause(seconds, f"Hugging Face {reason}")


Wait = Callable[[Pause], object]  # Sleeps through a pause, on any thread. It may raise instead.


def download_manifest(
    repo: str, commit: str | None, wait: Wait = lambda pause: time.sleep(pause.seconds)
) -> ModelManifest | None:
    """The manifest of `commit`, or else of the main branch. None if there is no such repo."""
    listing = list_commit(repo, commit, wait)
    return read_manifest(listing, {}, wait) if listing else None


def list_commit(
    repo: str, commit: str | None, wait: Wait, *, with_metadata: bool = False
) -> RepoListing | None:
    """The files of `commit`, or else of the main branch. None if the Hub has no such thing."""
    with hub_errors_as_failures(repo):
        try:
            # No retries yet: on a node without internet, a mistyped id must be refused at once.
            request = partial(hub.list_files, repo, commit, with_metadata=with_metadata)
            return _with_retries(request, wait, timeout=0)
        except hub.NoSuchRepo:
            return None


def read_manifest(
    listing: RepoListing, known: Mapping[str, ManifestFile], wait: Wait
) -> ModelManifest:
    """Download the small files and headers of `listing`, except those that are `known`."""
    repo, commit, names = listing.repo, listing.commit, list(listing.files)

    def read(name: str, span: range, *, ranged: bool = True) -> tuple[bytes, int]:
        return _with_retries(lambda: hub.read(repo, commit, name, span, ranged=ranged), wait)

    def read_file(name: str) -> ManifestFile:
        if name in known:
            return known[name]
        if not files.is_weights(name):
            data, size = read(name, range(files.MAX_SMALL_BYTES), ranged=False)
            return ManifestFile(name, size, data)
        first, size = read(name, range(pieces.LENGTH_BYTES))
        length = pieces.header_length(name, first, size)
        return ManifestFile(name, size, first + read(name, range(len(first), length))[0])

    with hub_errors_as_failures(repo), ThreadPoolExecutor(THREADS) as pool:
        found = list(pool.map(read_file, files.small_files(names)))
        index = next((file.head for file in found if file.name == files.INDEX), None)
        found += pool.map(read_file, weights := files.weight_files(repo, names, index))
        found += read_head_files(names, weights, read_file)
    return ModelManifest(ModelRevision.on_hub(repo, commit), time.time(), tuple(found))


def _with_retries(request: Callable[[], T], wait: Wait, timeout: float = OUTAGE_SECONDS) -> T:
    began = time.monotonic()
    while True:
        try:
            return request()
        except hub.Interrupted as error:
            if not (pause := pause_after(error, time.monotonic() - began, timeout)):
                raise
            wait(pause)


def download_pieces(revision: ModelRevision, run: Sequence[Piece]) -> Generator[Chunk]:
    """Yield adjacent pieces as they arrive, from one request. Raises the errors of `hub`."""
    assert revision.commit
    span, buffer = range(run[0].start, run[-1].stop), bytearray()
    with closing(hub.stream(revision.model, revision.commit, run[0].file, span)) as parts:
        for piece in run:
            while len(buffer) < piece.size:
                buffer += next(parts)
            data = bytes(memoryview(buffer)[: piece.size])
            del buffer[: piece.size]
            yield Chunk(piece, data, pieces.checksum(data))
        next(parts, None)  # Reading to the end lets the connection be used again.


@contextmanager
def hub_errors_as_failures(repo: str) -> Iterator[None]:
    """Turn the errors of the Hub's client into Failures that name `repo`."""
    try:
        yield
    except hub.HubRefused as error:
        raise files.unusable(f"Hugging Face refuses {repo!r}: {error}.") from error
    except (hub.HubUnavailable, hub.NoSuchRepo) as error:
        message = (
            f"Some files of {repo!r} cannot be had: no node that is up has them, "
            f"and downloading from Hugging Face failed: {str(error)[:300]}"
        )
        raise Failure(FailureKind.WEIGHTS_UNAVAILABLE, message, "model") from error
