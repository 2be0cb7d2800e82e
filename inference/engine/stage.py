"""The loop of every stage but the head, and what it and the engine ask of a loaded shard."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import replace
from typing import Protocol

from inference.core.adapters import AdapterHolder
from inference.core.concurrency import Executor, Mailbox, race
from inference.core.failures import Failure
from inference.core.footprint import ModelProfile, PrefillCosts, PrefixCosts
from inference.core.outputs import OutputToken
from inference.core.request import EncoderMemory, EngineRequest, PlacedMedia
from inference.core.step import Packet, Step, StepKind, Timing
from inference.prefix_cache.offloader import OffloadingShard
from inference.spec_decode.proposers import DraftingShard


class LoadedShard(Protocol):
    """A stage's layers and caches. inference.backend.worker.shard implements it.

    Every method runs on the executor thread, and only plain data leaves it. A step passes through
    the head's `begin`, each other stage's `forward`, and the head's `finish` and `read`.
    """

    @property
    def vocabulary(self) -> int: ...

    @property
    def supports_batching(self) -> bool:
        """On the head: whether several sequences may decode in one step."""

    @property
    def supports_speculation(self) -> bool:
        """On the head: whether a step of several tokens gives what a step for each would."""

    @property
    def supports_batched_speculation(self) -> bool:
        """On the head: whether that holds for a batch too, whose rows can be rewound apart."""

    @property
    def prefill_costs(self) -> PrefillCosts:
        """On the head: what the model's prefill steps cost."""

    @property
    def prefix_costs(self) -> PrefixCosts:
        """What a cached prefix takes, for the whole model."""

    @property
    def sequences(self) -> int:
        """How many sequences have a cache here."""

    def forward(self, packet: Packet) -> Packet:
        """Run a step on a stage other than the head."""

    def begin(self, step: Step, requests: Sequence[EngineRequest]) -> Packet:
        """On the head: embed a step's tokens, and run the first layers. `requests` is by row.

        If the head has every layer, a decode step is only started, so that the next can be queued
        behind it.
        """

    def finish(self, packet: Packet) -> None:
        """On the head: start the output head and sampling. The rows' next step may follow."""

    def read(self, step: Step) -> list[list[OutputToken]] | Failure:
        """On the head: wait for each row's tokens, or for what went wrong on any stage."""

    def prebuild_graphs(self) -> None:
        """Use the wait for the ring to build the graphs of the likely next steps."""

    def close(self) -> None: ...


class StageShard(LoadedShard, DraftingShard, OffloadingShard, Protocol):
    """A LoadedShard with all that a node asks of it: offloading, drafting and media."""

    @property
    def profile(self) -> ModelProfile:
        """Of the whole model, without its scratch."""

    @property
    def adapters(self) -> AdapterHolder: ...

    def encoder_memory(self, media: Sequence[PlacedMedia]) -> EncoderMemory:
        """On the head: the memory to lease before a prompt with these media runs."""


async def run_stage(
    shard: LoadedShard,
    executor: Executor,
    inbox: AsyncIterable[Packet],
    send: Callable[[Packet], None],
) -> None:
    """Run each packet of `inbox` in order, and send it on. A stage decides nothing itself."""
    running, loop = Mailbox[asyncio.Future[StepKind]](), asyncio.get_running_loop()

    def forward_and_send(packet: Packet, arrived: float) -> StepKind:
        started = time.perf_counter()
        done = shard.forward(packet)
        timing = Timing(started - arrived, time.perf_counter() - started)
        timings = (*packet.timings, timing)
        failed_stage = len(timings) if done.error and not packet.error else packet.failed_stage
        # The loop wakes to send it, and not first to resolve this job's future.
        loop.call_soon_threadsafe(send, replace(done, timings=timings, failed_stage=failed_stage))
        return packet.step.kind

    async def receive() -> None:
        async for packet in inbox:
            running.put(executor.submit(forward_and_send, packet, time.perf_counter()))

    async def prebuild_after_decoding() -> None:
        async for job in running:
            if await job is StepKind.DECODE:
                await prebuild_graphs(shard, executor)

    await race(receive(), prebuild_after_decoding())


async def prebuild_graphs(shard: LoadedShard, executor: Executor) -> None:
    """Let the shard build its next graphs, once the packet just sent is on its way."""
    await asyncio.sleep(0)  # Building holds the GIL, so let the packet just sent leave first.
    await executor.run(shard.prebuild_graphs)
