"""Models that take turns in one budget, and requests that are relayed, in a simulated cluster."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from inference.core.failures import Failure, FailureKind
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    FinishReason,
    Logprob,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    Usage,
)
from inference.core.request import Chat, MediaFile, Message, Request, Tool, ToolCall
from node.cluster.messages import MemoryClaim, QueuedLoad
from node.memory.eviction import LoadedModel
from node.models.storage.store import disk_full
from node.placement import load_queue
from node.placement.policy.admission import ClusterMemory
from node.placement.policy.queueing import ahead_of, next_ticket, without_claims
from node.serving.relay import Relay
from scripts.chaos.simulation.fakes import reply_to
from scripts.chaos.simulation.world import simulate
from tests.integration.node.test_failed_loads import HALF, WHOLE, start


def test_tickets_order_the_queue_and_a_newcomer_goes_last():
    queue = [QueuedLoad(model, n, MemoryClaim()) for model, n in (("c", 1), ("b", 2), ("a", 2))]
    ahead = {model: [load.model for load in ahead_of(model, queue)] for model in "abcd"}
    assert ahead == {"c": [], "a": ["c"], "b": ["c", "a"], "d": ["c", "b", "a"]}
    assert next_ticket(queue) == 3


def test_a_claim_takes_its_victims_and_the_free_memory_that_it_needs_besides():
    victim, other = LoadedModel("1", "x", {"a": 6, "b": 6}, 0), LoadedModel("2", "y", {"a": 1}, 0)
    memory = ClusterMemory({"a": 3, "b": 3}, {}, {}, [victim, other])
    left = without_claims(memory, [MemoryClaim({"a": 8}, ("1",))])
    assert (left.free, left.loaded_models) == ({"a": 1, "b": 3}, [other])


@pytest.mark.parametrize("budgets", [(WHOLE,), (HALF, HALF, 1)], ids=["one node", "a ring"])
def test_models_that_are_never_idle_take_equal_turns_in_batches(budgets):
    async def scenario(world):
        nodes, clock = await start(world, *budgets), asyncio.get_running_loop().time
        served, pipelines = Counter(), set()

        async def client(number):
            node, model = nodes[number // 3 % len(nodes)], "xyz"[number % 3]
            while clock() < 25:
                async with asyncio.timeout(20):
                    assert await node.generate(model, (number,), 8) == reply_to((number,), 8)
                served[model] += 1
                pipelines.update(placement.spec.id for placement in node.view.placements())

        await asyncio.gather(*map(client, range(9)))
        return served, len(pipelines)

    served, loads = simulate(scenario)
    assert min(served[model] for model in "xyz") > max(served.values()) / 2
    assert served.total() > 5 * loads


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_wait_ends_with_its_client_or_at_the_limit_and_the_busy_model_reopens(
    hangs_up, monkeypatch
):
    monkeypatch.setattr(load_queue, "MAX_QUEUE_SECONDS", 6)

    async def scenario(world):
        holder, ingress = await start(world, WHOLE, 1)
        running = asyncio.ensure_future(holder.generate("x", (1,), 5000))
        await asyncio.sleep(5)
        waiting = asyncio.ensure_future(ingress.generate("y", (2,), 3))
        await asyncio.sleep(2)
        (before,) = holder.view.placements()
        assert before.phase == "draining"
        behind = asyncio.ensure_future(ingress.generate("x", (3,), 3))
        if hangs_up:
            waiting.cancel()
        else:
            with pytest.raises(Failure, match=r"waited 6 s .* 'x' \(busy\)") as raised:
                await waiting
            assert raised.value.kind is FailureKind.MEMORY_IN_USE
        assert await asyncio.wait_for(behind, 1) == reply_to((3,), 3) and not running.done()
        assert [placement.spec for placement in holder.view.placements()] == [before.spec]
        assert not any(node.view.own.queued_loads for node in (holder, ingress))

    simulate(scenario)


def test_a_relayed_request_and_its_events_arrive_unchanged():
    call, usage = ToolCall("1", "f", {"a": [1.5, None]}), Usage(3, 2, 0.5, 0.5, 2.0)
    media = (MediaFile("video", b"\xff"),)
    chat = Chat((Message("user", "Hi", media, calls=(call,)),), (Tool("f", "", {}),))
    request = Request(
        "x", (chat, "text", (1, 2)), sampling={"logit_bias": {3: 1.0}}, seed=7, tenant="a"
    )
    events = [
        ReasoningDelta(0, "So"),
        TextDelta(0, "Yes", (Logprob(b"Y", -1.0, ((b"N", -2.0),)),)),
        TextDelta(0, "."),
        ArgumentsDelta(0, "{}"),
        ToolCallFinished(0, call),
        ChoiceFinished(0, FinishReason.CALLS),
        usage,
    ]

    async def generate():
        for event in events:
            yield event

    async def refuse(*_):
        raise disk_full("full")

    async def accept(received, _):
        assert received == request
        return SimpleNamespace(model="x", prompt_tokens=3, events=generate, usage=lambda: usage)

    async def scenario(world):
        nodes = zip(await start(world, 1, 1, 1), (refuse, refuse, accept), strict=True)
        first, *_ = [Relay(node.view, node.rpc, open_, nullcontext) for node, open_ in nodes]
        reply = await first.open(request)
        return [event async for event in reply.events()], reply.usage()

    assert simulate(scenario) == (events, usage)
