"""Turns the cluster's state into a pipeline's spec."""

import asyncio
import secrets
from dataclasses import dataclass

from inference.failure import Failure, Kind
from inference.spec import PipelineSpec
from inference.tasks import within
from node.cluster.library import Described, Library
from node.cluster.measures import Measures
from node.cluster.messages import NodeState
from node.cluster.pool import Pool
from node.policy.admission import admit, footprint
from node.policy.eviction import Tenant
from node.policy.placement import stage_bytes

SETTLE_SECONDS = 1.0
CLEARLY_FASTER = 0.7  # Of the time for a token. The gap keeps noise from moving a model back.


@dataclass(frozen=True)
class Proposal:
    spec: PipelineSpec
    victims: list[Tenant]


class Planner:
    def __init__(self, pool: Pool, library: Library, measures: Measures) -> None:
        self._measures = measures
        self._pool, self._view, self._library = pool, pool.view, library

    async def propose(self, model: str, described: Described, asked: int | None) -> Proposal:
        """`asked` is the least number of nodes, if a client named one."""
        kv_bits = self._pool.kv_bits(model) if described.profile.can_pack else None
        view, profile = self._view, described.profile.packed(kv_bits)
        config = (await self._library.summary(model)).config
        # A node that has just joined may not have met all the others yet.
        await within(SETTLE_SECONDS, view.until(lambda: not self._left_out()))
        nodes = {node: view.nodes[node] for node in view.workers()}
        min_nodes = asked or max(node.min_nodes for node in view.nodes.values())
        rooms = self._pool.rooms(model)
        leases = ((node.id, lease) for node in nodes.values() for lease in node.leases)
        held = {node: range(*lease.layers) for node, lease in leases if lease.model == model}
        planner = self._measures.planner(held)
        deciding = asyncio.to_thread(
            admit,
            model,
            profile,
            lambda rooms: planner.plan(profile, rooms, min_nodes),
            min_nodes,
            {node: rooms[node] for node in nodes},
            {node.id: node.budget for node in nodes.values()},
            self._pool.tenants(model),
        )
        try:
            found, victims = await deciding
        except Failure as failure:
            absent = [*self._left_out(), *view.missed()]
            with_them = sum(node.budget for node in (*nodes.values(), *absent))
            needed = stage_bytes(profile, 0, len(profile.layers))
            if failure.kind is Kind.CANNOT_FIT and absent and needed <= with_them:
                names = ", ".join(sorted(repr(node.name) for node in absent))
                message = f"A needed node is gone or cannot be reached: {names}. {failure}"
                raise Failure(Kind.UNAVAILABLE, message, code="node_lost") from failure
            raise
        spec = PipelineSpec(
            id=secrets.token_hex(6),
            model=model,
            fingerprint=described.fingerprint,
            dtype=described.dtype,
            stages=found.stages,
            devices=len({_device_of(nodes[stage.node]) for stage in found.stages}),
            why_whole=profile.why_whole,
            footprints=tuple(footprint(profile, stage, config) for stage in found.stages),
            kind=described.kind,
            why=found.why,
            seconds=found.seconds,
            min_nodes=asked,
            kv_bits=kv_bits,
        )
        return Proposal(spec, victims)

    async def improve(self, old: PipelineSpec, described: Described) -> PipelineSpec | None:
        """A clearly faster pipeline that evicts nothing, if there is one."""
        new = await self.propose(old.model, described, old.min_nodes)
        rooms = {node: self._pool.rooms(old.model).get(node, 0) for node in old.nodes}
        profile = described.profile.packed(old.kv_bits)
        staying = self._measures.planner().plan(profile, rooms, len(old.stages))
        faster = staying and new.spec.seconds < CLEARLY_FASTER * staying.seconds
        return new.spec if faster and not new.victims and new.spec.nodes != old.nodes else None

    def _left_out(self) -> list[NodeState]:
        workers = self._view.workers()
        return [n for n in self._view.nodes.values() if n.takes_work and n.id not in workers]


def _device_of(node: NodeState) -> str:
    return node.id if node.device.kind == "cpu" else node.machine
