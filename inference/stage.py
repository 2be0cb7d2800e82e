"""The loop of every stage but the head. It executes steps and decides nothing."""

import asyncio
from collections.abc import AsyncIterable, Callable

from inference.backend import Executor
from inference.shards import LoadedShard
from inference.step import Packet, Work


async def run_stage(
    shard: LoadedShard,
    executor: Executor,
    inbox: AsyncIterable[Packet],
    send: Callable[[Packet], None],
) -> None:
    async for packet in inbox:
        send(await executor.run(shard.forward, packet))
        if packet.step.work is Work.DECODE:
            await look_ahead(shard, executor)


async def look_ahead(shard: LoadedShard, executor: Executor) -> None:
    await asyncio.sleep(0)  # Building holds the GIL, so let the packet just sent leave first.
    await executor.run(shard.look_ahead)
