import asyncio
import json
import operator
import os
import shutil
from contextlib import aclosing
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models import llama

from inference.backend.base.device import release_memory
from inference.backend.loader.shards import load_model_shard, profile_model
from inference.backend.probe.miniature import MiniatureSpec
from inference.backend.probe.trials import TrialResults, trial_results, try_miniature
from inference.backend.sampling.sampler import SamplerOutput
from inference.backend.split.intermediates import LazyOutputs
from inference.backend.tasks import speech
from inference.backend.tasks.embedding import float32_rows
from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.request import EngineRequest, SamplingParams
from inference.core.spec import Shard
from inference.core.step import Row, Step, StepKind
from inference.core.time_sharing import SharedThread
from scripts.check.architectures import TINY_SCHEDULER, Outcome, check
from scripts.dev.local_ring import local_ring
from scripts.dev.tiny_configs import tiny_configs, write_checkpoint
from tests.support.models import BY_CACHE, LLAMA

GREEDY = EngineRequest((5, 6, 7, 8), 12, SamplingParams(temperature=0))


@pytest.fixture
def on_ring(backend, tiny):
    def run(scenario, folder=tiny, bounds=(0, 1, 3, 4)):
        async def main():
            async with local_ring(backend, folder, bounds, TINY_SCHEDULER) as ring:
                return await scenario(ring)

        return asyncio.run(main())

    return run


async def ids(ring, request):
    return [token.id for token in await ring.reply(request)]


async def until_freed(ring):
    async with asyncio.timeout(30):
        while any(shard.sequences for shard in ring.shards):
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("kind", BY_CACHE)
def test_split_equals_mlx_lm(backend, make_model, tmp_path, kind):
    outcome = asyncio.run(check(backend, make_model(tmp_path, BY_CACHE[kind])))
    assert outcome.why_whole is None
    assert outcome.supports_batching == (kind != "shared")


def test_quantized_split_equals_mlx_lm(backend, make_model, tmp_path):
    assert asyncio.run(check(backend, make_model(tmp_path, bits=4))).why_whole is None


def test_a_text_model_that_only_mlx_vlm_has_splits(backend, on_mlx, tmp_path):
    ((_, config),) = tiny_configs(only=["vlm/lfm3"])
    outcome = asyncio.run(
        check(backend, on_mlx(write_checkpoint, tmp_path, config), stages=[2], brief=True)
    )
    assert outcome == Outcome(why_whole=None, supports_batching=True, supports_speculation=True)


def test_deepseek_v41_is_cut_only_where_a_layer_compresses_its_own_kv(on_mlx, tmp_path):
    ((_, config),) = tiny_configs(only=["vlm/deepseek_v41"])
    assert config["kv_source_layer_ids"] == [1, 3, 4]
    assert on_mlx(profile_model, on_mlx(write_checkpoint, tmp_path, config)).cuts == (1, 3, 4)


def padding_as_positions(attend, self, x, mask, cache):
    if x.shape[0] > 1:
        cache.offset = mx.full(cache.offset.shape, cache.offset.max())
    return attend(self, x, mask, cache)


def attending_to_the_future(attend, self, x, mask, cache):
    return attend(self, x, mask if x.shape[1] == 1 else None, cache)


def ignoring_padding_in_prefill(attend, self, x, mask, cache):
    if hasattr(cache, "finalize"):
        cache.finalize = lambda: None
    return attend(self, x, mask, cache)


def giving_nan(attend, self, x, mask, cache):
    return attend(self, x, mask, cache) * mx.nan


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (operator.call, {"batching", "speculation", "batched_prefill", "batched_speculation"}),
        (padding_as_positions, {"speculation"}),
        (attending_to_the_future, {"batching"}),
        (ignoring_padding_in_prefill, {"batching", "speculation", "batched_speculation"}),
        (giving_nan, set()),
    ],
)
def test_a_miniature_shows_what_a_large_model_gets_wrong(on_mlx, monkeypatch, fault, expected):
    def run_trials():
        sizes = {"hidden_size": 16384, "intermediate_size": 53248, "vocab_size": 128256}
        sizes |= {"num_attention_heads": 128, "num_key_value_heads": 8}
        miniature_spec = MiniatureSpec.of(llama.Model(llama.ModelArgs.from_dict(LLAMA | sizes)))
        return try_miniature(miniature_spec)

    attend = llama.Attention.__call__
    monkeypatch.setattr(llama.Attention, "__call__", lambda *args: fault(attend, *args))
    results = on_mlx(run_trials)._asdict()
    assert {name.removeprefix("supports_") for name in results if results[name]} == expected


def test_a_large_models_trial_has_a_process_of_its_own_and_a_crash_means_no(on_mlx):
    miniature_spec = on_mlx(lambda: MiniatureSpec.of(llama.Model(llama.ModelArgs.from_dict(LLAMA))))
    crashing = replace(
        miniature_spec, identity="crash", classes=(os._exit,), config=0, real_bytes=2**40
    )
    assert trial_results(crashing) == TrialResults(False, False, False)


def test_bfloat16_crosses_the_wire_unchanged(on_ring, make_model, tmp_path):
    folder = make_model(tmp_path, dtype="bfloat16")
    replies = [on_ring(lambda r: r.reply(GREEDY), folder, b) for b in ((0, 4), (0, 2, 4))]
    assert replies[0] == replies[1]


def test_a_model_that_evaluates_mid_forward_is_still_exact(backend, tiny, monkeypatch):
    def evaluating(self, x):
        mx.eval(x)
        return original(self, x)

    original = llama.MLP.__call__
    monkeypatch.setattr(llama.MLP, "__call__", evaluating)
    assert asyncio.run(check(backend, tiny)).why_whole is None


def test_layers_that_share_a_cache_are_not_cut_apart(on_mlx, make_model, tmp_path):
    folder = make_model(tmp_path, BY_CACHE["shared"])
    assert on_mlx(profile_model, folder).cuts == (1, 2, 3)
    with pytest.raises(Failure, match="no stage"):
        on_mlx(load_model_shard, folder, Shard(0, 5))


@pytest.mark.parametrize(("start", "stop", "dtype"), [(0, 1, None), (1, 3, "bfloat16")])
def test_a_shard_holds_its_own_weights_and_gives_them_back(on_mlx, tiny, start, stop, dtype):
    def active():
        release_memory()
        return mx.get_active_memory()

    expected = on_mlx(profile_model, tiny, dtype).weight_bytes(start, stop)
    before = on_mlx(active)
    shard = on_mlx(load_model_shard, tiny, Shard(start, stop, dtype))
    assert on_mlx(active) - before == pytest.approx(expected, rel=0.02)
    on_mlx(shard.close)
    assert on_mlx(active) - before < expected * 0.02


def test_a_gap_in_positions_is_an_error(on_mlx, tiny):
    shard = on_mlx(load_model_shard, tiny, Shard(0, 2))
    packet = on_mlx(shard.begin, Step(0, StepKind.PREFILL, (Row(0, 3, (1, 2)),)), [GREEDY])
    assert "position 3" in packet.error


def failing_lazily():
    """A lazy scalar, which MLX fails to compute: a singular matrix has no inverse."""
    return mx.linalg.inv(mx.zeros((2, 2)), stream=mx.cpu)[0, 0]


@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda x: SamplerOutput.of(x, x.argmax(-1), 0).read([0]), id="tokens"),
        pytest.param(
            lambda x: LazyOutputs(mx.ones(1), [x], bool, {}).to_bytes(), id="hidden state"
        ),
        pytest.param(float32_rows, id="embeddings"),
        pytest.param(speech._float32_bytes, id="audio"),
    ],
)
def test_reading_an_array_raises_the_error_in_computing_it(on_mlx, read):
    with pytest.raises(RuntimeError, match="Inverse"):
        on_mlx(lambda: read(mx.ones((1, 4)) + failing_lazily()))


def test_an_mlx_error_also_fails_the_steps_that_it_may_belong_to(on_mlx, tiny, monkeypatch):
    shard = on_mlx(load_model_shard, tiny, Shard(0, 4))
    earlier, later = (Step(n, StepKind.DECODE, (Row(n, 0, (5,)),)) for n in range(2))
    prefill = Step(2, StepKind.PREFILL, (Row(2, 0, (5, 6)),))
    assert not on_mlx(shard.begin, earlier, [GREEDY]).error
    with monkeypatch.context() as patched:
        patched.setattr(llama.MLP, "__call__", lambda self, x: x + failing_lazily())
        assert "Inverse" in on_mlx(shard.begin, prefill, [GREEDY]).error
    on_mlx(shard.begin, later, [GREEDY])
    assert isinstance(on_mlx(shard.read, earlier), Failure)
    assert not isinstance(on_mlx(shard.read, later), Failure)


def test_an_mlx_error_fails_its_own_model_and_no_other(backend, tiny, monkeypatch):
    step = Step(0, StepKind.DECODE, (Row(0, 0, (5,)),))

    async def main():
        queues = [backend.executor.new_queue() for _ in range(2)]
        shards = [await backend.load(tiny, Shard(0, 4)) for _ in queues]
        with monkeypatch.context() as patched:
            patched.setattr(llama.MLP, "__call__", lambda self, x: x + failing_lazily())
            await queues[0].run(shards[0].begin, step, [GREEDY])
        await queues[1].run(shards[1].begin, step, [GREEDY])
        results = [await queues[i].run(shards[i].read, step) for i in (1, 0)]
        for queue in queues:
            queue.close()
        return results

    innocent, failed = asyncio.run(main())
    assert len(innocent[0]) == 1 and "Inverse" in failed.message


@pytest.mark.parametrize("stop", [2, 4])
def test_another_model_has_turns_within_a_load_and_a_prefill(tiny, backend, monkeypatch, stop):
    prefill = Step(0, StepKind.PREFILL, (Row(0, 0, tuple(range(40))),))
    ours, other = (backend.executor.new_queue() for _ in range(2))
    unpatched, seen = mx.async_eval, []

    def always_over(thread):
        thread.submit(other._queue, lambda: seen.append(mx.async_eval))
        return True

    async def turns_within(executor, job, *args):
        seen.clear()
        result = await executor.run(job, *args)
        await other.run(int)
        assert set(seen) <= {unpatched}
        return result, len(seen)

    async def main():
        with monkeypatch.context() as patched:
            patched.setattr(SharedThread, "_is_turn_over", always_over)
            loading = load_model_shard, tiny, Shard(0, stop)
            shard, turns = await turns_within(backend.executor, *loading)
            assert turns > 9 * stop  # A layer has nine weights.
            packet, turns = await turns_within(ours, shard.begin, prefill, [GREEDY])
            assert turns == stop and not packet.error
        ours.close()
        other.close()
        alone = await backend.load(tiny, Shard(0, stop))
        assert packet == await backend.executor.run(alone.begin, prefill, [GREEDY])

    asyncio.run(main())


def test_a_models_own_code_does_not_run(on_mlx, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(LLAMA | {"model_file": "own.py"}))
    with pytest.raises(Failure, match="--trust-remote-code"):
        on_mlx(profile_model, folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("bounds", [(0, 4), (0, 1, 3, 4)])
def test_a_failure_and_a_disconnect_are_freed_and_disturb_no_other(on_ring, monkeypatch, bounds):
    def failing(self, x):
        if x.shape[1] == 5:  # Only the doomed prompt has a chunk of this length.
            raise RuntimeError("out of luck")
        return original(self, x)

    async def disconnect(ring):
        async with aclosing(ring.engine.generate(replace(GREEDY, max_tokens=400))) as stream:
            await anext(stream)

    async def fail(ring):
        with pytest.raises(Failure, match="out of luck"):
            await ring.reply(replace(GREEDY, prompt=(1,) * 14))

    async def scenario(ring):
        alone = await ids(ring, GREEDY)
        batched, *_ = await together(ids(ring, GREEDY), disconnect(ring), fail(ring))
        await until_freed(ring)
        return alone, batched

    original = llama.MLP.__call__
    monkeypatch.setattr(llama.MLP, "__call__", failing)
    alone, batched = on_ring(scenario, bounds=bounds)
    assert batched == alone


def test_a_seeded_reply_is_the_same_batched_and_replayed(on_ring):
    sampling = SamplingParams(
        top_p=0.9, repetition_penalty=1.3, presence_penalty=1, frequency_penalty=1
    )
    request = EngineRequest((5, 6, 7), 24, sampling, seed=7)

    async def scenario(ring):
        alone = await ids(ring, request)
        others = (replace(request, seed=8), replace(request, choice=1), GREEDY)
        batched, *other_replies = await together(*(ids(ring, each) for each in (request, *others)))
        assert batched == alone and alone not in other_replies
        assert await ids(ring, replace(request, reply=tuple(alone[:10]))) == alone[10:]
        return alone

    assert on_ring(scenario) == on_ring(scenario, bounds=(0, 4))


def test_token_ids_out_of_range_never_reach_mlx(on_ring):
    async def scenario(ring):
        with pytest.raises(Failure, match="0 to 319"):
            await ring.reply(replace(GREEDY, prompt=(320,)))

    on_ring(scenario)
