"""The life of one pipeline, on its head."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from inference.core.concurrency import FairSemaphore, race, within
from inference.core.failures import (
    Failure,
    FailureKind,
    lease_refused,
    out_of_memory,
    pipeline_gone,
)
from inference.core.jobs import Job, JobResult
from inference.core.outputs import EngineOutput
from inference.core.request import Tokens
from inference.engine.head import Engine
from inference.engine.stats import EngineStats
from inference.spec_decode.sparse_prefill import sparsify_prompt
from node.base.tasks import Lifetime
from node.cluster.events import EventKind
from node.cluster.load import LoadTracker, PipelineLoad, PromptDigest, RecentPrompts
from node.cluster.messages import (
    AskLoad,
    Condition,
    Generate,
    Phase,
    PipelineStatus,
    Replicas,
    RunJob,
    ShrinkPrefixCache,
)
from node.memory.eviction import LINGER_SECONDS, UsageTracker, turn_seconds
from node.memory.pool import MemoryPool, PipelineAllocator
from node.workers import retirement
from node.workers.adapters import PipelineAdapters
from node.workers.engine_runner import EngineRunner
from node.workers.prefill_pipeline import DecodingCopy, PrefillSharing
from node.workers.stage import HeldStage, logging_errors
from node.workers.stage_manager import StageManager, release_everywhere

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
RELIEF_SECONDS = 3.0  # How long a node needs to report memory that has just been freed.
_TOLD_ELSEWHERE = (FailureKind.NODE_LOST, FailureKind.PIPELINE_LOST)


@dataclass(frozen=True)
class PipelineHost:
    """What a pipeline needs of its node."""

    stages: StageManager
    pool: MemoryPool
    default_ttl: Callable[[str], float | None]  # By model.
    publish: Callable[[bool], None]  # Announces the node's pipelines. True means urgently.
    forget: Callable[[str], None]  # Takes the id of a pipeline that has ended.
    share_prefill: Callable[[DecodingCopy], PrefillSharing]


class Pipeline:
    """One pipeline on its head: takes its requests, and releases its stages at the end.

    It goes from LOADING to READY to DRAINING. It ends when it is unloaded, evicted or idle past its
    ttl, when another pipeline of its model supersedes it, when its turn is over and a queued model
    needs its memory, or when one of its nodes goes.
    """

    def __init__(self, stage: HeldStage, host: PipelineHost) -> None:
        self.spec, self.phase = stage.spec, Phase.LOADING
        self.usage = UsageTracker(lambda: host.publish(host.pool.is_claimed(stage.spec.id)))
        self._stage, self._host, self._view = stage, host, host.stages.view
        self._allocator = PipelineAllocator(self.spec, host.pool)
        self._adapters = PipelineAdapters(self.spec, host.pool, self._allocator)
        self._runner = runner = EngineRunner(
            stage, host.stages, self._allocator, self.usage, host.share_prefill
        )
        self._ttl: float | None = None
        self._profile_ttl: float | None = None
        self.replicas: Replicas | None = None  # As a load has set it.
        self._load, self._recent = LoadTracker(), RecentPrompts()
        self._choices = Counter[str]()  # By ingress.
        # For work that goes straight to the executor's queue. One runs while the next waits there.
        self._turns = FairSemaphore(total=2)
        self._is_evicted = False
        self._why_unloaded = ""
        self._clock = asyncio.get_running_loop().time
        self._started, self._turn_ends = self._clock(), math.inf
        self._ready, self._retiring = asyncio.Event(), asyncio.Event()
        self._life = Lifetime(
            lambda: race(runner.run(self._become_ready), runner.until_stage_ends(), self._retire()),
            self._clean_up,
        )

    @property
    def ttl(self) -> float | None:
        """The seconds that it may stay idle, or None for ever."""
        if self._host.pool.is_pinned(self.spec.model):
            return None
        ttls = self._profile_ttl, self._ttl, self._host.default_ttl(self.spec.model)
        return next((ttl for ttl in ttls if ttl is not None), None)

    def placement(self) -> PipelineStatus:
        loading = round(self._clock() - self._started, 1) if self.phase is Phase.LOADING else 0
        stats = self._runner.engine.stats() if self._runner.engine else EngineStats()
        stats = replace(stats, drafter_failure=stats.drafter_failure or self._stage.draft_failure)
        return PipelineStatus(
            self.spec,
            self.phase,
            self.usage.idle_since,
            self._host.pool.is_kept(self.spec),
            self.ttl,
            loading,
            stats,
            self.usage.ready_since,
            self.usage.requests,
            self.replicas,
            self._runner.sharing.spec if self._runner.sharing else None,
            adapters=self._adapters.names,
        )

    def load(self, request: AskLoad) -> PipelineLoad:
        if self.phase is not Phase.READY:
            raise pipeline_gone()
        others = self._load.load(request.prompt, request.ingress.__ne__)
        cached = self._recent.cached_tokens(request.prompt)
        choices = self._choices.total() - self._choices[request.ingress]
        return others + PipelineLoad(cached_tokens=cached, choices=choices)

    def choose(self, ingress: str) -> int:
        """Count a choice by `ingress`, and return the number of those by other ingresses."""
        self._choices[ingress] += 1
        return self._choices.total() - self._choices[ingress]

    async def ready(self) -> None:
        await self._life.wait_for_event(self._ready)

    async def generate(self, call: Generate) -> AsyncGenerator[EngineOutput]:
        """Stream one sequence, and keep what routing needs to know of it."""
        prompt, reply = PromptDigest.of(call.request), list(call.request.reply)
        prefill = prompt.length - self._recent.cached_tokens(prompt)
        try:
            with self._load.track(call.ingress, prompt, lambda: prefill):
                async with aclosing(self._generate(call)) as outputs:
                    async for output in outputs:
                        prefill = 0 if output.tokens else prefill
                        reply += (token.id for token in output.tokens)
                        yield output
        finally:
            if len(reply) > len(call.request.reply):
                self._recent.add(PromptDigest.of(replace(call.request, reply=tuple(reply))))

    async def _generate(self, call: Generate) -> AsyncGenerator[EngineOutput]:
        async with self._use(), self._adapters.use(call.request.adapter):
            assert self._runner.engine
            self._profile_ttl, request = call.ttl, call.request
            if fraction := self.spec.speculation.sparse_prefill:
                async with self._turns.turn(request.tenant):
                    request = await sparsify_prompt(request, fraction, self._attention_scores)
            encoder_memory, executor = None, self._stage.executor
            if request.media and (shard := self._stage.shard):
                async with self._turns.turn(request.tenant):
                    encoder_memory = await executor.run(shard.encoder_memory, request.media)
            began = self._clock() if self.usage.requests == 1 else None
            async with aclosing(self._runner.engine.generate(request, encoder_memory)) as outputs:
                async for output in outputs:
                    if began is not None and output.tokens:
                        if self._runner.sharing and self.usage.requests == 1:
                            self._runner.sharing.record_prefill(request, output.cached, began)
                        began = None
                    yield output

    async def run_job(self, call: RunJob) -> JobResult:
        with self._load.track(call.ingress, PromptDigest()):
            return await self._run_job(call.job, call.tenant)

    async def _run_job(self, job: Job, tenant: str) -> JobResult:
        async with self._use(), self._turns.turn(tenant):
            if not (task_model := self._stage.task_model):
                raise pipeline_gone()
            return await self._stage.executor.run(task_model.work, job)

    async def shrink_prefix_cache(self, request: ShrinkPrefixCache) -> None:
        if request.fraction == 1 and not request.offload:
            self._recent.clear()
        if self._runner.engine:
            await race(
                self._runner.engine.shrink_prefix_cache(request.fraction, offload=request.offload),
                self._until_ended(),
            )

    def set_ttl(self, ttl: float) -> None:
        self._ttl, self._profile_ttl = ttl, None
        if self.phase is Phase.READY:
            self.usage.restart_idle_timer()

    async def unload(self, *, force: bool = False, why: str = "") -> None:
        """End after the running requests, or at once if `force`, and wait for the release."""
        self._why_unloaded = why or "that was asked for"
        if force or self.phase is Phase.LOADING:
            self._enter(Phase.DRAINING)
            message = f"{self.spec.model!r} was unloaded. Ask again to load it."
            self._life.end(Failure(FailureKind.MODEL_UNLOADED, message))
        self._retiring.set()
        await self._life.wait_cleaned_up()

    async def hand_over(self) -> None:
        """End at once. Running requests are replayed on the pipeline that takes its place."""
        self._enter(Phase.DRAINING)
        self._life.end(pipeline_gone())
        await self._life.wait_cleaned_up()

    async def drop_draft_head(self) -> None:
        async def free() -> None:
            await self._stage.drop_draft(self.spec)
            await self._allocator.shrink_head(self.spec)
            self._host.publish(True)

        if self.phase is Phase.READY and self.spec.droppable_bytes:
            assert isinstance(self._runner.engine, Engine)
            self._runner.engine.stop_drafter()
            self.spec = self.spec.without_draft_head()
            await asyncio.shield(race(free(), self._until_ended()))  # The caller may hang up.

    async def mark_for_eviction(self) -> None:
        if self._host.pool.is_kept(self.spec):
            raise lease_refused("A model that was to make room is pinned.")
        await self.usage.mark_for_eviction(even_if_busy=self._host.pool.is_extra(self.spec))

    async def evict(self) -> None:
        if not self.usage.is_marked and self.phase is not Phase.DRAINING:
            raise lease_refused("A model that was to make room is in use again.")
        self._is_evicted = True
        # Only an extra replica is marked while it has requests, and those move to another.
        await (self.hand_over() if self.usage.requests else self.unload())

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[None]:
        """Count a request as running. The pipeline may be evicted while the request waits."""
        if self.phase is not Phase.READY:
            raise pipeline_gone()
        async with self.usage.use():
            if self.phase is not Phase.READY:
                raise pipeline_gone()
            yield

    async def _attention_scores(self, tokens: Tokens) -> list[float]:
        """The draft model's attention to each token, by which sparse prefill chooses."""
        if not (shard := self._stage.shard):
            raise pipeline_gone()
        return await self._stage.executor.run(shard.attention, tokens)

    async def _become_ready(self) -> None:
        view = self._view
        if self.spec.speculation.sparse_prefill:  # A draft model unfit for it must fail the load.
            await self._attention_scores((0, 1))
        await self._runner.warm_up()
        if self.phase is Phase.LOADING:
            self._enter(Phase.READY)
        self._turn_ends = self._clock() + turn_seconds(self._clock() - self._started)
        self.usage.restart_idle_timer()
        await view.membership.refresh()  # So that every node knows before any caller does.
        self.usage.restart_idle_timer()
        self._ready.set()
        parts = (f"{view.name_of(s.node)!r} [{s.start}, {s.stop})" for s in self.spec.stages)
        held = "slices of layers" if self.spec.group else "layers"
        log.info("%r is ready, with %s on %s", self.spec.model, held, ", ".join(parts))
        await self._relieve_memory()

    async def _relieve_memory(self) -> None:
        """While a machine is short of memory, free some and look again.

        The prefix cache goes first. Then the newest request is stopped, or an idle model unloaded.
        """
        while True:
            await self._view.until(lambda: self._nodes_in(Condition.SHORT_OF_MEMORY))
            await self.shrink_prefix_cache(ShrinkPrefixCache(self.spec.id, 1))
            await asyncio.sleep(RELIEF_SECONDS * (1 if self.usage.idle_since is None else 0.5))
            if not self._nodes_in(Condition.SHORT_OF_MEMORY):
                continue
            if self.usage.idle_since is None and self._runner.engine:
                self._runner.engine.stop_newest(out_of_memory())
            elif not self._host.pool.is_kept(self.spec):
                self._why_unloaded = "a machine was short of memory"
                self._retiring.set()

    async def _until_ended(self) -> None:
        raise await self._life.wait_for_end()

    async def _retire(self) -> None:
        """Once the pipeline must go, drain it and raise to end it.

        It ends at once if a node is leaving and its requests fit on the other nodes.
        """
        while True:
            while not retirement.must_drain(inputs := self._retirement_inputs()):
                await within(POLL_SECONDS, self._retiring.wait())
            why = retirement.why_it_drains(inputs)
            self._enter(Phase.DRAINING)
            await race(self.usage.until_idle(), self._view.until(self._can_stop_draining))
            if not retirement.is_needed_again(self._retirement_inputs()):
                break
            self._enter(Phase.READY)
        self._why_unloaded = self._why_unloaded or why
        # Shrinking by 0 waits for the stages to save the last reply's blocks.
        await within(POLL_SECONDS, self.shrink_prefix_cache(ShrinkPrefixCache(self.spec.id, 0)))
        raise pipeline_gone()

    def _can_stop_draining(self) -> bool:
        inputs = self._retirement_inputs()
        return retirement.can_hand_over(inputs) or retirement.is_needed_again(inputs)

    def _retirement_inputs(self) -> retirement.RetirementInputs:
        spec, pool, usage, ttl, room = self.spec, self._host.pool, self.usage, self.ttl, None
        if self._nodes_in(Condition.LEAVING):
            available, nodes = pool.available(spec.model), self._view.nodes
            room = sum(size for node, size in available.items() if nodes[node].takes_work)
        overstays = usage.idle_seconds < LINGER_SECONDS and self._clock() >= self._turn_ends
        return retirement.RetirementInputs(
            spec,
            self._other_replicas(),
            time.time(),
            is_busy=self._is_busy,
            was_asked_to_end=self._retiring.is_set(),
            exceeded_ttl=ttl if ttl is not None and usage.has_been_idle_for(ttl) else None,
            blocks_queued_load=overstays and pool.is_claimed(spec.id) and not pool.is_kept(spec),
            room_after_leaving=room,
        )

    @property
    def _is_busy(self) -> bool:
        return self._ready.is_set() and self.usage.idle_since is None

    def _other_replicas(self) -> list[PipelineStatus]:
        return [p for p in self._view.replicas(self.spec.model) if p.spec.id != self.spec.id]

    def _nodes_in(self, condition: Condition) -> list[str]:
        nodes = self._view.nodes
        return [n for n in self.spec.nodes if n in nodes and nodes[n].condition is condition]

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._host.publish(True)

    def _record_end(self, reason: Failure) -> None:
        """The placer records a move or a failed load, and whoever evicts records that."""
        model = self.spec.model
        what = f"A replica of {model}" if self._other_replicas() else model
        if self._why_unloaded and not self._is_evicted:
            message = f"{what} was unloaded, since {self._why_unloaded}."
            self._view.record(EventKind.UNLOADED, model, message)
        elif self._ready.is_set() and reason.kind not in _TOLD_ELSEWHERE:
            self._view.record(EventKind.FAILED, model, f"{what} failed. {reason}")

    async def _clean_up(self, reason: Failure) -> None:
        planned = self.phase is Phase.DRAINING
        if planned:
            log.info("Unloading %r", self.spec.model)
        else:
            log.warning("Dropping %r: %s", self.spec.model, reason)
        # Its requests will place it again, unless another model has been promised the memory.
        keep_weights = self._is_busy and reason.kind.is_loss and not self._is_evicted
        try:
            with logging_errors(f"Announcing the end of {self.spec.model!r}"):
                self._enter(Phase.DRAINING)
                self.usage.cancel_eviction()
                self._record_end(reason)
            if self._runner.engine:
                with logging_errors(f"Ending the requests to {self.spec.model!r}"):
                    self._runner.engine.fail(reason)
            await release_everywhere(
                self._view, self._host.stages.rpc, self.spec, keep_weights=keep_weights
            )
        finally:
            self._host.forget(self.spec.id)
