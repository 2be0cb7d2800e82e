"""Whether a pipeline is in use, and so whether it may be evicted."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from inference.tasks import within
from node.cluster.stages import lease_refused

GRACE_SECONDS = 1.0  # For the request that had the model loaded to arrive.
SENTENCE_SECONDS = 15.0  # After which whoever condemned it is taken for dead.


class Tenancy:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.idle_since: float | None = None
        self._on_change = on_change
        self._users = 0
        self._condemned_until = 0.0
        self._idle, self._used, self._pardoned = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._clock = asyncio.get_running_loop().time
        self._rested_at = self._clock()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.idle_since is None else self._clock() - self._rested_at

    @property
    def is_condemned(self) -> bool:
        return self._clock() < self._condemned_until

    def has_rested(self, seconds: float) -> bool:
        least = 0 if self._used.is_set() else GRACE_SECONDS
        return self.idle_since is not None and self.idle_seconds >= max(seconds, least)

    def rest(self) -> None:
        """Count idleness from now."""
        if not self._users:
            self.idle_since, self._rested_at = time.time(), self._clock()
            self._idle.set()
            self._on_change()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        while self.is_condemned:
            await within(self._condemned_until - self._clock(), self._pardoned.wait())
        self._users += 1
        self._used.set()
        if self._users == 1:
            self.idle_since = None
            self._idle.clear()
            self._on_change()
        try:
            yield
        finally:
            self._users -= 1
            self.rest()

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def condemn(self) -> None:
        await within(GRACE_SECONDS - self.idle_seconds, self._used.wait())
        if self.idle_since is None or self.is_condemned:
            raise lease_refused("A model that was to make room is busy.")
        self._condemned_until = self._clock() + SENTENCE_SECONDS
        self._pardoned.clear()

    def pardon(self) -> None:
        self._condemned_until = 0.0
        self._pardoned.set()
