"""The work that a list of models starts: how long it goes on, and when it is done again.

Also the progress that a list gives for a load.
"""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from inference.core.failures import Failure, FailureKind
from inference.core.spec import Device, ModelKind
from node.cluster.inventory import Inventory, ModelCopy
from node.cluster.messages import Lease, NodeState
from node.cluster.view import ClusterView
from node.models.transfers import TransferMeter, Transfers
from node.placement import listing
from node.placement.listing import FACTS, FileFacts, ModelListing, progress_of

MODELS = tuple(f"m{index}" for index in range(50))


class Holder:
    """A node with MODELS, whose builds wait for `may_build`."""

    def __init__(self):
        self.id, self.size, self.building, self.may_build = "a", 1, set(), asyncio.Event()

    @property
    def inventory(self):
        copies = (ModelCopy(m, "model-dir", "whole", str(self.size), None, 0) for m in MODELS)
        return Inventory(MODELS, copies=tuple(copies))

    async def call(self, node, method, model):
        if method is FACTS:
            return FileFacts(ModelKind.TEXT, self.size)
        self.building.add(model)
        try:
            await self.may_build.wait()
        finally:
            self.building.remove(model)
        raise Failure(FailureKind.MODEL_UNUSABLE, f"Built at size {self.size}.")


def test_lookups_end_with_the_list_resume_with_the_next_and_follow_the_files(monkeypatch):
    monkeypatch.setattr(listing, "WAIT_SECONDS", 0.3)

    async def scenario():
        holder = Holder()
        view = SimpleNamespace(nodes={"a": holder}, placements=list)
        rpc = SimpleNamespace(call=holder.call, serve=lambda method, handler: None)
        models = ModelListing(SimpleNamespace(view=view, rpc=rpc), *[None] * 5)

        async def errors():
            while not all(found := {p.error for p in (await models.previews(MODELS)).values()}):
                await asyncio.sleep(0)
            return found

        assert (await models.previews(MODELS))["m0"].facts.size == 1
        while holder.building:
            await asyncio.sleep(0.01)
        holder.may_build.set()
        assert await errors() == {"Built at size 1."}
        holder.size = 2
        assert await errors() == {"Built at size 2."}

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_a_loads_progress_rises_through_downloading_and_reading():
    footprints = [SimpleNamespace(weights=100)]
    spec = SimpleNamespace(id="p", model="m", nodes=["a"], footprints=footprints)
    view = ClusterView(NodeState("a", "a", Device("cpu", "cpu", 0), "machine", 0), Mock())
    transfers, meter = Transfers(view, Mock()), TransferMeter("m", 100, 100)

    def progress(loaded):
        view.update(leases=(Lease("p", "m", 100, weights=100, loaded=loaded),))
        transfers.publish()
        return progress_of(SimpleNamespace(spec=spec, loading_seconds=30), [view.own])

    seen = [progress(0)]
    with transfers.track(meter):
        for _ in range(2):
            meter.missing -= 50
            seen.append(progress(0))
    seen += map(progress, (0, 50, 100))
    assert [each.fraction for each in seen] == [0, 0.45, 0.9, 0.9, 0.95, 1]
    assert seen[4].seconds_left is None  # The 30 s of downloading say nothing of it.


def test_one_list_is_enough_to_learn_about_a_few_models(monkeypatch):
    monkeypatch.setattr(listing, "WAIT_SECONDS", 0.01)

    async def scenario():
        holder, few = Holder(), MODELS[:20]
        view = SimpleNamespace(nodes={"a": holder}, placements=list)
        rpc = SimpleNamespace(call=holder.call, serve=lambda method, handler: None)
        models = ModelListing(SimpleNamespace(view=view, rpc=rpc), *[None] * 5)
        await models.previews(few)
        await asyncio.sleep(0.1)  # The node is busy until well after the list.
        assert holder.building == set(few)
        holder.may_build.set()
        await asyncio.wait([task for task, _ in models._lookups.values()])
        assert all(preview.error for preview in (await models.previews(few)).values())

    asyncio.run(asyncio.wait_for(scenario(), 20))
