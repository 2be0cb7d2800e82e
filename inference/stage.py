"""The loop of every stage but the head. It executes steps and decides nothing."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable
from dataclasses import replace

from inference.backend import Executor
from inference.shards import LoadedShard
from inference.step import Packet, Timing, Work
from inference.tasks import Mailbox, race


async def run_stage(
    shard: LoadedShard,
    executor: Executor,
    inbox: AsyncIterable[Packet],
    send: Callable[[Packet], None],
) -> None:
    running = Mailbox[asyncio.Future[Packet]]()

    def timed(packet: Packet, arrived: float) -> Packet:
        started = time.perf_counter()
        done = shard.forward(packet)
        timing = Timing(started - arrived, time.perf_counter() - started)
        return replace(done, timings=(*packet.timings, timing))

    async def take_in() -> None:
        async for packet in inbox:
            running.put(executor.submit(timed, packet, time.perf_counter()))

    async def pass_on() -> None:
        async for job in running:
            send(packet := await job)
            if packet.step.work is Work.DECODE:
                await look_ahead(shard, executor)

    await race(take_in(), pass_on())


async def look_ahead(shard: LoadedShard, executor: Executor) -> None:
    await asyncio.sleep(0)  # Building holds the GIL, so let the packet just sent leave first.
    await executor.run(shard.look_ahead)
