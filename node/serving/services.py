"""One node's part in the cluster, wired together."""

import asyncio
from functools import partial

from inference.backend.gateway import Backend
from inference.core.concurrency import together, within
from inference.prefix_cache.disk import DiskCache
from node.base.config import Config
from node.cluster.history import HistorySync
from node.cluster.messages import Condition
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.memory.pool import MemoryPool
from node.models.draft_resolver import DraftResolver
from node.models.registry import ModelRegistry
from node.models.resolver import ModelResolver
from node.placement.autoscaler import Autoscaler
from node.placement.background import preload, rebalance
from node.placement.hub_search import HubSearch
from node.placement.listing import ModelListing
from node.placement.placer import Placer
from node.placement.planner import Planner
from node.placement.profiler import Profiler
from node.placement.shared_prefill import SharedPrefill
from node.placement.tensor_mode import serve_offers
from node.serving.ingress import Ingress
from node.settings.sync import Settings
from node.workers.health_monitor import HealthMonitor
from node.workers.pipeline_manager import PipelineManager
from node.workers.stage_manager import StageManager

DRAIN_SECONDS = 30.0  # How long a node that is leaving waits for its requests.
FINAL_OFFLOAD_SECONDS = 1.0  # How long it then may write prefix-cache blocks to disk.


class Services:
    """Builds one node's cluster services and runs their loops. API routes reach them through it."""

    def __init__(self, config: Config, view: ClusterView, backend: Backend) -> None:
        self.config, self.view, self.backend = config, view, backend
        self.rpc = Rpc(view)
        self.registry = ModelRegistry(config, view, self.rpc, backend)
        self.settings = Settings(config, view, self.rpc)
        self.resolver = ModelResolver(view, self.settings, self.registry)
        self.pool = MemoryPool(view, self.rpc, self.settings)
        disk = DiskCache(config.home / "prefixes", config.disk_cache)
        self.stages = StageManager(view, self.rpc, backend, self.registry, disk, wire=config.wire)
        self.profiler = Profiler(view, self.rpc, backend, view.membership.connect)
        share_prefill = partial(SharedPrefill, self.pool, self.stages, self.profiler)
        self.pipelines = PipelineManager(self.stages, self.pool, self._default_ttl, share_prefill)
        self.planner = Planner(self.pool, self.registry, self.profiler)
        self.drafts = drafts = DraftResolver(self.settings, self.resolver, self.registry)
        self.listing = ModelListing(
            self.pool, self.registry, self.resolver, drafts, self.planner, self.profiler
        )
        self.search = HubSearch(config, self.pool, self.registry, self.listing)
        self.placer = Placer(self.pool, self.registry, drafts, self.planner)
        self.autoscaler = Autoscaler(self.pool, self.placer)
        self.ingress = Ingress(self.pool, self.registry, self.resolver, self.placer)
        self._health_monitor = HealthMonitor(self.stages, self.pipelines, backend)
        self._history = HistorySync(view, self.rpc)
        serve_offers(view, self.rpc)

    async def run(self) -> None:
        await together(
            self._health_monitor.run(),
            self._history.run(),
            self.ingress.requests.run(),
            self.registry.run(),
            self.settings.run(),
            self.profiler.run(),
            self._announce_settings(),
            self.autoscaler.run(),
            rebalance(self.view, self.placer),
            preload(self.view, self.settings, self.resolver, self.placer),
        )

    async def drain(self) -> None:
        """Announce that this node is leaving, let its requests end or move, and offload."""

        async def finish() -> None:
            while (
                self.stages.sequences or self.pipelines.requests or self.ingress.failover.in_flight
            ):
                await asyncio.sleep(0.05)

        self.view.update(condition=Condition.LEAVING)
        # The refresh lets peers tell this from a crash, even if there is nothing to wait for.
        await together(self.view.membership.refresh(), within(DRAIN_SECONDS, finish()))
        await within(FINAL_OFFLOAD_SECONDS, self.stages.offload())

    async def _announce_settings(self) -> None:
        """When settings change, announce what shows them: pipelines and the list of models."""
        while True:
            await self.settings.changed()
            self.pipelines.publish(True)
            self.view.update(inventory=self.view.own.inventory.next_version())

    def _default_ttl(self, model: str) -> float | None:
        own = self.settings.of(model).ttl
        return self.config.ttl if own is None else own
