"""Keeps a pipeline's leases ahead of its sequences, so that no step waits for memory."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from inference.core.concurrency import within
from inference.core.failures import Failure, FailureKind, out_of_memory, too_long
from inference.core.footprint import SMALLEST_CHUNK, MemoryDemand
from inference.core.request import longest_unsplit_span
from inference.scheduler.batching import demand_of, with_batched_prefill
from inference.scheduler.fairness import choose_victim, victim_for
from inference.scheduler.scheduler import SCORE_CHUNK, Scheduler
from inference.scheduler.sequence import Sequence

MAX_WAIT_SECONDS = 30.0  # How long a prompt waits for memory that other, busy models hold.
RETRY_SECONDS = 0.5
# An adapter's updates are computed in float32, beside each layer's own result. With one on every
# linear layer of a 16-bit model, a layer's peak was 1.2 times the estimate, margins included.
ADAPTER_SCRATCH_FACTOR = 2
PAUSE_SECONDS = 6.0  # After `relieve`. While the shortage lasts, it is called again sooner.


@dataclass(frozen=True)
class Shortage:
    """Why a pipeline's leases could not grow."""

    longest_context: int  # The most tokens that one sequence could have now.
    is_temporary: bool  # Whether there will be enough once other models go idle.


class MemoryAllocator(Protocol):
    """One pipeline's leases on the memory of its stages. Each call may wait on other nodes."""

    async def try_grow(self, demand: MemoryDemand) -> bool:
        """Grow the leases into free memory until they cover `demand`. Return whether they do."""

    async def grow_evicting(self, demand: MemoryDemand) -> Shortage | None:
        """Like `try_grow`, but evict idle models if that is enough. None means success."""

    async def shrink(self, demand: MemoryDemand) -> None:
        """Shrink the leases if they are far larger than `demand`. The stages hold no more."""

    async def lease_prefixes(self, size: int) -> int:
        """Hold up to `size` free bytes, over all stages, for the prefix cache. Return how many."""

    async def reclaim_prefixes(self, size: int) -> None:
        """Have idle models shrink their prefix caches, until this one could have `size` bytes."""


class MemoryManager:
    """Reserves memory for the scheduler's sequences: first those that run, then those that wait.

    When the running sequences outgrow the memory, the newest is preempted: its KV is freed, and it
    waits to be replayed. So the oldest always makes progress, and all that fit alone finish.
    Among several tenants, the one that holds the most gives way, also to another's new prompt.

    Growing a lease is a call to every stage, so this is a task of its own beside the engine's loop.
    Without an allocator, memory has no limit.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        allocator: MemoryAllocator | None,
        *,
        on_started: Callable[[Sequence], None],
        on_extended: Callable[[], None],
        preempt: Callable[[Sequence], None],
        abort: Callable[[Sequence, Failure], None],
    ) -> None:
        """`on_started` follows a sequence's first reservation, and `on_extended` any later one."""
        self._scheduler, self.allocator = scheduler, allocator
        self._on_started, self._on_extended = on_started, on_extended
        self._preempt, self._abort = preempt, abort
        self._paused_until = 0.0  # No sequence starts before then, unless none is active.
        self._blocked_since: float | None = None
        self._encoder_cache = 0  # Bytes of the head's cache of encoded media.
        self._changed = asyncio.Event()

    def notify(self) -> None:
        """Look again, since a sequence has come, gone, or neared the end of its reservation."""
        self._changed.set()

    def relieve(self, failure: Failure) -> None:
        """Use less memory, though the leases would allow it: the machine itself is short.

        The newest is preempted, and none starts for a while. A lone one ends with `failure`.
        """
        loop = asyncio.get_running_loop()
        self._paused_until = loop.time() + PAUSE_SECONDS
        loop.call_at(self._paused_until + RETRY_SECONDS, self.notify)
        if len(active := self._scheduler.active) > 1:
            self._preempt(choose_victim(active))
        elif active:
            self._abort(active[0], failure)

    async def run(self) -> None:
        while True:
            self._changed.clear()
            is_short = not await self._extend_active()
            all_served = await self._reserve_for_waiting(is_short=is_short) and not is_short
            if all_served:
                self._blocked_since = None
            # A pipeline that only waits must not hold what another needs in order to finish.
            may_shrink = all_served or not self._scheduler.active
            if self.allocator and may_shrink and not self._scheduler.is_freeing:
                await self.allocator.shrink(self._demand({}, self._scheduler.chunk_limit))
            await within(None if all_served else RETRY_SECONDS, self._changed.wait())

    async def _extend_active(self) -> bool:
        """Return whether all got what they need. If one is stalled, the newest makes way."""
        scheduler = self._scheduler
        before = scheduler.active
        wanted = {s: s.next_reservation for s in before if s.needs_more_memory}
        if wanted and (shortage := await self._grow_or_shortage(wanted)):
            is_stalled = any(s.num_scheduled >= s.num_reserved for s in wanted)
            # If one has ended meanwhile, its memory may be enough.
            if is_stalled and scheduler.active == before:
                if len(before) > 1 or shortage.is_temporary:
                    self._preempt(choose_victim(before))
                else:
                    self._abort(before[-1], out_of_memory())
            return False
        for sequence, positions in wanted.items():
            scheduler.reserve(sequence, positions)
            self._on_extended()
        return True

    async def _reserve_for_waiting(self, *, is_short: bool) -> bool:
        """Return whether none is left waiting for memory.

        While the active sequences are short of it, only one that may preempt them starts.
        """
        scheduler = self._scheduler
        while sequence := self._next_to_start():
            if is_short and not victim_for(sequence, scheduler.active):
                return False
            was_idle = not scheduler.active
            if shortage := await self._grow_or_shortage({sequence: sequence.next_reservation}):
                if sequence is not self._next_to_start():
                    continue
                if victim := victim_for(sequence, scheduler.active):
                    self._preempt(victim)
                    continue
                # Otherwise memory comes back when an active sequence ends, or just has.
                if was_idle:
                    self._refuse_if_hopeless(sequence, shortage)
                return False
            self._blocked_since = None
            if sequence is self._next_to_start():  # It may have ended, or been overtaken.
                scheduler.reserve(sequence, sequence.next_reservation)
                self._encoder_cache = max(self._encoder_cache, sequence.encoder.cache)
                self._on_started(sequence)
        return True

    def _next_to_start(self) -> Sequence | None:
        is_paused = asyncio.get_running_loop().time() < self._paused_until
        return None if is_paused and self._scheduler.active else self._scheduler.next_waiting

    def _refuse_if_hopeless(self, sequence: Sequence, shortage: Shortage) -> None:
        """Abort a prompt that can never fit here, or that has waited too long."""
        now = asyncio.get_running_loop().time()
        self._blocked_since = self._blocked_since or now
        longest = shortage.longest_context
        if not shortage.is_temporary:
            too_large = too_long(sequence.num_tokens, longest)
            self._abort(sequence, out_of_memory() if sequence.is_resumed else too_large)
        elif now - max(self._blocked_since, sequence.queued_at) > MAX_WAIT_SECONDS:
            message = (
                f"Busy models hold the memory that this prompt needs; {longest} tokens would "
                "fit now. Send fewer, or ask again later."
            )
            self._abort(sequence, Failure(FailureKind.MEMORY_IN_USE, message))

    async def _grow_or_shortage(self, wanted: dict[Sequence, int]) -> Shortage | None:
        """Grow the leases for these reservations. Chunks shrink before any model is evicted."""
        if not (allocator := self.allocator):
            return None
        chunk = longest_chunk = self._scheduler.config.lone_chunk_size
        while not await allocator.try_grow(self._demand(wanted, chunk)):
            if chunk > SMALLEST_CHUNK:
                chunk //= 2
            elif shortage := await allocator.grow_evicting(self._demand(wanted, chunk)):
                return shortage
            else:
                chunk = longest_chunk  # The eviction may have left plenty.
        self._scheduler.chunk_limit = chunk
        return None

    def _demand(self, wanted: dict[Sequence, int], chunk: int) -> MemoryDemand:
        """What the active sequences take, with the `wanted` reservations and chunks of `chunk`."""
        lengths = {s: s.num_reserved for s in self._scheduler.active} | wanted
        # A prompt's last chunks are still in the ring after they have been scheduled.
        prefilling = [s for s in lengths if not (s.has_begun_reply or s.is_finished)]
        chunks = (
            min(chunk, s.num_tokens - s.num_cached) + longest_unsplit_span(s.request.media)
            for s in prefilling
        )
        demand = demand_of(lengths.values(), max(chunks, default=1))
        short = [s.num_tokens for s in prefilling if 2 * s.num_tokens <= chunk + 2]
        if len(short) > 1 and self._scheduler.prefill_costs.supports_batching:
            demand = with_batched_prefill(demand, min(chunk, len(short) * max(short)))
        scored = (min(demand.chunk, SCORE_CHUNK) for s in prefilling if s.request.score_prompt)
        encoder_cache = max([self._encoder_cache, *(s.encoder.cache for s in prefilling)])
        encoder = encoder_cache + max((s.encoder.scratch for s in prefilling), default=0)
        if len(prefilling) > 1:  # A lone prompt's latest output is in the cache.
            encoder += sum(s.encoder.held for s in prefilling)
        if any(s.request.adapter for s in lengths):
            demand = replace(demand, scratch_factor=ADAPTER_SCRATCH_FACTOR)
        return replace(demand, logits=max([demand.logits, *scored]), encoder=encoder)
