"""What each model is and where it would run, looked up in the background to keep lists quick."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from inference.failure import Failure, Kind
from inference.kinds import ModelKind, kind_of
from inference.spec import ModelProfile
from inference.text.card import card_of
from node.cluster.codec import Method
from node.cluster.library import Library, Summary
from node.cluster.measures import Measures
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.policy.outlook import rough_profile

FRESH_SECONDS = 5.0
WAIT_SECONDS = 1.5  # For a list. What is not known by then is there for the next one.
REFRESH_SECONDS = 0.2  # Instead, where there is an earlier answer to give.
LOOKS_A_SECOND = 2  # Keeps the refreshing of many models light.
GIVE_UP_SECONDS = 20.0
AT_ONCE = 4


@dataclass(frozen=True)
class Facts:
    kind: ModelKind
    size: int
    context: int | None
    profile: ModelProfile


@dataclass(frozen=True)
class Outlook:
    facts: Facts | None = None
    nodes: tuple[str, ...] = ()  # Where it would run. Nowhere, if it does not fit.
    error: str | None = None


FACTS = Method[str, Facts]("model_facts", str, Facts)


class Listing:
    def __init__(self, view: ClusterView, rpc: Rpc, library: Library, measures: Measures) -> None:
        self._view, self._rpc, self._library, self._measures = view, rpc, library, measures
        self._known: dict[str, Outlook] = {}
        self._looking: dict[str, tuple[asyncio.Task[None], float]] = {}
        self._members: set[str] = set()
        self._turns = asyncio.Semaphore(AT_ONCE)
        rpc.serve(FACTS, self._facts)

    async def outlooks(self, models: Sequence[str]) -> dict[str, Outlook]:
        now, members = time.monotonic(), set(self._view.nodes)
        moved, self._members = members != self._members, members
        fresh_since = now - max(FRESH_SECONDS, len(models) / LOOKS_A_SECOND)
        self._known = {model: self._known[model] for model in models if model in self._known}
        self._looking = {
            model: (task, began)
            for model, (task, began) in self._looking.items()
            if not task.done() or (model in self._known and began > fresh_since and not moved)
        }
        for model in set(models) - set(self._looking):
            self._looking[model] = asyncio.create_task(self._look(model)), now
        # One that has kept an earlier list waiting does not hold up this one.
        if recent := [task for task, began in self._looking.values() if now - began < WAIT_SECONDS]:
            is_news = moved or any(model not in self._known for model in models)
            await asyncio.wait(recent, timeout=WAIT_SECONDS if is_news else REFRESH_SECONDS)
        return {model: self._known.get(model, Outlook()) for model in models}

    async def _look(self, model: str) -> None:
        nodes = self._view.nodes.values()
        if not (holder := next((n.id for n in nodes if model in n.inventory.models), None)):
            return  # Still on its way.
        try:
            async with self._turns, asyncio.timeout(GIVE_UP_SECONDS):
                facts = await self._rpc.call(holder, FACTS, model)
                self._known[model] = Outlook(facts, await self._where(model, facts.profile))
        except Failure as failure:
            if failure.kind is not Kind.LOST:
                self._known[model] = Outlook(error=failure.message)
        except TimeoutError:
            self._known[model] = Outlook(error="Reading its files takes too long.")

    async def _where(self, model: str, profile: ModelProfile) -> tuple[str, ...]:
        """In the memory that is free now, or else once other models have made way."""
        planner, nodes = self._measures.planner(), self._library.sources(model)
        min_nodes = max(node.min_nodes for node in self._view.nodes.values())
        for rooms in ({n.id: n.budget - n.used for n in nodes}, {n.id: n.budget for n in nodes}):
            if found := await asyncio.to_thread(planner.plan, profile, rooms, min_nodes):
                return tuple(stage.node for stage in found.stages)
        return ()

    async def _facts(self, model: str) -> Facts:
        if model not in self._view.own.inventory.models:
            raise self._library.not_found(model)
        nodes = self._view.nodes.values()
        dtype = next((node.dtype for node in nodes if node.dtype), None)
        on_cpus = all(node.device.kind == "cpu" for node in nodes)

        def read(summary: Summary) -> Facts:
            kind = kind_of(summary.config, summary.files, model)
            if kind.generates and not summary.config.get("model_type"):
                raise ValueError("it names no model_type")
            profile = rough_profile(summary.size, summary.config, dtype, on_cpus, kind.generates)
            reads_text = kind.generates or kind in (ModelKind.EMBEDDING, ModelKind.RERANK)
            context = card_of(summary.config, {}).context if reads_text else None
            return Facts(kind, summary.size, context, profile)

        try:
            facts = await asyncio.to_thread(read, await self._library.summary(model))
        except (OSError, ValueError, TypeError, AttributeError, OverflowError) as error:
            raise Failure(Kind.INVALID, f"Its config.json cannot be used: {error}") from error
        if not facts.size:
            raise Failure(Kind.INVALID, "Its folder has no safetensors weights.")
        return facts
