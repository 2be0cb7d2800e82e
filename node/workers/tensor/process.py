"""A rank as its node sees it: a child process to start, call, watch and end."""

import asyncio
import socket
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path

import psutil

from inference.core.concurrency import Mailbox, race, within
from inference.core.failures import Failure, FailureKind
from inference.core.step import Block
from inference.prefix_cache.offloader import PeerDisks
from node.cluster.health import Watchdog
from node.workers.tensor import protocol
from node.workers.tensor.channel import READ_BYTES, WorkerChannel
from node.workers.tensor.collective_rpc import rank_lost
from node.workers.tensor.protocol import (
    FINAL_OFFLOAD_SECONDS,
    REPORT_SECONDS,
    WorkerConfig,
    WorkerReport,
)

JOIN_SECONDS = 30.0  # MLX gives up connecting before this, but would listen for ever.
FROZEN_SECONDS = 1.0  # After this long without a report, check whether the process is stopped.

_IMPORT_ROOT = Path(__file__).parents[3]
# A shell script that kills the child when its stdin closes, which happens however the node dies.
# The child cannot watch for that itself: it may be stopped, or blocked in MLX.
_GUARD_SCRIPT = 'read _; kill -9 "$0"'


class RankProcess:
    """The node's handle on one rank's process, to which it has two sockets.

    One is the RPC `channel`. The other carries the broadcast of shard calls: out of rank 0, and
    into any other rank.
    """

    def __init__(self, config: WorkerConfig) -> None:
        assert config.spec.group
        self.report = WorkerReport()  # The latest.
        self.is_running = False
        self._config, self._group = config, config.spec.group
        self._resources, self._reported_at = AsyncExitStack(), time.monotonic()
        followers = range(1, len(self._group.hosts)) if config.rank == 0 else ()
        self._outboxes = {rank: Mailbox[bytes]() for rank in followers}

    async def start(self, peer_disks: PeerDisks) -> None:
        resources = self._resources
        pairs = [[resources.enter_context(end) for end in socket.socketpair()] for _ in range(2)]
        (control, broadcast), child_ends = zip(*pairs, strict=True)
        self._process = await resources.enter_async_context(
            _spawn("node.workers.tensor.worker", child_ends)
        )
        self._broadcast_reader, self._broadcast_writer = await asyncio.open_connection(
            sock=broadcast
        )
        resources.callback(self._broadcast_writer.close)
        self.channel = WorkerChannel(*await asyncio.open_connection(sock=control))
        resources.push_async_callback(self._close_channel)
        self.channel.serve(protocol.LIST_PEERS, lambda _: peer_disks.peers())
        self.channel.serve(protocol.READ_FROM_PEER, lambda request: peer_disks.read(*request))
        self.is_running = True

    async def stop(self, reason: Failure) -> None:
        """End the process. Its memory is free when this returns."""
        self.is_running, self._stop_reason = False, reason
        for outbox in self._outboxes.values():
            outbox.close(reason)
        await self._resources.aclose()

    async def supervise(self) -> None:
        """Serve the process's sockets, and raise once it is dead, frozen or stuck."""
        await race(self.channel.run(), self._read_reports(), self._relay_broadcast(), self._watch())
        raise rank_lost("died")

    async def prepare(self) -> None:
        await self.channel.call(protocol.PREPARE, self._config)

    async def free_port(self) -> int:
        """A port on which this rank can listen for the others."""
        with socket.socket() as probe:
            probe.bind((self._group.hosts[self._config.rank], 0))
            return int(probe.getsockname()[1])

    async def join(self, ports: tuple[int, ...]) -> None:
        """Connect to the other ranks, and then load the shard."""
        try:
            if not await within(JOIN_SECONDS, self.channel.call(protocol.JOIN, ports)):
                raise Failure(FailureKind.UNAVAILABLE, f"No answer in {JOIN_SECONDS:.0f} s")
        except Failure as failure:
            if failure.kind.is_loss:
                raise
            message = (
                f"The ranks could not connect by MLX's {self._group.backend}: {failure}. "
                "Run `node doctor`, or load the model as a pipeline."
            )
            raise Failure(FailureKind.GROUP_FAILED, message, "mode") from failure
        await self.channel.call(protocol.LOAD, None)

    async def fetch_blocks(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        """Run KVOffloader.fetch in the process."""
        return await self.channel.call(protocol.FETCH_BLOCKS, (sequence, blocks))

    async def broadcast(self, rank: int) -> AsyncGenerator[bytes]:
        """On the head: the stream of shard calls that `rank` must repeat."""
        if rank not in self._outboxes:
            raise rank_lost("is unknown")
        while True:
            yield b"".join(await self._outboxes[rank].take_all())

    async def follow(self, broadcast: AsyncIterator[bytes]) -> None:
        """On any other node: have the process repeat the head's stream, until either fails."""

        async def feed() -> None:
            async for data in broadcast:
                self._broadcast_writer.write(data)

        await race(self.channel.call(protocol.FOLLOW, None), feed())
        raise rank_lost("has ended")

    async def _read_reports(self) -> None:
        with suppress(Failure):  # The channel has closed.
            async with aclosing(self.channel.stream(protocol.REPORTS, None)) as reports:
                async for report in reports:
                    self.report, self._reported_at = report, time.monotonic()

    async def _relay_broadcast(self) -> None:
        with suppress(ConnectionError):
            while data := await self._broadcast_reader.read(READ_BYTES):
                for outbox in self._outboxes.values():
                    outbox.put(data)

    async def _watch(self) -> None:
        watchdog = Watchdog()
        with suppress(psutil.NoSuchProcess):
            while True:
                await asyncio.sleep(REPORT_SECONDS)
                now, report = time.monotonic(), self.report
                # Missing reports alone prove nothing: a long step may hold the GIL.
                silent = now - self._reported_at > FROZEN_SECONDS
                if silent and psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                    raise rank_lost("froze")
                # CPU time is no sign of progress here, because a blocked all-reduce spins.
                if watchdog.is_stuck((report.jobs_done, report.loaded), now, cpu_time=0):
                    raise rank_lost("is stuck")

    async def _close_channel(self) -> None:
        self.channel.close(self._stop_reason)
        # A busy rank that has lost a peer is blocked in an all-reduce, and its replies are waiting.
        if not (self._stop_reason.kind is FailureKind.NODE_LOST and self.report.sequences):
            await within(FINAL_OFFLOAD_SECONDS, self._process.wait())


@asynccontextmanager
async def _spawn(module: str, sockets: Sequence[socket.socket]) -> AsyncIterator[Process]:
    """Run `module` in a child process that outlives neither this block nor this process.

    `sockets` move to the child, which gets their file descriptors as its arguments.
    """
    descriptors = [each.fileno() for each in sockets]
    async with AsyncExitStack() as running:
        # Both get sessions of their own, so that Ctrl-C leaves them working while the node drains.
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *map(str, descriptors)),
            stdin=DEVNULL,
            pass_fds=descriptors,
            cwd=_IMPORT_ROOT,
            start_new_session=True,
        )
        running.push_async_callback(_kill, child)
        for each in sockets:
            each.close()
        guard = await asyncio.create_subprocess_exec(
            "/bin/sh", "-c", _GUARD_SCRIPT, str(child.pid), stdin=PIPE, start_new_session=True
        )
        running.push_async_callback(_kill, guard)
        yield child


async def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
