"""Finds or makes a model's pipeline. One node plans for each model, so only one copy loads."""

import asyncio
import secrets
from collections.abc import Sequence

from inference.backend.gateway import Backend
from inference.failure import Failure, Kind
from inference.spec import ModelProfile, PipelineSpec, StageSpec
from inference.tasks import together
from node.cluster import messages
from node.cluster.library import Library
from node.cluster.lifetime import SingleFlight
from node.cluster.messages import NodeState, Phase, PlaceModel
from node.cluster.rpc import Rpc
from node.cluster.stages import release_everywhere
from node.cluster.view import ClusterView
from node.config import format_size
from node.policy.placement import Candidate, place, placer_of, stage_bytes

ATTEMPTS = 4
RETRY_SECONDS = 0.25


class Placer:
    def __init__(self, view: ClusterView, rpc: Rpc, backend: Backend, library: Library) -> None:
        self._view, self._rpc, self._backend, self._library = view, rpc, backend, library
        self._placing = SingleFlight[PipelineSpec]()
        rpc.serve(messages.PLACE, lambda ask: self._placing.run(ask.model, lambda: self._plan(ask)))

    async def pipeline(self, model: str, min_nodes: int | None = None) -> PipelineSpec:
        """A ready pipeline of `model`, placed now if there is none."""
        attempt = 1
        while True:
            serving = self._view.serving(model)
            if serving and serving.phase is Phase.READY:
                return serving.spec
            if not (sources := self._library.sources(model)):
                raise self._library.not_found(model)
            placer = placer_of(model, (node.id for node in sources))
            try:
                return await self._rpc.call(placer, messages.PLACE, PlaceModel(model, min_nodes))
            except Failure as failure:
                outdated = failure.kind is Kind.LOST or failure.code == "lease_refused"
                if not outdated or attempt == ATTEMPTS:
                    raise
            await asyncio.sleep(RETRY_SECONDS * attempt)
            attempt += 1

    async def unload(self, model: str) -> bool:
        """Waits for running requests, then for the memory. False if it was not loaded."""
        await self._view.membership.refresh()
        specs = [placement.spec for placement in self._view.placements(model)]
        await together(*(self._rpc.call(spec.head, messages.UNLOAD, spec.id) for spec in specs))
        await self._view.membership.refresh()
        return bool(specs)

    async def _plan(self, ask: PlaceModel) -> PipelineSpec:
        if adopted := await self._adopt(ask.model):
            return adopted
        described = await self._library.describe(ask.model)
        fingerprint, dtype, profile = described.fingerprint, described.dtype, described.profile
        if adopted := await self._adopt(ask.model):  # Minutes may have passed.
            return adopted
        nodes = {node.id: node for node in self._library.sources(ask.model)}
        min_nodes = ask.min_nodes or max(node.min_nodes for node in self._view.nodes.values())
        stages = _fit(ask.model, profile, list(nodes.values()), min_nodes)
        devices = len({_device_of(nodes[stage.node]) for stage in stages})
        spec = PipelineSpec(
            secrets.token_hex(6), ask.model, fingerprint, dtype, stages, devices, profile.why_whole
        )
        await self._reserve(spec)
        await self._rpc.call(spec.head, messages.START, spec)
        return spec

    async def _adopt(self, model: str) -> PipelineSpec | None:
        view = self._view
        await view.membership.refresh()
        # A pipeline on its way out must first give its memory back.
        await view.until(lambda: view.serving(model) or not view.placements(model))
        if serving := view.serving(model):
            await self._rpc.call(serving.spec.head, messages.AWAIT_READY, serving.spec.id)
            return serving.spec
        return None

    async def _reserve(self, spec: PipelineSpec) -> None:
        """All or none, in id order, so that of two placers after the same memory one wins."""
        try:
            for node in sorted(spec.nodes):
                await self._rpc.call(node, messages.RESERVE, spec)
        except Failure:
            await release_everywhere(self._rpc, spec)
            raise


def _device_of(node: NodeState) -> str:
    return node.id if node.device.kind == "cpu" else node.machine


def _fit(
    model: str, profile: ModelProfile, nodes: Sequence[NodeState], min_nodes: int
) -> tuple[StageSpec, ...]:
    def attempt(rooms: Sequence[int]) -> tuple[StageSpec, ...] | None:
        pairs = zip(nodes, rooms, strict=True)
        candidates = [Candidate(node.id, room, node.device.kind != "cpu") for node, room in pairs]
        return place(profile, candidates, min_nodes)

    # What is still leased to this model is left from a pipeline that has ended.
    others = [[lease for lease in node.leases if lease.model != model] for node in nodes]
    free = [n.budget - sum(x.size for x in held) for n, held in zip(nodes, others, strict=True)]
    if stages := attempt(free):
        return stages
    needed = stage_bytes(profile, 0, len(profile.layers))
    needs = f"{model!r} needs {format_size(needed)} ({needed} bytes)"
    budgets = [node.budget for node in nodes]
    if attempt(budgets):
        holders = ", ".join(sorted({repr(lease.model) for held in others for lease in held}))
        message = f"{needs}, and {format_size(sum(free))} are free. Unload one of: {holders}."
        raise Failure(Kind.UNAVAILABLE, message, "model", "memory_in_use")
    message = (
        f"{needs}, and the {len(nodes)} node(s) that have its files hold "
        f"{format_size(sum(budgets))} ({sum(budgets)} bytes) in all. "
    )
    if profile.why_whole:
        message += f"It cannot be split: {profile.why_whole}. "
    elif needed <= sum(budgets):
        message += "No split at whole layers fits them. "
    message += "Raise --memory, add a node, or use a quantized model."
    raise Failure(Kind.CANNOT_FIT, message, "model", "insufficient_memory")
