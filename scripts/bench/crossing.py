"""Measure a crossing: from the end of one stage's step to the start of the next stage's.

    python -m scripts.bench.crossing

Two processes form a ring on loopback, with the real transport, encoding, stage loop and executor.
A step only sleeps, as a thread does that waits for a GPU.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from inference.core.concurrency import Executor, Mailbox, race
from inference.core.step import Packet, Row, Step, StepKind
from inference.engine.stage import run_stage
from networking.security.identity import Identity
from networking.transport.peers import PeerClient, PeerServer, Unreachable
from node.cluster.messages import PACKETS
from node.cluster.methods import RpcServer, stream_over

STEP_SECONDS = 0.003
# By name: a packet's rows and bytes, and how many are timed. The sizes are an 8B model's.
CASES = {
    "1 token": (1, 2**13, 150),
    "16 streams": (16, 2**17, 60),
    "512 tokens": (1, 2**22 + 2**11, 12),
    "2,048 tokens": (1, 2**24 + 2**13, 6),
}


class TimingShard:
    """Notes how long each packet took to arrive. A step's id is the time at which it left."""

    def __init__(self) -> None:
        self.crossings: list[float] = []

    def forward(self, packet: Packet) -> Packet:
        self.crossings.append((time.perf_counter_ns() - packet.step.id) / 1e6)
        time.sleep(STEP_SECONDS)
        return replace(packet, step=replace(packet.step, id=time.perf_counter_ns()), timings=())

    def prebuild_graphs(self) -> None: ...


async def run_node(other: Connection, *, is_head: bool) -> dict[str, list[float]]:
    """Serve one side of the ring. The head sends each case round, and returns its crossings."""
    credentials, rpc, outbox = Identity("bench").credentials(), RpcServer(), Mailbox[Packet]()
    returned = Mailbox[Packet]()
    shard: Any = TimingShard()

    async def packets(pipeline: str) -> AsyncGenerator[Packet]:
        async for packet in outbox:
            yield packet

    async def measure() -> dict[str, list[float]]:
        results = {}
        for name, (rows, size, count) in CASES.items():
            step = Step(0, StepKind.DECODE, tuple(Row(row, 100) for row in range(rows)))
            packet = Packet(step, bytes(size))
            for _ in range(count + 2):  # The first two are not timed.
                outbox.put(packet)
                (packet,) = await returned.take_all()
            results[name] = shard.crossings[-count:]
        return results

    rpc.serve_stream(PACKETS, packets)
    server = PeerServer(credentials, ["127.0.0.1"], 0)
    await server.start(lambda greeting: greeting, rpc.answer)
    other.send(server.port)
    client = PeerClient(f"127.0.0.1:{other.recv()}", credentials)
    inbox = stream_over(client.call, PACKETS, "")
    stage = run_stage(shard, Executor(), inbox, (returned if is_head else outbox).put)
    try:
        results: Any = await race(stage, measure() if is_head else asyncio.Future())
        return dict(results)
    finally:
        await client.close()
        await server.stop()


def _run_stage(head: Connection) -> None:
    with suppress(Unreachable):  # The head has finished.
        asyncio.run(run_node(head, is_head=False))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    near, far = multiprocessing.Pipe()
    stage = multiprocessing.get_context("spawn").Process(
        target=_run_stage, args=(far,), daemon=True
    )
    stage.start()
    results = asyncio.run(run_node(near, is_head=True))
    print("| Packet | Median, ms | Least, ms |\n|---|---|---|")
    for name, times in results.items():
        print(f"| {name} | {statistics.median(times):.2f} | {min(times):.2f} |")


if __name__ == "__main__":
    main()
