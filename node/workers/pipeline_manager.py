"""The pipelines of which this node is the head, and the calls that reach them."""

from collections.abc import Callable

from inference.core.failures import pipeline_gone
from inference.core.spec import PipelineSpec
from node.cluster import messages
from node.cluster.load import PipelineLoad
from node.cluster.messages import AskLoad, Choose, SetReplicas, SetTtl, Unload
from node.memory.pool import MemoryPool
from node.workers.adapters import StageAdapters
from node.workers.pipeline import Pipeline, PipelineHost
from node.workers.prefill_pipeline import DecodingCopy, PrefillSharing
from node.workers.stage_manager import StageManager


class PipelineManager:
    """Holds the pipelines that this node heads, by id, and serves the calls to them."""

    def __init__(
        self,
        stages: StageManager,
        pool: MemoryPool,
        default_ttl: Callable[[str], float | None],
        share_prefill: Callable[[DecodingCopy], PrefillSharing],
    ) -> None:
        self._stages = stages
        self._host = PipelineHost(
            stages, pool, default_ttl, self.publish, self._forget, share_prefill
        )
        self._pipelines: dict[str, Pipeline] = {}
        self._stage_adapters = StageAdapters(stages)
        rpc, get = stages.rpc, self._get
        rpc.serve(messages.START, self._start)
        rpc.serve(messages.AWAIT_READY, lambda pipeline: get(pipeline).ready())
        rpc.serve_stream(messages.GENERATE, lambda request: get(request.pipeline).generate(request))
        rpc.serve(messages.RUN_JOB, lambda request: get(request.pipeline).run_job(request))
        rpc.serve(messages.SET_TTL, self._set_ttl)
        rpc.serve(messages.SET_REPLICAS, self._set_replicas)
        rpc.serve(messages.ASK_LOAD, self._load)
        rpc.serve(messages.CHOOSE, self._choose)
        rpc.serve(messages.UNLOAD, self._unload)
        rpc.serve(messages.HAND_OVER, lambda pipeline: get(pipeline).hand_over())
        rpc.serve(messages.DROP_DRAFT_HEAD, lambda pipeline: get(pipeline).drop_draft_head())
        rpc.serve(messages.MARK_FOR_EVICTION, lambda pipeline: get(pipeline).mark_for_eviction())
        rpc.serve(messages.EVICT, self._evict)
        rpc.serve(messages.CANCEL_EVICTION, self._cancel_eviction)
        rpc.serve(
            messages.SHRINK_PREFIX_CACHE,
            lambda request: get(request.pipeline).shrink_prefix_cache(request),
        )

    @property
    def requests(self) -> int:
        """The sequences and jobs that this node's pipelines are running or have queued."""
        return sum(pipeline.usage.requests for pipeline in self._pipelines.values())

    def publish(self, urgent: bool) -> None:
        """Announce the pipelines to the cluster, which also renews their leases."""
        placements = tuple(pipeline.placement() for pipeline in self._pipelines.values())
        self._stages.view.update(urgent=urgent, placements=placements)

    def _forget(self, pipeline: str) -> None:
        del self._pipelines[pipeline]
        self.publish(True)

    def _get(self, pipeline: str) -> Pipeline:
        if pipeline not in self._pipelines:
            raise pipeline_gone()
        return self._pipelines[pipeline]

    async def _start(self, spec: PipelineSpec) -> None:
        if spec.id not in self._pipelines:
            self._pipelines[spec.id] = Pipeline(self._stages.get(spec.id), self._host)
            self.publish(True)
        await self._pipelines[spec.id].ready()

    async def _set_ttl(self, request: SetTtl) -> None:
        self._get(request.pipeline).set_ttl(request.ttl)

    async def _set_replicas(self, request: SetReplicas) -> None:
        self._get(request.pipeline).replicas = request.replicas
        self.publish(True)

    async def _load(self, request: AskLoad) -> PipelineLoad:
        return self._get(request.pipeline).load(request)

    async def _choose(self, request: Choose) -> int:
        return self._get(request.pipeline).choose(request.ingress)

    async def _unload(self, request: Unload) -> None:
        if pipeline := self._pipelines.get(request.pipeline):
            await pipeline.unload(force=request.force, why=request.why)

    async def _evict(self, pipeline: str) -> None:
        if pipeline in self._pipelines:
            await self._pipelines[pipeline].evict()

    async def _cancel_eviction(self, pipeline: str) -> None:
        self._get(pipeline).usage.cancel_eviction()
