"""Finds or starts a model's pipeline. One node places each model, so racing requests share it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from cachetools import TTLCache

from inference.core.concurrency import race, together
from inference.core.failures import Failure, FailureKind, as_failure, pipeline_gone
from inference.core.spec import Mode, PipelineSpec
from inference.scheduler.scheduler import MAX_WAITING
from node.base.tasks import SingleFlight
from node.cluster import messages
from node.cluster.messages import (
    Phase,
    PipelineStatus,
    PlaceModel,
    Replicas,
    SetReplicas,
    SetTtl,
    Unload,
)
from node.cluster.methods import Method, RequestT
from node.memory.eviction import LoadedModel
from node.memory.pool import MemoryPool
from node.models.catalog import notice_loss
from node.models.describer import ModelInfo
from node.models.draft_resolver import DraftResolver
from node.models.registry import ModelRegistry
from node.placement.load_queue import LoadQueue, MustWait
from node.placement.planner import Planner, Proposal
from node.placement.policy.plans import placer_of
from node.placement.reasons import record_failed_load, record_load, wanted_nodes
from node.placement.replicas import ReplicaDirectory
from node.placement.starter import PipelineStarter

log = logging.getLogger(__name__)

ATTEMPTS = 5
RETRY_SECONDS = 0.2
FAILURES_REMEMBERED = 256
FAILURE_TTL_SECONDS = 60.0  # A passing fault can look like the model's, so none is kept for good.


class Placer:
    """Returns a ready pipeline for a model, by asking the node that places that model.

    On that node it has the model planned, leases the memory and starts the head, one placement at a
    time for each model. A load that busy models keep out waits in the `LoadQueue`. One that fails
    through the model's own fault is not repeated for FAILURE_TTL_SECONDS, unless its files or its
    draft settings change.
    """

    def __init__(
        self, pool: MemoryPool, registry: ModelRegistry, drafts: DraftResolver, planner: Planner
    ) -> None:
        self._pool, self._view, self._rpc = pool, pool.view, pool.rpc
        self._registry, self._drafts, self.planner = registry, drafts, planner
        self.directory = ReplicaDirectory(pool, planner)
        self._queue = LoadQueue(pool)
        self._starter = PipelineStarter(pool, planner, self._queue)
        self._placing = SingleFlight[PipelineSpec]()
        # By model: the `_load_stamp` at which its load failed, and the failure.
        self._failures: TTLCache[str, tuple[str, Failure]] = TTLCache(
            FAILURES_REMEMBERED, FAILURE_TTL_SECONDS, asyncio.get_running_loop().time
        )
        self._waiting = Counter[str]()  # By model: the callers that wait for its placement.
        self._rpc.serve(messages.PLACE, self._serve_place)

    def is_placer_of(self, model: str) -> bool:
        """Whether this node is the one that places `model`."""
        return bool(self._registry.sources(model)) and self._placer_for(model) == self._view.own.id

    def is_outdated(self, spec: PipelineSpec) -> bool:
        """Whether the next request for the model will replace `spec`, as its files have changed."""
        return self._registry.is_outdated(spec)

    def _placer_for(self, model: str) -> str:
        return placer_of(model, self._possible_placers(model))

    def _possible_placers(self, model: str) -> list[str]:
        if not self._registry.sources(model):
            raise self._registry.not_found(model)
        return self._view.workers() or [self._view.own.id]

    async def pipeline(
        self,
        model: str,
        min_nodes: int | None = None,
        mode: Mode | None = None,
        *,
        is_explicit_load: bool = False,
        prompt: int = 0,
    ) -> PipelineSpec:
        """A ready pipeline of `model` with room for `prompt` tokens, placed or moved if need be.

        That is its first replica.
        An explicit load ignores a remembered failure and insists on `mode`.
        """
        request, attempt = PlaceModel(model, min_nodes, is_explicit_load, mode, prompt), 1
        while True:
            serving = self._view.serving(model)
            if serving and serving.phase is Phase.READY and self._satisfies(request, serving.spec):
                return serving.spec
            members, workers = set(self._view.nodes), self._view.workers()
            try:
                return await self._ask_placer(request)
            except Failure as failure:
                if failure.kind is FailureKind.NODE_MISSING and attempt < ATTEMPTS:
                    # A placer that cannot call this node has not been able to tell it so.
                    await self._view.membership.refresh()
                    if self._view.workers() == workers:
                        raise
                elif not _should_retry(failure, attempt, bool(members - self._view.nodes.keys())):
                    raise
                if failure.kind is FailureKind.NODE_LOST:
                    await notice_loss(self._view, members)
            await asyncio.sleep(RETRY_SECONDS * attempt)
            attempt += 1

    async def _ask_placer(self, request: PlaceModel) -> PipelineSpec:
        """Ask the model's placer, or the next in rank if its disk cannot hold the manifest."""
        nodes = self._possible_placers(request.model)
        while True:
            nodes.remove(placer := placer_of(request.model, nodes))
            try:
                return await self._rpc.call(placer, messages.PLACE, request)
            except Failure as failure:
                if not failure.kind.is_disk_fault or failure.node or not nodes:
                    raise

    async def unload(self, model: str, *, force: bool = False, why: str = "") -> bool:
        """Unload `model`, and wait until its memory is free. False if it was not loaded.

        Running requests finish first, unless `force` is set.
        """
        await self._view.membership.refresh()
        specs = [placement.spec for placement in self._view.placements(model)]
        was_loaded, unloaded = bool(specs), set[str]()
        while specs:
            await together(
                *(self._rpc.call(s.head, messages.UNLOAD, Unload(s.id, force, why)) for s in specs)
            )
            await self._view.membership.refresh()
            unloaded |= {spec.id for spec in specs}
            # A further replica may have been on its way.
            left = (placement.spec for placement in self._view.placements(model))
            specs = [spec for spec in left if spec.replica and spec.id not in unloaded]
        return was_loaded

    async def set_idle_ttl(self, model: str, ttl: float) -> None:
        """Set the idle seconds after which this load of `model` ends."""
        for replica in self._view.replicas(model):
            await self._tell(replica.spec, messages.SET_TTL, SetTtl(replica.spec.id, ttl))

    async def set_replicas(self, model: str, replicas: Replicas) -> None:
        """Set the number of replicas for this load of `model`. The `Autoscaler` acts on it."""
        for spec in [placement.spec for placement in self._view.placements(model)]:
            await self._tell(spec, messages.SET_REPLICAS, SetReplicas(spec.id, replicas))

    async def start_beside(self, first: PipelineStatus, proposal: Proposal) -> None:
        """Start a further replica, with what the load of `first` has set."""
        spec = await self._starter.start(proposal)
        record_load(self._view, spec)
        await self._carry_over(self._view.serving(spec.model) or first, spec)

    async def move_if_better(self, old: PipelineSpec) -> None:
        """Move `old` if it is idle and `Planner.improve` finds a better pipeline."""
        try:
            await self._placing.run(old.model, lambda: self._move(old))
        except Exception as error:  # noqa: BLE001 (no model's files may end the node)
            log.info("%r is not moved: %s", old.model, as_failure(error))

    def _satisfies(self, request: PlaceModel, spec: PipelineSpec) -> bool:
        """Whether `spec` is acceptable, and need not be moved to hold the prompt."""
        return self._is_acceptable(request, spec) and not (
            spec.may_move and self._pool.is_too_small(spec, request.prompt)
        )

    def _is_acceptable(self, request: PlaceModel, spec: PipelineSpec) -> bool:
        """Whether `spec` has the mode asked for, and the model's current files."""
        return request.accepts(spec) and not self._registry.is_outdated(spec)

    async def _serve_place(self, request: PlaceModel) -> PipelineSpec:
        """Place a model, or join the placement that is under way.

        That placement may be for another mode or prompt, in which case this request tries again.
        """
        model, own_attempts = request.model, 0

        def place() -> Coroutine[Any, Any, PipelineSpec]:
            nonlocal own_attempts
            own_attempts += 1
            return self._place_in_turn(replace(request, insists_on_prompt=own_attempts > 1))

        async def until_satisfied() -> PipelineSpec:
            while True:
                try:
                    spec = await self._placing.run(model, place)
                except MustWait:
                    continue  # It had joined a move, which does not queue.
                except Failure as failure:
                    if own_attempts or failure.param not in ("mode", "prompt"):
                        raise
                    continue
                if self._satisfies(request, spec) or (own_attempts > 1 and request.accepts(spec)):
                    return spec

        if self._waiting[model] >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are waiting for this model. Ask again shortly."
            raise Failure(FailureKind.QUEUE_FULL, message)
        self._waiting[model] += 1
        try:
            return await race(until_satisfied(), self._queue.time_out(model))
        finally:
            self._waiting -= Counter([model])
            if not self._waiting[model]:
                self._queue.leave(model)

    async def _place_in_turn(self, request: PlaceModel) -> PipelineSpec:
        """Place a model, queueing for as long as the memory is busy and a caller waits."""
        model, unable = request.model, dict[str, Failure]()
        try:
            while True:
                obstacles = self._queue.obstacles(model)
                try:
                    return await self._place_unless_known_to_fail(request, unable)
                except MustWait as reason:
                    self._require_a_caller(model)
                    self._queue.join(model, reason)
                await self._queue.wait(model, obstacles)
                self._require_a_caller(model)
        finally:
            self._queue.leave(model)

    async def _place_unless_known_to_fail(
        self, request: PlaceModel, unable: dict[str, Failure]
    ) -> PipelineSpec:
        if (existing := await self._existing_pipeline(request.model)) and self._satisfies(
            request, existing
        ):
            return existing
        stamp = await self._load_stamp(request.model)
        failed = self._failures.get(request.model)
        if failed and failed[0] == stamp and not request.is_explicit_load:
            raise replace(failed[1])
        self._failures.pop(request.model, None)
        try:
            return await self._place(request, unable)
        except Exception as error:
            if not isinstance(error, Failure):
                log.exception("Placing %r failed", request.model)
            failure = as_failure(error)
            if not isinstance(failure, MustWait):
                record_failed_load(self._view, request.model, failure)
            # Remember only the model's own faults: not a lack of memory, or a lost peer.
            caused_by_request = request.required_mode or failure.param == "prompt"
            if failure.kind.is_remembered and not caused_by_request:
                self._failures[request.model] = stamp, replace(failure)
            raise replace(failure) from error

    async def _place(self, request: PlaceModel, unable: dict[str, Failure]) -> PipelineSpec:
        """Plan and start a pipeline in place of any other, without the nodes that are `unable`."""
        info = await self.describe(request.model)
        # Look again, since describing the model may have taken long.
        existing = await self._existing_pipeline(request.model)
        if existing and self._satisfies(request, existing):
            return existing
        if existing:
            request = replace(
                request,
                min_nodes=request.min_nodes or existing.min_nodes,
                mode=request.mode or existing.asked_mode,
                insists_on_prompt=True,
            )
        proposal = await self._starter.propose(request, info, unable)
        old = self._view.serving(request.model)
        self._require_a_caller(request.model)
        # The old pipeline ends only after planning, so that a refusal leaves it loaded.
        if existing and not self._is_acceptable(request, existing):
            why = "its files changed" if request.accepts(existing) else "another mode was asked for"
            # Its replies finish on the weights that began them.
            await self.unload(request.model, why=why)
            spec = await self._place(request, unable)  # Draining takes long, so plan again.
        else:
            if existing:
                await self._hand_over(existing, proposal.spec)
            check = partial(self._require_a_caller, request.model)
            spec = await self._starter.start_or_replan(request, info, proposal, unable, check)
            moved = f"to hold {request.prompt:,} tokens" if existing else ""
            record_load(self._view, spec, moved)
        await self._carry_over(old, spec)
        return spec

    def _require_a_caller(self, model: str) -> None:
        """Give up a placement whose callers have all hung up, as it could undo an unload."""
        if not self._waiting[model]:
            raise pipeline_gone()  # A caller that joins at this instant retries.

    async def _hand_over(self, old: PipelineSpec, new: PipelineSpec) -> None:
        """End `old`, and the other replicas on whose nodes `new` is planned."""
        others = [p.spec for p in self._view.placements(old.model) if p.spec.id != old.id]
        for spec in others:
            if not set(spec.nodes).isdisjoint(new.nodes):
                await self._tell(spec, messages.HAND_OVER, spec.id)
        await self._rpc.call(old.head, messages.HAND_OVER, old.id)

    async def _carry_over(self, old: PipelineStatus | None, new: PipelineSpec) -> None:
        """Give `new` the TTL and the number of replicas that `old` had."""
        if old and old.ttl is not None:
            announced = (p for p in self._view.placements(new.model) if p.spec.id == new.id)
            if any(placement.ttl != old.ttl for placement in announced):
                await self._tell(new, messages.SET_TTL, SetTtl(new.id, old.ttl))
        if old and old.replicas:
            await self._tell(new, messages.SET_REPLICAS, SetReplicas(new.id, old.replicas))

    async def _tell(
        self, spec: PipelineSpec, method: Method[RequestT, None], request: RequestT
    ) -> None:
        with suppress(Failure):  # The pipeline has ended already.
            await self._rpc.call(spec.head, method, request)

    async def describe(self, model: str) -> ModelInfo:
        info = await self._registry.describe(model)
        return await self._drafts.with_draft(model, info, may_fetch=True)

    async def _load_stamp(self, model: str) -> str:
        """A string that changes with the model's files, its draft's files or its draft settings."""
        speculation = self._drafts.of(model)
        stamps = [await self._registry.stamp(each) for each in (model, speculation.model) if each]
        return f"{stamps} {speculation}"

    async def _move(self, old: PipelineSpec) -> PipelineSpec:
        info = await self.describe(old.model)
        if not (spec := await self.planner.improve(old, info)):
            return old
        status = next((p for p in self._view.placements(old.model) if p.spec.id == old.id), None)
        is_wider = len(old.stages) < min(len(spec.stages), wanted := wanted_nodes(self._view, old))
        if is_wider and status and status.pinned and not status.requests:
            await self._hand_over(old, spec)  # A pin refuses eviction.
            await self._view.membership.refresh()
        await self._starter.start(Proposal(spec, [LoadedModel(old.id, old.model, {}, None)]))
        why = f"since it is to run on {wanted} nodes" if is_wider else "where it is clearly faster"
        record_load(self._view, spec, why)
        await self._carry_over(status, spec)
        return spec

    async def _existing_pipeline(self, model: str) -> PipelineSpec | None:
        """The pipeline that serves `model`, once it is ready. None if there is none."""
        view = self._view
        await view.membership.refresh()
        if serving := view.serving(model):
            try:
                await self._rpc.call(serving.spec.head, messages.AWAIT_READY, serving.spec.id)
            except Failure as failure:
                if failure.node and not failure.kind.is_retryable:  # Other nodes may do better.
                    raise pipeline_gone() from failure
                raise
            return serving.spec
        if view.placements(model):  # A pipeline on its way out must first give its memory back.
            message = f"{model!r} is being unloaded, once its running requests have ended."
            raise MustWait(FailureKind.MEMORY_IN_USE, message, "model")
        return None


def _should_retry(failure: Failure, attempt: int, a_node_left: bool) -> bool:
    """Whether `failure` may come from an outdated view of the cluster, and attempts remain."""
    # The files that the cluster chose may have left with a node, and another copy may remain.
    lost_files = a_node_left and failure.kind is FailureKind.WEIGHTS_UNAVAILABLE
    return attempt < ATTEMPTS and (failure.kind.is_retryable or lost_files)
