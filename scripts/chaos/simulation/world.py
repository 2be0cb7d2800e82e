"""Simulated nodes, and the faults that a scenario can inject."""

import asyncio
import gc
import random
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing
from contextvars import ContextVar, copy_context
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import psutil

from inference.core.concurrency import together
from inference.core.request import EngineRequest, Tokens
from inference.core.spec import Device, PipelineSpec
from networking import PROTOCOL_VERSION
from networking.discovery.mdns import Announcement
from networking.membership.members import Membership
from node.cluster import messages
from node.cluster.history import HistorySync
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.pool import MemoryPool
from node.models.draft_resolver import DraftResolver
from node.placement.autoscaler import Autoscaler
from node.placement.background import rebalance
from node.placement.placer import Placer
from node.placement.planner import Planner
from node.placement.shared_prefill import SharedPrefill
from node.serving.failover import Failover
from node.settings.schema import ModelSettings
from node.workers.health_monitor import HealthMonitor
from node.workers.pipeline_manager import PipelineManager
from node.workers.stage_manager import StageManager
from scripts.chaos.simulation.clock import FakeTime, FakeTimeLoop
from scripts.chaos.simulation.fakes import ToyBackend, ToyProfiler, ToyRegistry
from scripts.chaos.simulation.network import FakeClient, Network

T = TypeVar("T")

# By then a crashed node has missed its peers and dropped its stages, so its loops can stop.
WIND_DOWN_SECONDS = 2.0
_NODE = ContextVar["SimulatedNode"]("node")  # The one whose loops are running.
_NO_KEY: Any = SimpleNamespace(credentials=lambda: None)
_NO_SETTINGS: Any = SimpleNamespace(of=lambda model: ModelSettings())
_NO_ALIASES: Any = None
_NO_DISK: Any = SimpleNamespace(limit=0)


class SimulatedNode:
    """A node's real cluster services, wired to toy models and the simulated network."""

    def __init__(self, name: str, budget: int, world: "World") -> None:
        self.own = Announcement(
            name, name, "key", PROTOCOL_VERSION, ("192.0.2.1",), 1 + int(name[1:])
        )
        membership: Any = Membership(self.own, _NO_KEY, ())
        membership.connect = lambda address: FakeClient(world.network, name, address)
        state = messages.NodeState(name, name, Device("cpu", "toy", budget), name, budget)
        self.view = view = ClusterView(state, membership)
        self.rpc = rpc = Rpc(view)
        backend: Any = ToyBackend()
        self.backend: ToyBackend = backend
        registry: Any = ToyRegistry(view)
        self.registry: ToyRegistry = registry
        profiler: Any = ToyProfiler(view, world.speeds, world.prefill_speeds)
        pool = MemoryPool(view, rpc, _NO_SETTINGS)
        stages = StageManager(view, rpc, backend, registry, _NO_DISK, wire=True)
        self._stages = stages
        share_prefill = partial(SharedPrefill, pool, stages, profiler)
        self.pipelines = pipelines = PipelineManager(stages, pool, lambda _: None, share_prefill)
        health_monitor = HealthMonitor(stages, pipelines, backend)
        drafts = DraftResolver(_NO_SETTINGS, _NO_ALIASES, registry)
        self.placer = Placer(pool, registry, drafts, Planner(pool, registry, profiler))
        self.autoscaler = Autoscaler(pool, self.placer)
        self._failover = Failover(pool, self.placer)
        world.network.servers[name] = membership.on_greeting, rpc.answer
        history = HistorySync(view, rpc)
        loops = membership.run(), history.run(), health_monitor.run(), rebalance(view, self.placer)
        self.free_memory = 2**40  # The machine's, in bytes.
        context = copy_context()
        context.run(_NODE.set, self)
        self.running = context.run(asyncio.create_task, together(*loops, self.autoscaler.run()))

    @property
    def is_busy(self) -> bool:
        """Whether a node that is leaving would still wait."""
        return bool(self._stages.sequences or self.pipelines.requests or self._failover.in_flight)

    async def generate(
        self,
        model: str,
        prompt: Tokens,
        length: int,
        into: list[int] | None = None,
        tenant: str = "",
    ) -> list[int]:
        """Generate `length` tokens with failover, as the ingress would. They go in `into`."""

        def request() -> EngineRequest:
            return EngineRequest(prompt, length, reply=tuple(reply), tenant=tenant)

        async def attempt(spec: PipelineSpec) -> None:
            call = messages.Generate(spec.id, request(), ingress=self.own.id)
            async with aclosing(self.rpc.stream(spec.head, messages.GENERATE, call)) as stream:
                async for output in stream:
                    reply.extend(token.id for token in output.tokens)

        reply = [] if into is None else into
        await self._failover.run(model, attempt, lambda: len(prompt) + len(reply), request=request)
        return reply


class World:
    """A simulated cluster. Its nodes are named n0, n1 and so on, in the order of their start."""

    def __init__(self) -> None:
        self.network = Network()
        self.nodes: dict[str, SimulatedNode] = {}  # Those alive.
        self.speeds: dict[str, float] = {}
        self.prefill_speeds: dict[str, float] = {}  # Only the nodes that have one share prefill.
        self._fingerprint: str | None = None

    def start(self, budget: int, speed: float = 1e11) -> SimulatedNode:
        """Add a node with `budget` bytes of memory."""
        name = f"n{len(self.speeds)}"
        self.speeds[name] = speed
        node = SimulatedNode(name, budget, self)
        node.registry.fingerprint = self._fingerprint or node.registry.fingerprint
        for other in self.nodes.values():  # As mDNS would.
            other.view.membership.on_announcement(node.own)
            node.view.membership.on_announcement(other.own)
        self.nodes[name] = node
        return node

    def placements(self) -> list[messages.PipelineStatus]:
        """Every pipeline as its own head knows it."""
        return [p for node in self.nodes.values() for p in node.view.own.placements]

    def crash(self, name: str) -> None:
        asyncio.get_running_loop().call_later(WIND_DOWN_SECONDS, self.nodes[name].running.cancel)
        del self.nodes[name], self.network.servers[name]
        self.network.changed()

    def replace_files(self, fingerprint: str) -> None:
        """Change every model's files, also on the nodes that start later."""
        self._fingerprint = fingerprint
        for node in self.nodes.values():
            node.registry.fingerprint = fingerprint

    def cut(self, callers: set[str], callees: set[str]) -> None:
        self.network.cut |= {(a, b) for a in callers for b in callees if a != b}

    def heal(self) -> None:
        self.network.cut.clear()
        self.network.changed()


def simulate(scenario: Callable[[World], Awaitable[T]], seed: int = 0) -> T:
    """Run `scenario` on simulated time. The same seed gives the same run, in any process."""

    async def main() -> T:
        return await scenario(World())

    with ExitStack() as stack:
        _replace_modules(stack, random.Random(seed))
        if gc.isenabled():  # A collection closes async generators, at a time that no seed fixes.
            gc.disable()
            stack.callback(gc.enable)
        with asyncio.Runner(loop_factory=FakeTimeLoop) as runner:
            return runner.run(main())


def _replace_modules(stack: ExitStack, rng: random.Random) -> None:
    """Give each of ringlet's modules a simulated clock, source of randomness and machine."""
    stand_ins = {
        time: FakeTime,
        random: rng,
        secrets: SimpleNamespace(token_hex=lambda size: rng.randbytes(size).hex()),
        psutil: SimpleNamespace(
            virtual_memory=lambda: SimpleNamespace(available=_NODE.get().free_memory)
        ),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith(("inference.", "networking.", "node.")):
            for real, stand_in in stand_ins.items():
                if vars(module).get(real.__name__) is real:
                    stack.enter_context(patch.object(module, real.__name__, stand_in))
