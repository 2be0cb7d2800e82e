"""Brings this node the files that it lacks: from peers that have them, else from the Hub."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

from inference.failure import Failure, Kind
from inference.tasks import together
from networking.hub import is_repo_id
from node.cluster.holdings import OUTLINE, READ, Holding, Holdings, Read
from node.cluster.lifetime import SingleFlight
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.config import format_size
from node.weights.download import download_outline, download_pieces
from node.weights.entry import Entry
from node.weights.inventory import Transfer
from node.weights.outline import Edition, Outline
from node.weights.pieces import Chunk, Piece, runs, size_of

log = logging.getLogger(__name__)

LANES = 4  # Requests in flight for one model.


class Fetch:
    """The state of one model's transfer."""

    def __init__(self, entry: Entry, total: int, missing: set[Piece], may_download: bool) -> None:
        self.entry, self.may_download = entry, may_download
        self.total, self.missing, self.queue = total, size_of(missing), iter(runs(missing))
        self.failed: dict[str, Failure] = {}  # By node. These are not asked again.
        self._began = time.monotonic(), self.missing

    def progress(self) -> Transfer:
        began, at_first = self._began
        fetched = at_first - self.missing
        left = round((time.monotonic() - began) * self.missing / fetched, 1) if fetched else None
        return Transfer(self.entry.model, self.total - self.missing, self.total, left)


class Supply:
    def __init__(self, view: ClusterView, rpc: Rpc, holdings: Holdings) -> None:
        self._view, self._rpc, self._holdings = view, rpc, holdings
        self._on_disk, self._store = holdings.on_disk, holdings.store
        self._outlining = SingleFlight[Entry | None]()
        self._turns = WeakValueDictionary[Piece, asyncio.Lock]()
        self._fetches: list[Fetch] = []

    async def outline(self, edition: Edition, *, may_download: bool) -> Holding:
        """A copy of `edition` on this node, with at least its small files and headers."""
        if held := await self._holdings.find(edition):
            return held
        failed: dict[str, Failure] = {}
        for node in self._lenders(edition):
            try:
                outline = await self._rpc.call(node, OUTLINE, edition)
            except Failure as failure:
                failed[node] = failure
            else:
                return await self._add(replace(outline, edition=edition))
        on_hub = edition.commit and is_repo_id(edition.model)
        if (
            on_hub
            and may_download
            and (entry := await self.from_hub(edition.model, edition.commit))
        ):
            return entry
        raise _cannot_be_had(edition, "The files", failed, may_download)

    async def from_hub(self, repo: str, commit: str | None = None) -> Entry | None:
        async def download() -> Entry | None:
            if not (outline := await self._on_disk(download_outline, repo, commit)):
                return None
            entry = await self._add(outline)
            await self._view.membership.refresh()  # So that no other node asks the Hub for it.
            return entry

        return await self._outlining.run((repo, commit), download)

    async def fill(self, entry: Entry, wanted: Collection[Piece], *, may_download: bool) -> int:
        """Return the bytes fetched, once all of `wanted` is on disk and matches its checksums."""
        sound = await together(*(self._on_disk(_sound, entry, run) for run in _lanes(wanted)))
        missing = set(wanted).difference(*sound)
        if missing:
            await self._transfer(Fetch(entry, size_of(wanted), missing, may_download))
        placed = self._view.placements(entry.model)
        if all(placement.spec.fingerprint == entry.fingerprint for placement in placed):
            await self._on_disk(self._store.prune, entry)
        await self._holdings.rescan()
        return size_of(missing)

    async def _transfer(self, fetch: Fetch) -> None:
        entry, size = fetch.entry, fetch.missing
        others = sum(other.missing for other in self._fetches if other.entry.root != entry.root)
        await self._on_disk(self._store.check_room, entry.model, size + others)
        log.info("Fetching %s of %r", format_size(size), entry.model)
        with self._announced(fetch):
            await together(*(self._lane(fetch) for _ in range(LANES)))

    async def _add(self, outline: Outline) -> Entry:
        entry = await self._on_disk(self._store.add, outline)
        await self._holdings.rescan()
        return entry

    async def _lane(self, fetch: Fetch) -> None:
        for run in fetch.queue:
            # A pull and a load, or two nodes in one home, may be after the same pieces.
            async with self._turns.setdefault(run[0], asyncio.Lock()):
                arrived = await self._on_disk(_sound, fetch.entry, [run])
                await self._fetch(fetch, [piece for piece in run if piece not in arrived])
            fetch.missing -= size_of(run)
            self._publish(urgent=False)

    async def _fetch(self, fetch: Fetch, missing: list[Piece]) -> None:
        entry, edition = fetch.entry, fetch.entry.edition
        for node in self._lenders(edition, weights=True):
            if missing and node not in fetch.failed:
                try:
                    chunks = await self._rpc.call(node, READ, Read(edition, tuple(missing)))
                except Failure as failure:
                    fetch.failed[node] = failure
                else:
                    missing = await self._on_disk(_keep, entry, missing, chunks)
        if missing and edition.commit and fetch.may_download:
            chunks = await self._on_disk(download_pieces, edition, missing)
            missing = await self._on_disk(_keep, entry, missing, chunks)
        if missing:
            raise _cannot_be_had(edition, "Some weights", fetch.failed, fetch.may_download)

    def _lenders(self, edition: Edition, *, weights: bool = False) -> list[str]:
        """Peers that may have `edition`: the nearest first, but last those that must hash."""
        own, ranks = self._view.own, {}
        for node in self._view.nodes.values():
            for copy in node.inventory.copies:
                if node.id == own.id or copy.model != edition.model:
                    continue
                certain = edition.fingerprint in (copy.fingerprint, copy.revision)
                possible = not copy.fingerprint and not edition.commit and copy.share == "whole"
                if certain or possible:
                    empty = weights and copy.share == "none"  # Or its news is still on the way.
                    ranks[node.id] = not certain, empty, own.rtt_ms.get(node.id, 0.0)
        return sorted(ranks, key=ranks.__getitem__)

    @contextmanager
    def _announced(self, fetch: Fetch) -> Iterator[None]:
        self._fetches.append(fetch)
        self._publish(urgent=True)
        try:
            yield
        finally:
            self._fetches.remove(fetch)
            self._publish(urgent=True)

    def _publish(self, *, urgent: bool) -> None:
        transfers = tuple(fetch.progress() for fetch in self._fetches)
        inventory = replace(self._view.own.inventory, transfers=transfers)
        self._view.update(urgent=urgent, inventory=inventory)


def _lanes(pieces: Collection[Piece]) -> list[list[list[Piece]]]:
    every = runs(pieces)
    return [every[lane::LANES] for lane in range(LANES)]


def _sound(entry: Entry, some_runs: Sequence[Sequence[Piece]]) -> set[Piece]:
    return {chunk.piece for run in some_runs for chunk in entry.read(run)}


def _keep(entry: Entry, missing: Sequence[Piece], chunks: Sequence[Chunk]) -> list[Piece]:
    """Write the chunks that were asked for and arrived intact. Returns what is still missing."""
    asked = set(missing)
    good = [chunk for chunk in chunks if chunk.piece in asked and chunk.intact]
    entry.write(good)
    return sorted(asked.difference(chunk.piece for chunk in good))


def _cannot_be_had(
    edition: Edition, what: str, failed: dict[str, Failure], may_download: bool
) -> Failure:
    if lost := next((failure for failure in failed.values() if failure.kind is Kind.LOST), None):
        return lost
    if edition.commit and not may_download:
        return downloads_are_off(edition.model)
    reasons = "".join(f"{failure} " for failure in list(failed.values())[:1])
    message = (
        f"{what} of {edition.model!r} cannot be had: no node that is up has them. {reasons}"
        "Start a node that has the model. `node pull` gives a node a whole copy of its own."
    )
    return Failure(Kind.UNAVAILABLE, message, "model", "weights_unavailable")


def downloads_are_off(model: str) -> Failure:
    message = (
        f"The files of {model!r} cannot be had: no node that is up has them, and downloads on "
        "request are off. Run `node pull` on a node's own machine."
    )
    return Failure(Kind.UNAVAILABLE, message, "model", "downloads_off")
