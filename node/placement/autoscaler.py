"""Adds and unloads replicas of the models that this node places, by policy/scaling.py."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

from inference.core.concurrency import together
from inference.core.failures import Failure, as_failure
from inference.core.spec import PipelineSpec
from node.cluster import messages
from node.cluster.messages import Phase, PipelineStatus, Unload
from node.memory.pool import MemoryPool
from node.placement.load_queue import MustWait
from node.placement.placer import Placer
from node.placement.policy.plans import placer_of
from node.placement.policy.scaling import (
    CROWDED_SECONDS,
    ReplicaUse,
    next_pressure,
    nodes_for_replica,
    surplus,
    would_be_used,
)

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
NO_ROOM_SECONDS = 5.0  # The pause after finding no place for a replica.
# The pause after a replica has gone, so that one which is evicted does not come straight back.
COOLDOWN_SECONDS = 30.0
UNABLE_SECONDS = 600.0  # How long the nodes of a replica that failed to load are passed over.


@dataclass
class _History:
    """What the autoscaler remembers of one loaded model. Times are the event loop's."""

    pressure: float = 0.0
    paused_until: float = 0.0
    # By ready pipeline: the `idle_since` that it announces, and when this node first saw that.
    idle: dict[str, tuple[float | None, float]] = field(default_factory=dict)
    unable_until: dict[str, float] = field(default_factory=dict)  # By node.
    scaling: asyncio.Lock = field(default_factory=asyncio.Lock)


class Autoscaler:
    """Keeps each loaded model at its fixed number of replicas, or else at what its load needs.

    It adds one replica of a model at a time, and never the first: requests do that.
    """

    def __init__(self, pool: MemoryPool, placer: Placer) -> None:
        self._pool, self._view, self._rpc, self._placer = pool, pool.view, pool.rpc, placer
        self._clock = asyncio.get_running_loop().time
        self._histories: dict[str, _History] = {}  # By model.
        self._rpc.serve(messages.SCALE, self._serve_scale)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                models = sorted({placement.spec.model for placement in self._view.placements()})
                self._histories = {m: self._histories.get(m) or _History() for m in models}
                for model, history in self._histories.items():
                    if self._observe(model, history) and not history.scaling.locked():
                        tasks.create_task(self._scale(model, history))

    async def scale_now(self, model: str) -> None:
        """Wait until `model` has its fixed number of replicas, or as many as there is room for."""
        await self._view.membership.refresh()
        if self._pool.fixed_replicas(model):
            await self._rpc.call(self._placer_for(model), messages.SCALE, model)

    async def _serve_scale(self, model: str) -> None:
        history = self._histories.setdefault(model, _History())
        history.unable_until.clear()
        async with history.scaling:
            await self._view.membership.refresh()
            await self._unload(self._surplus(model, history))
            while self._is_short(model) and await self._add(model, history):
                pass

    def _placer_for(self, model: str) -> str:
        return placer_of(model, self._view.workers() or [self._view.own.id])

    def _observe(self, model: str, history: _History) -> bool:
        """Bring `history` up to date, and return whether this node has something to do."""
        now, ready, seen = self._clock(), self._ready(model), history.idle
        history.idle = {}
        for replica in ready:
            before = seen.get(replica.spec.id)
            is_same = before and before[0] == replica.idle_since
            history.idle[replica.spec.id] = (
                before if before and is_same else (replica.idle_since, now)
            )
        if seen.keys() - history.idle.keys():
            history.paused_until = now + COOLDOWN_SECONDS
        if not ready:
            return False
        # Speeds are costly to predict, and play no part in whether the model is crowded.
        uses = self._uses(ready, [0.0] * len(ready), history)
        history.pressure = next_pressure(history.pressure, uses, POLL_SECONDS)
        may_act = len(ready) > 1 or self._wants_more(model, history)
        if not may_act or self._placer_for(model) != self._view.own.id:
            return False
        return self._wants_more(model, history) or bool(self._surplus(model, history))

    def _ready(self, model: str) -> list[PipelineStatus]:
        return [replica for replica in self._view.replicas(model) if replica.phase is Phase.READY]

    def _uses(
        self, ready: list[PipelineStatus], seconds: list[float], history: _History
    ) -> list[ReplicaUse]:
        def use(replica: PipelineStatus, step: float) -> ReplicaUse:
            idle_since, seen_at = history.idle.get(replica.spec.id, (None, 0.0))
            is_idle = idle_since is not None and idle_since == replica.idle_since
            idle_seconds = self._clock() - seen_at if is_idle else 0.0
            return ReplicaUse(replica.spec.id, step, replica.requests, idle_seconds)

        return list(map(use, ready, seconds))

    def _surplus(self, model: str, history: _History) -> list[PipelineSpec]:
        if len(ready := self._ready(model)) < 2:
            return []
        specs = [replica.spec for replica in ready]
        uses = self._uses(ready, self._placer.planner.step_seconds(specs), history)
        unwanted = surplus(uses, self._pool.fixed_replicas(model))
        return [spec for spec in specs if spec.id in unwanted]

    def _is_short(self, model: str) -> bool:
        return len(self._view.replicas(model)) < (self._pool.fixed_replicas(model) or 0)

    def _wants_more(self, model: str, history: _History) -> bool:
        if self._clock() < history.paused_until or self._pool.queued_loads():
            return False
        if self._pool.fixed_replicas(model):
            return self._is_short(model)
        return history.pressure >= CROWDED_SECONDS

    async def _scale(self, model: str, history: _History) -> None:
        async with history.scaling:
            if unwanted := self._surplus(model, history):
                await self._unload(unwanted)
            elif self._wants_more(model, history):
                if await self._add(model, history):
                    history.pressure = 0.0
                else:
                    history.paused_until = max(
                        history.paused_until, self._clock() + NO_ROOM_SECONDS
                    )

    async def _unload(self, specs: list[PipelineSpec]) -> None:
        async def unload(spec: PipelineSpec) -> None:
            with suppress(Failure):  # Its head is lost.
                request = Unload(spec.id, why="the others are enough")
                await self._rpc.call(spec.head, messages.UNLOAD, request)

        await together(*map(unload, specs))

    async def _add(self, model: str, history: _History) -> bool:
        """Add a replica if there is a place for one, and return whether that was done."""
        while True:
            unable = dict(history.unable_until)
            try:
                return await self._try_to_add(model, history)
            except Exception as error:  # noqa: BLE001 (no model's files may end the node)
                log.warning("%r gets no further replica: %s", model, as_failure(error))
            if history.unable_until == unable:
                return False

    async def _try_to_add(self, model: str, history: _History, retries: int = 2) -> bool:
        view, placer, is_automatic = self._view, self._placer, not self._pool.fixed_replicas(model)
        if not (ready := self._ready(model)) or len(ready) < len(view.replicas(model)):
            return False
        first, now = ready[0].spec, self._clock()
        nodes = nodes_for_replica(first, view.nodes, view.placements(), is_automatic=is_automatic)
        nodes -= {node for node, until in history.unable_until.items() if now < until}
        if not nodes or placer.is_outdated(first):
            return False
        info = await placer.describe(model)
        proposal = await placer.planner.further_replica(
            first, info, nodes, is_automatic=is_automatic
        )
        await view.membership.refresh()
        # The model may have been unloaded meanwhile, which a new replica would undo.
        if not (proposal and (ready := self._ready(model))):
            return False
        if is_automatic:
            *seconds, new = placer.directory.seconds([*(r.spec for r in ready), proposal.spec])
            if not would_be_used(new, self._uses(ready, seconds, history)):
                return False
        number = 1 + max(placement.spec.replica for placement in view.placements(model))
        cause = "requests slowed each other" if is_automatic else "it was asked for"
        why = f"A further replica, since {cause}. {proposal.spec.why}"
        spec = replace(proposal.spec, replica=number, why=why)
        try:
            await placer.start_beside(ready[0], replace(proposal, spec=spec))
        except MustWait:  # Another load took the memory first. Other nodes may still have room.
            await asyncio.sleep(POLL_SECONDS)
            return retries > 0 and await self._try_to_add(model, history, retries - 1)
        except Failure as failure:
            if failure.node or failure.kind.is_remembered:
                blamed = [failure.node] if failure.node else spec.nodes
                history.unable_until |= dict.fromkeys(blamed, self._clock() + UNABLE_SECONDS)
            raise
        return True
