"""On the simulation's clock: a silent node is soon lost, and a slow one or a bad link is not."""

import asyncio
import logging
import random
from itertools import pairwise

import pytest

from networking.membership.detector import AWAITED_SILENCE_SECONDS
from node.cluster import messages
from scripts.chaos.simulation.fakes import MB, reply_to
from scripts.chaos.simulation.network import FakeClient
from scripts.chaos.simulation.world import simulate

PROMPT, BUDGET = (1, 2), 500 * MB  # The model takes two nodes.
LOSS, JITTER_SECONDS = 0.1, 0.2
RETRANSMIT_SECONDS = 0.6  # TCP's first wait on such a link. Each further loss doubles it.


def now():
    return asyncio.get_running_loop().time()


async def start_reply(world, nodes, length):
    """Start a reply at an ingress too small for a stage. Also return when each token came."""
    ingress, times = world.start(1), []
    stream = ingress.rpc.stream

    async def timed(node, method, request):
        async for reply in stream(node, method, request):
            times.extend([now()] * (method is messages.GENERATE))
            yield reply

    ingress.rpc.stream = timed
    for _ in range(nodes):
        world.start(BUDGET)
    await asyncio.sleep(2)
    reply = asyncio.ensure_future(ingress.generate("x", PROMPT, length))
    while len(times) < 5:
        assert not reply.done()
        await asyncio.sleep(0.1)
    return ingress.view.placements()[0].spec, reply, times


def silence(world, node):
    world.cut({node}, set(world.nodes))
    world.cut(set(world.nodes), {node})


def losses(caplog):
    return [record.message for record in caplog.records if record.message.endswith(" left")]


@pytest.fixture(autouse=True)
def log_losses(caplog):
    caplog.set_level(logging.INFO, "networking.membership.members")


@pytest.mark.parametrize("position", [0, 1], ids=["head", "stage"])
@pytest.mark.parametrize(("nodes", "phase"), [(3, 0), (4, 0.3), (5, 0.6)])
def test_a_silent_node_pauses_a_reply_for_4_s_at_most(position, nodes, phase):
    async def scenario(world):
        spec, reply, times = await start_reply(world, nodes, 30)
        await asyncio.sleep(phase)
        silence(world, spec.nodes[position])
        assert await reply == reply_to(PROMPT, 30)
        return max(after - before for before, after in pairwise(times))

    assert 1 < simulate(scenario, seed=nodes) <= 4


@pytest.mark.parametrize("position", [0, 1], ids=["head", "stage"])
def test_a_node_that_only_stalled_comes_back_and_the_reply_is_whole(position, caplog):
    async def scenario(world):
        spec, reply, _ = await start_reply(world, 2, 30)
        silence(world, spec.nodes[position])
        await asyncio.sleep(3)
        world.heal()
        assert await reply == reply_to(PROMPT, 30)
        assert all(node.view.nodes.keys() == world.nodes.keys() for node in world.nodes.values())

    simulate(scenario)
    assert losses(caplog)


def test_an_idle_model_outlasts_a_stall_of_some_seconds(caplog):
    async def scenario(world):
        spec, reply, _ = await start_reply(world, 2, 10)
        await reply
        silence(world, spec.head)
        await asyncio.sleep(6)
        assert not losses(caplog)
        await asyncio.sleep(3)
        assert losses(caplog)

    simulate(scenario)


@pytest.mark.parametrize("held_up", ["the MLX thread", "all of Python"])
def test_a_compile_of_a_minute_is_no_alarm(held_up, caplog, monkeypatch):
    greet, busy = FakeClient.greet, {}

    async def greet_when_free(client, greeting, timeout):
        wait = max(0, busy.get(client.address, 0) - now())
        await asyncio.sleep(min(wait, timeout))
        return await greet(client, greeting, timeout - wait)

    async def scenario(world):
        spec, reply, times = await start_reply(world, 2, 30)
        stage = world.nodes[spec.nodes[1]]
        stage.backend._free_at = now() + 60
        if held_up == "all of Python":
            busy[stage.own.addresses[0]] = now() + 60
        assert await reply == reply_to(PROMPT, 30)
        assert times[-1] - times[0] > 60

    monkeypatch.setattr(FakeClient, "greet", greet_when_free)
    simulate(scenario)
    assert not losses(caplog)


def test_loss_and_jitter_are_no_alarm(caplog, monkeypatch):
    rng, transmit, probe = random.Random(0), FakeClient._transmit, FakeClient.probe
    delivered, delays = {}, []

    async def lossy_transmit(client, sender, size):
        """As TCP does: resend with back-off, and deliver nothing before what was sent earlier."""
        due, wait = now() + rng.uniform(0, JITTER_SECONDS), RETRANSMIT_SECONDS
        while rng.random() < LOSS:
            due, wait = due + wait, 2 * wait
        due = delivered[client, sender] = max(due, delivered.get((client, sender), 0))
        delays.append(due - now())
        await asyncio.sleep(due - now())
        await transmit(client, sender, size)

    async def lossy_probe(client):
        for _ in range(4):  # The packets of a TCP and a TLS handshake. None is resent in time.
            await asyncio.sleep(rng.uniform(0, JITTER_SECONDS))
            if rng.random() < LOSS:
                return False
        return await probe(client)

    async def scenario(world):
        _, reply, _ = await start_reply(world, 2, 250)
        monkeypatch.setattr(FakeClient, "_transmit", lossy_transmit)
        monkeypatch.setattr(FakeClient, "probe", lossy_probe)
        assert await reply == reply_to(PROMPT, 250)

    simulate(scenario)
    assert max(delays) > AWAITED_SILENCE_SECONDS, "no connection stalled for long"
    assert not losses(caplog)
