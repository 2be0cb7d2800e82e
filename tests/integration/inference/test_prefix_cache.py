"""Kept prefixes, on real shards in one process."""

import asyncio
import gc
import random
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models.cache import KVCache

from inference.backend.compat import layer_caches as compat
from inference.backend.kv_cache import block_pool
from inference.backend.kv_cache.sequence_caches import SequenceCaches
from inference.core.concurrency import together
from inference.core.footprint import PrefixCosts
from inference.core.request import EngineRequest, SamplingParams
from inference.core.spec import Shard
from inference.core.step import Block, EvictBlocks, Row, SaveBlocks
from inference.prefix_cache.disk import DiskCache, LayerBlock, decode, encode
from inference.prefix_cache.index import BlockHasher, PrefixIndex, key_of
from inference.scheduler.scheduler import SchedulerConfig
from scripts.check.architectures import compare, reference
from scripts.dev.local_ring import local_ring
from tests.support.models import BY_CACHE, LLAMA

TINY_SCHEDULER = SchedulerConfig(chunk=8, lone_chunk_size=16, block=8, prefill_budget=8)
GREEDY = SamplingParams(temperature=0)


def tokens(draw, count):
    return tuple(draw.choices(range(32), k=count))


def cached(ring):
    return ring.engine.stats().cached_tokens


def ring_of(backend, folder, bounds=(0, 2, 4), **options):
    return local_ring(backend, folder, bounds, TINY_SCHEDULER, **options)


@pytest.mark.parametrize("kind", BY_CACHE)
def test_replies_in_a_tree_of_conversations_equal_cold_ones(backend, make_model, tmp_path, kind):
    folder, disk = (
        make_model(tmp_path / "model", BY_CACHE[kind]),
        DiskCache(tmp_path / "disk", 10**9),
    )
    draw = random.Random(kind)
    histories = [tokens(draw, 21), tokens(draw, 9)]

    def next_turn():
        history = draw.choice(histories)
        kept = history[: draw.choice([None, None, draw.randrange(len(history))])]
        prompt = kept + tokens(draw, draw.randrange(not kept, 9))
        return EngineRequest(
            prompt, draw.randrange(1, 6), GREEDY, snapshot_points=(len(prompt) - 3,)
        )

    async def converse(bounds):
        async with ring_of(backend, folder, bounds, disk=disk) as ring:
            for _ in range(4):
                requests = [next_turn() for _ in range(draw.randrange(1, 5))]
                replies = await together(*map(ring.reply, requests))
                for request, reply in zip(requests, replies, strict=True):
                    compare(reply, await backend.executor.run(reference, folder, request), kind)
                    histories.append(request.prompt + tuple(token.id for token in reply))
                await ring.engine.shrink_prefix_cache(draw.choice([0, 0.5, 1]))
            stats = ring.engine.stats()
            assert stats.cached_tokens > stats.prompt_tokens / 4

    profile = asyncio.run(backend.profile(folder, None))
    for cuts in (profile.cuts[:1], (), profile.cuts[-2:]):  # Each finds the last one's disk.
        asyncio.run(converse((0, *cuts, len(profile.layers))))


@pytest.mark.parametrize("kind", ["plain", "sliding", "recurrent"])
def test_what_is_shared_is_computed_once(backend, make_model, tmp_path, kind):
    folder, draw = make_model(tmp_path / "model", BY_CACHE[kind]), random.Random(0)
    disk, system = DiskCache(tmp_path / "disk", 10**9), tokens(draw, 37)
    requests = [EngineRequest((*system, 40 + i, *tokens(draw, 5)), 3, GREEDY) for i in range(4)]

    async def ask():
        async with ring_of(backend, folder, disk=disk) as ring:
            replies = await together(*map(ring.reply, requests))
            assert cached(ring) == 3 * len(system)
            history = (*requests[0].prompt, *(token.id for token in replies[0]))
            await ring.reply(EngineRequest((*history, 1, 2, 3), 1, GREEDY))
            assert cached(ring) == 3 * len(system) + len(history) - 1
            await ring.engine.shrink_prefix_cache(0)
        disk.writer.submit(int).result()
        async with ring_of(backend, folder, (0, 1, 3, 4), disk=disk) as ring:
            await ring.reply(EngineRequest((*history, 1, 2, 3, 4), 1, GREEDY))
            assert cached(ring) == len(history) + 3

    asyncio.run(ask())


@pytest.mark.parametrize("kind", ["plain", "recurrent"])
def test_a_damaged_file_is_a_miss_and_is_written_again(backend, make_model, tmp_path, kind):
    folder, disk = (
        make_model(tmp_path / "model", BY_CACHE[kind]),
        DiskCache(tmp_path / "disk", 10**9),
    )
    request = EngineRequest(tokens(random.Random(0), 17), 1, GREEDY)

    async def ask():
        async with ring_of(backend, folder, disk=disk) as ring:
            reply = await ring.reply(request)
            await ring.engine.shrink_prefix_cache(1)
        disk.writer.submit(int).result()
        return reply, cached(ring)

    cold, _ = asyncio.run(ask())
    for file in (tmp_path / "disk").glob("*/3.safetensors"):
        assert file.stat().st_mode & 0o777 == 0o600
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    for expected in (0, 16):
        reply, reused = asyncio.run(ask())
        compare(reply, cold, kind)
        assert reused == expected


@pytest.mark.parametrize("is_on_disk", [False, True], ids=["in memory", "on disk"])
def test_requests_whose_prefix_fails_to_load_are_computed_again(
    backend, tiny, tmp_path, monkeypatch, is_on_disk
):
    shared, disk, failures = tokens(random.Random(0), 37), DiskCache(tmp_path, 10**9), []
    requests = [EngineRequest((*shared, *[token] * 3), 2, GREEDY) for token in (7, 8)]

    def fail(pool, operation, layer_caches):
        failures.append(operation)
        raise KeyError("a block is missing")

    async def ask():
        async with ring_of(backend, tiny, disk=disk) as ring:
            expected = [await ring.reply(request) for request in requests]
            await ring.engine.shrink_prefix_cache(is_on_disk)
            disk.writer.submit(int).result()
            monkeypatch.setattr(block_pool.BlockPool, "load", fail)
            return await asyncio.gather(*map(ring.reply, requests)), expected

    for reply, expected in zip(*asyncio.run(ask()), strict=True):
        compare(reply, expected, "after a failed load")
    assert failures


def test_plain_caches_hold_whole_steps_after_a_prefix_hit_and_after_leaving_a_batch(on_mlx):
    caches = SequenceCaches(lambda: [KVCache()])

    def capacity_after(*rows):
        (part,) = caches.advance(rows)
        new = mx.ones((len(rows), 1, len(rows[0].tokens) or 1, 2))
        keys, _ = part.update_and_fetch(new, new)
        assert len(rows) > 1 or mx.array_equal(keys, mx.ones((1, 1, part.offset, 2)))
        return part.keys.shape[2]

    def decode(*sequences):
        return capacity_after(*(Row(each, caches.length(each)) for each in sequences))

    def check():
        for sequence, count in enumerate((1, 300, 5)):
            compat.set_kv(part := KVCache(), mx.ones((1, 1, 37, 2)), mx.ones((1, 1, 37, 2)), 37)
            caches.begin(sequence, [part], 37)
            capacity = capacity_after(Row(sequence, 37, (1,) * count, 1000))
            assert capacity == (512 if count == 300 else 256)
        decode(0, 1, 2)
        assert decode(1) == 512
        assert decode(0) == 256  # It left the batch when another row did.
        assert capacity_after(Row(2, caches.length(2), (1,) * 214, 1000)) == 512

    on_mlx(check)


def test_a_busy_stage_paces_its_disk_writes(on_mlx, tmp_path, monkeypatch):
    clock, to_host = SimpleNamespace(now=0.0), block_pool.BlockKV.to_host

    def copy_in_a_second(block_kv):
        clock.now += 1
        return to_host(block_kv)

    monkeypatch.setattr(block_pool, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(block_pool.BlockKV, "to_host", copy_in_a_second)
    disk = DiskCache(tmp_path, 10**9)
    pool = block_pool.BlockPool(block_pool.BlockCopier([0], [(0, 0)], is_trimmable=True), disk)

    def writes_at(now, *, is_idle=False):
        clock.now = now
        writing = pool.offload(is_idle=is_idle)
        return bool(writing) and writing.result() is None

    def check():
        (part := KVCache()).update_and_fetch(mx.ones((1, 1, 3, 2)), mx.ones((1, 1, 3, 2)))
        blocks = tuple(Block(f"a{at}", at, at + 1, is_tip=False) for at in range(3))
        pool.save(SaveBlocks(0, blocks, 3), [part])
        assert [now for now in (4, 6, 8, 55, 57, 59) if writes_at(now)] == [6, 57]
        assert writes_at(60, is_idle=True)

    on_mlx(check)
    assert disk.names() == {"a0", "a1", "a2"}


def test_a_file_serves_only_its_own_block_slot_and_format():
    piece = LayerBlock("[]", {"keys": np.arange(8, dtype=np.uint8)})
    file = encode("ab", 1, piece)
    assert decode("ab", 1, file).arrays["keys"].tolist() == list(range(8))
    newer = file.replace(b'"version":"1"', b'"version":"2"')
    wrong = [("cd", 1, file), ("ab", 2, file), ("ab", 1, newer), ("ab", 1, b"\xff" * 99)]
    wrong += [("ab", 1, file[:length]) for length in range(len(file))]
    assert not any(decode(*each) for each in wrong)


def test_the_disk_stays_within_its_limit_and_loses_the_ends_of_old_prefixes_first(tmp_path):
    disk, piece = DiskCache(tmp_path, 5500), LayerBlock("[]", {"keys": np.zeros(850, np.uint8)})
    for chain in (["a1", "a2", "a3"], ["b1", "b2", "b3"]):
        for block in chain:
            disk.write(block, {0: piece})
            assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 5500
        disk.touch(chain)
    assert disk.names() == {"a1", "a2", "b1", "b2", "b3"}


def test_a_node_and_its_rank_count_each_others_files(tmp_path):
    node, rank = DiskCache(tmp_path, 20_000), DiskCache(tmp_path, 20_000)
    for block, disk in enumerate([node, *[rank] * 20, *[node] * 20]):
        disk.write(str(block), {0: LayerBlock("[]", {"keys": np.zeros(850, np.uint8)})})
        assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 22_000


@given(
    st.booleans(),
    st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(0, 60))),
)
def test_the_index_finds_the_longest_match_among_what_the_stages_hold(is_trimmable, prefixes):
    index, stage = (
        PrefixIndex(BlockHasher("", 4), PrefixCosts(1, per_state=0 if is_trimmable else 3)),
        {},
    )
    for prefix, limit in prefixes:
        match = index.match(key_of(prefix))
        usable = [kept for block, kept in stage.values() if is_trimmable or block.is_tip]
        ends = (range(len(kept) + 1) if is_trimmable else [len(kept)] for kept in usable)
        fits = (
            n for k, each in zip(usable, ends, strict=True) for n in each if k[:n] == prefix[:n]
        )
        assert match.length == max(fits, default=0)
        assert all(block.id in stage for block in match.blocks)
        operations = index.insert(0, key_of(prefix), limit)
        for operation in operations:
            if isinstance(operation, EvictBlocks):
                stage = {name: each for name, each in stage.items() if name not in operation.ids}
            if isinstance(operation, SaveBlocks):
                stage |= {
                    b.id: (b, prefix[: b.stop]) for b in operation.blocks[: operation.num_in_memory]
                }
        held = sum(
            b.stop - b.start + (3 if b.is_tip and not is_trimmable else 0)
            for b, _ in stage.values()
        )
        assert index.size == held and (held <= limit or not operations)


@pytest.fixture(scope="module")
def wide(tmp_path_factory, make_model):
    return make_model(tmp_path_factory.mktemp("wide"), LLAMA | {"head_dim": 64})


@pytest.fixture(scope="module")
def wide_sliding(tmp_path_factory, make_model):
    return make_model(tmp_path_factory.mktemp("sliding"), BY_CACHE["sliding"] | {"head_dim": 64})


def test_sliding_windows_are_quantized_and_counted(backend, wide_sliding):
    profile = asyncio.run(backend.profile(wide_sliding, None))
    sliding, *_, full = profile.with_kv_bits("4").layers
    assert sliding.window_per_token == sliding.cache_per_token == full.plain_per_token
    assert sliding.window_per_token < profile.layers[0].window_per_token / 6


@pytest.mark.parametrize(
    ("model", "kv_bits"), [("wide_sliding", "8"), ("wide", "4"), ("wide", "turbo3")]
)
def test_quantized_kv_is_close_and_same_split_batched_and_cached(
    backend, request, tmp_path, model, kv_bits
):
    draw, wide = random.Random(0), request.getfixturevalue(model)
    requests = [EngineRequest(tokens(draw, count), 5, GREEDY) for count in (19, 7)]
    scoring = replace(requests[0], score_prompt=True, max_tokens=0)

    async def scores(ring):
        return [t.logprob async for news in ring.engine.generate(scoring) for t in news.scores]

    async def ask():
        async with ring_of(backend, wide, (0, 4)) as ring:
            exact = await scores(ring)
        async with ring_of(backend, wide, (0, 4), kv_bits=kv_bits) as ring:
            alone = [await ring.reply(request) for request in requests]
            gap = np.abs(np.subtract(await scores(ring), exact)).max()
        assert 0 < gap < (0.03 if kv_bits == "8" else 0.4)
        async with ring_of(backend, wide, kv_bits=kv_bits, disk=DiskCache(tmp_path, 10**9)) as ring:
            for fraction in (0, 1, 0):
                for got, expected in zip(
                    await together(*map(ring.reply, requests)), alone, strict=True
                ):
                    compare(got, expected, kv_bits)
                await ring.engine.shrink_prefix_cache(fraction)
            assert cached(ring) >= 18 + 6 + 16

    asyncio.run(ask())


@pytest.mark.parametrize("kv_bits", [None, "8", "4", "turbo3"])
def test_admission_counts_the_real_size_of_kv(backend, wide, kv_bits, request):
    # A small array may otherwise get a freed buffer of up to twice its size.
    limit = mx.set_cache_limit(0)
    request.addfinalizer(lambda: mx.set_cache_limit(limit))
    mx.clear_cache()

    def memory_use():
        gc.collect()  # Or earlier tests' garbage might be freed between the two readings.
        mx.synchronize()
        return mx.get_active_memory()

    async def fill():
        async with local_ring(backend, wide, (0, 4), SchedulerConfig(), kv_bits) as ring:
            await ring.reply(EngineRequest(tokens(random.Random(0), 300), 1, GREEDY))
            await ring.engine.shrink_prefix_cache(0)
            before = await backend.executor.run(memory_use)
            await ring.engine.shrink_prefix_cache(1)
            return before - await backend.executor.run(memory_use)

    shard = asyncio.run(backend.load(wide, Shard(0, 4, kv_bits=kv_bits)))
    assert asyncio.run(fill()) == pytest.approx(300 * shard.prefix_costs.per_token, rel=0.1)
