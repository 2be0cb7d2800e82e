"""What model lists show: where each model would run, or how far its load has come.

Previews are looked up in the background and reused, which keeps a list quick. That work stops
WAIT_SECONDS after the latest list began, and the next list takes it up again. But if only a few
models' fits are unknown, their lookups run to the end.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

from inference.core.concurrency import race
from inference.core.failures import Failure, FailureKind
from inference.core.footprint import ModelProfile
from inference.core.spec import ModelKind
from node.cluster.inventory import preferred
from node.cluster.messages import Lease, NodeState, PipelineStatus
from node.cluster.methods import Method
from node.memory.pool import MemoryPool
from node.models.draft_resolver import DraftResolver
from node.models.registry import ModelRegistry
from node.models.resolver import ModelResolver
from node.placement.planner import Planner
from node.placement.policy.report import PlanReport, report_plan, servable_context
from node.placement.profiler import Profiler

FRESH_SECONDS = 5.0  # How long a preview is reused before it is looked up again.
WAIT_SECONDS = 5.0  # How long a list waits for lookups.
FEW_MODELS = 32  # If no more than this have an unknown fit, their lookups outlast the list.
REFRESH_SECONDS = 0.2  # The wait instead, if every model has an earlier preview to show.
REFRESHES_PER_SECOND = 2  # With many models, previews are reused longer to keep to this rate.
FACTS_TIMEOUT_SECONDS = 20.0
MAX_CONCURRENT_LOOKUPS = 4
DOWNLOAD_SHARE = 0.9  # Of the progress of a stage that has to download its weights.


@dataclass(frozen=True)
class FileFacts:
    """What a model's file names and small files say."""

    kind: ModelKind
    size: int  # Bytes of its files of weights.
    chat: bool | None = False  # Whether it has a chat template. None if only its tokenizer knows.
    base: str | None = None  # The id of its base, if it is an adapter.


@dataclass(frozen=True)
class ModelRequirements:
    """What building a model from its headers shows, with its settings applied."""

    profile: ModelProfile
    context: int  # The model's own limit, in tokens.


@dataclass(frozen=True)
class PlacementPreview:
    """What is known so far about a listed model, and where it would run."""

    facts: FileFacts | None = None
    nodes: tuple[str, ...] | None = None  # Where it would run: empty if nowhere, None if unknown.
    context: int | None = None  # The longest servable; the model's own if it does not fit.
    error: str | None = None

    @property
    def base(self) -> str | None:
        return self.facts.base if self.facts else None


FACTS = Method[str, FileFacts]("model_facts", str, FileFacts)
REQUIREMENTS = Method[str, ModelRequirements]("model_requirements", str, ModelRequirements)
HAS_TEMPLATE = Method[str, bool]("has_template", str, bool)


class _NoLongerWanted(Exception):
    """No list has asked for a preview in the last WAIT_SECONDS."""


class ModelListing:
    """Tells what the cluster could do with each model, without loading any."""

    def __init__(
        self,
        pool: MemoryPool,
        registry: ModelRegistry,
        resolver: ModelResolver,
        drafts: DraftResolver,
        planner: Planner,
        profiler: Profiler,
    ) -> None:
        self._pool, self._view, self._rpc = pool, pool.view, pool.rpc
        self._registry, self._resolver, self._drafts = registry, resolver, drafts
        self._planner, self._profiler = planner, profiler
        self._previews: dict[str, PlacementPreview] = {}
        # By model: the latest lookup, and when it started.
        self._lookups: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._members: set[str] = set()
        self._stamps: dict[str, str] = {}  # By model: the files that its preview describes.
        self._wanted_until = 0.0  # By the event loop's clock.
        self._to_finish: set[str] = set()  # The models whose lookups go on after that.
        self._lookup_slots, self._building = (
            asyncio.Semaphore(MAX_CONCURRENT_LOOKUPS),
            asyncio.Lock(),
        )
        self._built: dict[str, tuple[str, Failure | None]] = {}  # By model: stamp and outcome.
        self._rpc.serve(FACTS, self._facts)
        self._rpc.serve(REQUIREMENTS, self._requirements_when_idle)
        self._rpc.serve(HAS_TEMPLATE, self._has_template)

    async def plan(self, model: str) -> PlanReport:
        """Report how `model` would fit if only pinned models stayed. It may fetch the manifest."""
        return await self.report(model, await self._requirements(model))

    async def report(self, model: str, requirements: ModelRequirements) -> PlanReport:
        """Like `plan`, for a model whose `requirements` are known."""
        context = min(
            requirements.context, self._pool.context_setting(model) or requirements.context
        )
        search = await self._planner.search_for(model, requirements.profile)
        return await asyncio.to_thread(
            report_plan,
            requirements.profile,
            search,
            self._available_when_idle(model),
            context,
            self._min_nodes(),
            may_offload=self._pool.may_offload(model),
        )

    async def previews(self, models: Sequence[str]) -> dict[str, PlacementPreview]:
        """A preview of each of `models`, waiting only briefly for those being looked up.

        `models` should be all that are listed, since the previews of others are dropped.
        """
        now, members = time.monotonic(), set(self._view.nodes)
        members_changed, self._members = members != self._members, members
        fresh_since = now - max(FRESH_SECONDS, len(models) / REFRESHES_PER_SECOND)
        self._wanted_until = asyncio.get_running_loop().time() + WAIT_SECONDS
        self._forget_changed(models)
        unknown = {m for m in models if self._previews.get(m, PlacementPreview()).nodes is None}
        self._to_finish = unknown if len(unknown) <= FEW_MODELS else set()
        self._lookups = {
            model: (task, started_at)
            for model, (task, started_at) in self._lookups.items()
            if not task.done()
            or (model in self._previews and started_at > fresh_since and not members_changed)
        }
        loaded = {placement.spec.model for placement in self._view.placements()}
        for model in sorted(set(models) - set(self._lookups), key=lambda m: (m not in loaded, m)):
            self._lookups[model] = asyncio.create_task(self._look_up(model)), now
        # A slow lookup that has kept an earlier list waiting does not hold up this one.
        if recent := [
            task for task, started_at in self._lookups.values() if now - started_at < WAIT_SECONDS
        ]:
            nothing_to_reuse = members_changed or any(
                model not in self._previews for model in models
            )
            await asyncio.wait(
                recent, timeout=WAIT_SECONDS if nothing_to_reuse else REFRESH_SECONDS
            )
        return {model: self._previews.get(model, PlacementPreview()) for model in models}

    def _forget_changed(self, models: Sequence[str]) -> None:
        """Drop the previews and lookups of models that are not listed, or whose files changed."""
        copies = defaultdict(list)
        for node in self._view.nodes.values():
            for copy in node.inventory.copies:
                copies[copy.model].append(copy)
        stamps = {m: best.stamp if (best := preferred(copies[m])) else "" for m in models}
        for model, stamp in self._stamps.items():
            # A loaded model whose folder is gone has no stamp, and keeps its preview.
            if model not in stamps or stamps[model] not in (stamp, ""):
                self._previews.pop(model, None)
                if lookup := self._lookups.pop(model, None):
                    lookup[0].cancel()
        self._stamps = stamps

    def _seconds_wanted(self, model: str) -> float:
        """How long the lookup of `model` may go on before it asks again. 0 or less ends it."""
        if model in self._to_finish:
            return WAIT_SECONDS
        return self._wanted_until - asyncio.get_running_loop().time()

    async def _while_wanted(self, model: str) -> NoReturn:
        while (seconds := self._seconds_wanted(model)) > 0:
            await asyncio.sleep(seconds)
        raise _NoLongerWanted

    @asynccontextmanager
    async def _lookup_slot(self, model: str) -> AsyncIterator[None]:
        async with self._lookup_slots:
            if self._seconds_wanted(model) <= 0:
                raise _NoLongerWanted
            yield

    async def _look_up(self, model: str) -> None:
        """Ask a node that has `model` about it, and store the preview or the error."""
        nodes = self._view.nodes.values()
        if not (holder := next((n.id for n in nodes if model in n.inventory.models), None)):
            return  # The model is still being downloaded.
        try:
            if not (facts := self._previews.get(model, PlacementPreview()).facts):
                async with self._lookup_slot(model), asyncio.timeout(FACTS_TIMEOUT_SECONDS):
                    facts = await self._rpc.call(holder, FACTS, model)
            self._previews.setdefault(model, PlacementPreview(facts))
            if facts.base and not self._registry.copies(facts.base):
                return  # A list downloads nothing, so its fit is unknown until a request has.
            requirements = await race(
                self._rpc.call(holder, REQUIREMENTS, model), self._while_wanted(model)
            )
            async with self._lookup_slot(model):
                if facts.chat is None:
                    facts = replace(facts, chat=await self._rpc.call(holder, HAS_TEMPLATE, model))
                self._previews[model] = replace(
                    await self._preview(facts.base or model, requirements), facts=facts
                )
        except _NoLongerWanted:
            del self._lookups[model]
        except Failure as failure:
            if not failure.kind.is_loss:
                self._previews[model] = PlacementPreview(nodes=(), error=failure.message)
        except TimeoutError:
            self._previews[model] = PlacementPreview(
                nodes=(), error="Reading its files takes too long."
            )

    async def _preview(self, model: str, requirements: ModelRequirements) -> PlacementPreview:
        """Where `model` would run: in the memory that is free now, or else on empty nodes."""
        search, nodes = self._profiler.placement_search(), self._view.nodes.values()
        profile, min_nodes = requirements.profile, self._min_nodes()
        when_idle = self._available_when_idle(model)
        free, budgets = {n.id: n.budget - n.used for n in nodes}, {n.id: n.budget for n in nodes}
        max_context, serving = requirements.context, self._view.serving(model)
        if serving and not serving.spec.may_move:
            max_context = min(max_context, self._pool.longest_possible_context(serving.spec))

        if self._pool.may_offload(model):
            profile = profile.offloaded()

        def decide() -> PlacementPreview:
            plans = (search.plan(profile, available, min_nodes, 0) for available in (free, budgets))
            if not (found := next(filter(None, plans), None)):
                return PlacementPreview(nodes=(), context=requirements.context or None)
            # If pinned models keep this one out, report the context it would have without them.
            served = (
                servable_context(profile, search, available, max_context)
                for available in (when_idle, budgets)
            )
            context = next(filter(None, served), None)
            return PlacementPreview(
                nodes=tuple(stage.node for stage in found.stages), context=context
            )

        return await asyncio.to_thread(decide)

    def _available_when_idle(self, model: str) -> dict[str, int]:
        available = self._pool.available_when_idle(model)
        return {node: available[node] for node in self._view.workers()}

    def _min_nodes(self) -> int:
        return max(node.min_nodes for node in self._view.nodes.values())

    async def _facts(self, model: str) -> FileFacts:
        if model not in self._view.own.inventory.models:
            raise self._registry.not_found(model)
        summary = await self._registry.summary(model)
        if not summary.size:
            raise Failure(FailureKind.INVALID, "Its folder has no safetensors weights.")
        if base := await self._resolver.base_of(model):
            kind = (
                await self._registry.kind(base) if self._registry.copies(base) else ModelKind.TEXT
            )
            return FileFacts(kind, summary.size, None, base)
        if not (kind := await self._registry.kind(model)).generates:
            return FileFacts(kind, summary.size, chat=False)
        return FileFacts(kind, summary.size, await self._registry.has_template_file(model) or None)

    async def _has_template(self, model: str) -> bool:
        try:
            return (await self._resolver.input_processor(model)).tokenizer.has_template
        except Failure as failure:
            if failure.kind.status != 400:
                raise
            return False  # It has no usable tokenizer.

    async def _requirements(self, model: str) -> ModelRequirements:
        info = await self._drafts.with_draft(model, await self._registry.describe(model))
        info = info.without_head or info  # A head is left out if it does not fit.
        return ModelRequirements(await self._planner.cluster_profile(model, info), info.context)

    async def _requirements_when_idle(self, model: str) -> ModelRequirements:
        """Like `_requirements`, but a model not yet built waits until no sequence is running.

        Building a model occupies the MLX thread, which would stall replies.
        """
        view, stamp = self._view, await self._registry.stamp(model)
        if self._built.get(model, ("", None))[0] != stamp:
            await view.until(lambda: not view.own.sequences or view.placements(model))
            async with self._building:
                await view.until(lambda: not view.own.sequences or view.placements(model))
                self._built = {
                    m: b for m, b in self._built.items() if m in view.own.inventory.models
                }
                self._built[model] = stamp, await self._build_failure(model)
        if failure := self._built[model][1]:
            raise replace(failure)
        return await self._requirements(await self._resolver.loaded_as(model))

    async def _build_failure(self, model: str) -> Failure | None:
        """Build `model`, and return the Failure if the model itself is at fault."""
        try:
            base = await self._resolver.base_of(model) and await self._resolver.checked_base(model)
            await self._registry.describe(base or model)
        except Failure as failure:
            if failure.kind.status != 400:
                raise
            return replace(failure)
        return None


@dataclass(frozen=True)
class LoadProgress:
    """How far a load has come. Its fields are returned as JSON."""

    fraction: float  # From 0 to 1, of downloading and reading together.
    seconds_left: float | None


def progress_of(placement: PipelineStatus, nodes: Collection[NodeState]) -> LoadProgress:
    """The progress of a load: that of each stage, weighted by its bytes."""
    spec = placement.spec
    # A lease's weights include any pool of experts, which a load leaves empty.
    weights = {node: f.weights for node, f in zip(spec.nodes, spec.footprints, strict=True)}
    stages = [
        (replace(lease, weights=weights[node.id]), node.inventory.fetched.get(spec.id, 0.0))
        for node in nodes
        for lease in node.leases
        if lease.pipeline == spec.id
    ]
    transfers = [t for node in nodes for t in node.inventory.transfers if t.model == spec.model]
    total = max(1, sum(weights.values()))
    done = min(1, sum(_bytes_done(lease, fetched) for lease, fetched in stages) / total)
    left = max((t.seconds_left for t in transfers if t.seconds_left is not None), default=None)
    # Time spent downloading says nothing of how long reading will take.
    if 0 < done < 1 and not transfers and not any(fetched for _, fetched in stages):
        left = round(placement.loading_seconds * (1 - done) / done, 1)
    return LoadProgress(round(done, 3), left)


def _bytes_done(lease: Lease, fetched: float) -> float:
    """A stage's progress, in bytes of its weights. Reading fills what a download has left."""
    share = DOWNLOAD_SHARE * fetched
    return share * lease.weights + (1 - share) * min(lease.loaded, lease.weights)
