"""The cluster's history and the list of requests, on simulated time."""

import asyncio

import pytest

from inference.core.failures import Failure
from inference.core.outputs import EngineOutput, OutputToken, PrefillProgress
from node.api.admin.cluster import describe_cluster
from node.cluster.events import (
    MAX_EVENTS,
    RECENT_SECONDS,
    ClusterEvent,
    EventKind,
    departures,
    merged,
)
from node.serving.tracking import PUBLISHED_ACTIVE, RequestTracker
from scripts.chaos.simulation.world import simulate
from tests.integration.node.test_simulation import BUDGET, start_reply


def history(world):
    """The messages, on which all nodes must agree."""
    (events,) = {node.view.events for node in world.nodes.values()}
    return [event.message for event in events]


def test_a_node_is_missed_once_whoever_saw_it_go():
    def event(time, kind):
        return ClusterEvent(time, kind, "id", f"seen at {time}")

    here = [event(1, EventKind.LEFT), event(5, EventKind.JOINED), event(9, EventKind.LEFT)]
    there = [event(2, EventKind.LEFT), event(4, EventKind.JOINED)]
    assert [each.time for each in merged(here, there)] == [1, 4, 9]
    many = [event(time, EventKind.FAILED) for time in range(100)]
    assert merged(many) == tuple(many[-MAX_EVENTS:])


@pytest.mark.parametrize("position", [0, 1], ids=["head", "stage"])
def test_a_move_is_told_with_its_cause_also_to_a_later_node(position):
    async def scenario(world):
        ingress, reply = await start_reply(world, 3)
        world.crash(victim := ingress.view.placements()[0].spec.nodes[position])
        await reply
        ring = " and ".join(ingress.view.placements()[0].spec.nodes)
        late = world.start(1)
        await asyncio.sleep(5)
        *_, loaded, left, moved, joined = history(world)
        assert loaded.startswith("x was loaded. Split since no one node has room")
        assert left.startswith(f"{victim} left: it no longer answers") and left.endswith("of x.")
        assert moved == f"x moved to {ring}, since {victim} left."
        assert joined.startswith("n4 joined")
        assert [each["name"] for each in describe_cluster(late.view)["departed"]] == [victim]
        events = late.view.events
        assert not departures(events, (), events[-1].time + RECENT_SECONDS)

    simulate(scenario)


def test_a_reply_that_waits_names_the_node():
    async def scenario(world):
        ingress, reply = await start_reply(world, 2)
        with RequestTracker(ingress.view, ingress.rpc).track("x", "client") as request:
            world.crash("n2")
            await asyncio.sleep(20)
            assert (request.status().state, request.status().detail) == ("waiting", "waits for n2")
            assert history(world)[-1] == "x waits for n2, and cannot run elsewhere."
        await asyncio.gather(reply, asyncio.sleep(60), return_exceptions=True)
        assert "'n2' went away and did not return" in history(world)[-1]

    simulate(scenario)


def test_evictions_unloads_and_failures_have_their_reasons():
    async def scenario(world):
        node, _ = world.start(BUDGET), world.start(BUDGET)
        await asyncio.sleep(1)
        for model in "xy":
            await node.generate(model, (1,), 2)
        await node.placer.set_idle_ttl("y", 3)
        await asyncio.sleep(10)
        await node.generate("x", (1,), 2)
        await node.placer.unload("x")
        await asyncio.sleep(3)
        return [message for message in history(world) if "was loaded" not in message]

    assert simulate(scenario)[-3:] == [
        "x was evicted, to make room for y.",
        "y was unloaded, since it was idle for 3 s.",
        "x was unloaded, since that was asked for.",
    ]


@pytest.mark.parametrize("is_pinned", [False, True])
def test_min_nodes_is_restored_and_the_reason_stays_true(is_pinned, monkeypatch):
    monkeypatch.setattr("node.memory.pool.MemoryPool.is_pinned", lambda *_: is_pinned)

    async def scenario(world):
        def why():
            return describe_cluster(first.view)["placements"][0]["why"]

        first = world.start(2 * BUDGET)
        first.view.update(min_nodes=2)
        await first.placer.pipeline("x")
        assert "the only node with room" in why()
        world.start(2 * BUDGET)
        await asyncio.sleep(5)
        assert why().startswith("Whole on n0, as placed before n1 joined. It is to run on 2 nodes")
        await asyncio.sleep(60)
        assert why().startswith("Split as asked")
        assert history(world)[-1].endswith("since it is to run on 2 nodes.")

    simulate(scenario)


def test_a_request_is_timed_listed_and_cancelled_from_another_node():
    async def scenario(world):
        nodes = [world.start(2 * BUDGET) for _ in range(2)]
        here, there = (RequestTracker(node.view, node.rpc) for node in nodes)
        publishing = asyncio.ensure_future(here.run())

        async def request():
            with here.track("x", "client") as tracked:
                await asyncio.sleep(1)
                async with tracked.cancellable(), tracked.attempt() as sequence:
                    for seconds, output in (
                        (2, EngineOutput(prefill=PrefillProgress(1000, 200, 400, 0.2))),
                        (4, EngineOutput(prefill=PrefillProgress(1000, 200, 600, 0.4))),
                        (4, EngineOutput(tokens=(OutputToken(1, 0),))),
                    ):
                        await asyncio.sleep(seconds)
                        tracked.observe(sequence, output)
                    await asyncio.Event().wait()

        first, *others = [asyncio.ensure_future(request()) for _ in range(20)]
        await asyncio.sleep(9)
        reading = (await there.everywhere())["n0"][0]
        assert (reading.state, reading.progress.processed) == ("reading", 600)
        assert reading.progress.seconds_left == pytest.approx(10, abs=0.2)
        seen = describe_cluster(nodes[1].view)
        assert (len(seen["requests"]), seen["active_requests"]) == (PUBLISHED_ACTIVE, 20)
        await asyncio.sleep(5)
        node, status = await there.cancel(reading.id)
        assert (node, status.state) == ("n0", "cancelled")
        times = {"loading": 1, "queued": 2, "reading": 8, "writing": 3}
        assert vars(status.seconds) == pytest.approx(times, abs=0.2)
        with pytest.raises(Failure, match="was cancelled"):
            await first
        assert not any(task.done() for task in (*others, publishing))
        with pytest.raises(Failure, match="There is no request 'other'"):
            await there.cancel("other")

    simulate(scenario)
