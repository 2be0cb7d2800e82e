"""LoRA adapters, on real shards in one process."""

import asyncio
import json
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

from inference.backend.adapters.formats import read_adapter
from inference.backend.adapters.pool import AdapterPool
from inference.backend.adapters.trial import check_adapter
from inference.backend.checkpoint.build import build_published
from inference.core.adapters import AdapterRevision
from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.request import EngineRequest, SamplingParams
from inference.prefix_cache.disk import DiskCache
from inference.scheduler.scheduler import SchedulerConfig
from inference.spec_decode.proposers import PromptLookupProposer
from scripts.check.architectures import AlwaysDraftPolicy, compare
from scripts.check.offload import OffloadingBackend
from scripts.dev.adapters import mlx_lm_reply, write_adapter
from scripts.dev.local_ring import local_ring
from scripts.dev.media_checkpoints import write_vision
from tests.support.draft_heads import QWEN, bundle_head
from tests.support.models import LLAMA, MIXTURE

SCHEDULER = SchedulerConfig(chunk=32, lone_chunk_size=32, block=8, prefill_budget=8)
REQUEST = EngineRequest((1, 2, 3, 4) * 3, 5, SamplingParams(temperature=0))
TIED = LLAMA | {"tie_word_embeddings": True, "attention_bias": True}
EXPERTS = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
WITH_EMBEDDING = ["model.embed_tokens", "self_attn.q_proj", "mlp.down_proj"]
Q = "base_model.model.model.layers.0.self_attn.q_proj"


async def load(backend, ring, folder):
    """Load an adapter on every stage, and return REQUEST for it."""
    adapter = AdapterRevision(folder.name, "1")
    for shard in ring.shards:
        await backend.executor.run(shard.adapters.load, adapter.key, folder)
    return replace(REQUEST, adapter=adapter)


def write_peft(folder, tensors, **config):
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), tensors)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def lora(module=Q, inputs=64, outputs=64, rank=2):
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    return {f"{module}.lora_{x}.weight": mx.random.normal(s) for x, s in shapes.items()}


@pytest.mark.parametrize(
    ("config", "bits", "bounds"),
    [
        pytest.param(TIED, None, (0, 2, 4), id="tied"),
        pytest.param(TIED, 4, (0, 4), id="quantized and whole", marks=pytest.mark.slow),
        pytest.param(EXPERTS, None, (0, 1, 3, 4), id="experts", marks=pytest.mark.slow),
        pytest.param(EXPERTS, 4, (0, 2, 4), id="quantized experts", marks=pytest.mark.slow),
    ],
)
def test_adapters_side_by_side_each_equal_mlx_lm(
    backend, on_mlx, make_model, tmp_path, config, bits, bounds
):
    base = make_model(tmp_path / "base", config, bits=bits)
    attention = ["self_attn.q_proj", "self_attn.o_proj"]  # mlx-lm has no DoRA for experts.
    kinds = {
        "all": {},
        "embedding": {"keys": WITH_EMBEDDING, "layers": 1},
        "dora": {"kind": "dora", "keys": attention if bits else [*attention, WITH_EMBEDDING[0]]},
        "full": {"kind": "full", "layers": 3, "noise": 0.002 if bits else 0.05},
    }
    folders = [on_mlx(write_adapter, tmp_path / name, base, **how) for name, how in kinds.items()]
    expected = [on_mlx(mlx_lm_reply, base, folder, REQUEST) for folder in (None, *folders)]
    assert len({round(reply[0].logprob, 4) for reply in expected}) == len(expected)

    async def run():
        disk, draft = DiskCache(tmp_path / "disk", 10**9), PromptLookupProposer()
        async with local_ring(backend, base, bounds, SCHEDULER, disk=disk, draft=draft) as ring:
            requests = [REQUEST, *[await load(backend, ring, folder) for folder in folders]]
            replies = await together(*map(ring.reply, requests * 2))
            before = ring.engine.stats().cached_tokens
            replies += [await ring.reply(request) for request in requests]
            assert ring.engine.stats().cached_tokens == before + 11 * len(requests)
            return replies

    for reply, reference in zip(asyncio.run(run()), expected * 3, strict=True):
        compare(reply, reference, "with an adapter")


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["head", "head of a vision model", "model"])
def test_drafts_in_batches_change_no_adapters_reply(backend, on_mlx, make_model, tmp_path, drafter):
    base = make_model(tmp_path / "base", LLAMA if drafter == "model" else QWEN)
    folders = [on_mlx(write_adapter, tmp_path / str(n), base, seed=n, noise=0.03) for n in (1, 2)]
    options = {"draft": base} if drafter == "model" else {"bundled_head": True}
    # At this temperature the noise decides, so even a random head is often right.
    sampling = SamplingParams(temperature=0 if drafter == "model" else 1.5)
    sampled = replace(REQUEST, max_tokens=16, sampling=sampling)
    if drafter != "model":
        on_mlx(bundle_head, base)
    if drafter == "head of a vision model":
        as_vision_model(base)

    async def run(bounds, **options):
        config = replace(SCHEDULER, prefill_budget=256)
        async with local_ring(backend, base, bounds, config, **options) as ring:
            adapters = [None, *[(await load(backend, ring, each)).adapter for each in folders]]
            requests = [
                replace(sampled, adapter=adapter, prompt=(seed, *REQUEST.prompt[seed:]), seed=seed)
                for seed in ((0,) if drafter == "model" else (0, 5))  # It drafts for single rows.
                for adapter in adapters
            ]
            if not options:
                return [await ring.reply(request) for request in requests]
            replies, seen = await together(*map(ring.reply, requests)), ring.engine.stats()
            assert 5 < seen.accepted_tokens < seen.drafted_tokens
            return replies

    alone = asyncio.run(run((0, 4)))
    assert len({round(reply[0].logprob, 4) for reply in alone}) == len(alone)
    drafted = asyncio.run(run((0, 2, 4), policy=AlwaysDraftPolicy(), **options))
    for reply, reference in zip(drafted, alone, strict=True):
        compare(reply, reference, f"with a draft {drafter}")


def as_vision_model(folder):
    """Mark a checkpoint of QWEN as a vision model without its tower, so that mlx-vlm runs it."""
    config = json.loads((folder / "config.json").read_text())
    rope = {"type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    config["text_config"]["rope_parameters"] = rope | {"partial_rotary_factor": 0.5}
    config["vision_config"] = {"model_type": "qwen3_5", "depth": 1}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")


@pytest.mark.slow
def test_an_unloaded_adapter_leaves_no_weight_in_a_layer(on_mlx, make_model, tmp_path):
    base = make_model(tmp_path / "base", QWEN, dtype="bfloat16")
    folder = on_mlx(write_adapter, tmp_path / "a", base, "full")
    as_vision_model(base)

    def run():
        model = build_published(base, None, False)
        pool, layer = AdapterPool(model, None), model.layers[0].linear_attn
        before = set(layer)
        pool.load("a", folder)
        with pool.applied(["adapter:a"]):
            model(mx.array([[1]]), cache=model.make_cache())
        assert set(layer) > before, "mlx-vlm keeps a copy, by the id of the adapter's array."
        pool.unload("a")
        assert set(layer) == before

    on_mlx(run)


@pytest.mark.slow
def test_gemma_4_as_a_vision_model_equals_mlx_lm_when_it_states_no_rope(backend, on_mlx, tmp_path):
    base = on_mlx(write_vision, tmp_path / "base", "gemma4")
    config = json.loads((base / "config.json").read_text()) | {"vocab_size": 320}
    del config["text_config"]["rope_parameters"]
    (base / "config.json").write_text(json.dumps(config))
    folder = on_mlx(write_adapter, tmp_path / "a", base)

    async def run():
        async with local_ring(backend, base, (0, 2, 4), SCHEDULER) as ring:
            return [await ring.reply(each) for each in (REQUEST, await load(backend, ring, folder))]

    for reply, adapter in zip(asyncio.run(run()), (None, folder), strict=True):
        compare(reply, on_mlx(mlx_lm_reply, base, adapter, REQUEST), "Gemma 4")


@pytest.mark.slow
def test_an_adapter_applies_to_offloaded_experts(backend, on_mlx, make_model, tmp_path):
    base, offloading = (
        make_model(tmp_path / "base", MIXTURE, bits=4),
        OffloadingBackend(backend, 0.4),
    )
    folder, depth = on_mlx(write_adapter, tmp_path / "a", base), MIXTURE["num_hidden_layers"]

    async def run():
        async with local_ring(offloading, base, (0, 1, depth), SCHEDULER) as ring:
            reply = await ring.reply(await load(backend, ring, folder))
        assert all(resident.experts.use().misses for resident in offloading.residents)
        await offloading.close()
        return reply

    compare(asyncio.run(run()), on_mlx(mlx_lm_reply, base, folder, REQUEST), "offloaded")
    assert len(offloading.residents) == 2


def test_each_stage_takes_only_its_own_tensors(backend, on_mlx, make_model, tmp_path):
    base = make_model(tmp_path / "base", TIED)
    folder = on_mlx(write_adapter, tmp_path / "a", base, keys=WITH_EMBEDDING, layers=2)

    async def run():
        async with local_ring(backend, base, (0, 2, 4), SCHEDULER) as ring:
            return [await backend.executor.run(s.adapters.needs, folder) for s in ring.shards]

    head, tail = asyncio.run(run())
    assert {name.rpartition(".")[0] for name in head.tensors} == {"model.embed_tokens"}
    assert {name.split(".")[2] for name in tail.tensors} == {"2", "3"}
    assert (head.size, tail.size) == (16 * (320 + 64), 16 * 2 * (64 + 64 + 128 + 64))


@pytest.mark.parametrize(
    ("config", "rank", "scale"),
    [
        ({}, 2, 2.0),
        ({"use_rslora": True, "r": 4, "lora_alpha": 6}, 4, 3.0),
        ({"rank_pattern": {"k_proj": 1, r"layers\.0\..*": 8, "q_proj": 4}}, 8, 0.5),
        ({"alpha_pattern": {"proj": 1, "^model.layers.0.self_attn.q_proj": 10}}, 2, 5.0),
    ],
)
def test_the_scale_of_a_peft_adapter(on_mlx, tmp_path, config, rank, scale):
    adapter = on_mlx(lambda: read_adapter(write_peft(tmp_path / "a", lora(rank=rank), **config)))
    assert [update.scale for update in adapter.low_rank.values()] == [scale]


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        (lambda: lora(inputs=32), {}, "with 64 inputs and 64 outputs there"),
        (lambda: lora(Q.replace(".0.", ".9.")), {}, "the base has no layers.9.self_attn.q_proj"),
        (lambda: lora(rank=3), {}, "gives the rank 2"),
        (lambda: dict([lora().popitem()]), {}, "lacks the tensor"),
        (lora, {"use_dora": True}, "lacks the tensor .*lora_magnitude_vector"),
        (lora, {"peft_type": "IA3"}, "only LORA"),
        (lora, {"init_lora_weights": "pissa"}, "changed the base as well"),
        (lora, {"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        (lora, {"lora_alpha": "4"}, "no number for lora_alpha"),
        (lambda: {"lm_head.weight": mx.zeros((321, 64))}, {}, r"\[321, 64\], and the base's has"),
        (lambda: {"model.norm.weight": mx.zeros(64)}, {}, "RMSNorm cannot be adapted"),
    ],
)
def test_what_cannot_be_applied_exactly_is_refused(on_mlx, tiny, tmp_path, tensors, config, words):
    folder = on_mlx(lambda: write_peft(tmp_path / "a", tensors(), **config))
    with pytest.raises(Failure, match=words) as refused:
        on_mlx(check_adapter, tiny, folder, "It", trust_remote_code=False)
    assert refused.value.kind.status == 400


def test_a_forward_that_would_ignore_an_adapter_is_refused(on_mlx, tiny, tmp_path, monkeypatch):
    def with_a_kept_layer(self, x):
        gate = vars(self).setdefault("kept", self.gate_proj)
        return self.down_proj(nn.silu(gate(x)) * self.up_proj(x))

    gate = lambda: lora(Q.replace("self_attn.q", "mlp.gate"), outputs=128)  # noqa: E731
    folder = on_mlx(lambda: write_peft(tmp_path / "a", gate()))
    on_mlx(check_adapter, tiny, folder, "It", trust_remote_code=False)
    monkeypatch.setattr("mlx_lm.models.llama.MLP.__call__", with_a_kept_layer)
    with pytest.raises(Failure, match=r"bypass its update of model\.layers\.0\.mlp\.gate_proj"):
        on_mlx(check_adapter, tiny, folder, "It", trust_remote_code=False)


@pytest.mark.slow
def test_peft_experts_equal_their_merged_weights(backend, on_mlx, make_model, tmp_path):
    base, merged = (make_model(tmp_path / name, EXPERTS) for name in ("base", "merged"))
    block = "model.layers.3.block_sparse_moe"

    def write():
        weights, tensors = mx.load(str(base / "model.safetensors")), {}
        for expert in range(4):
            tensors |= (own := lora(f"base_model.model.{block}.experts.{expert}.w1", outputs=128))
            a, b = own.values()
            weights[f"{block}.switch_mlp.gate_proj.weight"][expert] += 2 * b @ a
        mx.save_safetensors(str(merged / "model.safetensors"), weights)
        return write_peft(tmp_path / "a", tensors)

    async def run(folder):
        async with local_ring(backend, base, (0, 2, 4), SCHEDULER) as ring:
            return await ring.reply(await load(backend, ring, folder))

    compare(asyncio.run(run(on_mlx(write))), on_mlx(mlx_lm_reply, merged, None, REQUEST), "merged")
