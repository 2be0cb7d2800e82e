"""Replicas in a simulated cluster: how they come and go, and which gets each request."""

import asyncio
import itertools
from collections import Counter

import pytest

from node.placement.policy import scaling
from scripts.chaos.simulation.fakes import MB, reply_to
from scripts.chaos.simulation.world import simulate
from tests.integration.node.test_failed_loads import WHOLE, start


async def load(node, model, replicas):
    await node.placer.pipeline(model)
    await node.placer.set_replicas(model, replicas)
    await node.autoscaler.scale_now(model)


def placements(world):
    """All pipelines, as their heads know them."""
    return [each for node in world.nodes.values() for each in node.view.own.placements]


def test_a_burst_is_spread_and_conversations_keep_their_cache_through_any_ingress():
    async def scenario(world):
        nodes = await start(world, WHOLE, WHOLE, 1)
        await load(nodes[0], "x", 2)

        async def converse(number):
            history = ()
            for turn in range(4):
                history += (number * 8 + turn,) * 64
                ingress = nodes[number * turn % 3]
                history += tuple(await ingress.generate("x", history, 4 + number))

        conversations = asyncio.gather(*map(converse, range(8)))
        await asyncio.sleep(0.05)
        spread = [node.pipelines.requests for node in nodes]
        await conversations
        await asyncio.sleep(1)
        computed = sum(p.stats.prompt_tokens - p.stats.cached_tokens for p in placements(world))
        return spread, computed

    spread, computed = simulate(scenario)
    assert spread == [4, 4, 0] and computed <= 1.1 * 8 * 4 * 64


def test_a_burst_through_many_ingresses_is_spread_too():
    async def scenario(world):
        nodes = await start(world, WHOLE, WHOLE, WHOLE, 1, 1, 1)
        await load(nodes[0], "x", 3)
        replies = asyncio.gather(*(node.generate("x", (1,), 4) for node in nodes))
        await asyncio.sleep(0.05)
        spread = [node.pipelines.requests for node in nodes[:3]]
        await replies
        return spread

    assert simulate(scenario) == [2, 2, 2]


def test_the_replies_of_a_lost_or_evicted_replica_continue_on_another():
    async def scenario(world):
        ingress, *_ = await start(world, 1, WHOLE, WHOLE, WHOLE)
        await load(ingress, "x", 3)
        replies = [[] for _ in range(6)]
        running = asyncio.gather(*(ingress.generate("x", (n,), 150, replies[n]) for n in range(6)))
        await asyncio.sleep(0.5)
        world.crash(ingress.view.serving("x").spec.head)
        await asyncio.sleep(0.1)
        before = list(map(len, replies))
        await asyncio.sleep(0.4)  # Less than a load takes.
        assert all(len(reply) > length for reply, length in zip(replies, before, strict=True))
        assert await ingress.generate("y", (1,), 2) == reply_to((1,), 2) and not running.done()
        assert await running == [reply_to((n,), 150) for n in range(6)]
        await ingress.autoscaler.scale_now("x")  # It may not push the idle model out.
        return sorted(placement.spec.model for placement in placements(world))

    assert simulate(scenario) == ["x", "y"]


@pytest.mark.slow
def test_replicas_settle_on_16_unequal_nodes_and_go_when_idle(monkeypatch):
    monkeypatch.setattr(scaling, "IDLE_SECONDS", 4)
    clients = {"heavy": 5, "medium": 2, "light": 1}
    budgets, speeds = (500 * MB, 900 * MB, 1600 * MB), (1e11, 1.1e11, 0.9e11, 0.2e11)

    async def scenario(world):
        for budget, speed, _ in zip(
            *map(itertools.cycle, (budgets, speeds)), range(16), strict=False
        ):
            world.start(budget, speed).backend.slowdown = 2e11 / speed
        nodes, clock = list(world.nodes.values()), asyncio.get_running_loop().time
        await asyncio.sleep(1)

        async def client(model, number):
            for turn in itertools.takewhile(lambda _: clock() < 26, itertools.count()):
                prompt = (number, turn)
                assert await nodes[(number + turn) % 16].generate(model, prompt, 20) == reply_to(
                    prompt, 20
                )

        jobs = [(model, n) for model, count in clients.items() for n in range(count)]
        running, history = (
            asyncio.gather(*(client(model, n) for n, (model, _) in enumerate(jobs))),
            [],
        )
        while not running.done():
            await asyncio.sleep(0.5)
            history.append({p.spec.id: p for p in placements(world)})
        await running
        await asyncio.sleep(6)
        return history, placements(world)

    history, at_rest = simulate(scenario)
    settled, last = history[-8], history[-1]
    assert {key for sample in history for key in sample} == settled.keys() == last.keys()
    further = [key for key, placement in last.items() if placement.spec.replica]
    copies = Counter(placement.spec.model for placement in last.values())
    assert copies["heavy"] > copies["medium"] > copies["light"] == 1
    assert all(last[key].stats.tokens > settled[key].stats.tokens for key in further)
    assert sorted(placement.spec.model for placement in at_rest) == sorted(clients)
