"""The pure decisions about replicas: routing, their number, and where one may be."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from inference.core.footprint import Footprint
from inference.core.request import EngineRequest
from inference.core.spec import Device, PipelineSpec, StageSpec
from node.cluster.load import ActiveRequests, PipelineLoad, PromptDigest, RecentPrompts
from node.cluster.messages import NodeState, Phase, PipelineStatus
from node.memory.eviction import LoadedModel, choose_victims, with_use_of_extras
from node.placement.policy.routing import Replica, choose_replica
from node.placement.policy.scaling import ReplicaUse, nodes_for_replica, surplus, would_be_used


def spec_on(node, model="x"):
    return PipelineSpec(
        node, model, "", None, (StageSpec(node, 0, 1, 1),), 1, None, (Footprint(1),)
    )


def digest(tokens):
    return PromptDigest.of(EngineRequest(tuple(tokens), 1))


def burst(prompts, max_tokens, seconds=(1, 1), cached=()):
    """How many of `prompts` each replica gets. The first has `cached` in its prefix cache."""
    active, recent = [ActiveRequests() for _ in seconds], [RecentPrompts() for _ in seconds]
    recent[0].add(digest(cached))
    with ExitStack() as running:
        for prompt in map(digest, prompts):
            loads = (
                requests.load(prompt) + PipelineLoad(cached_tokens=seen.cached_tokens(prompt))
                for requests, seen in zip(active, recent, strict=True)
            )
            replicas = list(map(Replica, map(spec_on, "012"), seconds, loads))
            chosen = choose_replica(replicas, prompt.length, max_tokens)
            left = prompt.length - chosen.load.cached_tokens
            running.enter_context(active[int(chosen.spec.id)].track(prompt, lambda n=left: n))
        return list(map(len, active))


@pytest.mark.parametrize(("count", "length", "reply"), [(8, 128, 8), (32, 16, 24)])
def test_a_burst_is_spread_evenly(count, length, reply):
    assert burst([[n] * length for n in range(count)], reply) == [count // 2] * 2


def test_a_slower_replica_takes_only_the_overflow():
    prompts = [[n] * 16 for n in range(16)]
    assert burst(prompts[:4], 256, seconds=(2, 1)) == [0, 4]
    assert burst(prompts, 256, seconds=(2, 1)) == [3, 13]


@pytest.mark.parametrize("cached", [(), [99] * 2000], ids=["cold", "cached on one"])
def test_a_shared_system_prompt_does_not_draw_everything_to_one_replica(cached):
    assert min(burst([[99] * 2000 + [n] * 50 for n in range(16)], 256, cached=cached)) >= 6


def test_a_conversation_stays_with_its_cache_on_the_busier_replica():
    busy = Replica(spec_on("a"), 1, PipelineLoad(7, 7 * 64, cached_tokens=128))
    idle = Replica(spec_on("b"), 1, PipelineLoad())
    assert choose_replica([idle, busy], 192, 16) is busy
    swamped = replace(busy, reported=PipelineLoad(7, 50_000, cached_tokens=128))
    assert choose_replica([idle, swamped], 192, 16) is idle


@pytest.mark.parametrize("shared", [15, 16, 1000, 100_000])
def test_a_digest_finds_nearly_all_of_a_shared_prefix_in_few_hashes(shared):
    recent, prompt = RecentPrompts(), digest([1] * shared + [3] * 2000)
    recent.add(digest([1] * shared + [2] * 2000))
    assert 0 <= shared - recent.cached_tokens(prompt) < max(16, shared / 100)
    assert len(prompt.hashes) < 1000


def test_a_replica_is_added_only_if_it_would_get_requests():
    busy, idle = ReplicaUse("a", 1, 8, 0), ReplicaUse("b", 1, 0, 5)
    assert would_be_used(2, [busy]) and not would_be_used(3, [busy])
    assert not would_be_used(1, [busy, idle])


@pytest.mark.parametrize(
    ("second", "fixed", "expected"),
    [
        pytest.param(ReplicaUse("b", 1, 0, 100), None, [], id="not idle for long"),
        pytest.param(ReplicaUse("b", 0.9, 0, 200), None, ["b"], id="the first stays"),
        pytest.param(ReplicaUse("b", 0.5, 0, 200), None, ["a"], id="a clearly faster one stays"),
        pytest.param(ReplicaUse("b", 1, 0, 200), 2, [], id="a fixed number stays"),
        pytest.param(ReplicaUse("b", 1, 3, 0), 1, ["b"], id="and is not exceeded"),
    ],
)
def test_surplus(second, fixed, expected):
    assert surplus([ReplicaUse("a", 1, 0, 200), second], fixed) == expected


def test_an_automatic_replica_needs_a_gpu_to_itself():
    machines = {"first": "m1", "same gpu": "m1", "busy": "m2", "idle": "m3", "free": "m4"}
    nodes = {n: NodeState(n, n, Device("metal", "", 1), m, 1) for n, m in machines.items()}
    nodes["cpu"] = NodeState("cpu", "cpu", Device("cpu", "", 1), "m5", 1)
    first = spec_on("first")
    placed = [(first, 1), (spec_on("busy", "y"), None), (spec_on("idle", "z"), 1)]
    placements = [PipelineStatus(spec, Phase.READY, idle_since) for spec, idle_since in placed]
    assert nodes_for_replica(first, nodes, placements, is_automatic=True) == {"idle", "free"}
    assert nodes_for_replica(first, nodes, placements, is_automatic=False) == nodes.keys() - {
        "first"
    }


def test_even_a_busy_extra_replica_is_evicted_before_an_idle_model():
    idle = LoadedModel("1", "x", {"a": 9}, idle_since=0)
    extra = LoadedModel("2", "y", {"a": 9}, idle_since=None, is_extra=True)
    assert choose_victims({"a": 0}, [idle, extra], lambda free: free["a"] >= 9) == [extra]


@pytest.mark.parametrize(("extra_idle_since", "evicted"), [(None, None), (30, ["y", "z", "y"])])
def test_a_model_is_idle_only_since_its_extra_replicas_are(extra_idle_since, evicted):
    first = LoadedModel("1", "y", {"a": 9}, idle_since=10, ready_since=1)
    extra = LoadedModel("2", "y", {"a": 9}, extra_idle_since, ready_since=2, is_extra=True)
    loaded = with_use_of_extras([first, extra, LoadedModel("3", "z", {"a": 9}, idle_since=20)])
    victims = choose_victims({"a": 0}, loaded, lambda free: free["a"] >= 27)
    assert (victims and [victim.model for victim in victims]) == evicted
