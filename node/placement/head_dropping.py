"""Has loaded models drop their draft heads, where that makes room for another model."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from inference.core.failures import Failure
from inference.core.spec import PipelineSpec
from node.cluster.messages import DROP_DRAFT_HEAD, Phase
from node.memory.pool import MemoryPool
from node.placement.planner import Proposal
from node.placement.policy.admission import ClusterMemory

Propose = Callable[[Callable[[ClusterMemory], ClusterMemory]], Awaitable[Proposal]]


async def drop_heads_for(pool: MemoryPool, model: str, propose: Propose) -> None:
    """Drop the heads without which `model` fits, stays in memory, or evicts fewer models.

    `propose` plans `model` on the cluster's memory, as changed by the function that it is given.
    """

    async def harm(dropping: Sequence[PipelineSpec]) -> tuple[float, int]:
        try:
            proposal = await propose(partial(after_dropping, dropping))
        except Failure:
            return math.inf, 0
        return proposal.spec.offloads, sum(not victim.is_extra for victim in proposal.victims)

    ready = (each.spec for each in pool.view.placements() if each.phase is Phase.READY)
    specs = [spec for spec in ready if spec.droppable_bytes and spec.model != model]
    if not (specs and any(now := await harm([])) and (least := await harm(specs)) < now):
        return
    for spec in list(specs):
        if await harm(others := [each for each in specs if each is not spec]) <= least:
            specs = others
    for spec in specs:
        with suppress(Failure):  # The pipeline has ended, which frees more.
            await pool.rpc.call(spec.head, DROP_DRAFT_HEAD, spec.id)
    await pool.view.membership.refresh()


def after_dropping(specs: Sequence[PipelineSpec], memory: ClusterMemory) -> ClusterMemory:
    """`memory` as it would be if these pipelines dropped their draft heads."""
    by_id = {spec.id: spec for spec in specs if spec.head in memory.free}
    free, when_idle, loaded_models = dict(memory.free), dict(memory.when_idle), []
    for loaded in memory.loaded_models:
        sizes = dict(loaded.sizes)
        if (spec := by_id.get(loaded.pipeline)) and spec.head in sizes:
            sizes[spec.head] -= spec.droppable_bytes
            free[spec.head] += spec.droppable_bytes
            when_idle[spec.head] += spec.droppable_bytes * loaded.pinned
        loaded_models.append(replace(loaded, sizes=sizes))
    return replace(memory, free=free, when_idle=when_idle, loaded_models=loaded_models)
