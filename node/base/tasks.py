"""asyncio helpers for work that outlives its caller: background, shared and cached work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from cachetools import FIFOCache

from inference.core.concurrency import race
from inference.core.failures import Failure, as_failure

log = logging.getLogger(__name__)

T = TypeVar("T")


class Lifetime:
    """A background task that always ends with a reason and a clean-up.

    It runs `work` until that fails or `end` is called, then calls `clean_up` with the reason.
    `work` must not return by itself. `reason` is None until the end begins.
    """

    def __init__(
        self,
        work: Callable[[], Awaitable[object]],
        clean_up: Callable[[Failure], Awaitable[None]],
    ) -> None:
        self.reason: Failure | None = None
        self._ending = asyncio.Event()
        self._task = asyncio.create_task(self._run(work, clean_up))

    def end(self, reason: Failure) -> None:
        """Cancel the work and start the clean-up, without waiting. The first reason is kept."""
        self.reason = self.reason or reason
        self._ending.set()

    async def wait_for_end(self) -> Failure:
        """Wait until the end begins, and return the reason. The clean-up may still be running."""
        await self._ending.wait()
        assert self.reason
        return self.reason

    async def wait_cleaned_up(self) -> Failure:
        """Wait until the clean-up has finished, and return the reason for the end."""
        await asyncio.shield(self._task)
        return await self.wait_for_end()

    async def wait_for_event(self, milestone: asyncio.Event) -> None:
        """Wait for `milestone`. If the work has ended, raise the reason after the clean-up."""
        await race(milestone.wait(), self._ending.wait())
        if self.reason:
            raise await self.wait_cleaned_up()

    async def _run(
        self,
        work: Callable[[], Awaitable[object]],
        clean_up: Callable[[Failure], Awaitable[None]],
    ) -> None:
        try:
            await race(work(), self._ending.wait())
        except Exception as error:
            if not isinstance(error, Failure):
                log.exception("Unexpected error")
            self.end(as_failure(error))
        assert self.reason, "work must go on until it is ended"
        await clean_up(self.reason)


class SingleFlight(Generic[T]):
    """Concurrent callers with the same key share one task, which goes on if they are cancelled."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}

    @property
    def keys(self) -> Collection[Hashable]:
        """The keys whose tasks are running."""
        return self._running.keys()

    async def run(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        def done(task: asyncio.Task[T]) -> None:
            if self._running.get(key) is task:
                del self._running[key]
            if not task.cancelled():
                task.exception()  # Or asyncio would log it, if every caller was cancelled.

        # Awaiting a finished task does not yield, so a caller that retries would never let go.
        if key not in self._running or self._running[key].done():
            self._running[key] = asyncio.create_task(start())
            self._running[key].add_done_callback(done)
        return await asyncio.shield(self._running[key])


class VersionedCache(Generic[T]):
    """An LRU cache of values that are slow to compute, holding one version for each key."""

    def __init__(self, maxsize: int) -> None:
        # `get` reinserts its key, so eviction is by last `get`. An LRUCache would count every read.
        self._entries = FIFOCache[Hashable, tuple[str, T]](maxsize)
        self._computing = SingleFlight[T]()

    def peek(self, key: Hashable) -> T | None:
        """The value cached for `key`, whatever its version. This does not count as a use."""
        return self._entries[key][1] if key in self._entries else None

    async def get(
        self, key: Hashable, version: str, make: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """The value for `key` at `version`. On a miss, concurrent callers share one `make()`."""
        entry = self._entries.get(key)
        if not entry or entry[0] != version:
            entry = version, await self._computing.run((key, version), make)
        self._entries.pop(key, None)
        self._entries[key] = entry
        return entry[1]
