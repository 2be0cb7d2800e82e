"""Generates with a diffusion language model, which runs whole and writes a block at a time."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field

from inference.core.concurrency import Executor, Mailbox, within
from inference.core.diffusion import BlockJob, Cancelled, DiffusionModel
from inference.core.failures import Failure, FailureKind, as_failure
from inference.core.footprint import CACHE_STEP, MemoryDemand
from inference.core.outputs import EngineOutput, FinishReason, OutputToken
from inference.core.request import EncoderMemory, EngineRequest, Tokens
from inference.engine.stats import EngineStats, StatsCollector
from inference.scheduler.memory import MAX_WAIT_SECONDS, RETRY_SECONDS, MemoryAllocator, Shortage
from inference.scheduler.scheduler import MAX_WAITING

MAX_RUNNING = 4  # Sequences that take turns. They are not batched, so more would gain nothing.


@dataclass(eq=False)
class _Sequence:
    """One choice of one request."""

    job: BlockJob
    queued_at: float
    outputs: Mailbox[EngineOutput] = field(default_factory=Mailbox)
    reply: Tokens = ()  # What this engine has generated, from the reply's start.

    @property
    def request(self) -> EngineRequest:
        return self.job.request


class DiffusionEngine:
    """Stands for `Engine` in a diffusion model's pipeline, with the same methods.

    Running sequences take turns, a block each. One starts only when the lease covers its whole
    `max_tokens`, since the model may allocate its cache at once. There is no prefix cache. A replay
    generates the reply again from its seed, and skips what the client has.
    """

    def __init__(
        self, model: DiffusionModel, executor: Executor, allocator: MemoryAllocator
    ) -> None:
        self._model, self._executor, self._allocator = model, executor, allocator
        self._ids, self._stats = itertools.count(), StatsCollector()
        self._waiting: list[_Sequence] = []
        self._running: list[_Sequence] = []  # The one whose turn is next comes first.
        self._wake = asyncio.Event()
        self._failure: Failure | None = None
        self._clock = asyncio.get_running_loop().time

    async def generate(
        self, request: EngineRequest, encoder_memory: EncoderMemory | None = None
    ) -> AsyncGenerator[EngineOutput]:
        """Stream one choice. Closing the iterator ends its block at the next layer."""
        if self._failure:
            raise self._failure
        if sum(each.request.tenant == request.tenant for each in self._waiting) >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are waiting for this model. Ask again shortly."
            raise Failure(FailureKind.QUEUE_FULL, message)
        if len(request.reply) >= request.max_tokens:
            yield EngineOutput(finish=FinishReason.LENGTH)
            return
        self._waiting.append(
            sequence := _Sequence(BlockJob(next(self._ids), request), self._clock())
        )
        self._wake.set()
        try:
            async for output in sequence.outputs:
                yield output
                if output.finish:
                    return
        finally:
            self._finish(sequence)

    async def run(self) -> None:
        while True:
            self._wake.clear()
            await self._admit()
            if self._running:
                self._running.append(sequence := self._running.pop(0))
                await self._step(sequence)
            else:
                await within(RETRY_SECONDS if self._waiting else None, self._wake.wait())

    async def warm_up(self) -> None:
        """Nothing: a block is dozens of steps, beside which compiling kernels is brief."""

    async def shrink_prefix_cache(self, fraction: float, *, offload: bool = True) -> None:
        """Nothing: there is none."""

    def stats(self) -> EngineStats:
        return self._stats.read(len(self._running), len(self._waiting), self._clock())

    def stop_newest(self, failure: Failure) -> None:
        if self._running:
            self._finish(max(self._running, key=lambda s: s.job.sequence), failure)

    def fail(self, failure: Failure) -> None:
        """End every sequence with `failure`, and refuse new ones with it."""
        self._failure = failure
        for sequence in (*self._waiting, *self._running):
            self._finish(sequence, failure)

    async def _admit(self) -> None:
        """Fit the lease to the running sequences, and start those that it can grow for."""
        await self._allocator.shrink(_demand(self._running))
        while self._waiting and len(self._running) < MAX_RUNNING:
            running = Counter(sequence.request.tenant for sequence in self._running)
            sequence = min(self._waiting, key=lambda each: running[each.request.tenant])
            if not await self._allocator.try_grow(_demand([*self._running, sequence])):
                if self._running:  # Memory comes back when one of them ends.
                    await self._refuse_if_it_never_fits(sequence)
                    return
                if shortage := await self._allocator.grow_evicting(_demand([sequence])):
                    self._refuse_if_hopeless(sequence, shortage)
                    return
            if sequence in self._waiting:  # It may have been cancelled meanwhile.
                self._waiting.remove(sequence)
                self._running.insert(0, sequence)
                self._stats.prompt_tokens += len(sequence.request.prompt)

    async def _refuse_if_it_never_fits(self, sequence: _Sequence) -> None:
        """Otherwise it would hold up the queue until every running reply had ended."""
        if not await self._allocator.try_grow(alone := _demand([sequence])):
            shortage = await self._allocator.grow_evicting(alone)
            if shortage and not shortage.is_temporary:
                self._refuse_if_hopeless(sequence, shortage)

    def _refuse_if_hopeless(self, sequence: _Sequence, shortage: Shortage) -> None:
        request = sequence.request
        needs = f"The prompt's {len(request.prompt)} tokens and max_tokens, {request.max_tokens},"
        if not shortage.is_temporary:
            message = (
                f"This model's maximum context length is {shortage.longest_context} tokens in the "
                f"memory that it can have. {needs} must fit together. Lower either."
            )
            self._finish(sequence, Failure(FailureKind.CONTEXT_LENGTH_EXCEEDED, message, "prompt"))
        elif self._clock() - sequence.queued_at > MAX_WAIT_SECONDS:
            message = f"{needs} need memory that busy models hold. Ask again later."
            self._finish(sequence, Failure(FailureKind.MEMORY_IN_USE, message))

    async def _step(self, sequence: _Sequence) -> None:
        try:
            block = await self._executor.run(self._model.next_block, sequence.job)
            before, sequence.reply = len(sequence.reply), sequence.reply + block
            output = next_output(sequence.request, sequence.reply, before)
        except Cancelled:
            return
        except Exception as error:  # noqa: BLE001 (it fails this request, and not the model)
            self._finish(sequence, as_failure(error))
            return
        self._stats.tokens += len(output.tokens)
        sequence.outputs.put(output)
        if output.finish:
            self._finish(sequence)

    def _finish(self, sequence: _Sequence, failure: Failure | None = None) -> None:
        if failure:
            sequence.outputs.close(failure)
        sequence.job.is_cancelled.set()
        if sequence in self._waiting:
            self._waiting.remove(sequence)
        elif sequence in self._running:
            self._running.remove(sequence)
            if not self._failure:  # Otherwise the model is being closed.
                self._executor.submit(self._model.free, sequence.job.sequence)
        self._wake.set()


def next_output(request: EngineRequest, reply: Tokens, before: int) -> EngineOutput:
    """What the client lacks of `reply`, which had `before` tokens until the latest block."""
    sent = request.reply
    if reply[: len(sent)] != sent[: len(reply)]:
        message = (
            "This reply cannot go on: on the model's new node it came out otherwise. Ask again."
        )
        raise Failure(FailureKind.UNAVAILABLE, message)
    ends = (at + 1 for at in range(before, len(reply)) if reply[at] in request.end_tokens)
    stop, finish = next(ends, None), None
    if stop or len(reply) == before:
        finish = FinishReason.STOP
    elif len(reply) >= request.max_tokens:
        finish = FinishReason.LENGTH
    tokens = reply[max(before, len(sent)) : stop]
    # Denoising gives no logprobs, and a request for them is refused.
    return EngineOutput(tokens=tuple(OutputToken(token, 0.0) for token in tokens), finish=finish)


def _demand(sequences: Iterable[_Sequence]) -> MemoryDemand:
    lengths = [len(s.request.prompt) + s.request.max_tokens + CACHE_STEP for s in sequences]
    return MemoryDemand(sum(lengths), len(lengths), 1, max(lengths, default=0))
