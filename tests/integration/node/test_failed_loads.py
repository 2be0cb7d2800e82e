"""What the placer does about loads that fail or are no longer wanted, in a simulated cluster."""

import asyncio
from types import SimpleNamespace

import pytest

from inference.core.failures import Failure, FailureKind
from node.models.storage.store import disk_full
from node.placement.background import preload
from node.placement.placer import FAILURE_TTL_SECONDS
from scripts.chaos.simulation.fakes import MB, reply_to
from scripts.chaos.simulation.world import simulate

HALF, WHOLE = 500 * MB, 1000 * MB  # Budgets that hold that much of a model.


def unusable(reason):
    return Failure(FailureKind.MODEL_UNUSABLE, f"The model cannot be loaded: {reason}.")


async def start(world, *budgets):
    nodes = [world.start(budget) for budget in budgets]
    await asyncio.sleep(1)
    return nodes


@pytest.mark.parametrize("unable", [0, 1])
@pytest.mark.parametrize("error", [disk_full("no room"), unusable("it needs a package")])
def test_a_node_that_cannot_load_its_stage_is_planned_around(unable, error):
    async def scenario(world):
        nodes = await start(world, WHOLE, WHOLE)
        nodes[unable].registry.fetch_error = error
        spec = await nodes[0].placer.pipeline("x", min_nodes=2)
        assert spec.nodes == [nodes[1 - unable].own.id] and not nodes[unable].view.own.leases
        return await nodes[unable].generate("x", (1,), 3)

    assert simulate(scenario) == reply_to((1,), 3)


def test_a_model_that_two_nodes_cannot_load_is_not_tried_on_a_third(caplog):
    async def scenario(world):
        nodes = await start(world, WHOLE, WHOLE, WHOLE)
        for node in nodes:
            node.registry.fetch_error = unusable("a tensor is missing")
        with pytest.raises(Failure, match="a tensor is missing"):
            await nodes[0].placer.pipeline("x")

    simulate(scenario)
    assert caplog.text.count("Dropping 'x'") == 2


@pytest.mark.parametrize("full", [0, 1])
@pytest.mark.parametrize("error", [disk_full("full"), OSError(5, "Input/output error")])
def test_a_placer_with_a_full_or_failing_disk_is_passed_over(full, error):
    async def scenario(world):
        nodes = await start(world, WHOLE, WHOLE)
        nodes[full].registry.describe_error = nodes[full].registry.fetch_error = error
        return await nodes[0].generate("x", (1,), 3)

    assert simulate(scenario) == reply_to((1,), 3)


def test_a_needed_node_with_a_full_disk_is_named_and_tried_again():
    async def scenario(world):
        first, second = await start(world, HALF, HALF)
        second.registry.fetch_error = disk_full("no room")
        with pytest.raises(Failure, match="On 'n1': There is not enough disk") as raised:
            await first.placer.pipeline("x")
        assert raised.value.node == "n1"
        assert raised.value.kind is FailureKind.INSUFFICIENT_DISK and not first.view.own.leases
        second.registry.fetch_error = None
        return await first.generate("x", (1,), 3)

    assert simulate(scenario) == reply_to((1,), 3)


@pytest.mark.parametrize("step", ["describe_error", "fetch_error"])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError(5, "Input/output error"), 503),
        (TimeoutError(), 503),
        (RuntimeError("[malloc] Unable to allocate 8 bytes."), 503),
        (unusable("[Errno 2] No such file or directory"), 400),
        (TypeError("six"), 500),
    ],
)
def test_only_the_models_own_faults_are_remembered_and_not_for_good(step, error, status):
    async def scenario(world):
        (node,) = await start(world, WHOLE)
        setattr(node.registry, step, error)
        with pytest.raises(Failure) as raised:
            await node.placer.pipeline("x")
        assert raised.value.kind.status == status
        setattr(node.registry, step, None)
        if status != 503:
            with pytest.raises(Failure):
                await node.placer.pipeline("x")
            await asyncio.sleep(FAILURE_TTL_SECONDS + 1)
        await node.placer.pipeline("x")

    simulate(scenario)


def test_no_error_of_a_pinned_model_ends_the_node():
    async def scenario(world):
        (node,) = await start(world, WHOLE)
        node.registry.describe_error = TypeError("six")
        settings = SimpleNamespace(pinned=lambda: ["x"], changed=asyncio.Event().wait)
        task = preload(node.view, settings, SimpleNamespace(resolve=str), node.placer)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(task, 10)

    simulate(scenario)


@pytest.mark.parametrize("ingress", [0, 1])
@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_request_that_waited_loads_an_unloaded_model_unless_it_hung_up(ingress, hangs_up):
    async def scenario(world):
        node = (await start(world, WHOLE, WHOLE))[ingress]
        running = asyncio.ensure_future(node.generate("x", (1,), 5000))
        await asyncio.sleep(5)
        draining = asyncio.ensure_future(node.placer.unload("x"))
        await asyncio.sleep(1)
        waiting = asyncio.ensure_future(node.generate("x", (2,), 3))
        await asyncio.sleep(1)
        if hangs_up:
            waiting.cancel()
        await asyncio.sleep(1)
        await node.placer.unload("x", force=True)
        await asyncio.gather(running, draining, waiting, return_exceptions=True)
        await asyncio.sleep(5)
        return bool(node.view.placements())

    assert simulate(scenario) is not hangs_up


def test_new_files_are_loaded_once_the_running_replies_have_finished():
    async def scenario(world):
        nodes = await start(world, HALF, HALF)
        running = asyncio.ensure_future(nodes[0].generate("x", (1,), 200))
        await asyncio.sleep(4)
        assert not running.done()
        for node in nodes:
            node.registry.fingerprint = "second"
        assert (await nodes[1].placer.pipeline("x")).fingerprint == "second"
        return running.result()

    assert simulate(scenario) == reply_to((1,), 200)


@pytest.mark.parametrize("lost", ["n1", "n2"])
def test_a_request_just_after_a_crash_is_served_by_the_rest(lost):
    async def scenario(world):
        ingress, *_ = await start(world, 1, WHOLE, WHOLE)
        world.crash(lost)
        return await ingress.generate("x", (1,), 3)

    assert simulate(scenario) == reply_to((1,), 3)
