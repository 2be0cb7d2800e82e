"""The head's loop: schedule a step, run it round the ring, record its tokens."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from inference.core.concurrency import Executor, Mailbox, for_each, race, together
from inference.core.failures import Failure, FailureKind
from inference.core.outputs import EngineOutput, FinishReason, OutputToken, PrefillProgress
from inference.core.request import EncoderMemory, EngineRequest, SamplingParams
from inference.core.step import Block, Packet, Step, StepKind
from inference.engine.stage import LoadedShard, prebuild_graphs
from inference.engine.stats import EngineStats, StatsCollector
from inference.prefix_cache.manager import DiskTier, PrefillHelper, PrefixCacheManager
from inference.scheduler.batching import demand_of
from inference.scheduler.chunking import cost_of
from inference.scheduler.memory import MemoryAllocator, MemoryManager
from inference.scheduler.scheduler import Scheduler, SchedulerConfig
from inference.scheduler.sequence import Sequence
from inference.spec_decode.decoder import SpeculativeDecoder
from inference.spec_decode.proposers import MAX_DRAFTED_ROWS, Drafting

StepResult = list[list[OutputToken]] | Failure  # The tokens of each row.
# A whole model whose decode steps take less than this keeps one more queued, so that the MLX thread
# never waits for the event loop. A slower one would gain little, and waste that step at each end.
QUICK_STEP_SECONDS = 0.02


@dataclass(frozen=True)
class _ReturnedStep:
    """A step that is back from the ring, with the sequence of each row."""

    step: Step
    sequences: list[Sequence]


@dataclass(frozen=True)
class _DeferredStep:
    """A decode step whose tokens are recorded only once two more steps are queued."""

    returned: _ReturnedStep
    reading: Awaitable[StepResult]
    next_running: Awaitable[Packet]  # The step after it, which runs before the reading.


class Engine:
    """Generates for all the requests of one pipeline, on its head.

    It sends steps to the next stage through `send`, and is given each back, in order, through
    `receive`. Without `send` it is a ring of one stage. Without `allocator`, memory has no limit.
    Without `disk_tier`, the prefix cache is in memory alone. Without `drafting`, no drafts run.
    Without `helper`, it prefills every prompt itself.
    """

    def __init__(
        self,
        shard: LoadedShard,
        executor: Executor,
        scheduler_config: SchedulerConfig,
        send: Callable[[Packet], None] | None = None,
        allocator: MemoryAllocator | None = None,
        disk_tier: DiskTier | None = None,
        drafting: Drafting | None = None,
        helper: PrefillHelper | None = None,
    ) -> None:
        self._shard, self._executor = shard, executor
        self._send = send or self.receive
        self._is_split = send is not None
        self._ids = itertools.count()
        self._returned: deque[Packet] = deque()
        self._deferred: _DeferredStep | None = None
        self._wake = asyncio.Event()
        self._needs_prefix = Mailbox[Sequence]()
        self._stats = StatsCollector()
        self._failure: Failure | None = None
        self._scheduler = scheduler = Scheduler(scheduler_config, shard.prefill_costs)
        self._memory = MemoryManager(
            scheduler,
            allocator,
            on_started=self._needs_prefix.put,
            on_extended=self._wake.set,
            preempt=self._preempt,
            abort=self._finish,
        )
        self._prefix_cache = PrefixCacheManager(
            shard.prefix_costs,
            scheduler,
            self._wake.set,
            allocator,
            disk_tier,
            helper,
            self._report_prefill,
        )
        self._drafting = drafting = drafting or Drafting()
        drafted_rows = MAX_DRAFTED_ROWS if shard.supports_batched_speculation else 1
        self._speculation = SpeculativeDecoder(
            scheduler,
            drafting,
            max_rows=drafted_rows if shard.supports_speculation else 0,
            is_trimmable=shard.prefix_costs.is_trimmable,
            has_room=self._prefix_cache.has_room,
            is_step_back=lambda: bool(self._returned),
        )

    async def generate(
        self, request: EngineRequest, encoder_memory: EncoderMemory | None = None
    ) -> AsyncGenerator[EngineOutput]:
        """Stream one choice. Closing the iterator frees its sequence on every stage.

        `encoder_memory` is the memory that the request's images take.
        """
        if self._failure:
            raise self._failure
        _check_tokens(request, self._shard.vocabulary)
        sequence = Sequence(next(self._ids), request, encoder_memory, _now())
        if sequence.reached_max_tokens:
            yield EngineOutput(finish=FinishReason.LENGTH)
            return
        self._scheduler.add(sequence)
        self._memory.notify()
        try:
            while True:
                output = _merged(await sequence.outputs.take_all())
                sequence = sequence.latest  # So that preempted sequences can be collected.
                yield output
                if output.finish:
                    return
        finally:
            self._finish(sequence.latest)

    async def prefill(self, request: EngineRequest) -> AsyncGenerator[tuple[Block, ...]]:
        """Compute a prompt for another pipeline. Yield ever longer prefixes as they are cached."""
        if self._failure:
            raise self._failure
        self._scheduler.add(sequence := Sequence(next(self._ids), request, None, _now()))
        self._memory.notify()
        try:
            async with aclosing(self._prefix_cache.saved_prefixes(sequence)) as prefixes:
                async for blocks in prefixes:
                    yield blocks
            if sequence.is_finished:
                await sequence.outputs.take_all()  # Raises its failure, if it has one.
        finally:
            self._finish(sequence)

    def receive(self, packet: Packet) -> None:
        """Take a step back from the last stage."""
        # A decode step is never cancelled in flight, so its output head can start before we wake.
        if packet.step.kind is StepKind.DECODE:
            self._executor.submit(self._shard.finish, packet)
        self._stats.returned(packet, _now())
        self._returned.append(packet)
        self._wake.set()

    async def run(self) -> None:
        """Serve until cancelled, or until a call to another node fails."""
        prefixes = for_each(self._needs_prefix, self._load_prefix)
        await race(self._memory.run(), self._prefix_cache.run(), prefixes, self._step_forever())

    async def warm_up(self) -> None:
        """Compile the kernels of common steps, and prove that the ring is closed."""

        async def drain(request: EngineRequest) -> None:
            async for _ in self.generate(request):
                pass

        # Skip the allocator, which could evict a model or wait for one.
        allocator, self._memory.allocator = self._memory.allocator, None
        self._prefix_cache.is_enabled = False  # A cached prompt would compile nothing.
        await together(  # These fit the first lease.
            drain(EngineRequest((0, 1, 2), 2, SamplingParams(top_p=0.9))),
            drain(EngineRequest((0, 1, 2, 3), 3, SamplingParams(temperature=0))),
        )
        for length in self._scheduler.config.warm_up_prompts:
            if allocator and not await allocator.try_grow(demand_of([length], length)):
                break
            with suppress(Failure):  # The ring works, and a request will report any shortage.
                await drain(EngineRequest((length % self._shard.vocabulary,) * length, 1))
        self._memory.allocator, self._prefix_cache.is_enabled = allocator, True
        self._memory.notify()

    async def shrink_prefix_cache(self, fraction: float, *, offload: bool = True) -> None:
        """Evict that fraction of the prefix cache, and return once every stage has freed it."""
        await self._prefix_cache.shrink(fraction, offload=offload)

    def stats(self) -> EngineStats:
        scheduler, speculation = self._scheduler, self._speculation
        stats = self._stats.read(len(scheduler.active), scheduler.num_waiting, _now())
        drafter = self._drafting.drafter
        return replace(
            stats,
            drafted_tokens=speculation.num_drafted,
            accepted_tokens=speculation.num_accepted,
            drafter_failure=drafter.failure if drafter else "",
            can_speculate=self._shard.supports_speculation,
        )

    def stop_drafter(self) -> None:
        """Make no more calls to the draft model or draft head. Replies go on with lookup."""
        if drafter := self._drafting.drafter:
            drafter.max_rows = 0

    def stop_newest(self, failure: Failure) -> None:
        """Preempt the newest sequence that holds memory, or end it if it is the only one."""
        self._memory.relieve(failure)

    def fail(self, failure: Failure) -> None:
        """End every sequence with `failure`, and refuse new ones with it."""
        self._failure, sequences = failure, self._scheduler.sequences
        for sequence in sequences:  # First, so that no client hangs if the rest raises.
            sequence.outputs.close(failure)
        for sequence in sequences:
            self._finish(sequence, failure)

    async def _step_forever(self) -> None:
        """Schedule, run, record.

        A decode step's input stays on the device, so the next one is started before the tokens of
        the last are read. That overlaps Python's work with the device's.
        """
        while True:
            self._wake.clear()
            unread = await self._take_returned()
            step = await self._speculation.schedule()
            if step and step.kind is StepKind.DECODE:
                await self._run(step, then_record=unread)
                continue
            if unread:
                await self._record(unread, self._read(unread))
            if step:
                await self._run(step)
            elif not self._returned:
                if self._is_split:
                    await prebuild_graphs(self._shard, self._executor)
                await self._wake.wait()

    async def _run(self, step: Step, then_record: _ReturnedStep | None = None) -> None:
        """Run the head's layers of `step`, and send it on."""
        sequences, started = self._scheduler.sequences_of(step), _now()
        self._prefix_cache.on_step_scheduled(sequences)
        running = self._executor.submit(self._shard.begin, step, [s.request for s in sequences])
        reading = self._read(then_record) if then_record else None
        if then_record and reading and self._can_queue_ahead():
            await self._record_deferred()
            self._deferred = _DeferredStep(then_record, reading, running)
            packet, then_record = Packet(step), None  # Any error of the step comes when it is read.
        else:
            packet = await running
        self._stats.sent(step, started, _now())
        self._send(packet)
        if any(sequence.needs_more_memory for sequence in sequences):
            self._memory.notify()
        if then_record and reading:
            await self._record(then_record, reading)

    def _can_queue_ahead(self) -> bool:
        """Caches that cannot be trimmed could not be saved if they had run past a reply's end."""
        is_quick = self._stats.step_seconds < QUICK_STEP_SECONDS
        return is_quick and not self._is_split and self._shard.prefix_costs.is_trimmable

    async def _record_deferred(self) -> None:
        deferred, self._deferred = self._deferred, None
        if deferred:
            # Its `finish` and later steps are queued behind it, so stopping must not cancel it.
            await asyncio.shield(deferred.next_running)
            await self._record(deferred.returned, deferred.reading)

    async def _record(self, returned: _ReturnedStep, reading: Awaitable[StepResult]) -> None:
        """Hand a step's tokens to its sequences, unless it failed on any stage."""
        await self._record_deferred()
        result = await reading
        if isinstance(result, Failure):
            self._on_step_failed(returned, result)
            result = [[] for _ in returned.sequences]
        before = self._stats.tokens
        for sequence, row, tokens in zip(
            returned.sequences, returned.step.rows, result, strict=True
        ):
            if row.start < sequence.prefill_end:
                self._report_prefill(sequence, row.start + len(row.tokens))
            if tokens and not sequence.is_finished:
                self._append_tokens(sequence, returned.step.kind, tuple(tokens))
        count = self._stats.tokens - before
        await self._speculation.on_step_recorded(returned.step, returned.sequences, count)

    def _on_step_failed(self, returned: _ReturnedStep, failure: Failure) -> None:
        """Fail a step's sequences. If a cached prefix may be the cause, replay them without one."""
        suspects_prefix = self._prefix_cache.on_step_failed(returned.step, returned.sequences)
        for sequence in returned.sequences:
            if suspects_prefix and not sequence.is_finished:
                self._preempt(sequence, is_kv_valid=False)
            else:
                self._finish(sequence, failure)

    async def _take_returned(self) -> _ReturnedStep | None:
        """Record the oldest step that is back, or return it if its tokens can be read later."""
        if not self._returned:
            return None
        packet = self._returned.popleft()
        step = packet.step
        returned = _ReturnedStep(step, self._scheduler.sequences_of(step))
        if step.kind is not StepKind.DECODE:
            if self._speculation.is_cancelled(step):
                packet = replace(packet, hidden=b"")  # Nothing is sampled from it.
            self._executor.submit(self._shard.finish, packet)
        can_wait = (
            step.kind is StepKind.DECODE
            and not packet.error
            and all(sequence.has_begun_reply for sequence in returned.sequences)
            and not self._speculation.needs_last_token(returned.sequences)
        )
        if not can_wait:
            await self._record(returned, self._read(returned))
        self._scheduler.mark_returned(step)
        if step.free:
            self._memory.notify()
        self._prefix_cache.on_step_returned(step)
        return returned if can_wait else None

    def _read(self, returned: _ReturnedStep) -> Awaitable[StepResult]:
        return self._executor.submit(self._shard.read, returned.step)

    def _append_tokens(
        self, sequence: Sequence, kind: StepKind, tokens: tuple[OutputToken, ...]
    ) -> None:
        if kind is not StepKind.SCORE:
            tokens = self._speculation.accept(sequence, sequence.until_end_token(tokens))
        if any(math.isnan(token.logprob) for token in tokens):
            message = "The model computed NaN. Its weights are damaged, or need a wider --dtype."
            self._finish(sequence, Failure(FailureKind.INTERNAL, message))
            return
        output = sequence.record(kind, tokens)
        self._stats.tokens += len(output.tokens)
        sequence.outputs.put(output)
        if output.finish:
            self._finish(sequence)

    async def _load_prefix(self, sequence: Sequence) -> None:
        await self._prefix_cache.load_prefix(sequence)
        if not (sequence.is_finished or sequence.is_resumed):
            self._stats.prompt_tokens += sequence.num_tokens
            self._stats.cached_tokens += sequence.num_reused
        self._scheduler.mark_ready(sequence)
        self._report_prefill(sequence, sequence.num_cached)
        self._wake.set()

    def _report_prefill(self, sequence: Sequence, computed: int) -> None:
        if not sequence.request.reports_progress or sequence.is_finished:
            return
        cached, total = sequence.num_reused, sequence.prefill_end + 1
        computed = total if computed >= sequence.prefill_end else computed
        done, whole = (
            cost_of(range(cached, end), self._scheduler.prefill_costs) for end in (computed, total)
        )
        progress = PrefillProgress(total, cached, computed, done / whole)
        sequence.outputs.put(EngineOutput(prefill=progress))

    def _preempt(self, sequence: Sequence, *, is_kv_valid: bool = True) -> None:
        """Free a sequence's KV, and queue its replay.

        The prefix cache may spare most of that, unless the KV is invalid and may have come from it.
        """
        self._release(sequence, is_kv_valid=is_kv_valid)
        replay = sequence.resume(next(self._ids), _now())
        replay.may_load_prefix &= is_kv_valid
        self._scheduler.requeue(replay)

    def _finish(self, sequence: Sequence, failure: Failure | None = None) -> None:
        """End a sequence, if it has not ended. Its KV goes to the prefix cache unless it failed."""
        if sequence.is_finished:
            return
        if failure:
            sequence.outputs.close(failure)
        self._release(sequence, is_kv_valid=not failure)

    def _release(self, sequence: Sequence, *, is_kv_valid: bool) -> None:
        is_kv_valid = self._speculation.on_finish(sequence, is_kv_valid=is_kv_valid)
        self._prefix_cache.on_finish(sequence, is_kv_valid=is_kv_valid)
        self._scheduler.finish(sequence)
        self._memory.notify()
        self._wake.set()


def _now() -> float:
    return asyncio.get_running_loop().time()


def _merged(outputs: list[EngineOutput]) -> EngineOutput:
    """One output in place of all that a slow reader has left waiting."""
    return EngineOutput(
        tuple(score for output in outputs for score in output.scores),
        tuple(token for output in outputs for token in output.tokens),
        outputs[-1].finish,
        sum(output.cached for output in outputs),
        outputs[-1].prefill,
    )


def _check_tokens(request: EngineRequest, vocabulary: int) -> None:
    """Refuse ids outside the vocabulary, since MLX reads out of bounds without complaint."""
    tokens = (*request.prompt, *request.reply, *request.sampling.logit_bias)
    if not request.prompt or min(tokens) < 0 or max(tokens) >= vocabulary:
        message = f"The prompt must have tokens, and their ids must be from 0 to {vocabulary - 1}."
        raise Failure(FailureKind.INVALID, message)
