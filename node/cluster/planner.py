"""Turns the cluster's state into a pipeline's spec."""

import asyncio
import secrets
from dataclasses import dataclass

from inference.spec import PipelineSpec
from inference.tasks import within
from node.cluster.library import Described, Library
from node.cluster.measures import Measures
from node.cluster.messages import NodeState
from node.cluster.pool import Pool
from node.policy.admission import admit, footprint
from node.policy.eviction import Tenant
from node.policy.health import mutually_connected

SETTLE_SECONDS = 1.0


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
        view, profile = self._view, described.profile
        config = (await self._library.summary(model)).config
        # A node that has just joined may not have met all the others yet.
        await within(SETTLE_SECONDS, view.until(lambda: len(self._connected()) == len(view.nodes)))
        connected = self._connected()
        sources = self._library.sources(model)
        nodes = {node.id: node for node in sources if node.id in connected and node.takes_work}
        min_nodes = asked or max(node.min_nodes for node in view.nodes.values())
        rooms = self._pool.rooms(model)
        leases = ((node.id, lease) for node in nodes.values() for lease in node.leases)
        held = {node: range(*lease.layers) for node, lease in leases if lease.model == model}
        planner = self._measures.planner(held)
        found, victims = await asyncio.to_thread(
            admit,
            model,
            profile,
            lambda rooms: planner.plan(profile, rooms, min_nodes),
            min_nodes,
            {node: rooms[node] for node in nodes},
            {node.id: node.budget for node in nodes.values()},
            self._pool.tenants(model),
        )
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
        )
        return Proposal(spec, victims)

    def _connected(self) -> list[str]:
        reaches = {node.id: node.reaches for node in self._view.nodes.values()}
        return mutually_connected(reaches, self._view.own.id)


def _device_of(node: NodeState) -> str:
    return node.id if node.device.kind == "cpu" else node.machine
