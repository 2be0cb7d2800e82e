"""Placing a model whose experts stay on disk."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from inference.core.failures import Failure, FailureKind
from inference.core.footprint import ExpertSizes, LayerSize, ModelProfile, PrefillCosts
from inference.core.spec import StageSpec
from inference.scheduler.batching import demand_of_prompt
from inference.scheduler.chunking import pipelined_chunk
from node.cluster.messages import Lease, PlaceModel
from node.memory.eviction import LoadedModel
from node.memory.expert_pools import ExpertPools, pool_size
from node.placement.listing import progress_of
from node.placement.policy.admission import ClusterMemory, PlacementProblem, choose_placement
from node.placement.policy.plans import PlacementSearch, plan
from node.placement.policy.report import report_plan
from node.placement.policy.rings import Candidate, Costs

GB = 10**9
LAYER = LayerSize(
    GB + GB // 20, 4096, inactive=GB - GB // 16, experts=ExpertSizes(GB, per_token=GB // 16)
)
MODEL = ModelProfile((LAYER,) * 40, GB, tuple(range(1, 40)), vocabulary=1000)  # 43 GB.


def macs(*gigabytes, disks=()):
    speeds = [speed * GB for speed in disks] or [None] * len(gigabytes)
    return [
        Candidate(f"n{i}", size * GB, True, 4e11, disk_speed=speeds[i])
        for i, size in enumerate(gigabytes)
    ]


def problem(nodes, *, may_offload=True, prompt=0, others=()):
    budgets = {node.id: node.available for node in nodes}
    free = {n: size - sum(m.sizes.get(n, 0) for m in others) for n, size in budgets.items()}
    memory, request = ClusterMemory(free, budgets, budgets, others), PlaceModel("m", prompt=prompt)
    search = PlacementSearch(nodes, {})
    return PlacementProblem(request, MODEL, search, memory, None, 1, 2**17, may_offload)


def shares(found):
    """Each node's share of its own experts that is in memory."""
    footprints = ((s, MODEL.offloaded().footprint(s.start, s.stop)) for s in found.stages)
    return {s.node: pool_size(f, s.lease) / f.experts for s, f in footprints}


def test_it_offloads_only_what_does_not_fit():
    assert choose_placement(problem(macs(24, 24))).plan.resident_share is None
    assert choose_placement(problem(macs(24, 24), prompt=10**5)).plan.resident_share < 1
    assert 0.4 < choose_placement(problem(macs(24))).plan.resident_share < 0.5


def test_the_refusal_and_the_report_offer_it():
    with pytest.raises(Failure, match=r"--offload.* 46% .* at most \d+\.\d tokens/s") as refusal:
        choose_placement(problem(macs(24), may_offload=False))
    assert refusal.value.kind is FailureKind.INSUFFICIENT_MEMORY
    arguments = MODEL, PlacementSearch(macs(24), {}), {"n0": 24 * GB}, 2**16
    offer, taken = report_plan(*arguments), report_plan(*arguments, may_offload=True)
    assert not offer.roomiest
    assert offer.with_offload == taken.roomiest
    assert taken.roomiest.tokens_per_second_at_context < taken.roomiest.tokens_per_second / 1.5


def test_too_little_memory_for_the_other_weights_is_refused():
    with pytest.raises(Failure, match="besides its experts"):
        choose_placement(problem(macs(2)))


@pytest.mark.parametrize("count", [2, 8])
def test_every_node_adds_its_memory(count):
    found = plan(MODEL.offloaded(), macs(*[32 // count] * count))
    assert len(found.stages) == count
    assert found.seconds < plan(MODEL.offloaded(), macs(32 // count)).seconds


def test_the_faster_disk_takes_more_of_the_shortfall():
    even = shares(plan(MODEL.offloaded(), macs(16, 16, disks=(3, 3))))
    assert even["n0"] == pytest.approx(even["n1"], abs=0.05)
    uneven = shares(plan(MODEL.offloaded(), macs(16, 16, disks=(3, 6))))
    assert uneven["n1"] + 0.2 < uneven["n0"] < 1


def test_it_evicts_idle_models_and_waits_for_busy_ones():
    idle = LoadedModel("p", "other", {"n0": 10 * GB}, idle_since=1)
    assert choose_placement(problem(macs(24), others=[idle])).victims == [idle]
    with pytest.raises(Failure) as refusal:
        choose_placement(problem(macs(24), others=[replace(idle, idle_since=None)]))
    assert refusal.value.kind is FailureKind.MEMORY_IN_USE


def test_the_pool_gives_way_to_a_context():
    footprint = MODEL.offloaded().footprint(0, 40)
    for tokens in (2000, 50_000):
        demand = demand_of_prompt(tokens)
        assert pool_size(footprint, 20 * GB, demand) + footprint.size(demand) == 20 * GB
    assert pool_size(footprint, 20 * GB, demand_of_prompt(10**6)) == 0


def test_a_new_request_grows_no_pool():
    """The one before it may have ended, and not yet have been freed."""
    footprint, sizes = MODEL.offloaded().footprint(0, 40), []
    spec = SimpleNamespace(id="p", stages=[StageSpec("n", 0, 40, 20 * GB)], footprints=[footprint])

    async def call(node, method, request):
        sizes.append(request.size)

    async def scenario():
        pools = ExpertPools(spec, SimpleNamespace(call=call))
        await pools.give_way(demand_of_prompt(50_000))
        await pools.give_way(demand_of_prompt(10))
        assert sizes == [pool_size(footprint, 20 * GB, demand_of_prompt(50_000))]
        await pools.fit(demand_of_prompt(10))
        assert sizes[1:] == [pool_size(footprint, 20 * GB)]

    asyncio.run(scenario())


def test_a_ring_of_gpus_reads_its_experts_once_for_a_prompt_of_one_chunk():
    costs = partial(PrefillCosts.of, MODEL, supports_batching=True)
    assert pipelined_chunk(2000, 3, costs("metal")) < 1000
    assert pipelined_chunk(2000, 3, costs("metal", offloads=True)) > 2000
    assert costs("cpu", offloads=True) == costs("cpu")


def test_an_empty_pool_is_no_part_of_a_loads_progress():
    footprint = MODEL.offloaded().footprint(0, 40)
    spec = SimpleNamespace(id="p", model="m", nodes=["n"], footprints=[footprint])
    lease = Lease("p", "m", 20 * GB, (0, 40), 19 * GB, 0)
    inventory = SimpleNamespace(fetched={"p": 0.5}, transfers=[])
    node = SimpleNamespace(id="n", leases=[lease], inventory=inventory)
    assert 0 < progress_of(SimpleNamespace(spec=spec), [node]).fraction <= 0.5


def test_the_tables_hold_what_each_footprint_does():
    profile = replace(MODEL, layers=(LayerSize(GB), *MODEL.layers[1:])).offloaded()
    needs = Costs(profile, macs(1), {}).memory_needed(5000)
    for start, stop in ((0, 1), (0, 7), (1, 2), (9, 40)):
        assert needs[start, stop] == profile.footprint(start, stop).size(demand_of_prompt(5000))
