"""What a node reports about itself each second."""

import asyncio
import logging
import os
import time

import psutil

from inference.backend.gateway import Backend
from inference.core.concurrency import together, within
from inference.core.spec import MemoryUse
from node.base.config import parse_size
from node.cluster.health import Watchdog
from node.cluster.messages import Condition
from node.workers.pipeline_manager import PipelineManager
from node.workers.stage_manager import StageManager

log = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
# A machine with less available is short of memory. RINGLET_KEEP_FREE overrides this.
KEEP_FREE = "256MB"


class HealthMonitor:
    """Publishes this node's leases, statistics, memory use and condition."""

    def __init__(self, stages: StageManager, pipelines: PipelineManager, backend: Backend) -> None:
        self._stages, self._pipelines, self._backend = stages, pipelines, backend
        self._view = stages.view
        self._keep_free = parse_size(os.environ.get("RINGLET_KEEP_FREE", KEEP_FREE))
        self._watchdog = Watchdog()

    async def run(self) -> None:
        await self._stages.limit_memory()
        await together(self._report(), self._poll_memory())

    async def _report(self) -> None:
        view = self._view
        while True:
            members = dict(view.membership.members)
            rtt_ms = {node: round(m.rtt * 1000, 2) for node, m in members.items() if m.rtt}
            view.update(urgent=False, sequences=self._stages.sequences, rtt_ms=rtt_ms)
            self._stages.publish(urgent=False)
            self._pipelines.publish(urgent=False)
            if (condition := self._condition()) is not view.own.condition:
                log.warning("This node is now: %s", condition.replace("_", " "))
                view.update(condition=condition)
            await within(REPORT_SECONDS, self._until_members_change())

    async def _poll_memory(self) -> None:
        """This queues behind the executor's jobs, so it runs apart from `_report`."""
        while True:
            uses = [await self._backend.memory_use(), *self._stages.ranks_memory()]
            memory = MemoryUse(sum(use.active for use in uses), sum(use.peak for use in uses))
            self._view.update(urgent=False, memory=memory)
            await asyncio.sleep(REPORT_SECONDS)

    def _condition(self) -> Condition:
        if self._view.own.condition is Condition.LEAVING:
            return Condition.LEAVING
        # The executor gets a job each second, so its count moves unless one job holds it up.
        progress = self._backend.executor.jobs_done, sum(x.loaded for x in self._view.own.leases)
        if self._watchdog.is_stuck(progress, time.monotonic(), time.process_time()):
            return Condition.STUCK
        short = psutil.virtual_memory().available < self._keep_free
        return Condition.SHORT_OF_MEMORY if short else Condition.WELL

    async def _until_members_change(self) -> None:
        before = self._view.own.reachable_peers
        await self._view.until(lambda: self._view.own.reachable_peers != before)
