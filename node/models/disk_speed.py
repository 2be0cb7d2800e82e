"""Measures how fast each node's disk reads a model's weights, for placing one that offloads."""

import asyncio
import os
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cachetools import TTLCache

from inference.core.concurrency import together, within
from inference.core.direct_io import SAMPLE_BYTES, bypass_cache_on_macos, read_speed
from inference.core.failures import Failure
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.models.local_store import LocalModelStore
from node.models.storage.folders import ModelFolder

REMEASURE_SECONDS, DISKS_REMEMBERED = 600.0, 16
TIMEOUT_SECONDS = 5.0  # After this, placement assumes a speed for the nodes that have not answered.

# The bytes a second that the callee reads from its disk for a model, given by id.
DISK_SPEED = Method[str, float]("disk_speed", str, float)


class DiskSpeeds:
    """Asks the nodes for their disks' speeds, and measures this node's when asked."""

    def __init__(self, rpc: Rpc, local_store: LocalModelStore, home: Path) -> None:
        self._rpc, self._local_store, self._home = rpc, local_store, home.expanduser()
        self._by_device: TTLCache[int, float] = TTLCache(DISKS_REMEMBERED, REMEASURE_SECONDS)
        self._measuring = asyncio.Lock()
        rpc.serve(DISK_SPEED, self._own)

    async def of(self, model: str, nodes: Collection[str]) -> dict[str, float]:
        """By node, for those that could measure theirs."""
        speeds = {}

        async def ask(node: str) -> None:
            with suppress(Failure):
                speeds[node] = await self._rpc.call(node, DISK_SPEED, model)

        await within(TIMEOUT_SECONDS, together(*map(ask, nodes)))
        return speeds

    async def _own(self, model: str) -> float:
        folder = None
        with suppress(Failure):  # It has no copy.
            # An entry of the store may have holes, which are read without the disk.
            if isinstance(local := await self._local_store.best(model), ModelFolder):
                folder = local.path
        async with self._measuring:
            return await self._local_store.on_disk(self._measure, folder)

    def _measure(self, folder: Path | None) -> float:
        """Reads a large file of the model's folder, or else a temporary one beside the store."""
        files = folder.glob("*.safetensors") if folder else ()
        file = next((each for each in files if each.stat().st_size >= SAMPLE_BYTES), None)
        device = (file or self._home).stat().st_dev
        if not (speed := self._by_device.get(device)):
            speed = read_speed(file) if file else _speed_of_new_file(self._home)
            self._by_device[device] = speed
        return speed


def _speed_of_new_file(folder: Path) -> float:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".disk-speed-") as file:
        bypass_cache_on_macos(file.fileno())
        file.write(os.urandom(SAMPLE_BYTES // 4))
        file.flush()
        os.fsync(file.fileno())
        return read_speed(Path(file.name))
