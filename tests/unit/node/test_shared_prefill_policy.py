"""Whether a prompt's prefill is shared, and how its layers are cut."""

import math
from dataclasses import replace

import pytest

from inference.core.footprint import LayerSize, ModelProfile, PrefillCosts
from inference.core.spec import Device, PipelineSpec, StageSpec
from inference.scheduler.scheduler import SchedulerConfig
from node.cluster.messages import Condition, NodeState, Phase, PipelineStatus
from node.placement.policy.shared_prefill import (
    PrefillNode,
    PrefillProblem,
    decide,
    possible_helpers,
    seconds_alone,
    slowdown_of,
    working_bytes,
)

MB = 10**6
LAYERS = (LayerSize(25 * MB, 2048, plain_per_token=2048),) * 16
PROFILE = ModelProfile(LAYERS, 25 * MB, tuple(range(1, 16)))
COSTS = PrefillCosts.of(PROFILE, "cpu", supports_batching=False)
CONFIG = SchedulerConfig.of(stages=1, devices=1, supports_batching=False, on_cpu=True)
DECODER = PrefillNode("a", 1e11, 4000 * MB, lender="copy")
HELPER = PrefillNode("b", 1e11, 4000 * MB, 1e9)


def problem(*helpers, span=range(2000)):
    return PrefillProblem(PROFILE, COSTS, CONFIG, span, DECODER, helpers)


def layers(plan):
    return plan and {stage.node: stage.stop - stage.start for stage in plan.stages}


@pytest.mark.parametrize(
    ("changes", "span", "expected"),
    [
        pytest.param({}, range(2000), {"a": 8, "b": 8}, id="equal nodes"),
        pytest.param({"speed": 3e11}, range(2000), {"a": 4, "b": 12}, id="a quick helper"),
        pytest.param({"speed": 1e10}, range(2000), None, id="a slow helper"),
        pytest.param({"bandwidth": 2.5e6}, range(2000), None, id="20 Mbit/s"),
        pytest.param({"free": 300 * MB}, range(2000), {"a": 10, "b": 6}, id="little memory"),
        pytest.param({"free": 50 * MB}, range(2000), None, id="no memory"),
        pytest.param({}, range(200), None, id="a short prompt"),
        pytest.param({}, range(1024, 1724), {"a": 8, "b": 8}, id="cached up to a block's end"),
        pytest.param({}, range(1000, 1700), None, id="most of a block to compute again"),
        pytest.param({"bandwidth": 2e7}, range(30000, 30600), None, id="much cached to send"),
    ],
)
def test_the_cut_follows_speeds_links_and_memory(changes, span, expected):
    helper = replace(HELPER, **changes)
    plan = decide(case := problem(helper, span=span))
    assert layers(plan) == expected
    if plan:
        _, stage = plan.stages
        assert stage.lease + working_bytes(case, stage.start, stage.stop) <= helper.free
        assert plan.seconds < seconds_alone(case)


def test_a_helper_on_a_slow_link_is_left_out_of_a_larger_ring():
    others = replace(HELPER, id="c", speed=2e11), replace(HELPER, id="d", bandwidth=1e6)
    assert layers(decide(problem(HELPER, *others, span=range(8000)))) == {"a": 4, "c": 8, "b": 4}


def test_a_prompt_waits_for_weights_only_if_that_pays_and_never_for_files():
    short, long = range(800), range(8000)
    later = decide(problem(HELPER, span=short))
    assert later.is_for_later and not decide(problem(HELPER, span=long)).is_for_later
    loaded = decide(problem(HELPER, span=short), later.stages)
    assert (loaded.stages, loaded.load_seconds, loaded.is_for_later) == (later.stages, 0, False)
    assert decide(problem(span=short), later.stages) is None  # Its helper is busy.
    fetching = decide(problem(replace(HELPER, has_files=False), span=long))
    assert fetching.is_for_later and fetching.load_seconds == math.inf


def test_weights_that_a_replica_holds_are_not_leased_again():
    plan = decide(problem(replace(HELPER, free=200 * MB, lender="replica")))
    assert [(stage.lender, stage.lease < 25 * MB) for stage in plan.stages] == [
        ("copy", True),
        ("replica", True),
    ]


def test_only_well_nodes_with_an_idle_device_of_their_own_help():
    def on(node):
        return PipelineSpec(node, "x", "", None, (StageSpec(node, 0, 1, 0),), footprints=(None,))

    machines = {"a": "1", "same GPU": "1", "busy": "2", "beside it": "2", "idle": "3", "ill": "4"}
    nodes = {n: NodeState(n, n, Device("metal", "", 0), m, 0) for n, m in machines.items()}
    nodes["ill"] = replace(nodes["ill"], condition=Condition.SHORT_OF_MEMORY)
    placed = [PipelineStatus(on("busy"), Phase.READY), PipelineStatus(on("idle"), Phase.READY, 1)]
    assert [node.id for node in possible_helpers(on("a"), nodes, placed)] == ["idle"]


@pytest.mark.parametrize(
    ("ratios", "expected"), [((), 1), ((0.5,), 0.5), ((60,), 1), ((60, 3), 3), ((60, 50), 4)]
)
def test_one_slow_prefill_does_not_make_a_model_slow(ratios, expected):
    assert slowdown_of(ratios) == expected
