"""This node's part of the cluster's queue of loads. policy/queueing.py has the rules."""

import asyncio
from dataclasses import dataclass, field
from typing import NoReturn

from inference.core.concurrency import within
from inference.core.failures import Failure, FailureKind
from node.cluster.messages import MemoryClaim, QueuedLoad
from node.memory.pool import MemoryPool
from node.placement.policy.queueing import ahead_of, next_ticket

MAX_QUEUE_SECONDS = 300.0  # How long a request waits for other models to make room.
# A queued load is planned again when the pipelines change, within these bounds.
MIN_REPLAN_SECONDS, MAX_REPLAN_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class MustWait(Failure):
    """A load cannot begin yet, and should queue with `claim`. It never leaves the placer."""

    claim: MemoryClaim = field(default_factory=MemoryClaim)


class LoadQueue:
    """The waiting loads of the models that this node places, which it announces in its state."""

    def __init__(self, pool: MemoryPool) -> None:
        self._pool, self._view = pool, pool.view
        self._loads: dict[str, tuple[QueuedLoad, str]] = {}  # By model, with why each waits.

    def join(self, model: str, reason: MustWait) -> None:
        """Queue `model`, or change its claim if it has a ticket already."""
        queued = self._loads.get(model)
        ticket = queued[0].ticket if queued else next_ticket(self._pool.queued_loads())
        self._loads[model] = QueuedLoad(model, ticket, reason.claim), reason.message
        self._publish()

    def leave(self, model: str) -> None:
        if self._loads.pop(model, None):
            self._publish()

    def obstacles(self, model: str) -> object:
        """A value that changes when `model` may have come to fit."""
        pipelines = [(p.spec.id, p.phase, p.idle_since is None) for p in self._view.placements()]
        return pipelines, ahead_of(model, self._pool.queued_loads()), set(self._view.nodes)

    async def wait(self, model: str, obstacles: object) -> None:
        """Wait until `obstacles` is out of date, or `model` has left the queue, or for a while."""

        def has_changed() -> bool:
            return model not in self._loads or self.obstacles(model) != obstacles

        await asyncio.sleep(MIN_REPLAN_SECONDS)
        await within(MAX_REPLAN_SECONDS, self._view.until(has_changed))

    async def time_out(self, model: str) -> NoReturn:
        """Raise once MAX_QUEUE_SECONDS have passed and `model` is queued. Loading has no limit."""
        await asyncio.sleep(MAX_QUEUE_SECONDS)
        await self._view.until(lambda: model in self._loads)
        message = f"This request waited {MAX_QUEUE_SECONDS:.0f} s for memory. "
        raise Failure(FailureKind.MEMORY_IN_USE, message + self._loads[model][1], "model")

    def _publish(self) -> None:
        self._view.update(queued_loads=tuple(load for load, _ in self._loads.values()))
