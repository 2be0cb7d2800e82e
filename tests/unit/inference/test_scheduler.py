from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inference.core.footprint import LayerSize, ModelProfile, PrefillCosts
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest
from inference.core.step import StepKind
from inference.scheduler.batching import choose_group
from inference.scheduler.chunking import choose_batch, cost_of
from inference.scheduler.scheduler import Scheduler, SchedulerConfig
from inference.scheduler.sequence import Sequence, SequenceStatus


def add_ready(scheduler, sequence):
    scheduler.add(sequence)
    scheduler.reserve(sequence, sequence.max_positions)
    scheduler.mark_ready(sequence)


def scheduler_with(config, *lengths, costs=None):
    scheduler = Scheduler(config, costs)
    sequences = [
        Sequence(i, EngineRequest((1,) * p, reply)) for i, (p, reply) in enumerate(lengths)
    ]
    for sequence in sequences:
        add_ready(scheduler, sequence)
    return scheduler, sequences


def steps_one_by_one(scheduler):
    while step := scheduler.schedule():
        scheduler.mark_returned(step)
        yield step


def test_chunks_of_a_prompt_follow_each_other_round_the_ring():
    scheduler, _ = scheduler_with(SchedulerConfig(stages=2, chunk=4, lone_chunk_size=4), (100, 1))
    steps = list(iter(scheduler.schedule, None))
    assert [(step.rows[0].start, len(step.rows[0].tokens)) for step in steps] == [
        (0, 4),
        (4, 4),
        (8, 4),
    ]


def prefills(scheduler):
    steps = (step for step in steps_one_by_one(scheduler) if step.kind is StepKind.PREFILL)
    return [[range(row.start, row.start + len(row.tokens)) for row in step.rows] for step in steps]


def test_a_model_that_cannot_be_split_has_the_same_prefill_costs():
    split = ModelProfile((LayerSize(4000, 2, inactive=3000),) * 2, 0, cuts=(1,))
    whole = ModelProfile((LayerSize(0, 4),), 8000, (), why_whole="It loops.", head_inactive=6000)
    for profile in (split, whole):
        assert PrefillCosts.of(profile, "metal", supports_batching=False) == PrefillCosts(128, 250)


def test_a_split_models_chunks_take_equal_time():
    costs, config = PrefillCosts(32, 1000), SchedulerConfig(2, chunk=128, lone_chunk_size=512)
    scheduler, _ = scheduler_with(config, (2001, 1), costs=costs)
    chunks = [chunk for (chunk,) in prefills(scheduler)][:-1]
    times = [cost_of(chunk, costs) for chunk in chunks]
    assert len(chunks[0]) >= 2 * len(chunks[-1])
    assert max(times) < 1.35 * min(times)


@pytest.mark.parametrize(("overhead", "chunk"), [(32, 512), (256, 1024), (2600, 2048)])
def test_costlier_steps_get_longer_chunks(overhead, chunk):
    scheduler, _ = scheduler_with(SchedulerConfig(2), (4000, 1), costs=PrefillCosts(overhead))
    assert len(scheduler.schedule().rows[0].tokens) == chunk


@pytest.mark.parametrize(("overhead", "chunk"), [(32, 128), (256, 256), (2600, 512)])
def test_a_shared_pipelines_chunks_shrink_only_as_far_as_a_steps_overhead(overhead, chunk):
    lengths, costs = [(50_000, 1)] * 2, PrefillCosts(overhead, 5000)
    scheduler, sequences = scheduler_with(SchedulerConfig(), *lengths, costs=costs)
    sequences[0].skip_cached(40_000)
    assert len(scheduler.schedule().rows[0].tokens) == chunk


@pytest.mark.parametrize(("is_exact", "rows"), [(True, [4, 4]), (False, [1] * 8)])
def test_short_prompts_share_a_step_only_where_that_is_exact(is_exact, rows):
    config, costs = SchedulerConfig(lone_chunk_size=512), PrefillCosts(32, 1000, is_exact)
    scheduler, _ = scheduler_with(config, *[(120 + i, 1) for i in range(8)], costs=costs)
    assert list(map(len, prefills(scheduler))) == rows


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param([(0, 100), (0, 80), (0, 110)], [0, 1, 2], id="similar lengths"),
        pytest.param([(0, 100), (0, 10), (0, 90)], [0, 2], id="too much padding"),
        pytest.param([(0, 200)] * 3, [0, 1], id="the limit"),
        pytest.param([(20, 60), (0, 40), (30, 60)], [0, 2], id="cached and new apart"),
        pytest.param([(5000, 5010), (5000, 5010)], [0], id="long caches are not copied"),
    ],
)
def test_choose_batch(spans, expected):
    assert choose_batch([range(*span) for span in spans], 512, PrefillCosts(32)) == expected


def test_a_short_request_passes_a_long_prompt_and_decodes_between_its_chunks():
    scheduler, _ = scheduler_with(SchedulerConfig(chunk=4, prefill_budget=4), (41, 1), (3, 3))
    order = [step.rows[0].sequence for step in steps_one_by_one(scheduler)]
    assert order[:8] == [0, 1, 1, 0, 1, 0, 1, 0]


def steps_in_a_full_ring(scheduler):
    ring = deque()
    while (step := scheduler.schedule()) or ring:
        if step:
            ring.append(step)
            yield step
        else:
            scheduler.mark_returned(ring.popleft())


def test_a_burst_of_short_prompts_starts_decoding_together():
    scheduler, _ = scheduler_with(SchedulerConfig(stages=2, groups=2, chunk=128), *[(128, 3)] * 8)
    steps = [(step.kind, len(step.rows)) for step in steps_in_a_full_ring(scheduler)]
    assert steps == [(StepKind.PREFILL, 1)] * 8 + [(StepKind.DECODE, 4)] * 6


@pytest.mark.parametrize("cached", [0, 4])
def test_a_stream_of_newcomers_holds_a_reply_up_for_a_turn_and_a_ring_at_most(cached):
    config = SchedulerConfig(stages=2, chunk=4, prefill_budget=16)
    scheduler, (replying,) = scheduler_with(config, (2, 40))
    replying.record(StepKind.DECODE, (OutputToken(1, 0.0),))
    newcomers = (Sequence(i, EngineRequest((1,) * 5, 1)) for i in range(1, 25))
    waited, longest = 0, 0
    for step in steps_in_a_full_ring(scheduler):
        waited = 0 if step.rows[0].sequence == 0 else waited + config.chunk
        longest = max(longest, waited)
        if newcomer := next(newcomers, None):
            newcomer.skip_cached(cached)
            add_ready(scheduler, newcomer)
    assert config.prefill_budget <= longest <= config.prefill_budget + config.stages * config.chunk


def test_a_sequence_is_admitted_only_with_its_memory_and_its_prefix():
    scheduler = Scheduler(SchedulerConfig())
    first, second = (Sequence(i, EngineRequest((1, 1), 1)) for i in range(2))
    scheduler.add(first)
    scheduler.add(second)
    assert scheduler.next_waiting is first and not scheduler.schedule()
    scheduler.reserve(first, first.max_positions)
    assert scheduler.next_waiting is second and not scheduler.schedule()
    scheduler.mark_ready(first)
    assert [row.sequence for row in scheduler.schedule().rows] == [first.id]
    assert (first.status, second.status) == (SequenceStatus.RUNNING, SequenceStatus.WAITING)


def test_sequences_decode_in_one_step():
    scheduler, _ = scheduler_with(SchedulerConfig(), (5, 2), (6, 2), (7, 1))
    decodes = [len(s.rows) for s in steps_one_by_one(scheduler) if s.kind is StepKind.DECODE]
    assert decodes == [3, 2]


@pytest.mark.parametrize(
    ("groups", "length", "aim", "expected"),
    [
        pytest.param([[10, 20]], 300, 1, 0, id="similar length"),
        pytest.param([[10, 20]], 5000, 1, None, id="too much padding"),
        pytest.param([[10], [4000]], 5000, 1, 1, id="the group of its length"),
        pytest.param([[10] * 4], 10, 1, None, id="full"),
        pytest.param([[10]], 10, 2, None, id="a group for each device"),
        pytest.param([[10, 10], [10]], 10, 2, 1, id="then the smallest"),
    ],
)
def test_choose_group(groups, length, aim, expected):
    assert choose_group(groups, length, max_rows=4, target_groups=aim) == expected


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 6)), min_size=1, max_size=6),
    st.integers(1, 3),
    st.integers(1, 3),
    st.randoms(use_true_random=False),
)
def test_every_position_runs_once_in_order_and_every_cache_is_freed(lengths, stages, rows, draw):
    scheduler, live = scheduler_with(
        SchedulerConfig(stages, stages, rows, 4, 16, prefill_budget=4),
        *lengths,
        costs=PrefillCosts(4, 20, supports_batching=True),
    )
    ring, cached, freed, decoded = deque(), {}, set(), Counter()
    while live or ring or cached:
        if live and draw.randrange(40) == 39:
            scheduler.finish(live.pop(draw.randrange(len(live))))
        if step := scheduler.schedule():
            ring.append(step)
            assert len(ring) <= stages + 1 and len(step.rows) <= rows
            for sequence in step.free:
                cached.pop(sequence, None)
                freed.add(sequence)
            for row in step.rows:
                assert row.sequence not in freed and row.start == cached.get(row.sequence, 0)
                cached[row.sequence] = row.start + (len(row.tokens) or 1)
        elif ring:
            scheduler.mark_returned(step := ring.popleft())
            decoded.update(row.sequence for row in step.rows if step.kind is StepKind.DECODE)
            for sequence in [s for s in live if decoded[s.id] == s.request.max_tokens]:
                assert cached[sequence.id] == sum(lengths[sequence.id]) - 1
                live.remove(sequence)
                scheduler.finish(sequence)
        else:
            assert not live and not cached, "stuck"
