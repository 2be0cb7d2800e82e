"""The loop of every stage but the head. It executes steps and decides nothing."""

from collections.abc import AsyncIterable, Callable

from inference.backend import Executor
from inference.shards import LoadedShard
from inference.step import Packet


async def run_stage(
    shard: LoadedShard,
    executor: Executor,
    inbox: AsyncIterable[Packet],
    send: Callable[[Packet], None],
) -> None:
    async for packet in inbox:
        send(await executor.run(shard.forward, packet))
