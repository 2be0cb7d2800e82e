"""The policy for draft length, against simulated devices and drafters."""

import random
from collections import Counter

import pytest

from inference.spec_decode.draft_length import (
    GPU_WARM_UP_RUNS,
    DraftLengthPolicy,
    Load,
    RowForecast,
)


def speedup(acceptance, token_cost, draft_cost, rows=1, policy=None, tokens=3000, slow_runs=0):
    """Tokens for each plain step's time. Costs are shares of that time.

    The first `slow_runs` verify steps of each width take four times as long.
    """
    policy, draw, load = policy or DraftLengthPolicy(), random.Random(0), Load(rows, rows)
    made, spent, runs = 0, 0, Counter()

    def accepted(count):
        for depth in range(count):
            policy.drafter.record(depth, is_right := draw.random() < acceptance)
            if not is_right:
                return depth
        return count

    while made < tokens * rows:
        forecast = RowForecast(1, (), policy.drafter.chances(0, 15))
        if plan := policy.plan(load, [forecast] * rows, min(16, 32 // rows), is_trimmable=True):
            count = plan.width - 1
            got = sum(1 + accepted(count) for _ in range(rows))
            runs[count] += 1
            slowdown = 4 if runs[count] <= slow_runs else 1
            seconds = slowdown * (1 + count * (rows * token_cost + draft_cost))
            drafting = slowdown * count * draft_cost
            policy.record_drafting(rows, count, drafting)
            policy.record_verify(load, plan.width, got, seconds, drafting)
        else:
            got, seconds = rows, 1
            policy.record_plain(load, 1)
            if policy.should_try_drafter(load, 4, is_trimmable=True, was_right=False):
                accepted(1)
                policy.record_trial(load, draft_cost)
                seconds += draft_cost
        made, spent = made + got, spent + seconds
    return made / rows / spent


@pytest.mark.parametrize(
    ("acceptance", "token_cost", "draft_cost", "rows", "least"),
    [
        pytest.param(0.75, 0.03, 0.08, 1, 1.9, id="a head on a device that waits for memory"),
        pytest.param(0.75, 0.03, 0.08, 4, 1.5, id="the same in a batch"),
        pytest.param(0.75, 0.15, 0.08, 8, 0.97, id="compute is full"),
        pytest.param(0.9, 1.0, 0.08, 1, 0.97, id="each token costs a step"),
        pytest.param(0, 0.03, 0.08, 1, 0.97, id="never right"),
        pytest.param(0.25, 0.1, 0.15, 1, 0.97, id="just breaking even"),
        pytest.param(0.5, 0.05, 0.6, 1, 0.97, id="a slow draft model"),
    ],
)
def test_drafts_gain_where_they_can_and_cost_little_elsewhere(
    acceptance, token_cost, draft_cost, rows, least
):
    assert speedup(acceptance, token_cost, draft_cost, rows) >= least


def test_a_drafter_that_was_given_up_comes_back_when_it_is_right_again():
    policy = DraftLengthPolicy()
    assert speedup(0, 0.03, 0.08, policy=policy) < 1
    assert speedup(0.8, 0.03, 0.08, policy=policy) > 1.6


@pytest.mark.parametrize("rows", [1, 4])
def test_a_gpus_slow_first_runs_do_not_rule_drafts_out(rows):
    policy = DraftLengthPolicy(GPU_WARM_UP_RUNS)
    speedup(0.75, 0.03, 0.08, rows, policy, tokens=64, slow_runs=5)
    assert speedup(0.75, 0.03, 0.08, rows, policy, tokens=200) > 1.4


def test_trials_end_if_a_drafter_is_always_right_and_never_used():
    policy, load, trials = DraftLengthPolicy(), Load(1, 1), 0
    for _ in range(3000):
        policy.record_plain(load, 1)
        if policy.should_try_drafter(load, 4, is_trimmable=True, was_right=True):
            policy.record_trial(load, 0.5)
            trials += 1
    assert 0 < trials * 0.5 < 0.02 * 3000


def test_lookup_is_preferred_to_a_drafter_that_is_no_better():
    policy, load, likely = DraftLengthPolicy(), Load(1, 1), [0.9, 0.8, 0.7]

    def plan(lookup):
        return policy.plan(load, [RowForecast(1, lookup, likely)], 16, is_trimmable=True)

    assert plan(likely) is None  # A plain step must be timed first.
    for _ in range(3):
        policy.record_plain(load, 1)
    assert (plan(likely), plan([0.2])) == ((4, False), (4, True))


@pytest.mark.parametrize("acceptance", [0.3, 0.65])
def test_a_short_batch_that_fills_the_device_loses_little_whatever_was_gained_before(acceptance):
    policy = DraftLengthPolicy()
    assert speedup(acceptance, 0.03, 0.03, policy=policy, tokens=500) > 1
    assert speedup(acceptance, 0.25, 0.2, rows=4, policy=policy, tokens=64) >= 0.95


def test_a_batch_tries_wide_steps_in_the_end_though_a_narrow_one_did_not_pay():
    policy, load = DraftLengthPolicy(), Load(4, 4)
    rows, widths = [RowForecast(1, (), [0.8, 0.6, 0.5])] * 4, []
    for _ in range(400):
        if plan := policy.plan(load, rows, 8, is_trimmable=True):
            widths.append(plan.width)
            tokens = 4 * (1 + sum(rows[0].drafter[: plan.width - 1]))
            policy.record_verify(load, plan.width, tokens, 1.8, 0)  # Any width takes as long.
        else:
            policy.record_plain(load, 1)
    assert widths[:4] == [2, 2, 2, 4] and len(widths) > 100


def test_times_at_a_long_context_say_nothing_of_a_short_one():
    assert Load.of([10, 8000], 2) == Load.of([300, 300], 2) != Load.of([300, 100_000], 2)
    assert Load.of([70_000], 1) == Load.of([100_000], 1) != Load.of([30_000], 1)


def test_a_row_that_repeats_itself_does_not_hold_up_the_others():
    policy, load = DraftLengthPolicy(), Load(2, 2)
    for _ in range(3):
        policy.record_plain(load, 1)
    repeating, other = RowForecast(1, [0.95] * 7, ()), RowForecast(1, (), ())
    assert policy.plan(load, [repeating, repeating], 8, is_trimmable=True)
    assert not policy.plan(load, [repeating, other], 8, is_trimmable=True)
