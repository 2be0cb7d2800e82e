"""Starts a planned pipeline, and plans again without the nodes that cannot load their stages."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from inference.core.failures import Failure, FailureKind
from inference.core.spec import PipelineSpec
from node.cluster import messages
from node.cluster.messages import PlaceModel
from node.memory.pool import MemoryPool
from node.models.describer import ModelInfo
from node.placement.head_dropping import drop_heads_for
from node.placement.load_queue import LoadQueue, MustWait
from node.placement.planner import Planner, Proposal
from node.placement.policy.queueing import claim_of
from node.workers.stage_manager import release_everywhere

log = logging.getLogger(__name__)

STOPPED_BY_A_USER = (FailureKind.MODEL_UNLOADED, FailureKind.DOWNLOAD_CANCELLED)


class PipelineStarter:
    """Turns a proposal into a ready pipeline.

    `unable` is one placement's record of the nodes that failed to load, with each one's Failure.
    """

    def __init__(self, pool: MemoryPool, planner: Planner, queue: LoadQueue) -> None:
        self._pool, self._planner, self._queue = pool, planner, queue

    async def propose(
        self, request: PlaceModel, info: ModelInfo, unable: dict[str, Failure]
    ) -> Proposal:
        """Plan without the nodes that are `unable`. If they are needed, raise the first's error.

        Other models first drop any draft heads that are in the way.
        """
        plan = partial(self._planner.propose, request, excluding=unable)
        lean = info.without_head or info
        await drop_heads_for(self._pool, request.model, lambda change: plan(lean, restrict=change))
        try:
            return await plan(info)
        except Failure as refusal:
            if not unable:
                raise
            raise _without_nodes(refusal, next(iter(unable.values()))) from None

    async def start_or_replan(
        self,
        request: PlaceModel,
        info: ModelInfo,
        proposal: Proposal,
        unable: dict[str, Failure],
        require_a_caller: Callable[[], None],
    ) -> PipelineSpec:
        """Start `proposal`, or else a plan without the nodes that cannot load their stages.

        If a tensor group fails, the layers are split instead.
        """
        while True:
            spec = proposal.spec
            try:
                return await self.start(proposal)
            except Failure as failure:
                if isinstance(failure, MustWait) or failure.kind in STOPPED_BY_A_USER:
                    raise
                if spec.group and not request.required_mode:
                    log.warning(
                        "%r will be a pipeline, since its group failed: %s", spec.model, failure
                    )
                elif failure.node and not spec.group:
                    unable[failure.node] = failure
                    # Each further try might evict other models, for a load that cannot succeed.
                    if sum(each.kind.is_remembered for each in unable.values()) > 1:
                        raise
                    log.warning("Planning %r without a node: %s", spec.model, failure)
                else:
                    raise
            request = replace(request, mode="pipeline", insists_on_prompt=False)
            proposal = await self.propose(request, info, unable)
            require_a_caller()

    async def start(self, proposal: Proposal) -> PipelineSpec:
        """Lease each stage's memory, then evict the victims, then have the head load the model.

        Raises MustWait if the memory turns out to be taken, or a victim to be busy.
        """
        spec, pool = proposal.spec, self._pool
        claim = claim_of(spec.stages, proposal.victims)
        try:
            await pool.claim(messages.RESERVE, spec, claim.sizes, proposal.victims)
        except Failure as failure:
            await release_everywhere(pool.view, pool.rpc, spec)
            if failure.kind is FailureKind.LEASE_REFUSED:
                raise MustWait(failure.kind, failure.message, claim=claim) from None
            raise
        self._queue.leave(spec.model)
        await pool.rpc.call(spec.head, messages.START, spec)
        return spec


def _without_nodes(refusal: Failure, stage_failure: Failure) -> Failure:
    """What to raise if a stage failed, and planning without its node gave `refusal`."""
    # The other nodes will do once they are idle, unless the model itself may be at fault.
    if refusal.kind is FailureKind.MEMORY_IN_USE and not stage_failure.kind.is_remembered:
        return refusal
    return replace(stage_failure, param="prompt") if refusal.param == "prompt" else stage_failure
