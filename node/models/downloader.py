"""Fetches the model files that this node lacks: from peers that have them, else from the Hub."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn, TypeVar

from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind
from networking.transport.hub import Interrupted, is_repo_id
from node.base.config import format_size
from node.base.tasks import SingleFlight
from node.cluster.inventory import ModelRevision
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.folder_comparison import FolderComparer
from node.models.local_store import MANIFEST, READ, LocalModel, LocalModelStore, ReadPieces
from node.models.storage import hub
from node.models.storage.entry import StoreEntry
from node.models.storage.hub import (
    Pause,
    Wait,
    download_manifest,
    download_pieces,
    hub_errors_as_failures,
    pause_after,
)
from node.models.storage.manifest import ModelManifest
from node.models.storage.pieces import RUN_BYTES, Chunk, Piece, runs, size_of
from node.models.transfers import MANIFEST_RANGE, RangeLocks, TransferMeter, Transfers

log = logging.getLogger(__name__)

T = TypeVar("T")

FETCH_WORKERS = 4  # Requests in flight for one model.
MAX_REQUEST_BYTES = 2**30  # Of one request to the Hub, whose rate limits count requests.
MANIFEST_THREADS = 8
PROGRESS_SECONDS = 0.25  # Between progress updates to the cluster.


@dataclass
class Fetch:
    """The state that the workers of one transfer share."""

    entry: StoreEntry
    meter: TransferMeter
    missing: set[Piece]
    from_hub: bool  # Whether the Hub may be asked for what no peer has.
    is_optional: bool = False  # If so, a Hub that has never answered is not asked twice.
    failed: dict[str, Failure] = field(default_factory=dict)  # Peers not to ask again, by id.
    hub_answered: bool = False
    failing_since: float | None = None  # When the Hub first failed since its last byte.

    def still_missing(self, pieces: Sequence[Piece]) -> list[Piece]:
        return [piece for piece in pieces if piece in self.missing]

    def mark_arrived(self, pieces: Collection[Piece]) -> None:
        self.meter.missing -= size_of(self.missing.intersection(pieces))
        self.missing.difference_update(pieces)

    def back_off(self, error: Interrupted) -> None:
        """Pause every worker, or raise `error` if the Hub has failed for too long."""
        now = time.monotonic()
        self.failing_since = self.failing_since or now
        if self.is_optional and not self.hub_answered:
            raise error
        timeout = hub.OUTAGE_SECONDS if self.hub_answered else hub.FIRST_CONTACT_SECONDS
        if not (pause := pause_after(error, now - self.failing_since, timeout)):
            raise error
        self.meter.pause(pause)


class WeightDownloader:
    """Fills this node's store with manifests, and with the pieces of weights that it needs."""

    def __init__(
        self,
        view: ClusterView,
        rpc: Rpc,
        local_store: LocalModelStore,
        comparer: FolderComparer,
        transfers: Transfers,
    ) -> None:
        self._view, self._rpc, self._local_store, self._comparer = view, rpc, local_store, comparer
        self._on_disk, self._store = local_store.on_disk, local_store.store
        self._range_locks, self._transfers = RangeLocks(view, rpc), transfers
        self._fetching_manifest = SingleFlight[StoreEntry | None]()
        # Apart from the disk threads, since a manifest download sleeps through Hub outages.
        self._manifest_threads = ThreadPoolExecutor(MANIFEST_THREADS, "manifest")

    async def manifest(self, revision: ModelRevision, *, may_download: bool) -> LocalModel:
        """A copy on this node with the small files and headers of `revision`.

        It may be a lookalike folder whose weights differ, so pass it to `source` before loading.
        """
        local = await self._local_store.find(revision) or await self._comparer.find(revision)
        return local or await self._new_entry(revision, may_download)

    async def source(
        self,
        revision: ModelRevision,
        local: LocalModel,
        wanted: Collection[Piece],
        *,
        may_download: bool,
    ) -> LocalModel:
        """The copy to load `wanted` from: `local`, unless it is a folder that differs there."""
        if isinstance(local, StoreEntry) or await self._comparer.matches(local, revision, wanted):
            return local
        return await self._local_store.find(revision) or await self._new_entry(
            revision, may_download
        )

    async def discover(self, repo: str, is_known: Callable[[], object]) -> None:
        """Download the manifest of the repo's main branch, unless another node gets it first."""

        async def once() -> StoreEntry | None:
            async with self._range_locks.hold(repo, MANIFEST_RANGE, cluster_wide=True):
                return None if is_known() else await self._manifest_from_hub(repo, None)

        await self._fetching_manifest.run(repo, once)

    async def _new_entry(self, revision: ModelRevision, may_download: bool) -> StoreEntry:
        """Add `revision` to the store, with a manifest from a peer or else from the Hub."""
        failed: dict[str, Failure] = {}
        for node in self._peers_with(revision):
            try:
                manifest = await self._rpc.call(node, MANIFEST, revision)
            except Failure as failure:
                failed[node] = failure
            else:
                return await self._add(replace(manifest, revision=revision))
        if may_download and revision.commit and is_repo_id(revision.model):
            entry = await self._fetching_manifest.run(
                revision, lambda: self._manifest_from_hub(revision.model, revision.commit)
            )
            if entry:
                return entry
        raise _unavailable(revision, "The files", failed, may_download)

    async def _manifest_from_hub(self, repo: str, commit: str | None) -> StoreEntry | None:
        """Download a manifest into the store. None if there is no such repo."""
        if not (manifest := await self.ask_hub(repo, partial(download_manifest, repo, commit))):
            return None
        entry = await self._add(manifest)
        await self._view.membership.refresh()  # So that peers ask this node, not the Hub.
        return entry

    async def ask_hub(self, repo: str, request: Callable[[Wait], T]) -> T:
        """Run the blocking `request` as a download of `repo`, whose pauses show and can end."""
        meter, finished, loop = TransferMeter(repo), threading.Event(), asyncio.get_running_loop()

        def wait(pause: Pause) -> None:
            meter.pause(pause)
            if finished.wait(pause.seconds):
                raise asyncio.CancelledError

        job = loop.run_in_executor(self._manifest_threads, request, wait)
        try:
            with self._transfers.track(meter):
                work = race(job, self._publish_progress())
                return await self._transfers.cancellable(repo, work)
        finally:
            finished.set()

    async def fill(
        self,
        entry: StoreEntry,
        wanted: Collection[Piece],
        *,
        may_download: bool,
        is_optional: bool = False,
    ) -> int:
        """Fetch until all of `wanted` is on disk and intact, and return the bytes fetched.

        Then delete the model's other revisions, unless one of them is loaded. The failure of a
        fetch that `is_optional` comes quickly, and is not announced as the model's.
        """
        intact = await together(
            *(self._on_disk(_intact_pieces, entry, run) for run in _runs_by_worker(wanted))
        )
        missing = set(wanted).difference(*intact)
        if size := size_of(missing):
            meter = TransferMeter(entry.model, size_of(wanted), size)
            from_hub = may_download and bool(entry.revision.commit)
            fetch = Fetch(entry, meter, missing, from_hub, is_optional)
            attempt = self._transfers.cancellable if is_optional else self._transfers.attempt
            try:
                await attempt(entry.model, self._run_fetch(fetch))
            finally:
                await self._local_store.rescan()  # To announce what arrived, even if not all did.
        placed = self._view.placements(entry.model)
        if all(placement.spec.fingerprint == entry.fingerprint for placement in placed):
            await self._on_disk(self._store.prune, entry)
        await self._local_store.rescan()
        return size

    async def _run_fetch(self, fetch: Fetch) -> None:
        entry, size = fetch.entry, fetch.meter.missing
        other_fetches_missing = sum(
            m.missing for m in self._transfers.meters if m.model != entry.model
        )
        await self._on_disk(self._store.check_free_space, entry.model, size + other_fetches_missing)
        log.info("Fetching %s of %r", format_size(size), entry.model)
        queue = iter(
            runs(fetch.missing, min(max(RUN_BYTES, size // FETCH_WORKERS), MAX_REQUEST_BYTES))
        )
        with self._transfers.track(fetch.meter), hub_errors_as_failures(entry.model):
            if fetch.from_hub:  # So that peers which want the same pieces know to ask here.
                await self._view.membership.refresh()
            workers = together(*(self._fetch_worker(fetch, queue) for _ in range(FETCH_WORKERS)))
            await race(workers, self._publish_progress(entry))

    async def _publish_progress(self, entry: StoreEntry | None = None) -> NoReturn:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            self._transfers.publish()
            if entry:  # Raises once a node with the same home removes it, even during a pause.
                await self._on_disk(entry.recorded_checksums)

    async def _add(self, manifest: ModelManifest) -> StoreEntry:
        entry = await self._on_disk(self._store.add, manifest)
        await self._local_store.rescan()
        return entry

    async def _fetch_worker(self, fetch: Fetch, queue: Iterator[list[Piece]]) -> None:
        revision = fetch.entry.revision
        for run in queue:
            span = Piece(run[0].file, run[0].start, run[-1].stop)
            while fetch.still_missing(run):
                # Pause outside the lock, since another node may still reach the Hub.
                await asyncio.sleep(fetch.meter.pause_left)
                async with self._range_locks.hold(
                    revision.model, span, cluster_wide=fetch.from_hub
                ):
                    await self._fetch_run(fetch, run)

    async def _fetch_run(self, fetch: Fetch, run: list[Piece]) -> None:
        """Try once to get `run`: from this disk, then from peers, then from the Hub."""
        for part in runs(fetch.still_missing(run)):
            # The lock's last holder may have written these pieces here, or can serve them now.
            fetch.mark_arrived(await self._on_disk(_intact_pieces, fetch.entry, [part]))
            await self._fetch_from_peers(fetch, part)
        if fetch.still_missing(run) and not fetch.from_hub:
            raise _unavailable(fetch.entry.revision, "Some weights", fetch.failed, False)
        try:
            for part in runs(fetch.still_missing(run), MAX_REQUEST_BYTES):
                if not fetch.meter.pause_left:
                    await self._fetch_from_hub(fetch, part)
        except Interrupted as error:
            fetch.back_off(error)

    async def _fetch_from_peers(self, fetch: Fetch, run: list[Piece]) -> None:
        entry, revision = fetch.entry, fetch.entry.revision
        for node in self._peers_with(revision, weights=True):
            if node not in fetch.failed and (missing := fetch.still_missing(run)):
                try:
                    chunks = await self._rpc.call(node, READ, ReadPieces(revision, tuple(missing)))
                except Failure as failure:
                    fetch.failed[node] = failure
                else:
                    fetch.mark_arrived(await self._on_disk(_write_verified, entry, missing, chunks))

    async def _fetch_from_hub(self, fetch: Fetch, run: list[Piece]) -> None:
        """Download `run` in one request, writing the response as it arrives."""
        chunks, interrupted = download_pieces(fetch.entry.revision, run), None
        try:
            while not interrupted:
                written, interrupted = await self._on_disk(_write_batch, fetch.entry, chunks)
                if not written:
                    break
                fetch.mark_arrived(written)
                fetch.hub_answered, fetch.failing_since = True, None
        finally:
            with suppress(ValueError):  # A thread still runs the generator, and will drop it.
                chunks.close()
        if interrupted:
            raise interrupted

    def _peers_with(self, revision: ModelRevision, *, weights: bool = False) -> list[str]:
        """The peers to ask for `revision`, nearest first.

        Peers whose folder has no fingerprint yet come last, since it may be another revision. With
        `weights`, peers that have announced some weights come before those that have not.
        """
        own, ranks = self._view.own, {}
        for node in self._view.nodes.values():
            for copy in node.inventory.copies:
                if node.id == own.id or copy.model != revision.model:
                    continue
                certain = revision.fingerprint in (copy.fingerprint, copy.stamp)
                possible = not copy.fingerprint and not revision.commit and copy.share == "whole"
                if certain or possible:
                    # An empty copy is still worth asking: its inventory may be out of date.
                    empty = weights and copy.share == "none"
                    ranks[node.id] = not certain, empty, own.rtt_ms.get(node.id, 0.0)
        return sorted(ranks, key=ranks.__getitem__)


def _runs_by_worker(pieces: Collection[Piece]) -> list[list[list[Piece]]]:
    all_runs = runs(pieces)
    return [all_runs[worker::FETCH_WORKERS] for worker in range(FETCH_WORKERS)]


def _intact_pieces(entry: StoreEntry, some_runs: Sequence[Sequence[Piece]]) -> set[Piece]:
    """The pieces of `some_runs` that `entry` has, and that match their checksums."""
    return {chunk.piece for run in some_runs for chunk in entry.read(run)}


def _write_verified(
    entry: StoreEntry, missing: Sequence[Piece], chunks: Sequence[Chunk]
) -> list[Piece]:
    """Write the chunks that were asked for and arrived intact, and return their pieces."""
    requested = set(missing)
    good = [chunk for chunk in chunks if chunk.piece in requested and chunk.intact]
    entry.write(good)
    return [chunk.piece for chunk in good]


def _write_batch(
    entry: StoreEntry, chunks: Iterator[Chunk]
) -> tuple[list[Piece], Interrupted | None]:
    """Write about RUN_BYTES of `chunks`. Return their pieces, and any error that cut them short."""
    batch, size, interrupted = [], 0, None
    try:
        while size < RUN_BYTES and (chunk := next(chunks, None)):
            batch.append(chunk)
            size += chunk.piece.size
    except Interrupted as error:
        interrupted = error
    entry.write(batch)
    return [chunk.piece for chunk in batch], interrupted


def _unavailable(
    revision: ModelRevision, what: str, failed: dict[str, Failure], may_download: bool
) -> Failure:
    """The Failure for files that no source gave. A lost peer's comes first, as it is retried."""
    if lost := next((failure for failure in failed.values() if failure.kind.is_loss), None):
        return lost
    if revision.commit and not may_download:
        return downloads_are_off(revision.model)
    reasons = "".join(f"{failure} " for failure in list(failed.values())[:1])
    message = (
        f"{what} of {revision.model!r} cannot be had: no node that is up has them. {reasons}"
        "Start a node that has the model. `node pull` gives a node a whole copy of its own."
    )
    return Failure(FailureKind.WEIGHTS_UNAVAILABLE, message, "model")


def downloads_are_off(model: str) -> Failure:
    message = (
        f"The files of {model!r} cannot be had: no node that is up has them, and downloads on "
        "request are off. Run `node pull` on a node's own machine."
    )
    return Failure(FailureKind.DOWNLOADS_OFF, message, "model")
