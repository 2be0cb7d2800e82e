"""Draft heads make room for other models, in a simulated cluster."""

import asyncio

import pytest

from node.memory.pool import MemoryPool
from node.models.draft_heads import BundledHead
from scripts.chaos.simulation.fakes import MB, reply_to
from scripts.chaos.simulation.world import simulate
from tests.integration.node.test_failed_loads import start


@pytest.mark.parametrize("state", ["idle", "busy", "pinned"])
def test_a_head_is_dropped_only_once_it_would_cost_a_model_its_place(state, monkeypatch):
    monkeypatch.setattr(
        MemoryPool, "is_pinned", lambda _, model: state == "pinned" and model == "x"
    )

    async def scenario(world):
        (node,) = await start(world, 2400 * MB)
        node.registry.head = BundledHead(True, True, frozenset("w"), 600 * MB)

        def drafts():
            return {each.spec.model: each.spec.speculation.name for each in node.view.placements()}

        first, _ = [await node.placer.pipeline(model) for model in "xy"]
        assert drafts() == {"x": "mtp", "y": "lookup"}
        reply = asyncio.create_task(node.generate("x", (1,), 200 if state == "busy" else 1))
        await asyncio.sleep(1)
        await node.placer.pipeline("z")
        assert drafts() == dict.fromkeys("xyz", "lookup") and reply.done() == (state != "busy")
        assert (tokens := await reply) == reply_to((1,), len(tokens))
        (lease,) = (lease for lease in node.view.own.leases if lease.pipeline == first.id)
        assert lease.weights == first.footprints[0].weights - 600 * MB

    simulate(scenario)
