"""The head's side of the prefix cache: what each sequence reuses, and what it leaves behind."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from itertools import islice
from typing import Protocol

from inference.core.concurrency import Signal, race, within
from inference.core.failures import Failure
from inference.core.footprint import PrefixCosts
from inference.core.request import EngineRequest, chunk_start
from inference.core.step import Block, CacheOp, LoadBlocks, SaveBlocks, Step
from inference.prefix_cache.index import (
    BYTES_PER_TOKEN,
    BlockHasher,
    PrefixIndex,
    PrefixMatch,
    key_of,
    shared_length,
)
from inference.scheduler.memory import MemoryAllocator
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import RESERVE_AHEAD, Sequence

BLOCKS_PER_SNAPSHOT = 16  # For caches that cannot be trimmed: the most blocks between snapshots.
DISK_TRIES = 3  # Prefixes on disk to try for one sequence, longest first.
RESIZE_SECONDS = 1.0  # How often the lease follows the growth of running sequences.


class DiskTier(Protocol):
    """The blocks on the disks of a pipeline's stages, as the head uses them."""

    @property
    def salt(self) -> str:
        """Everything but the tokens that a block's KV depends on: model, dtype and so on."""

    async def names(self) -> set[str]:
        """The ids of the blocks on the head's disk, which the other stages probably have too."""

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Have every stage read `blocks` for a sequence. Return how many leading ones all could."""


class PrefillHelper(Protocol):
    """Another pipeline of the same model, which may compute a prompt's blocks for this one."""

    def prefill(
        self, request: EngineRequest, cached: PrefixMatch
    ) -> AsyncGenerator[tuple[Block, ...]]:
        """Yield ever longer prefixes of the prompt as they are computed, if sharing pays."""

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Like `DiskTier.fetch`, for blocks that `prefill` has yielded."""


class PrefixCacheManager:
    """Starts each sequence from its longest cached prefix, and caches the KV that it computes.

    It holds no arrays. It keeps the index, and sends every stage the same cache operations with
    the scheduler's steps. The cache lives in a lease on memory that nothing else needs.

    Plain KV can be trimmed, so it is reused up to any position. Sliding-window and recurrent state
    is reused only from a snapshot, for which a prefill chunk must end at that very position.
    """

    def __init__(
        self,
        costs: PrefixCosts,
        scheduler: Scheduler,
        wake_engine: Callable[[], None],
        allocator: MemoryAllocator | None,
        disk_tier: DiskTier | None,
        helper: PrefillHelper | None = None,
        on_helped: Callable[[Sequence, int], None] = lambda sequence, length: None,
    ) -> None:
        """`on_helped` is told how far `helper` has come with a sequence's prompt."""
        self._on_helped = on_helped
        self.is_enabled = True  # While it is not, no prefix is looked up or saved.
        self._costs, self._scheduler, self._wake_engine = costs, scheduler, wake_engine
        self._allocator, self._disk_tier, self._helper = allocator, disk_tier, helper
        self._hasher = BlockHasher(disk_tier.salt if disk_tier else "", scheduler.config.block)
        self._index = PrefixIndex(self._hasher, costs)
        self._min_tokens = max(1, scheduler.config.block // 16)  # Fewer are not worth reusing.
        self._leased = 0 if allocator else 2**63  # Bytes, over all stages.
        self._leasing = asyncio.Lock()
        self._progressed, self._sequences_changed = Signal(), asyncio.Event()
        self._operations_queued = self._operations_done = 0
        # For `saved_prefixes`. By sequence: each prefix, with `_operations_queued` at its save.
        self._exports: dict[int, list[tuple[int, tuple[Block, ...]]]] = {}

    def has_room(self, snapshots: int, length: int) -> bool:
        """Whether the unused part of the lease holds that many snapshots of `length` tokens.

        Speculation keeps its checkpoints there, in what is leased for the prefix still to come.
        """
        return snapshots * self._costs.snapshot(length) <= max(0, self._leased - self._index.size)

    async def load_prefix(self, sequence: Sequence) -> None:
        """Give a sequence that has its memory all the KV that need not be computed."""
        if not self.is_enabled:
            return
        self._sequences_changed.set()
        key = self._key(sequence, sequence.prefill_end)
        if not self._costs.is_trimmable:  # Now, so that the lease counts these snapshots.
            sequence.snapshot_points |= set(self._snapshot_points(sequence, 0, 0))
        await self._fit_lease()
        if sequence.may_load_prefix:
            await self._wait_for_shared_prefix(sequence, key)
            cached = await self._longest_match(sequence, key)
            match, tips = await self._with_help(sequence, key, cached)
            length = chunk_start(sequence.request.media, match.length)
            if length >= self._min_tokens and not sequence.is_finished:
                blocks = tuple(block for block in match.blocks if block.start <= length)
                kept = tuple(tip.id for tip in tips if tip.stop < length)
                self._queue(LoadBlocks(sequence.id, blocks, length, kept))
                sequence.skip_cached(length, computed=max(0, length - cached.length))
                for tip in tips:
                    prefix = self._key(sequence, tip.stop)
                    self._queue(*self._index.insert(sequence.id, prefix, self._leased))
            if not self._costs.is_trimmable:
                points = self._snapshot_points(sequence, sequence.num_scheduled, match.shared)
                sequence.snapshot_points |= set(points)
        self._progressed.notify_all()

    async def saved_prefixes(self, sequence: Sequence) -> AsyncGenerator[tuple[Block, ...]]:
        """Yield ever longer prefixes of a new sequence's prompt, as all stages have saved them."""
        saving = self._exports[sequence.id] = []

        def saved() -> list[tuple[Block, ...]]:
            return [blocks for queued, blocks in saving if queued <= self._operations_done]

        def is_over() -> bool:
            return sequence.is_finished or not (saving or sequence.prefill_left)

        try:
            while True:
                await self._progressed.until(lambda: bool(saved()) or is_over())
                if not (prefixes := saved()):
                    return
                del saving[: len(prefixes)]
                for blocks in prefixes[-1:] if self._costs.is_trimmable else prefixes:
                    yield blocks
        finally:
            del self._exports[sequence.id]

    def on_step_scheduled(self, sequences: list[Sequence]) -> None:
        """Save the prefix of each of a step's sequences that it brings to a snapshot point."""
        for sequence in sequences:
            points, reached = sequence.snapshot_points, sequence.num_scheduled
            if points and reached >= min(points):
                sequence.snapshot_points = {point for point in points if point > reached}
                self._save(sequence, reached)
                self._progressed.notify_all()
            if sequence.id in self._exports:
                if self._costs.is_trimmable:
                    partial = reached % self._hasher.block_size if sequence.prefill_left else 0
                    self._save(sequence, min(reached - partial, sequence.prefill_end))
                self._progressed.notify_all()

    def on_step_returned(self, step: Step) -> None:
        """Note that every stage has done the step's cache operations."""
        if step.operations:
            self._operations_done += len(step.operations)
            self._progressed.notify_all()

    def on_finish(self, sequence: Sequence, *, is_kv_valid: bool) -> None:
        """Save the KV of a sequence that is about to be freed."""
        if is_kv_valid:
            self._save(sequence, sequence.num_scheduled)
        self._sequences_changed.set()
        self._progressed.notify_all()

    def on_step_failed(self, step: Step, sequences: list[Sequence]) -> bool:
        """Evict the blocks that some stage may lack, now that `step` has failed.

        Those are the ones that its sequences saved. If it was a sequence's first step, the blocks
        that it loaded may be the cause. Return whether there were any of those.
        """
        rows = zip(step.rows, sequences, strict=True)
        keys = [self._key(s, row.start) for row, s in rows if 0 < row.start == s.num_cached]
        loaded = {block.id for key in keys for block in self._index.match(key).blocks}
        self._queue(*self._index.discard({sequence.id for sequence in sequences}, loaded))
        return bool(keys)

    async def shrink(self, fraction: float, *, offload: bool) -> None:
        """Give up that fraction of the lease, and return once every stage has freed it."""
        async with self._leasing:
            size = self._index.size
            leased = self._leased if self._allocator else size
            await self._shrink_to(min(size, int(leased * (1 - fraction))), offload=offload)

    async def run(self) -> None:
        """Keep the lease at the size that the cache wants."""
        while True:
            self._sequences_changed.clear()
            await self._fit_lease()
            timeout = RESIZE_SECONDS if self._scheduler.active else None
            await within(timeout, self._sequences_changed.wait())

    # Finding a prefix.

    def _key(self, sequence: Sequence, length: int) -> bytes:
        """The key of a sequence's first `length` tokens."""
        size = BYTES_PER_TOKEN * length
        if size > len(sequence.prefix_key):
            request, sees = sequence.request, self._costs.sees_later_images
            sequence.prefix_key = key_of(
                sequence.tokens, request.media, sees_later_images=sees, salt=request.cache_salt
            )
        return sequence.prefix_key[:size]

    async def _wait_for_shared_prefix(self, sequence: Sequence, key: bytes) -> None:
        """If an older sequence is computing part of `key`, wait for it and save that part."""
        older = [other for other in self._scheduler.active if other.id < sequence.id]
        shares = ((shared_length(key, self._key(o, o.prefill_end)), o) for o in older)
        shared, other = max(shares, key=lambda share: share[0], default=(0, None))
        if not other or shared < self._index.match(key).length + self._min_tokens:
            return
        shared = min(shared, other.num_scheduled + other.prefill_left)
        if other.num_scheduled < shared:
            other.snapshot_points.add(shared)
        await self._progressed.until(lambda: other.num_scheduled >= shared or other.is_finished)
        self._save(other, shared)

    async def _longest_match(self, sequence: Sequence, key: bytes) -> PrefixMatch:
        """Look in memory, and beyond that on disk. Disk blocks go into the sequence's own lease."""
        index, is_trimmable, least = self._index, self._costs.is_trimmable, self._min_tokens
        if not self._disk_tier or sequence.prefill_left < index.match(key).length + least:
            return index.match(key)
        names = await self._disk_tier.names()
        on_disk = self._hasher.prefixes_among(key, names, is_trimmable=is_trimmable)
        # The index may change during each wait, so it is asked anew.
        for blocks in islice(on_disk, DISK_TRIES):
            if blocks[-1].stop < index.match(key).length + least:
                break
            in_memory = [block for block in blocks if block in index]
            absent = tuple(blocks[len(in_memory) :])
            fetched = absent[: await self._disk_tier.fetch(sequence.id, absent)]
            is_usable = (
                fetched
                and (is_trimmable or fetched[-1].is_tip)
                and all(block in index for block in in_memory)
            )
            if is_usable and fetched[-1].stop > (match := index.match(key)).length:
                return PrefixMatch((*in_memory, *fetched), fetched[-1].stop, match.shared)
        return index.match(key)

    async def _with_help(
        self, sequence: Sequence, key: bytes, cached: PrefixMatch
    ) -> tuple[PrefixMatch, list[Block]]:
        """`cached`, with what the helper computes beyond it. Then the snapshots that it took.

        Its blocks are fetched while it computes the next. If it fails, the prefix is shorter.
        """
        helper, index, is_trimmable = self._helper, self._index, self._costs.is_trimmable
        is_long = sequence.prefill_end - cached.length >= 2 * self._scheduler.config.chunk
        # The helper's pipeline has neither the vision tower nor any adapter.
        if not (helper and is_long) or sequence.request.media or sequence.request.adapter:
            return cached, []
        points = {*self._snapshot_points(sequence, cached.length, cached.shared)}
        points |= {point for point in sequence.snapshot_points if point > cached.length}
        request = EngineRequest(
            tuple(sequence.tokens),
            1,
            snapshot_points=() if is_trimmable else tuple(points),
            tenant=sequence.request.tenant,
        )
        held = {block for block in cached.blocks if block not in index}  # Fetched from a disk.
        matches, sequence.num_reused = [cached], cached.length

        async def pull() -> None:
            with suppress(Failure):
                async with aclosing(helper.prefill(request, cached)) as prefixes:
                    async for blocks in prefixes:
                        if not await pull_prefix(blocks):
                            return

        async def pull_prefix(blocks: tuple[Block, ...]) -> bool:
            length = blocks[-1].stop
            is_last = sequence.prefill_end - length < self._min_tokens
            is_whole = is_trimmable or is_last or self.has_room(len(matches), length)
            wanted = blocks if is_whole else blocks[:-1]
            absent = tuple(block for block in wanted if block not in index and block not in held)
            count = await helper.fetch(sequence.id, absent)
            held.update(absent[:count])
            self._on_helped(sequence, length)
            if is_whole:
                matches.append(PrefixMatch(blocks, length, cached.shared))
            return count == len(absent)

        await race(pull(), self._progressed.until(lambda: sequence.is_finished))
        sequence.num_reused = 0  # Until it has loaded a prefix: blocks may have been evicted.
        intact = [m for m in matches if all(b in index or b in held for b in m.blocks)]
        longest = max([index.match(key), *intact], key=lambda match: match.length)
        tips = [] if is_trimmable else [m.blocks[-1] for m in intact if m is not cached]
        return longest, [tip for tip in tips if tip not in index]

    # Saving a prefix.

    def _snapshot_points(self, sequence: Sequence, after: int, shared: int) -> Iterator[int]:
        """The positions beyond `after` at which later prompts are likely to part from this one.

        A cached prompt parts from it at `shared`, so a third may do so there too.
        """
        request, interval = sequence.request, BLOCKS_PER_SNAPSHOT * self._hasher.block_size
        end = len(request.prompt) - 1
        for point in sorted({shared, *request.snapshot_points, *range(0, end, interval), end}):
            if after + self._min_tokens <= point <= end:
                yield (after := point)

    def _save(self, sequence: Sequence, length: int) -> None:
        """Cache the first `length` positions of a live sequence, if its cache can be cut there."""
        # A step may have begun on a token that the head has yet to read.
        length = min(length, sequence.num_tokens)
        if sequence.id in self._exports:  # A longer tip would evict the one still to be fetched.
            length = min(length, sequence.prefill_end)
        can_cut = self._costs.is_trimmable or length == sequence.num_scheduled
        if self.is_enabled and can_cut and length >= self._min_tokens and not sequence.is_finished:
            operations = self._index.insert(sequence.id, self._key(sequence, length), self._leased)
            self._queue(*operations)
            if sequence.id in self._exports:
                saves = (each.blocks for each in operations if isinstance(each, SaveBlocks))
                self._exports[sequence.id] += ((self._operations_queued, each) for each in saves)

    def _queue(self, *operations: CacheOp) -> None:
        if operations:
            self._scheduler.queue(operations)
            self._operations_queued += len(operations)
            self._wake_engine()

    # The lease.

    async def _fit_lease(self) -> None:
        """Lease what is cached, and ahead of time what the active sequences may add."""
        if self._allocator and not await self._resize_lease(self._allocator):
            # Outside the lock: two pipelines that ask each other would wait for ever.
            await self._allocator.reclaim_prefixes(self._wanted_bytes())
            await self._resize_lease(self._allocator)

    async def _resize_lease(self, allocator: MemoryAllocator) -> bool:
        """Return whether the lease is as large as is wanted. It shrinks only when all is idle."""
        async with self._leasing:
            if (wanted := self._wanted_bytes()) > self._leased:
                self._leased = max(self._leased, await allocator.lease_prefixes(wanted))
            elif wanted < self._leased and not self._scheduler.active:
                await self._shrink_to(wanted)
            return self._leased >= wanted

    def _wanted_bytes(self) -> int:
        costs, size = self._costs, self._index.size
        for sequence in self._scheduler.active:
            tokens = min(sequence.max_positions, sequence.num_reserved + 2 * RESERVE_AHEAD)
            if tokens >= self._min_tokens:
                tip = costs.snapshot(tokens) + costs.per_token * self._hasher.block_size
                size += costs.per_token * tokens + tip * (len(sequence.snapshot_points) + 2)
        return size

    async def _shrink_to(self, size: int, *, offload: bool = True) -> None:
        """Evict down to `size` bytes. The lease follows once every stage has freed the blocks."""
        if self._allocator:
            self._leased = size
        self._queue(*self._index.evict(size, offload=offload))
        queued = self._operations_queued
        await self._progressed.until(lambda: self._operations_done >= queued)
        if self._allocator:
            await self._allocator.lease_prefixes(size)
