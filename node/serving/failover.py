"""Failover: replays a request on a new pipeline when its own is lost, or has become too small."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from inference.core.concurrency import within
from inference.core.failures import Failure, FailureKind
from inference.core.request import EngineRequest
from inference.core.spec import Mode, PipelineSpec
from node.cluster.events import EventKind, listed
from node.cluster.messages import Condition
from node.memory.pool import MemoryPool
from node.placement.load_queue import MAX_QUEUE_SECONDS
from node.placement.placer import Placer
from node.serving.router import Router

T = TypeVar("T")

RETURN_SECONDS = 60.0  # How long a reply waits for a node that its model needs.
RETRY_SECONDS = 2.0
VIEW_UPDATE_SECONDS = 0.25  # How long to wait for a lost pipeline to leave this node's view.
CRASH_NOTICE_SECONDS = 2.0  # A stage's neighbour sees a crash at once, this node a heartbeat later.


class Failover:
    """Runs each request on one of its model's replicas, and on another pipeline if that goes.

    It gives up after RETURN_SECONDS without progress, or when nodes crash twice at the same token,
    since the request itself may then be what kills them.
    """

    def __init__(self, pool: MemoryPool, placer: Placer) -> None:
        self._pool, self._view, self._placer = pool, pool.view, placer
        self.router = Router(pool, placer.directory)
        self.in_flight = 0  # Requests under way.

    async def run(
        self,
        model: str,
        attempt: Callable[[PipelineSpec], Awaitable[T]],
        progress: Callable[[], int] = lambda: 0,
        fingerprint: str | None = None,
        request: Callable[[], EngineRequest | None] = lambda: None,
    ) -> T:
        """Call `attempt` with one pipeline after another, until it returns.

        Each attempt must resume where the last stopped. `progress` gives the number of tokens of
        prompt and reply so far. Every pipeline has the files of `fingerprint`, by default those of
        the first. `request` gives what the next attempt will send, by which it is routed.
        """
        with self.counted():
            return await self._run(model, attempt, progress, fingerprint, request)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Count a request in `in_flight`, for which a node that is leaving waits."""
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def _run(
        self,
        model: str,
        attempt: Callable[[PipelineSpec], Awaitable[T]],
        progress: Callable[[], int],
        fingerprint: str | None,
        request: Callable[[], EngineRequest | None],
    ) -> T:
        view, clock = self._view, asyncio.get_running_loop().time
        spec, furthest = await self._placer.pipeline(model, prompt=progress()), -1
        failed = set[str]()  # The pipelines that were lost, or had no room for this request.
        while True:
            if fingerprint and not self.router.has_files(spec, fingerprint):
                message = f"The files of {model!r} changed or went during this request. Ask again."
                raise Failure(FailureKind.MODEL_CHANGED, message)
            fingerprint = spec.fingerprint
            nodes, began = view.nodes, clock()
            try:
                async with self.router.route(spec, request(), progress, failed) as spec:
                    return await attempt(spec)
            except Failure as failure:
                if (
                    failure.kind.needs_more_memory
                    and self._is_further(spec)
                    and spec.id not in failed
                ):
                    failed.add(spec.id)  # The first replica may evict or move to make room.
                    spec = await self._placer.pipeline(model, prompt=progress())
                    continue
                if failure.kind.needs_more_memory and self._pool.is_too_small(spec, progress() + 1):
                    spec = await self._larger_pipeline(spec, progress() + 1, failure)
                    continue
                if not failure.kind.is_loss:
                    raise
                loss = failure
            # If a tensor group fails twice at one token, fall back to pipeline mode.
            mode = "pipeline" if spec.group and progress() == furthest else spec.asked_mode
            if progress() > furthest:  # Progress resets the deadline and the count of crashes.
                furthest, deadline = progress(), clock() + RETURN_SECONDS
                may_queue = MAX_QUEUE_SECONDS
                # For each pipeline that has lost a node: its nodes that were healthy before.
                suspects = dict[str, list[str]]()
            elif (elapsed := clock() - began) > RETRY_SECONDS:
                deadline += elapsed  # A long attempt, such as a prefill, is not time spent waiting.
            failed.add(spec.id)
            if loss.kind is FailureKind.NODE_LOST:
                suspects[spec.id] = [n for n in spec.nodes if n in nodes and nodes[n].takes_work]
            if await self._crashed_twice(suspects.values()):
                message = f"Nodes were lost twice at the same point of this request. {loss}"
                raise Failure(FailureKind.NODE_MISSING, f"{message} It is not tried again.")
            if others := self.router.candidates(spec, progress(), failed):
                spec = others[0]
                continue
            await within(VIEW_UPDATE_SECONDS, self._until_gone(spec))
            began = clock()
            spec = await self._next_pipeline(spec, mode, progress(), loss, deadline)
            if loss.kind is FailureKind.PIPELINE_LOST:  # It may have waited for its model's turn.
                queued = min(may_queue, clock() - began)
                deadline, may_queue = deadline + queued, may_queue - queued

    def _is_further(self, spec: PipelineSpec) -> bool:
        """Whether it is any replica but its model's first."""
        return any(replica.spec.id == spec.id for replica in self._view.replicas(spec.model)[1:])

    async def _larger_pipeline(
        self, old: PipelineSpec, tokens: int, shortage: Failure
    ) -> PipelineSpec:
        """Move the model for a reply that has outgrown it, or else raise `shortage`."""
        try:
            spec = await self._placer.pipeline(old.model, prompt=tokens)
        except Failure as failure:
            raise shortage from failure
        if self._pool.is_too_small(spec, tokens):
            raise shortage
        return spec

    async def _crashed_twice(self, pipelines: Collection[list[str]]) -> bool:
        """Whether two of the pipelines, each given by its nodes, had a node that really failed."""

        def twice() -> bool:
            return sum(any(map(self._view.is_failing, nodes)) for nodes in pipelines) > 1

        return len(pipelines) > 1 and await within(CRASH_NOTICE_SECONDS, self._view.until(twice))

    async def _until_gone(self, spec: PipelineSpec) -> None:
        view = self._view
        await view.until(lambda: all(p.spec.id != spec.id for p in view.replicas(spec.model)))

    async def _next_pipeline(
        self, old: PipelineSpec, mode: Mode | None, tokens: int, loss: Failure, deadline: float
    ) -> PipelineSpec:
        """Place the model again. If that needs a node that is away, retry until `deadline`."""
        view, clock, why = self._view, asyncio.get_running_loop().time, ""
        while clock() < deadline:
            members = view.own.reachable_peers
            try:
                spec = await self._placer.pipeline(old.model, old.min_nodes, mode, prompt=tokens)
            except Failure as failure:
                # The placer may have lost a node that this one still reaches.
                names_a_node = failure.kind in (FailureKind.NODE_LOST, FailureKind.NODE_MISSING)
                is_away = names_a_node or self._missing(old)
                if not (is_away and failure.kind.may_clear_when_a_node_returns):
                    raise
                if not why and (away := [view.name_of(node) for node in self._missing(old)]):
                    message = f"{old.model} waits for {listed(away)}, and cannot run elsewhere."
                    view.record(EventKind.WAITING, old.model, message, away)
                why = str(failure)
                await within(RETRY_SECONDS, self._until_members_differ(members))
                continue
            return spec
        names = ", ".join(repr(view.name_of(node)) for node in self._missing(old))
        gone = f"{names} went away and did not return in {RETURN_SECONDS:.0f} s." if names else loss
        view.record(EventKind.FAILED, old.model, f"The replies of {old.model} failed. {gone}")
        raise Failure(FailureKind.NODE_MISSING, f"{gone} {why}".strip())

    async def _until_members_differ(self, members: tuple[str, ...]) -> None:
        await self._view.until(lambda: self._view.own.reachable_peers != members)

    def _missing(self, spec: PipelineSpec) -> list[str]:
        nodes = self._view.nodes
        gone = (Condition.LEAVING, Condition.STUCK)
        return [node for node in spec.nodes if node not in nodes or nodes[node].condition in gone]
