"""Turns the cluster's state into a pipeline's spec."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from inference.failure import Failure, Kind
from inference.spec import KvBits, PipelineSpec
from inference.tasks import within
from node.cluster.library import Described, Library
from node.cluster.measures import Measures
from node.cluster.messages import NodeState, PlaceModel
from node.cluster.pool import Pool
from node.policy.admission import admit, footprint
from node.policy.eviction import Rooms, Tenant, after_evicting
from node.policy.groups import GroupPlan
from node.policy.placement import Plan, stage_bytes
from node.tensor.grouper import Groups, find_groups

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

    async def propose(self, ask: PlaceModel, described: Described) -> Proposal:
        model = ask.model
        kv_bits = self._pool.kv_bits(model) if described.profile.can_pack else None
        view, profile = self._view, described.profile.packed(kv_bits)
        config = (await self._library.summary(model)).config
        # A node that has just joined may not have met all the others yet.
        await within(SETTLE_SECONDS, view.until(lambda: not self._left_out()))
        groups = await self._groups(ask, described, kv_bits)
        nodes = {node: view.nodes[node] for node in view.workers()}
        min_nodes = ask.min_nodes or max(node.min_nodes for node in view.nodes.values())
        rooms, tenants = self._pool.rooms(model), self._pool.tenants(model)
        free, budgets = {n: rooms[n] for n in nodes}, {n: nodes[n].budget for n in nodes}
        leases = ((node.id, lease) for node in nodes.values() for lease in node.leases)
        held = {node: range(*lease.layers) for node, lease in leases if lease.model == model}
        planner = self._measures.planner(held)

        def admitted(plan: Callable[[Rooms], Plan | None]) -> tuple[Plan, list[Tenant]]:
            return admit(model, profile, plan, min_nodes, free, budgets, tenants)

        def decide() -> tuple[Plan, list[Tenant]]:
            if groups and ask.mode == "tensor":
                try:
                    groups.check(planner, budgets)
                    return admitted(lambda rooms: groups.plan(planner, rooms, min_nodes))
                except Failure:
                    if ask.insists_on:
                        raise
            found, victims = admitted(lambda rooms: planner.plan(profile, rooms, min_nodes))
            left = after_evicting(free, victims)
            return (groups and groups.beating(found, planner, left, min_nodes)) or found, victims

        try:
            found, victims = await asyncio.to_thread(decide)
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
            devices=len({nodes[stage.node].device_id for stage in found.stages}),
            why_whole=profile.why_whole,
            footprints=tuple(footprint(profile, stage, config) for stage in found.stages),
            kind=described.kind,
            why=found.why,
            seconds=found.seconds,
            min_nodes=ask.min_nodes,
            kv_bits=kv_bits,
            drafting=described.drafting,
            asked_mode=ask.mode,
        )
        if groups and isinstance(found, GroupPlan):
            spec = groups.applied_to(spec, config)
        return Proposal(spec, victims)

    async def improve(self, old: PipelineSpec, described: Described) -> PipelineSpec | None:
        """A clearly faster pipeline that evicts nothing, if there is one."""
        if old.group:
            return None
        ask = PlaceModel(old.model, old.min_nodes, mode=old.asked_mode)
        new = await self.propose(ask, described)
        rooms = {node: self._pool.rooms(old.model).get(node, 0) for node in old.nodes}
        profile = described.profile.packed(old.kv_bits)
        staying = self._measures.planner().plan(profile, rooms, len(old.stages))
        faster = staying and new.spec.seconds < CLEARLY_FASTER * staying.seconds
        return new.spec if faster and not new.victims and new.spec.nodes != old.nodes else None

    async def _groups(
        self, ask: PlaceModel, described: Described, kv_bits: KvBits | None
    ) -> Groups | None:
        if ask.mode == "pipeline":
            return None
        try:
            return await find_groups(self._pool, self._library, ask.model, described, kv_bits)
        except Failure:
            if ask.insists_on:
                raise
            return None

    def _left_out(self) -> list[NodeState]:
        workers = self._view.workers()
        return [n for n in self._view.nodes.values() if n.takes_work and n.id not in workers]
