"""The pure decisions about memory and health: eviction, leases, context and the watchdog."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.backend.base.folders import as_load_failure
from inference.core.failures import Failure
from inference.core.footprint import Footprint
from inference.scheduler.batching import demand_of
from node.cluster.health import STUCK_SECONDS, Watchdog, mutually_connected
from node.memory.eviction import LoadedModel, after_evicting, choose_victims, longest_context
from node.memory.leases import LeaseLedger

OLD = LoadedModel("1", "old", {"a": 10}, idle_since=1)
NEW = LoadedModel("2", "new", {"a": 30}, idle_since=2)
ELSEWHERE = LoadedModel("3", "elsewhere", {"b": 99}, idle_since=0)
BUSY = LoadedModel("4", "busy", {"a": 99}, idle_since=None)
PINNED = LoadedModel("5", "pinned", {"a": 99}, idle_since=0, pinned=True)


@pytest.mark.parametrize(
    ("needed", "expected"),
    [
        pytest.param(5, [], id="it fits as it is"),
        pytest.param(15, [OLD], id="least recently used first"),
        pytest.param(30, [NEW], id="none that is not needed"),
        pytest.param(45, [OLD, NEW], id="several"),
        pytest.param(46, None, id="none if it would not fit anyway"),
    ],
)
def test_victims(needed, expected):
    loaded_models = [PINNED, NEW, BUSY, OLD, ELSEWHERE]
    assert (
        choose_victims({"a": 5}, loaded_models, lambda available: available["a"] >= needed)
        == expected
    )


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.none() | st.integers(0, 9), st.booleans()), max_size=7
    ),
    st.integers(0, 40),
)
def test_victims_are_idle_unpinned_enough_and_all_needed(rows, needed):
    def fits(available):
        return available["a"] >= needed

    loaded_models = [
        LoadedModel(str(i), str(i), {"a": size}, *rest) for i, (size, *rest) in enumerate(rows)
    ]
    allowed = [m for m in loaded_models if m.idle_since is not None and not m.pinned]
    victims = choose_victims({"a": 0}, loaded_models, fits)
    assert (victims is not None) == fits(after_evicting({"a": 0}, allowed))
    for victim in victims or ():
        assert victim in allowed and fits(after_evicting({"a": 0}, victims))
        assert not fits(after_evicting({"a": 0}, [v for v in victims if v is not victim]))


def test_a_victims_memory_is_promised_once():
    ledger = LeaseLedger(100)
    assert ledger.grant("old", 80) and not ledger.grant("x", 60)
    assert ledger.grant("x", 60, replacing=["old"]) and ledger.used == 80
    assert not ledger.grant("y", 60, replacing=["old"])
    ledger.release("old")
    assert ledger.used == 60


PIPELINES = st.sampled_from("abcd")


@given(st.lists(st.tuples(PIPELINES, st.none() | st.integers(1, 100), st.sets(PIPELINES))))
def test_a_ledger_never_exceeds_its_budget(operations):
    ledger = LeaseLedger(100)
    for pipeline, size, replacing in operations:
        if size:
            ledger.grant(pipeline, size, replacing)
        elif pipeline in ledger.sizes:
            ledger.release(pipeline)
        assert max(ledger.sizes.values(), default=0) <= ledger.used <= 100


def test_the_longest_context_is_set_by_the_tightest_stage():
    stages = [Footprint(weights=1000, per_token=1), Footprint(weights=1000, per_token=2)]
    # 255 tokens are reserved past the prompt, and a cache grows by 256.
    assert longest_context(stages, [4000, 4000]) == 1500 - 511
    assert longest_context(stages, [999, 4000]) == 0


def test_a_batch_counts_padding_and_a_copy():
    assert demand_of([1000], chunk=64).tokens == 1256
    assert demand_of([1000, 900], chunk=64).tokens == 2 * 2 * 1256
    assert demand_of([9000, 100], chunk=64).tokens == 2 * (9256 + 968)


def test_no_ring_crosses_a_one_way_link():
    assert mutually_connected({"a": "bc", "b": "ac", "c": "a"}, "a") == ["a", "b"]
    assert mutually_connected({"a": "b", "b": ""}, "a") == ["a"]


@pytest.mark.parametrize(
    ("progress", "cpu_share", "stuck"),
    [(0, 0.01, True), (0, 0.9, False), (1, 0.01, False)],
    ids=["hung", "compiling", "loading"],
)
def test_watchdog(progress, cpu_share, stuck):
    watchdog, seconds = Watchdog(), range(int(STUCK_SECONDS) + 2)
    verdicts = [watchdog.is_stuck(progress * now, now, cpu_share * now) for now in seconds]
    assert verdicts == [False] * (len(seconds) - 1) + [stuck]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RuntimeError("[malloc] Unable to allocate 8 bytes."), "out_of_memory"),
        (RuntimeError("[METAL] Command buffer failed: Insufficient Memory"), "out_of_memory"),
        (MemoryError(), "out_of_memory"),
        (OSError(24, "Too many open files"), "disk_error"),
        (Exception("Input/output error (os error 5)"), "disk_error"),
        (OSError(2, "No such file or directory"), "model_unusable"),
        (ValueError("Model type malloc not supported."), "model_unusable"),
    ],
)
def test_a_load_error_gets_its_kind_where_it_is_raised(error, code):
    with pytest.raises(Failure) as raised, as_load_failure(), as_load_failure():
        raise error
    assert raised.value.code == code
