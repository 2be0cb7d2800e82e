"""How this node's fetches are coordinated with the cluster.

Their progress and failures are published in the node's inventory, and any node may cancel them.
They lock the byte ranges that they work on, so that no two download the same bytes.
"""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import NoReturn, TypeVar

from inference.core.concurrency import Signal, race
from inference.core.failures import Failure, FailureKind
from node.cluster.inventory import Transfer
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.storage.hub import Pause
from node.models.storage.pieces import Piece

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_FAILURES = 32  # How many models' failed downloads a node remembers.
MANIFEST_RANGE = Piece("", 0, 1)  # The range that is locked to download a model's manifest.


class TransferMeter:
    """The progress of one fetch in bytes, and any pause that the Hub has forced on it."""

    def __init__(self, model: str, total: int = 0, missing: int = 0) -> None:
        self.model, self.total, self.missing = model, total, missing
        self._start = time.monotonic(), missing
        self._resumes_at, self._reason = 0.0, ""

    @property
    def pause_left(self) -> float:
        """The seconds until the fetch may go on."""
        return max(0.0, self._resumes_at - time.monotonic())

    def pause(self, pause: Pause) -> None:
        """Pause the fetch, unless it is already paused for longer."""
        if not self.pause_left:
            log.warning(
                "%s. Fetching %r goes on in %.0f s", pause.reason, self.model, pause.seconds
            )
        if pause.seconds > self.pause_left:
            self._resumes_at, self._reason = time.monotonic() + pause.seconds, pause.reason

    def progress(self) -> Transfer:
        done = self.total - self.missing
        if pause := self.pause_left:
            waiting = f"{self._reason}: trying again in {max(1, pause):.0f} s"
            return Transfer(self.model, done, self.total, None, waiting)
        started_at, missing_at_start = self._start
        fetched = missing_at_start - self.missing
        left = (
            round((time.monotonic() - started_at) * self.missing / fetched, 1) if fetched else None
        )
        return Transfer(self.model, done, self.total, left)


@dataclass(frozen=True)
class CancelDownloads:
    """Asks a node to end its downloads of a model, and to forget any that failed."""

    model: str
    is_removal: bool = False


# Replies once they have ended, with whether any was under way.
CANCEL_DOWNLOADS = Method[CancelDownloads, bool]("cancel_downloads", CancelDownloads, bool)


@dataclass(eq=False)
class _Download:
    """Work on a model's files that `Transfers` can cancel."""

    model: str
    cancelled: Failure | None = None


class Transfers:
    """The fetches under way and those that failed, published in this node's inventory."""

    def __init__(self, view: ClusterView, rpc: Rpc) -> None:
        self._view = view
        self.meters: list[TransferMeter] = []
        self._downloads: set[_Download] = set()
        self._changed = Signal()
        rpc.serve(CANCEL_DOWNLOADS, self._cancel)

    async def cancellable(self, model: str, work: Awaitable[T]) -> T:
        """Await `work`, unless the downloads of `model` are cancelled first."""

        async def until_cancelled() -> NoReturn:
            await self._changed.until(lambda: download.cancelled is not None)
            assert download.cancelled
            raise download.cancelled

        self._downloads.add(download := _Download(model))
        try:
            return await race(until_cancelled(), work)
        finally:
            self._downloads.remove(download)
            self._changed.notify_all()

    async def attempt(self, model: str, work: Awaitable[T]) -> T:
        """Like `cancellable`, and if the Hub, a peer or the disk fails, announce why."""
        self._set_failure(model, None)
        try:
            return await self.cancellable(model, work)
        except Failure as failure:
            kind = failure.kind
            is_refused = kind in (FailureKind.WEIGHTS_UNAVAILABLE, FailureKind.MODEL_UNUSABLE)
            if is_refused or kind.is_disk_fault or kind.is_loss:
                self._set_failure(model, failure.message)
            raise

    async def _cancel(self, request: CancelDownloads) -> bool:
        cancelled = {download for download in self._downloads if download.model == request.model}
        how = "ended, since the model was removed" if request.is_removal else "was cancelled"
        for download in cancelled:
            message = f"The download of {request.model!r} {how}."
            download.cancelled = Failure(FailureKind.DOWNLOAD_CANCELLED, message, "model")
        self._changed.notify_all()
        await self._changed.until(lambda: cancelled.isdisjoint(self._downloads))
        self._set_failure(request.model, None)
        return bool(cancelled)

    def _set_failure(self, model: str, reason: str | None) -> None:
        inventory = self._view.own.inventory
        failures = [each for each in inventory.failures.items() if each[0] != model]
        failures += [(model, reason)] if reason else []
        self._view.update(inventory=inventory.revised(failures=dict(failures[-MAX_FAILURES:])))

    @contextmanager
    def track(self, meter: TransferMeter) -> Iterator[None]:
        """Publish the progress of `meter` while the block runs."""
        self.meters.append(meter)
        self.publish(urgent=True)
        try:
            yield
        finally:
            self.meters.remove(meter)
            self.publish(urgent=True)

    def publish(self, *, urgent: bool = False) -> None:
        # A manifest's fetch has no size, and is worth showing only while it is paused.
        transfers = tuple(m.progress() for m in self.meters if m.total or m.pause_left)
        before = self._view.own.inventory
        inventory = replace(before, transfers=transfers, fetched=self._fetched(transfers))
        if {t.model for t in transfers} != {t.model for t in before.transfers}:
            inventory = inventory.next_version()
        self._view.update(urgent=urgent, inventory=inventory)

    def _fetched(self, transfers: Sequence[Transfer]) -> dict[str, float]:
        """How far each stage's download has come. This outlasts it, so progress does not fall."""
        own = self._view.own
        shares = {t.model: t.done / t.total for t in transfers if t.total}
        return {
            x.pipeline: max(own.inventory.fetched.get(x.pipeline, 0.0), shares.get(x.model, 0.0))
            for x in own.leases
        }


@dataclass(frozen=True)
class RangeLock:
    """A node's request to be the only one that fetches `span` of a model."""

    node: str
    model: str
    span: Piece

    def overlaps(self, other: "RangeLock") -> bool:
        ours, theirs = self.span, other.span
        same_file = (self.model, ours.file) == (other.model, theirs.file)
        return same_file and ours.start < theirs.stop and theirs.start < ours.stop


# Replies once the lock is granted. The lock is held until the call ends.
LOCK_RANGE = Method[RangeLock, None]("lock_range", RangeLock, None)


class RangeLocks:
    """Takes and grants locks on byte ranges. The node with the lowest id grants cluster-wide ones.

    The locks only save traffic. If that node is lost, some bytes may be downloaded twice.
    """

    def __init__(self, view: ClusterView, rpc: Rpc) -> None:
        self._view, self._rpc = view, rpc
        self._granted: list[RangeLock] = []
        self._released = Signal()
        rpc.serve_stream(LOCK_RANGE, self._grant)

    @asynccontextmanager
    async def hold(self, model: str, span: Piece, *, cluster_wide: bool) -> AsyncIterator[None]:
        """Hold the lock on `span` while the block runs, or go on without it if its node fails."""
        own = self._view.own.id
        arbiter = min(self._view.nodes) if cluster_wide else own
        async with aclosing(
            self._rpc.stream(arbiter, LOCK_RANGE, RangeLock(own, model, span))
        ) as call:
            with suppress(Failure):
                await anext(call, None)
            yield

    async def _grant(self, lock: RangeLock) -> AsyncGenerator[None]:
        await self._released.until(lambda: not any(map(lock.overlaps, self._granted)))
        self._granted.append(lock)
        try:
            yield None
            await self._view.until(lambda: self._view.has_lost(lock.node))
        finally:
            self._granted.remove(lock)
            self._released.notify_all()
