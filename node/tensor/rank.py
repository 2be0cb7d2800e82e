"""A rank as its node sees it: a child process to start, feed, watch and end."""

import asyncio
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, suppress

import psutil

from inference.failure import Failure, Kind
from inference.prefixes.stock import Peers, Stock
from inference.tasks import Mailbox, race, within
from node.policy.health import Watchdog
from node.tensor.child import Child
from node.tensor.line import READ_BYTES, Line
from node.tensor.mirror import rank_lost
from node.tensor.orders import REPORT_SECONDS, SPILL_SECONDS, Listener, Orders, Report
from node.tensor.spawning import spawned

JOIN_SECONDS = 30.0  # MLX gives up connecting before this, but would listen for ever.
FROZEN_SECONDS = 3.0


class Rank:
    def __init__(self, orders: Orders) -> None:
        assert orders.spec.group
        self.report = Report()
        self._orders, self._group = orders, orders.spec.group
        self._running, self._heard_at = AsyncExitStack(), time.monotonic()
        followers = range(1, len(self._group.hosts)) if orders.rank == 0 else ()
        self._outboxes = {rank: Mailbox[bytes]() for rank in followers}

    async def start(self, peers: Peers) -> None:
        running = self._running
        pairs = [[running.enter_context(end) for end in socket.socketpair()] for _ in range(2)]
        (control, calls), theirs = zip(*pairs, strict=True)
        self._process = await running.enter_async_context(spawned("node.tensor.child", theirs))
        self._calls_out, self._calls_in = await asyncio.open_connection(sock=calls)
        running.callback(self._calls_in.close)
        self.line = line = Line(*await asyncio.open_connection(sock=control))
        running.push_async_callback(self._hang_up)
        line.offer(Listener, self)
        line.offer(Peers, peers)
        self._child, self.stock = line.remote(Child), line.remote(Stock)

    async def stop(self, reason: Failure) -> None:
        """Its memory is back when this returns."""
        self._reason = reason
        for outbox in self._outboxes.values():
            outbox.close(reason)
        await self._running.aclose()

    async def supervise(self) -> None:
        """Raises once the process is dead, frozen or stuck."""
        await race(self.line.run(), self._pass_calls_on(), self._watch())
        raise rank_lost("died")

    async def prepare(self) -> None:
        await self._child.prepare(self._orders)

    async def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind((self._group.hosts[self._orders.rank], 0))
            return int(probe.getsockname()[1])

    async def join(self, ports: tuple[int, ...]) -> None:
        """Meet the other ranks, and load."""
        try:
            if not await within(JOIN_SECONDS, self._child.join(ports)):
                raise Failure(Kind.UNAVAILABLE, f"No answer in {JOIN_SECONDS:.0f} s")
        except Failure as failure:
            if failure.kind is Kind.LOST:
                raise
            message = (
                f"The ranks could not connect by MLX's {self._group.backend}: {failure}. "
                "Run `node doctor`, or load the model as a pipeline."
            )
            raise Failure(Kind.UNAVAILABLE, message, "mode", "group_failed") from failure
        await self._child.load()

    async def calls_for(self, rank: int) -> AsyncGenerator[bytes]:
        """On rank 0: what `rank` must repeat."""
        if rank not in self._outboxes:
            raise rank_lost("is unknown")
        while True:
            yield b"".join(await self._outboxes[rank].take_all())

    async def follow(self, calls: AsyncIterator[bytes]) -> None:
        async def feed() -> None:
            async for data in calls:
                self._calls_in.write(data)

        await race(self._child.follow(), feed())
        raise rank_lost("has ended")

    def hear(self, report: Report) -> None:
        self.report, self._heard_at = report, time.monotonic()

    async def _pass_calls_on(self) -> None:
        with suppress(ConnectionError):
            while data := await self._calls_out.read(READ_BYTES):
                for outbox in self._outboxes.values():
                    outbox.put(data)

    async def _watch(self) -> None:
        """Silence alone may be a long step, and CPU time is no sign of life: a sum spins."""
        watchdog = Watchdog()
        with suppress(psutil.NoSuchProcess):
            while True:
                await asyncio.sleep(REPORT_SECONDS)
                now, report = time.monotonic(), self.report
                silent = now - self._heard_at > FROZEN_SECONDS
                if silent and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                    raise rank_lost("froze")
                if watchdog.is_stuck((report.jobs_done, report.loaded), now, cpu_time=0):
                    raise rank_lost("is stuck")

    async def _hang_up(self) -> None:
        self.line.close(self._reason)
        await within(SPILL_SECONDS, self._process.wait())
