"""Leases, placement and failover in a simulated cluster, under crashes and partitions."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from inference.core.failures import Failure
from node.base.tasks import SingleFlight
from node.cluster import messages
from scripts.chaos.seeds import outcomes
from scripts.chaos.simulation.fakes import MB, reply_to
from scripts.chaos.simulation.injector import GPU_TIMEOUT
from scripts.chaos.simulation.scenario import run_seed
from scripts.chaos.simulation.world import simulate

BUDGET = 500 * MB  # A model takes two nodes.


# In the last, a model that was whole on a node moves to a smaller stage there.
@pytest.mark.parametrize("seed", [*range(5), 50039])
def test_random_faults_satisfy_the_oracle(seed):
    violation = run_seed(seed).violation
    assert not violation, f"See why with: python -m scripts.chaos.seeds --replay {seed}"


def test_a_seed_runs_the_same_way_in_another_process(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "random")  # Restored afterwards, since `outcomes` sets it.
    assert list(outcomes([2], jobs=1)) == [run_seed(2)]


def test_a_caller_does_not_join_shared_work_that_has_finished():
    """A request that retried its placement would get the old answer for ever, and never yield."""

    async def scenario(_):
        async def count():
            return next(numbers)

        flight, numbers = SingleFlight(), itertools.count()
        first = asyncio.ensure_future(flight.run("key", count))
        for _ in range(2):  # The work is done, and its callbacks have yet to run.
            await asyncio.sleep(0)
        return await flight.run("key", count), await first

    assert simulate(scenario) == (1, 0)


@pytest.mark.parametrize("unable", [0, 1, 2])
def test_a_node_whose_first_step_fails_is_planned_around(unable):
    async def scenario(world):
        nodes = [world.start(BUDGET) for _ in range(3)]
        nodes[unable].backend.step_error = GPU_TIMEOUT
        await asyncio.sleep(1)
        return (await nodes[0].placer.pipeline("x", min_nodes=3)).nodes

    assert set(simulate(scenario)) == {"n0", "n1", "n2"} - {f"n{unable}"}


@pytest.mark.parametrize("model", "xyz")  # So that the other node places at least one.
def test_a_node_serves_alone_as_soon_as_its_placer_cannot_call_it(model):
    async def scenario(world):
        large, small = world.start(2 * BUDGET), world.start(BUDGET)
        await asyncio.sleep(1.5)
        world.cut({"n1"}, {"n0"})
        await small.view.until(lambda: small.view.has_lost("n0"))
        return await large.generate(model, (1,), 3)

    assert simulate(scenario) == reply_to((1,), 3)


def test_retained_weights_are_freed_if_the_lease_that_took_them_over_is_refused():
    async def scenario(world):
        ingress, reply = await start_reply(world, 2)
        spec = ingress.view.placements()[0].spec
        world.crash(spec.head)
        node = world.nodes[spec.nodes[1]]
        await asyncio.sleep(3)
        assert [lease.is_retained for lease in node.view.own.leases] == [True]
        too_large = messages.Reserve(replace(spec, id="next"), 2 * BUDGET)
        with pytest.raises(Failure, match="has not got"):
            await ingress.rpc.call(node.own.id, messages.RESERVE, too_large)
        await asyncio.gather(reply, return_exceptions=True)
        return node.backend.held

    assert not simulate(scenario)


def test_models_that_each_need_both_nodes_for_a_prompt_take_turns():
    """Each fits one node without its prompt, and there the next model would evict it."""
    requests = [*((m, (1,)) for m in "xy"), *((m, (1,) * 2500) for m in "yzx")]

    async def scenario(world):
        node, _ = world.start(680 * MB), world.start(680 * MB)
        await asyncio.sleep(1)
        return await asyncio.gather(*(node.generate(*request, 10) for request in requests))

    assert simulate(scenario) == [reply_to(prompt, 10) for _, prompt in requests]


def test_a_request_outlives_a_failing_load_that_another_node_began():
    async def scenario(world):
        nodes = [world.start(2 * BUDGET) for _ in range(2)]
        await asyncio.sleep(1)
        placer, other = sorted(nodes, key=lambda node: not node.placer.is_placer_of("x"))
        spec = await placer.placer.pipeline("x")
        await placer.placer.unload("x")
        world.nodes[spec.head].backend.step_error = GPU_TIMEOUT
        load = asyncio.create_task(
            other.rpc.call(other.own.id, messages.PLACE, messages.PlaceModel("x"))
        )
        await placer.view.until(lambda: placer.view.serving("x"))
        return await placer.generate("x", (1,), 3), await load

    assert simulate(scenario)[0] == reply_to((1,), 3)


async def start_reply(world, count):
    """Start an ingress too small for a stage, `count` other nodes, and a reply on them."""
    ingress = world.start(1)
    for _ in range(count):
        world.start(BUDGET)
    await asyncio.sleep(1)
    reply = asyncio.ensure_future(ingress.generate("x", (1, 2), 100))
    await asyncio.sleep(5)
    return ingress, reply


@pytest.mark.parametrize("position", [0, 1], ids=["head", "stage"])
@pytest.mark.parametrize("fault", ["crash", "cut off"])
def test_a_reply_is_whole_after_a_loss(position, fault):
    async def scenario(world):
        ingress, reply = await start_reply(world, 3)
        victim = ingress.view.placements()[0].spec.nodes[position]
        if fault == "crash":
            world.crash(victim)
        else:
            world.cut({victim}, set(world.nodes))
            world.cut(set(world.nodes), {victim})
        return await reply

    assert simulate(scenario) == reply_to((1, 2), 100)


def test_a_node_that_is_needed_and_stays_away_is_named():
    async def scenario(world):
        _, reply = await start_reply(world, 2)
        world.crash("n2")
        await reply

    with pytest.raises(Failure, match="'n2' went away and did not return in 60 s"):
        simulate(scenario)


def test_a_reply_waits_for_a_link_between_two_stages():
    async def scenario(world):
        _, reply = await start_reply(world, 2)
        world.cut({"n1", "n2"}, {"n1", "n2"})
        await asyncio.sleep(40)
        assert not reply.done()
        world.heal()
        return await reply

    assert simulate(scenario) == reply_to((1, 2), 100)


@pytest.mark.parametrize("position", [0, 1], ids=["head", "stage"])
def test_a_request_that_kills_nodes_is_retried_once(position):
    async def scenario(world):
        _, reply = await start_reply(world, 6)
        while not reply.done():
            for p in [p for node in world.nodes.values() for p in node.view.own.placements]:
                victim = p.spec.nodes[position]
                if p.phase == "ready" and not p.idle_since and victim in world.nodes:
                    world.crash(victim)
            await asyncio.sleep(0.01)
        assert len(world.nodes) == 5
        await reply

    with pytest.raises(Failure, match="not tried again"):
        simulate(scenario)


@pytest.mark.parametrize(("speed", "moves"), [(1.1e11, False), (9e11, True)])
def test_an_idle_model_moves_to_a_clearly_faster_node_and_stays(speed, moves):
    async def scenario(world):
        first = world.start(2 * BUDGET)
        pipelines = {(await first.placer.pipeline("x")).id: first.own.id}
        world.start(2 * BUDGET, speed)
        for second in range(120):
            if second == 50:
                world.start(2 * BUDGET, speed)
            await asyncio.sleep(1)
            pipelines |= {p.spec.id: p.spec.head for p in first.view.placements()}
        return list(pipelines.values())

    assert simulate(scenario) == (["n0", "n1"] if moves else ["n0"])


def test_a_stuck_executor_counts_as_a_lost_node():
    async def scenario(world):
        ingress, reply = await start_reply(world, 3)
        backend = world.nodes[ingress.view.placements()[0].spec.nodes[1]].backend
        backend.submit = backend.run = lambda *_: asyncio.Future()
        return await reply

    assert simulate(scenario) == reply_to((1, 2), 100)


def test_a_superseded_pipeline_serves_again_if_the_other_is_lost():
    async def scenario(world):
        sides = [world.start(2 * BUDGET) for _ in range(2)]
        world.cut({"n0"}, {"n1"})
        world.cut({"n1"}, {"n0"})
        long_replies = [asyncio.ensure_future(n.generate("x", (1,), 5000)) for n in sides]
        await asyncio.sleep(15)
        world.heal()
        await asyncio.sleep(15)
        stays, drains = sides[0].view.placements()
        assert (stays.phase, drains.phase) == ("ready", "draining")
        world.crash(stays.spec.head)
        async with asyncio.timeout(5):
            reply = await world.nodes[drains.spec.head].generate("x", (2,), 5)
        assert not any(each.done() for each in long_replies)
        return reply

    assert simulate(scenario) == reply_to((2,), 5)
