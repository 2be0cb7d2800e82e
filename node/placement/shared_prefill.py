"""Has other nodes help a model's copy with long prompts, by policy/shared_prefill.py."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from inference.core.concurrency import Mailbox, within
from inference.core.failures import Failure, FailureKind
from inference.core.request import EngineRequest
from inference.core.spec import PipelineSpec, SpeculativeConfig
from inference.core.step import Block
from inference.prefix_cache.index import PrefixMatch
from node.cluster.messages import Condition, NodeState, Phase
from node.memory.pool import MemoryPool
from node.placement.policy.shared_prefill import (
    PrefillNode,
    PrefillPlan,
    PrefillProblem,
    decide,
    possible_helpers,
    seconds_alone,
    slowdown_of,
    working_bytes,
)
from node.placement.profiler import Profiler
from node.workers.prefill_pipeline import DecodingCopy, PrefillPipeline
from node.workers.stage_manager import StageManager

log = logging.getLogger(__name__)

UNABLE_SECONDS = 600.0  # How long the helpers of a pipeline that did not work are passed over.
RATIOS_REMEMBERED = 8


class SharedPrefill:
    """The PrefillSharing of one decoding copy. It keeps at most one prefill pipeline."""

    def __init__(
        self, pool: MemoryPool, stages: StageManager, profiler: Profiler, copy: DecodingCopy
    ) -> None:
        self._pool, self._view, self._stages, self._profiler = pool, pool.view, stages, profiler
        self._copy, self._decoder = copy, copy.stage.spec
        # Only the placer measures scratch, and the spec carries it.
        self._profile = replace(copy.shard.profile, scratch=self._decoder.footprints[0].scratch)
        self._clock = asyncio.get_running_loop().time
        self._pipeline: PrefillPipeline | None = None
        self._for_later = Mailbox[PrefillProblem]()
        self._unable_until: dict[str, float] = {}  # By node.
        self._ratios = deque[float](maxlen=RATIOS_REMEMBERED)  # See `slowdown_of`.
        self._last_shared = -1.0

    @property
    def spec(self) -> PipelineSpec | None:
        return self._pipeline.spec if self._pipeline else None

    async def run(self) -> None:
        """Load the pipelines that no prompt waits for, when that slows no request."""
        try:
            while True:
                problem = (await self._for_later.take_all())[-1]
                await self._copy.usage.until_idle()
                plan = self._decide(self._problem(problem.span, problem.snapshots))
                if plan and plan.load_seconds:
                    self._start(plan)
        finally:
            if self._pipeline:
                self._pipeline.life.end(Failure(FailureKind.PIPELINE_LOST, "It was unloaded."))

    async def prefill(
        self, request: EngineRequest, cached: PrefixMatch
    ) -> AsyncGenerator[tuple[Block, ...]]:
        span = range(cached.length, len(request.prompt) - 1)
        problem = self._problem(span, len(request.snapshot_points))
        if not problem or not (plan := self._decide(problem)):
            return
        if plan.is_for_later:
            self._for_later.put(problem)
            return
        self._last_shared = self._clock()
        if plan.load_seconds:
            await within(2 * plan.load_seconds, self._start(plan).ready())
        pipeline = self._pipeline
        if not pipeline or not pipeline.is_ready or pipeline.is_busy:
            return
        working = {s.node: working_bytes(problem, s.start, s.stop) for s in pipeline.spec.stages}
        started = self._clock()
        try:
            async with aclosing(pipeline.prefill(request, cached.blocks, working)) as prefixes:
                async for blocks in prefixes:
                    yield blocks
        except Failure as failure:
            log.warning("%r goes on with a prefill alone: %s", self._decoder.model, failure)
            if failure.kind is FailureKind.INTERNAL:
                pipeline.life.end(failure)
            raise
        taken = self._clock() - started, plan.seconds, seconds_alone(problem)
        message = "%r shared a prefill of %d tokens: %.1f s (predicted %.1f s, or %.1f s alone)"
        log.info(message, self._decoder.model, len(span), *taken)

    async def fetch(self, sequence: int, blocks: tuple[Block, ...]) -> int:
        if not (pipeline := self._pipeline):
            return 0
        if (count := await pipeline.fetch(sequence, blocks)) < len(blocks):
            # As with a cache that several stages fill, whose blocks suit only the same cuts.
            pipeline.life.end(Failure(FailureKind.INTERNAL, "Its blocks do not fit."))
        return count

    def record_prefill(self, request: EngineRequest, cached: int, began: float) -> None:
        span = range(cached, len(request.prompt) + len(request.reply) - 1)
        is_plain = not (request.media or request.score_prompt)
        is_typical = is_plain and len(span) >= 2 * self._copy.config.chunk
        if is_typical and self._last_shared < began and (problem := self._problem(span, 0)):
            ratio = (self._clock() - began) / seconds_alone(problem)
            self._ratios.append(ratio * slowdown_of(self._ratios))

    def _decide(self, problem: PrefillProblem | None) -> PrefillPlan | None:
        pipeline = self._pipeline
        if not problem or (pipeline and (pipeline.is_busy or not pipeline.is_ready)):
            return None
        return decide(problem, pipeline.spec.stages if pipeline else ())

    def _problem(self, span: range, snapshots: int) -> PrefillProblem | None:
        """The cluster as it is now. None if this node is unwell, or has not been measured."""
        view, now, copy = self._view, self._clock(), self._copy
        workers = {node: view.nodes[node] for node in view.workers()}
        is_well = view.own.condition is Condition.WELL and not self._pool.queued_loads()
        if self._decoder.offloads:  # Helpers would need all of their layers' experts in memory.
            return None
        if not is_well or not (decoder := self._describe(view.own)):
            return None
        by_device = {
            node.device_id: helper
            for node in possible_helpers(self._decoder, workers, view.placements())
            if self._unable_until.get(node.id, 0) <= now and (helper := self._describe(node))
        }
        costs, helpers = copy.shard.prefill_costs, list(by_device.values())
        return PrefillProblem(self._profile, costs, copy.config, span, decoder, helpers, snapshots)

    def _describe(self, node: NodeState) -> PrefillNode | None:
        """None for a node whose speed or link has not been measured."""
        decoder, profiler, own = self._decoder, self._profiler, self.spec
        if not (speed := profiler.prefill_speed(node)):
            return None
        others = (each for each in node.leases if not own or each.pipeline != own.id)
        free = node.budget - sum(lease.size for lease in others)
        described = PrefillNode(node.id, speed / slowdown_of(self._ratios), free, lender=decoder.id)
        if node.id == decoder.head:
            return described
        ways = profiler.bandwidth(node.id, decoder.head), profiler.bandwidth(decoder.head, node.id)
        if not (bandwidth := min(way or 0 for way in ways)):
            return None
        ready = (p.spec for p in node.placements if p.phase is Phase.READY)
        lender = next((s.id for s in ready if _has_same_weights(s, decoder)), None)
        copies = (c for c in node.inventory.copies if c.model == decoder.model)
        has_files = any(c.share == "whole" and c.has(decoder.fingerprint) for c in copies)
        return replace(described, bandwidth=bandwidth, lender=lender, has_files=has_files)

    def _start(self, plan: PrefillPlan) -> PrefillPipeline:
        def on_end(reason: Failure) -> None:
            is_blameless = reason.kind.is_loss or reason.kind is FailureKind.LEASE_REFUSED
            if not is_blameless:
                self._pass_over(spec.nodes)
            if self._pipeline is pipeline:
                self._pipeline = None

        if self._pipeline:
            self._pipeline.life.end(Failure(FailureKind.PIPELINE_LOST, "Another is faster."))
        spec = replace(
            self._decoder,
            id=secrets.token_hex(6),
            stages=plan.stages,
            devices=len(plan.stages),
            footprints=tuple(self._profile.footprint(s.start, s.stop) for s in plan.stages),
            speculation=SpeculativeConfig(lookup=False),
            is_prefill_only=True,
        )
        pipeline = PrefillPipeline(spec, self._copy, self._stages, on_end)
        self._pipeline = pipeline
        return pipeline

    def _pass_over(self, nodes: Sequence[str]) -> None:
        now = self._clock()
        still = {node: until for node, until in self._unable_until.items() if until > now}
        self._unable_until = still | dict.fromkeys(nodes, now + UNABLE_SECONDS)


def _has_same_weights(one: PipelineSpec, whole: PipelineSpec) -> bool:
    same = (one.model, one.fingerprint, one.dtype) == (whole.model, whole.fingerprint, whole.dtype)
    return same and len(one.stages) == 1 and not one.group
