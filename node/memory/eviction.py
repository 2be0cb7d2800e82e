"""Eviction: which idle models make room, how much context that allows, and when one is idle."""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from inference.core.concurrency import within
from inference.core.failures import lease_refused
from inference.core.footprint import Footprint
from inference.scheduler.batching import demand_of_prompt

BytesByNode = Mapping[str, int]
MAX_CONTEXT_TOKENS = 2**31  # The upper bound of the search for the longest context.

# A new pipeline stays at least this long, so that the request that loaded it can arrive.
GRACE_SECONDS = 1.0
# An idle pipeline stays this long, since a client's next request often follows its last at once.
LINGER_SECONDS = 0.25
MIN_TURN_SECONDS, MAX_TURN_SECONDS = 2.0, 60.0
# A placer that marked a pipeline for eviction and then went silent is ignored after this long.
EVICTION_HOLD_SECONDS = 15.0


@dataclass(frozen=True)
class LoadedModel:
    """A pipeline as a candidate for eviction, with the bytes that it leases on each node."""

    pipeline: str
    model: str
    sizes: BytesByNode
    idle_since: float | None  # Unix time. None while it is loading or busy.
    pinned: bool = False
    ready_since: float | None = None  # Unix time. None while it is loading.
    is_draining: bool = False
    is_extra: bool = False  # Its model has another replica, to which its requests can move.

    @property
    def is_evictable(self) -> bool:
        return self.is_extra or (self.idle_since is not None and not self.pinned)


def with_use_of_extras(loaded_models: Sequence[LoadedModel]) -> list[LoadedModel]:
    """The same, but a model's first replica is idle only since all of its replicas have been.

    Otherwise it could be evicted together with the extra one whose replies must move to it.
    """
    extras = [each for each in loaded_models if each.is_extra and each.ready_since]

    def as_used(first: LoadedModel) -> LoadedModel:
        replicas = [first, *(each for each in extras if each.model == first.model)]
        times = [each.idle_since for each in replicas if each.idle_since is not None]
        return replace(first, idle_since=max(times) if len(times) == len(replicas) else None)

    return [loaded if loaded.is_extra else as_used(loaded) for loaded in loaded_models]


def turn_seconds(load_seconds: float) -> float:
    """How long a new pipeline takes requests, even if another model waits for its memory.

    It is twice the time of its load, so that models which take turns do not spend them loading.
    """
    return min(max(2 * load_seconds, MIN_TURN_SECONDS), MAX_TURN_SECONDS)


def after_evicting(free: BytesByNode, loaded_models: Iterable[LoadedModel]) -> dict[str, int]:
    """The bytes that would be free on each node without `loaded_models`."""
    available = dict(free)
    for loaded in loaded_models:
        for node in available.keys() & loaded.sizes:
            available[node] += loaded.sizes[node]
    return available


def evictable(loaded_models: Iterable[LoadedModel]) -> list[LoadedModel]:
    """Extra replicas, even busy ones, and then idle models that are not pinned.

    Of each, the least recently used comes first.
    """

    def order(loaded: LoadedModel) -> tuple[bool, float, str]:
        since = math.inf if loaded.idle_since is None else loaded.idle_since
        return not loaded.is_extra, since, loaded.pipeline

    return sorted((loaded for loaded in loaded_models if loaded.is_evictable), key=order)


def choose_victims(
    free: BytesByNode, loaded_models: Iterable[LoadedModel], fits: Callable[[BytesByNode], object]
) -> list[LoadedModel] | None:
    """The models to evict so that `fits` accepts the free memory, or None if no choice would do.

    It takes the least recently used until there is enough, and then spares any that is not needed.
    """
    idle = evictable(loaded_models)
    enough = (n for n in range(len(idle) + 1) if fits(after_evicting(free, idle[:n])))
    if (count := next(enough, None)) is None:
        return None
    victims = idle[:count]
    for loaded in reversed(victims[:-1]):
        if fits(after_evicting(free, others := [v for v in victims if v is not loaded])):
            victims = others
    return victims


def longest_context(footprints: Sequence[Footprint], available: Sequence[int]) -> int:
    """The longest prompt, in tokens, that fits if each stage may use its `available` bytes."""

    def overflows(tokens: int) -> bool:
        demand = demand_of_prompt(tokens)
        return any(f.size(demand) > room for f, room in zip(footprints, available, strict=True))

    return bisect_left(range(1, MAX_CONTEXT_TOKENS), True, key=overflows)


class UsageTracker:
    """Counts a pipeline's running requests, times its idleness, and holds its eviction mark.

    Once it is marked, new requests wait until it is evicted, or the mark is cancelled or expires.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.idle_since: float | None = None  # Unix time, for peers. None while loading or busy.
        self.ready_since: float | None = None  # Unix time at which it was first idle.
        self._on_change = on_change
        self.requests = 0  # Running or queued.
        self._marked_until = 0.0
        self._idle, self._was_used = asyncio.Event(), asyncio.Event()
        self._eviction_cancelled = asyncio.Event()
        self._idle.set()
        self._clock = asyncio.get_running_loop().time
        self._idle_from = self._clock()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self.idle_since is None else self._clock() - self._idle_from

    @property
    def is_marked(self) -> bool:
        return self._clock() < self._marked_until

    def has_been_idle_for(self, seconds: float) -> bool:
        """A pipeline that has never been used also gets GRACE_SECONDS, even with a ttl of 0."""
        grace = 0 if self._was_used.is_set() else GRACE_SECONDS
        return self.idle_since is not None and self.idle_seconds >= max(seconds, grace)

    def restart_idle_timer(self) -> None:
        """Count idleness from now, unless a request is running."""
        if not self.requests:
            self.idle_since, self._idle_from = time.time(), self._clock()
            self.ready_since = self.ready_since or self.idle_since
            self._idle.set()
            self._on_change()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[None]:
        """Count a request as running. It first waits out any eviction mark."""
        while self.is_marked:
            await within(self._marked_until - self._clock(), self._eviction_cancelled.wait())
        self.requests += 1
        self._was_used.set()
        if self.requests == 1:
            self.idle_since = None
            self._idle.clear()
            self._on_change()
        try:
            yield
        finally:
            self.requests -= 1
            self.restart_idle_timer()

    async def until_idle(self) -> None:
        await self._idle.wait()

    async def mark_for_eviction(self, *, even_if_busy: bool = False) -> None:
        """Mark the pipeline, or raise LEASE_REFUSED if it is busy or marked already."""
        if not (even_if_busy or await self._stays_idle()) or self.is_marked:
            raise lease_refused("A model that was to make room is busy.")
        self._marked_until = self._clock() + EVICTION_HOLD_SECONDS
        self._eviction_cancelled.clear()

    def cancel_eviction(self) -> None:
        self._marked_until = 0.0
        self._eviction_cancelled.set()

    async def _stays_idle(self) -> bool:
        """Whether it is still idle once any request that is likely to come has had its time."""
        await within(GRACE_SECONDS - self.idle_seconds, self._was_used.wait())
        idle_from = self._idle_from
        if self.idle_since is not None and self.idle_seconds < LINGER_SECONDS:
            await asyncio.sleep(LINGER_SECONDS - self.idle_seconds)
        return self.idle_since is not None and self._idle_from == idle_from
