from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.spec import LayerSize, ModelProfile, SharedWeight
from node.policy.placement import Candidate, place, placer_of, stage_bytes

MODEL = ModelProfile((LayerSize(10),) * 6, head_weights=20, cuts=(1, 2, 3, 4, 5))
FEW_CUTS = ModelProfile((LayerSize(10),) * 6, head_weights=20, cuts=(4,))
WHOLE = ModelProfile((LayerSize(10),) * 6, head_weights=20, cuts=())


def candidates(*rooms):
    return [Candidate("abcdefgh"[index], room) for index, room in enumerate(rooms)]


@pytest.mark.parametrize(
    ("profile", "rooms", "min_nodes", "expected"),
    [
        pytest.param(MODEL, (80, 80), 1, [("a", 0, 6)], id="one node if it fits"),
        pytest.param(MODEL, (50, 90), 1, [("b", 0, 6)], id="the one that it fits"),
        pytest.param(MODEL, (50, 50, 50), 1, [("a", 0, 2), ("b", 2, 6)], id="the fewest"),
        pytest.param(MODEL, (25, 70), 1, [("b", 0, 4), ("a", 4, 6)], id="by memory"),
        pytest.param(MODEL, (80, 80), 2, [("a", 0, 2), ("b", 2, 6)], id="split when asked"),
        pytest.param(MODEL, (80,), 3, [("a", 0, 6)], id="as far as nodes allow"),
        pytest.param(MODEL, (80, 5), 2, [("a", 0, 6)], id="as far as their room allows"),
        pytest.param(FEW_CUTS, (99,) * 3, 3, [("a", 0, 4), ("b", 4, 6)], id="as far as cuts allow"),
        pytest.param(FEW_CUTS, (50, 50), 1, None, id="no legal cut fits"),
        pytest.param(WHOLE, (79, 79), 1, None, id="cannot be split"),
        pytest.param(MODEL, (), 1, None, id="no nodes"),
    ],
)
def test_place(profile, rooms, min_nodes, expected):
    stages = place(profile, candidates(*rooms), min_nodes)
    assert (stages and [(s.node, s.start, s.stop) for s in stages]) == expected


def test_a_gpu_that_suffices_is_preferred_to_a_larger_cpu():
    stages = place(MODEL, [Candidate("cpu", 999), Candidate("gpu", 80, has_gpu=True)])
    assert [stage.node for stage in stages] == ["gpu"]


def test_shared_weights_count_on_each_stage_that_uses_them():
    profile = ModelProfile((LayerSize(10),) * 3, 20, (1, 2), (SharedWeight(7, (0, 2)),))
    assert [profile.weight_bytes(i, i + 1) for i in range(3)] == [30, 10, 17]


@given(st.lists(st.integers(0, 90), max_size=6), st.integers(1, 4))
def test_a_placement_covers_every_layer_within_each_room(rooms, min_nodes):
    room_of = {c.id: c.room for c in candidates(*rooms)}
    stages = place(MODEL, candidates(*rooms), min_nodes)
    fits = max(rooms, default=0) >= 30 and sum(room // 10 for room in rooms) >= 8
    assert bool(stages) == fits
    if stages:
        assert (stages[0].start, stages[-1].stop) == (0, 6)
        assert all(a.stop == b.start for a, b in pairwise(stages))
        assert all(stage_bytes(MODEL, s.start, s.stop) <= room_of.pop(s.node) for s in stages)


def test_a_departure_moves_only_the_departed_placers_models():
    before = {model: placer_of(model, "abc") for model in map(str, range(50))}
    assert set(before.values()) == set("abc")
    assert all(placer_of(model, "ba") == node for model, node in before.items() if node != "c")
