"""A rank's process. Rank 0 runs the engine; the others repeat its calls on the shard."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import AsyncGenerator
from pathlib import Path

from inference.backend.gateway import Backend
from inference.backend.loader.resident import ResidentWeights
from inference.core.concurrency import race, within
from inference.core.failures import Failure
from inference.core.spec import MemoryUse
from inference.engine.head import Engine
from inference.engine.stage import StageShard
from inference.engine.stats import EngineStats
from inference.prefix_cache.disk import DiskCache, salt_of
from inference.prefix_cache.offloader import KVOffloader
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.proposers import Drafting
from node.workers.tensor import protocol
from node.workers.tensor.channel import READ_BYTES, WorkerChannel
from node.workers.tensor.collective_rpc import BroadcastFollower, BroadcastingShard
from node.workers.tensor.protocol import (
    FINAL_OFFLOAD_SECONDS,
    REPORT_SECONDS,
    RemoteAllocator,
    RemoteDiskTier,
    RemotePeerDisks,
    WorkerConfig,
    WorkerReport,
)


class RankWorker:
    """Holds one rank's shard, and answers its node.

    The node calls PREPARE, JOIN and LOAD, and then RUN_ENGINE on rank 0 or FOLLOW on any other.
    Rank 0 writes its shard calls to the `broadcast` socket, and the others read them from theirs.
    """

    def __init__(self, channel: WorkerChannel, broadcast: socket.socket) -> None:
        self._channel, self._broadcast = channel, broadcast
        self._backend, self._resident, self._memory = Backend(), ResidentWeights(), MemoryUse()
        self._shard: StageShard | None = None
        self._offloader: KVOffloader | None = None
        self._engine: Engine | None = None
        self._loaded = asyncio.Event()
        channel.serve_stream(protocol.REPORTS, lambda _: self._reports())
        channel.serve(protocol.PREPARE, self._prepare)
        channel.serve(protocol.JOIN, self._join)
        channel.serve(protocol.LOAD, lambda _: self._load())
        channel.serve(protocol.FOLLOW, lambda _: self._follow())

    async def run(self) -> None:
        """Serve until the node closes the channel. Then, if idle, offload the prefix cache."""
        await race(self._channel.run(), self._poll_memory(), self._offload_forever())
        if self._offloader and self._shard and not self._shard.sequences:
            await within(FINAL_OFFLOAD_SECONDS, self._offloader.offload())

    async def _prepare(self, config: WorkerConfig) -> None:
        """Start MLX and do the slow imports now, because joining has a short timeout."""
        self._config, self._device = config, await self._backend.start()
        await self._backend.limit_memory(config.budget, config.wired)
        await self._backend.executor.run(__import__, "inference.backend.loader.tensor_parallel")

    async def _join(self, ports: tuple[int, ...]) -> None:
        from inference.backend.loader.tensor_parallel import join

        group, rank = self._config.spec.group, self._config.rank
        assert group
        self._mlx_group = await self._backend.executor.run(join, group, ports, rank)

    async def _load(self) -> None:
        from inference.backend.loader.tensor_parallel import load_rank

        config, executor, channel = self._config, self._backend.executor, self._channel
        disk = DiskCache(Path(config.disk[0]), config.disk[1]) if config.disk else None
        self._shard = shard = await executor.run(
            load_rank,
            Path(config.folder),
            config.shard,
            self._mlx_group,
            trust_remote_code=config.trust_remote_code,
            resident=self._resident,
            disk=disk,
        )
        if config.draft_folder:
            folder, spec = Path(config.draft_folder), config.spec
            await executor.run(shard.load_draft, folder, spec.dtype, spec.speculation)
        self._offloader = offloader = KVOffloader(shard, executor, disk, RemotePeerDisks(channel))
        channel.serve(protocol.FETCH_BLOCKS, lambda request: offloader.fetch(*request))
        self._loaded.set()
        if config.rank == 0:
            self._engine = self._make_engine(shard, disk)
            self._serve_engine(self._engine)

    def _make_engine(self, shard: StageShard, disk: DiskCache | None) -> Engine:
        spec, on_cpu = self._config.spec, self._device.kind == "cpu"
        # The executor writes to the socket itself. The event loop could not be relied on to:
        # a shard call may hold the GIL while it waits for the other ranks.
        broadcasting = BroadcastingShard(shard, self._broadcast.sendall)
        return Engine(
            broadcasting,
            self._backend.executor,
            SchedulerConfig.of(
                stages=1, devices=1, supports_batching=shard.supports_batching, on_cpu=on_cpu
            ),
            allocator=RemoteAllocator(self._channel),
            disk_tier=RemoteDiskTier(self._channel, disk, salt_of(spec)) if disk else None,
            drafting=Drafting.of(spec, broadcasting, self._backend.executor, on_cpu=on_cpu),
        )

    def _serve_engine(self, engine: Engine) -> None:
        async def shrink_prefix_cache(request: tuple[float, bool]) -> None:
            fraction, offload = request
            await engine.shrink_prefix_cache(fraction, offload=offload)

        async def stop_newest(failure: Failure) -> None:
            engine.stop_newest(failure)

        self._channel.serve(protocol.RUN_ENGINE, lambda _: engine.run())
        self._channel.serve(protocol.WARM_UP, lambda _: engine.warm_up())
        self._channel.serve_stream(protocol.GENERATE, engine.generate)
        self._channel.serve(protocol.SHRINK_PREFIX_CACHE, shrink_prefix_cache)
        self._channel.serve(protocol.STOP_NEWEST, stop_newest)

    async def _follow(self) -> None:
        assert self._shard
        follower = BroadcastFollower(self._shard)
        self._broadcast.setblocking(False)
        while data := await asyncio.get_running_loop().sock_recv(self._broadcast, READ_BYTES):
            await self._backend.executor.run(follower.feed, data)

    async def _reports(self) -> AsyncGenerator[WorkerReport]:
        while True:
            yield WorkerReport(
                self._memory,
                self._resident.size,
                self._shard.sequences if self._shard else 0,
                self._backend.executor.jobs_done,
                self._engine.stats() if self._engine else EngineStats(),
            )
            await asyncio.sleep(REPORT_SECONDS)

    async def _offload_forever(self) -> None:
        await self._loaded.wait()
        assert self._offloader
        await self._offloader.offload_forever()

    async def _poll_memory(self) -> None:
        """This queues behind the executor's jobs, so it runs apart from the reports."""
        while True:
            self._memory = await self._backend.memory_use()
            await asyncio.sleep(REPORT_SECONDS)


async def _main(control: socket.socket, broadcast: socket.socket) -> None:
    worker = RankWorker(WorkerChannel(*await asyncio.open_connection(sock=control)), broadcast)
    try:
        await worker.run()
    finally:
        os._exit(0)  # The executor may be in an all-reduce that will never end.


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s rank: %(message)s", datefmt="%X")
    asyncio.run(_main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
