"""Shared prefill in a simulated cluster: its leases, its counts, and the loss of a helper."""

import asyncio
import random

from node.workers.prefill_pipeline import IDLE_SECONDS
from scripts.chaos.simulation.fakes import MB, PROFILE, reply_to
from scripts.chaos.simulation.world import simulate
from tests.integration.node.test_failed_loads import start

PROMPT = tuple(random.Random(0).choices(range(256), k=4000))


async def with_helper(world):
    """A node with the model, and one that has loaded its part after a first long prompt."""
    nodes = await start(world, 900 * MB, 900 * MB)
    world.prefill_speeds |= dict.fromkeys(world.nodes, 1e11)
    head = (await nodes[0].placer.pipeline("x")).head
    decoder, helper = sorted(nodes, key=lambda node: node.own.id != head)
    decoder.backend.slowdown = 30  # The node times this prompt, and predicts the others from it.
    await decoder.generate("x", PROMPT[1:1500], 1)
    decoder.backend.slowdown = 1
    await asyncio.sleep(5)
    assert [lease.layers for lease in helper.view.own.leases] == [(3, 6)]
    return decoder, helper


def test_a_helper_computes_what_is_not_cached_and_gives_its_memory_back():
    async def scenario(world):
        decoder, helper = await with_helper(world)
        idle = [node.view.own.leases[-1].size for node in (decoder, helper)]
        jobs = [helper.backend.jobs_done]
        assert idle[0] < PROFILE.layers[0].weights  # It uses the decoding copy's weights.
        for prompt in (PROMPT[:2000], PROMPT):
            reply = asyncio.ensure_future(decoder.generate("x", prompt, 3))
            await asyncio.sleep(0.2)
            assert helper.view.own.leases[0].size > idle[1]
            assert await reply == reply_to(prompt, 3)
            jobs.append(helper.backend.jobs_done)
            await asyncio.sleep(2)
        assert jobs[2] - jobs[1] < 1.5 * (jobs[1] - jobs[0])  # Each had 2,000 tokens to compute.
        assert decoder.view.own.placements[0].stats.cached_tokens == 2000
        assert [node.view.own.leases[-1].size for node in (decoder, helper)] == idle
        await asyncio.sleep(IDLE_SECONDS)
        assert len(decoder.view.own.leases) == 1 and not helper.backend.held

    simulate(scenario)


def test_what_a_helper_computes_is_cached_for_its_tenant_alone():
    async def scenario(world):
        decoder, helper = await with_helper(world)
        jobs, cached = [], []
        for tenant in ("a", "a", "b"):
            before = helper.backend.jobs_done
            reply = await decoder.generate("x", PROMPT[:2000], 3, tenant=tenant)
            assert reply == reply_to(PROMPT[:2000], 3)
            await asyncio.sleep(2)
            jobs.append(helper.backend.jobs_done - before)
            cached.append(decoder.view.own.placements[0].stats.cached_tokens)
        assert cached == [0, 1999, 1999] and 2 * jobs[1] < min(jobs[0], jobs[2])

    simulate(scenario)


def test_a_helper_that_dies_costs_only_time():
    async def scenario(world):
        decoder, helper = await with_helper(world)
        reply = asyncio.ensure_future(decoder.generate("x", PROMPT, 3))
        await asyncio.sleep(0.4)
        assert not reply.done() and helper.view.own.leases
        world.crash(helper.own.id)
        assert await reply == reply_to(PROMPT, 3)
        await asyncio.sleep(2)
        (placement,) = decoder.view.own.placements
        assert not placement.prefill and not placement.stats.cached_tokens
        assert len(decoder.view.own.leases) == len(decoder.backend.held) == 1

    simulate(scenario)


def test_a_helper_makes_way_for_another_model_and_goes_with_its_own():
    async def scenario(world):
        decoder, helper = await with_helper(world)
        await decoder.placer.unload("x")
        await asyncio.sleep(0.5)
        assert not any(node.view.own.leases or node.backend.held for node in (decoder, helper))

    async def crowded(world):
        decoder, helper = await with_helper(world)
        await helper.placer.pipeline("y")
        await asyncio.sleep(2)
        return [[lease.model for lease in node.view.own.leases] for node in (decoder, helper)]

    simulate(scenario)
    assert simulate(crowded) == [["x"], ["y"]]
