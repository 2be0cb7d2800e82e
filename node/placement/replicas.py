"""Which replicas of a model exist, how loaded each is, and how much of a prompt each has cached."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from inference.core.concurrency import together, within
from inference.core.failures import Failure
from inference.core.spec import PipelineSpec
from node.cluster import messages
from node.cluster.load import LoadTracker, PipelineLoad, PromptDigest
from node.cluster.messages import AskLoad, Choose, Phase
from node.memory.pool import MemoryPool
from node.placement.planner import Planner
from node.placement.policy.routing import Replica
from node.placement.policy.scaling import devices_of

SURVEY_SECONDS = 1.0  # A head that takes longer to answer is left out.


class ReplicaDirectory:
    """One node's knowledge of every model's replicas. It chooses none of them.

    Heartbeats are too late for a burst, or for a conversation's next turn. So each head is asked
    about the requests of other nodes, and this node counts its own from the moment it routes them.
    """

    def __init__(self, pool: MemoryPool, planner: Planner) -> None:
        self._view, self._rpc, self._planner = pool.view, pool.rpc, planner
        self._routed = LoadTracker()  # By pipeline.

    def ready(self, model: str) -> list[PipelineSpec]:
        """The replicas of `model` that take requests and have lost no node, the first one first."""
        view = self._view
        specs = (replica.spec for replica in view.replicas(model) if replica.phase is Phase.READY)
        return [spec for spec in specs if not any(map(view.is_failing, spec.nodes))]

    def seconds(self, specs: Sequence[PipelineSpec]) -> list[float]:
        """Each one's time for a decode step, given the other busy models that share its devices."""
        nodes = self._view.nodes
        busy = [placement.spec for placement in self._view.placements() if placement.requests]

        def rivals(spec: PipelineSpec) -> int:
            own, others = devices_of([spec], nodes), (b for b in busy if b.model != spec.model)
            return sum(not own.isdisjoint(devices_of([other], nodes)) for other in others)

        alone = self._planner.step_seconds(specs)
        return [seconds * (1 + rivals(spec)) for spec, seconds in zip(specs, alone, strict=True)]

    async def survey(self, specs: Sequence[PipelineSpec], prompt: PromptDigest) -> list[Replica]:
        """The state of each of `specs` whose head answers, as it bears on `prompt`.

        A caller that goes on to `track` without waiting is seen by every later survey here.
        """
        answers: dict[str, PipelineLoad] = {}

        async def ask(spec: PipelineSpec) -> None:
            with suppress(Failure):  # It has ended, or its head is lost.
                request = AskLoad(spec.id, prompt, self._view.own.id)
                answers[spec.id] = await self._rpc.call(spec.head, messages.ASK_LOAD, request)

        await within(SURVEY_SECONDS, together(*map(ask, specs)))
        speeds = zip(specs, self.seconds(specs), strict=True)
        known = [Replica(s, seconds, answers[s.id]) for s, seconds in speeds if s.id in answers]
        return self.recounted(known, prompt)

    def recounted(self, replicas: Sequence[Replica], prompt: PromptDigest) -> list[Replica]:
        """`replicas` with the requests that this node has routed to each by now."""
        return [replace(r, routed=self._routed.load(prompt, r.spec.id.__eq__)) for r in replicas]

    async def count_rivals(self, chosen: Replica) -> int:
        """Tell a head that it is chosen. Return how often other nodes chose it since the survey."""
        spec = chosen.spec
        with suppress(Failure, TimeoutError):
            async with asyncio.timeout(SURVEY_SECONDS):
                request = Choose(spec.id, self._view.own.id)
                choices = await self._rpc.call(spec.head, messages.CHOOSE, request)
                return choices - chosen.reported.choices
        return 0

    def track(
        self, spec: PipelineSpec, prompt: PromptDigest, prefill_left: Callable[[], int]
    ) -> AbstractContextManager[None]:
        """Count a request that this node sends to `spec`, for as long as it runs."""
        return self._routed.track(spec.id, prompt, prefill_left)
