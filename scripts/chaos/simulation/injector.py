"""The faults of a simulated run. Each is recorded, so that the oracle knows what it excuses."""

import asyncio
import logging
import random

from inference.core.concurrency import race, within
from inference.core.failures import Failure, FailureKind
from node.cluster.messages import Condition
from node.models.storage.store import disk_full
from scripts.chaos.simulation.fakes import MB
from scripts.chaos.simulation.oracle import ANSWER_SECONDS, Fault
from scripts.chaos.simulation.world import SimulatedNode, World

log = logging.getLogger(__name__)

KINDS = (
    *("crash", "leave", "join", "cut off", "partition", "one way", "slow node"),
    *("disk full", "disk error", "step error", "load error", "short of memory"),
    *("unload", "forced unload", "new files"),
)
# A model takes 650 MB. Some of these leave so little for caches that replies are preempted.
BUDGETS = tuple(size * MB for size in (1, 210, 315, 365, 365, 500, 500, 680, 1000, 1400))
MOST_NODES = 5
JOIN_SECONDS = 1.0  # A new node gets requests and faults only after this long.
DRAIN_SECONDS = 30.0
GPU_TIMEOUT = "[METAL] Command buffer execution failed: Caused GPU Timeout Error"
GPU_FULL = "[metal::malloc] Unable to allocate 100000000 bytes."


class FaultInjector:
    """Starts and stops a world's nodes, and injects faults into those that have joined."""

    def __init__(self, world: World, rng: random.Random) -> None:
        self._world, self._rng = world, rng
        self._clock = asyncio.get_running_loop().time
        self.faults: list[Fault] = []
        self.members: list[str] = []  # The nodes that have joined, and are not leaving.
        self._cuts: list[tuple[set[str], set[str]]] = []  # The callers and callees of each.
        self._broken: set[tuple[int, str]] = set()  # The attributes that faults have set.

    def start_node(self) -> None:
        node = self._world.start(self._rng.choice(BUDGETS), self._rng.choice([1e11, 1e11, 4e11]))
        asyncio.get_running_loop().call_later(JOIN_SECONDS, self.members.append, node.own.id)

    async def until_stopped(self, name: str) -> None:
        await self._world.network.until(lambda: name not in self._world.nodes)

    async def inject(self, kind: str, seconds: float, model: str) -> None:
        """Inject a fault into a random node, and repair it after `seconds`. A crash stays."""
        world, rng, name = self._world, self._rng, self._rng.choice(self.members)
        node = world.nodes[name]
        self.faults.append(fault := Fault(kind, self._clock()))
        log.info("Fault: %s, on %s, for %s s", kind, name, seconds)
        match kind:
            case "crash" | "leave" if len(self.members) > 1:
                fault.nodes = {name}
                await self._stop(node, is_orderly=kind == "leave")
            case "join" if len(world.nodes) < MOST_NODES:
                self.start_node()
            case "cut off" | "partition" | "one way":
                side = {name} if kind == "cut off" else {name, rng.choice(self.members)}
                fault.sides = side, far = side, world.nodes.keys() - side
                log.info("The sides are %s and %s", sorted(side), sorted(far))
                await self._cut(seconds, [(side, far), *[(far, side)] * (kind != "one way")])
            case "slow node":
                await self._set(node.backend, seconds, slowdown=rng.choice([5, 50]))
            case "disk full" | "disk error":
                fault.nodes = {name}
                error = disk_full("0 B") if kind == "disk full" else OSError(5, "I/O error")
                await self._set(node.registry, seconds, describe_error=error, fetch_error=error)
            case "step error":
                fault.nodes, fault.excuses = {name}, [FailureKind.INTERNAL]
                await self._set(node.backend, seconds, step_error=GPU_TIMEOUT)
            case "load error":
                fault.nodes, message = {name}, rng.choice([GPU_TIMEOUT, GPU_FULL])
                await self._set(node.backend, seconds, load_error=RuntimeError(message))
            case "short of memory":
                fault.excuses = [FailureKind.OUT_OF_MEMORY]
                await self._set(node, seconds, free_memory=0)
            case "unload" | "forced unload":
                # Even an unload that waits ends a load, and so the requests that wait for that.
                fault.excuses = [FailureKind.MODEL_UNLOADED]
                await self._unload(node, model, force=kind == "forced unload")
            case "new files":
                fault.excuses = [FailureKind.MODEL_CHANGED]
                world.replace_files(f"revision {len(self.faults)}")
        fault.ended = self._clock()

    async def _stop(self, node: SimulatedNode, *, is_orderly: bool) -> None:
        async def drain() -> None:
            node.view.update(condition=Condition.LEAVING)
            while node.is_busy:
                await asyncio.sleep(0.05)

        self.members.remove(node.own.id)
        if is_orderly:
            await within(DRAIN_SECONDS, drain())
        self._world.crash(node.own.id)

    async def _cut(self, seconds: float, cuts: list[tuple[set[str], set[str]]]) -> None:
        self._cuts += cuts
        self._apply_cuts()
        await asyncio.sleep(seconds)
        for cut in cuts:
            self._cuts.remove(cut)
        self._apply_cuts()

    def _apply_cuts(self) -> None:
        self._world.heal()
        for cut in self._cuts:
            self._world.cut(*cut)

    async def _set(self, target: object, seconds: float, **values: object) -> None:
        """Give `target` these attributes for a while, unless another fault has set them."""
        keys = {(id(target), name) for name in values}
        if keys & self._broken:
            return
        self._broken |= keys
        before = {name: vars(target)[name] for name in values}
        vars(target).update(values)
        await asyncio.sleep(seconds)
        vars(target).update(before)
        self._broken -= keys

    async def _unload(self, node: SimulatedNode, model: str, *, force: bool) -> None:
        unload = race(node.placer.unload(model, force=force), self.until_stopped(node.own.id))
        try:
            assert await within(ANSWER_SECONDS, unload), f"Unloading {model!r} hangs."
        except Failure as failure:
            assert failure.kind.is_loss, f"Unloading {model!r} failed: {failure}"
