"""Sends each request to one of its model's replicas. placement/policy/routing.py has the rule."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from inference.core.request import EngineRequest
from inference.core.spec import PipelineSpec
from node.cluster.inventory import are_same_files
from node.cluster.load import PromptDigest
from node.memory.pool import MemoryPool
from node.placement.policy.routing import Replica, after_rivals, choose_replica
from node.placement.replicas import ReplicaDirectory


class Router:
    """Chooses among the replicas that can serve a request."""

    def __init__(self, pool: MemoryPool, directory: ReplicaDirectory) -> None:
        self._pool, self._view, self._directory = pool, pool.view, directory

    def has_files(self, spec: PipelineSpec, fingerprint: str) -> bool:
        """Whether `spec` is known to run the files of `fingerprint`."""
        if spec.fingerprint == fingerprint:
            return True
        nodes = (*self._view.nodes.values(), *self._view.recently_departed())
        copies = (c for node in nodes for c in node.inventory.copies if c.model == spec.model)
        return are_same_files(spec.fingerprint, fingerprint, copies)

    def candidates(
        self, like: PipelineSpec, tokens: int, avoiding: Collection[str]
    ) -> list[PipelineSpec]:
        """The ready replicas with the files of `like`, and room for `tokens` tokens."""
        return [
            spec
            for spec in self._directory.ready(like.model)
            if spec.id not in avoiding
            and self.has_files(spec, like.fingerprint)
            and self._pool.has_room(spec, tokens)
        ]

    @asynccontextmanager
    async def route(
        self,
        placed: PipelineSpec,
        request: EngineRequest | None,
        progress: Callable[[], int],
        avoiding: Collection[str],
    ) -> AsyncIterator[PipelineSpec]:
        """Choose the replica for one attempt, or else `placed`, and count the request as its own.

        A job has no `request`. `progress` grows with each token of the reply.
        """
        prompt, before = PromptDigest.of(request) if request else PromptDigest(), progress()
        spec, cached = placed, 0
        has_others = len(self._view.replicas(placed.model)) > 1
        if specs := self.candidates(placed, before, avoiding) if has_others else []:
            spec = specs[0]
        if len(specs) > 1 and (replicas := await self._directory.survey(specs, prompt)):
            chosen = await self._choose(replicas, prompt, request.max_tokens if request else 1)
            spec, cached = chosen.spec, chosen.load.cached_tokens

        def prefill_left() -> int:
            return prompt.length - cached if progress() == before else 0

        with self._directory.track(spec, prompt, prefill_left):
            yield spec

    async def _choose(
        self, replicas: list[Replica], prompt: PromptDigest, max_tokens: int
    ) -> Replica:
        """The best of `replicas`, given what other nodes are routing at this moment."""
        directory, chosen = self._directory, choose_replica(replicas, prompt.length, max_tokens)
        uncached = prompt.length - chosen.load.cached_tokens
        with directory.track(chosen.spec, prompt, lambda: uncached):
            if not (rivals := await directory.count_rivals(chosen)):
                return chosen
        replicas = after_rivals(directory.recounted(replicas, prompt), rivals, uncached, max_tokens)
        return choose_replica(replicas, prompt.length, max_tokens)
