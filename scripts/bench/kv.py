"""Measure quantized KV.

python -m scripts.bench.kv MODEL_FOLDER                 # a real model's memory, speed, perplexity
python -m scripts.bench.kv --shape 8b --context 30000   # speed at a long context, on one shard
"""

import argparse
import asyncio
import math
import statistics
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import cast
from unittest.mock import patch

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from mlx_lm.models.cache import KVCache

from inference.backend.base.device import prepare_device
from inference.backend.checkpoint.build import build_published
from inference.backend.gateway import Backend
from inference.backend.kv_cache import quantization
from inference.backend.loader.resident import ResidentWeights
from inference.backend.loader.shards import load_model_shard, profile_model
from inference.backend.probe.capabilities import weights_of
from inference.core.failures import Failure
from inference.core.footprint import KV_BITS, KvBits, ModelProfile
from inference.core.request import EngineRequest, SamplingParams, Tokens
from inference.core.spec import Dtype, Shard
from inference.core.step import Row, Step, StepKind
from inference.scheduler.scheduler import SchedulerConfig
from scripts.dev.flagships import write_headers
from scripts.dev.loads import interleave, median_range, print_header, print_row, ratios
from scripts.dev.local_ring import LocalRing, local_ring
from scripts.dev.shapes import SHAPES

CONTEXT, REPLY, ROUNDS = 1024, 12, 5
CHUNK = 2048
TEXT = topics["execmodel"]  # A chapter of Python's own reference.


async def perplexity(ring: LocalRing, prompt: Tokens) -> float:
    outputs = ring.engine.generate(EngineRequest(prompt, 0, score_prompt=True))
    return math.exp(-statistics.fmean([s.logprob async for each in outputs for s in each.scores]))


async def cached_bytes(ring: LocalRing, backend: Backend, before: int) -> int:
    """The bytes that the prefix cache holds, given MLX's active bytes `before` the prompt."""
    await ring.engine.shrink_prefix_cache(0)  # Returns once every stage has cached the prompt.
    return (await backend.memory_use()).active - before


async def step_seconds(ring: LocalRing, prompt: Tokens) -> float:
    """CPU seconds for each token decoded after `prompt`."""
    outputs = ring.engine.generate(EngineRequest(prompt, REPLY))
    marks = [(time.process_time(), len(each.tokens)) async for each in outputs]
    return (marks[-1][0] - marks[0][0]) / sum(count for _, count in marks[1:])


async def measure_model(folder: Path) -> None:
    backend, formats = Backend(), (None, *KV_BITS)
    dtype: Dtype | None = "float32" if (await backend.start()).kind == "cpu" else None
    prompt = tuple((await backend.tokenizer(folder)).encode(TEXT)[:CONTEXT])
    layers = len((await backend.profile(folder, None)).layers)
    bounds = [0, layers // 2, layers]
    async with AsyncExitStack() as stack:
        rings, cells = [], []
        for bits in formats:
            starting = local_ring(backend, folder, bounds, SchedulerConfig(), bits, dtype=dtype)
            rings.append(ring := await stack.enter_async_context(starting))
            before = (await backend.memory_use()).active
            score = await perplexity(ring, prompt)
            size = await cached_bytes(ring, backend, before)
            cells.append((bits or "off", f"{size / len(prompt) / 1000:.1f}", f"{score:.2f}"))
        by_round = [[await step_seconds(ring, prompt) for ring in rings] for _ in range(ROUNDS + 1)]
    steps = list(zip(*by_round[1:], strict=True))  # The first round is a warm-up.
    print_header("`kv_bits`", "kB a token", "Perplexity", "ms a token", "Speed, to `off`")
    for row, seconds in zip(cells, steps, strict=True):
        print_row(
            *row, median_range((s * 1000 for s in seconds), 0), ratios(steps[0], seconds, float)
        )


class LongSequence:
    """One sequence on an unsplit shard, prefilled to `context` tokens."""

    def __init__(
        self,
        folder: Path,
        dtype: Dtype,
        profile: ModelProfile,
        weights: ResidentWeights,
        kv_bits: KvBits | None,
        context: int,
    ) -> None:
        layers = len(profile.layers)
        footprint = profile.with_kv_bits(kv_bits).footprint(0, layers)
        shard = Shard(0, layers, dtype, kv_bits, footprint)
        self._shard, self._length = load_model_shard(folder, shard, resident=weights), 0
        prompt = tuple(i % 1000 for i in range(context + 1))
        self._request = EngineRequest(prompt, 2**20, SamplingParams(temperature=0))
        for start in range(0, context, CHUNK):
            self._read(self._begin(StepKind.PREFILL, prompt[start : min(start + CHUNK, context)]))

    def step_seconds(self) -> float:
        """Wall time for each token. As in the engine, a step begins before the last ends."""
        unread, marks = self._begin(StepKind.DECODE, (1,)), []
        for _ in range(REPLY + 1):
            following = self._begin(StepKind.DECODE, (1,))
            self._read(unread)
            marks.append(time.perf_counter())
            unread = following
        self._read(unread)
        return (marks[-1] - marks[0]) / REPLY

    def _begin(self, kind: StepKind, tokens: Tokens) -> Step:
        start, self._length = self._length, self._length + len(tokens)
        known = max(self._length, len(self._request.prompt))
        step = Step(start, kind, (Row(0, start, tokens, known),))
        self._shard.finish(self._shard.begin(step, [self._request]))
        return step

    def _read(self, step: Step) -> None:
        if isinstance(result := self._shard.read(step), Failure):
            raise result


def random_weights(folder: Path, dtype: Dtype) -> ResidentWeights:
    """Weights made on the device, which every shard then shares."""
    weights = ResidentWeights()
    for name, lazy in weights_of(build_published(folder, dtype, False)).items():
        weight = (lazy.ndim == 1) + mx.random.normal(lazy.shape, lazy.dtype, scale=0.02)
        mx.eval(weight)
        weights.add(name, weight)
    return weights


def attention_error(shape: str, kv_bits: KvBits, context: int) -> float:
    """Packed attention's largest difference from dequantized, as a share of the largest value."""
    config, dtype = SHAPES[shape]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    width = config.get("head_dim", config["hidden_size"] // heads)
    queries, *rows = (
        mx.random.normal((1, count, tokens, width), getattr(mx, dtype))
        for count, tokens in ((heads, 1), (kv_heads, context), (kv_heads, context))
    )
    (cache,) = quantization.with_quantized_kv([KVCache()], frozenset({(0, 0)}), kv_bits)
    keys, values = cache.update_and_fetch(*rows)
    attend = partial(mx.fast.scaled_dot_product_attention, queries, scale=width**-0.5)
    packed, dequantized = attend(keys, values), attend(keys + 0, values + 0)
    return float((packed - dequantized).abs().max() / dequantized.abs().max())


def measure_shape(shape: str, context: int) -> None:
    """Prints the decode speed of plain KV, and of 8 and 4 bits both packed and dequantized."""

    def step_seconds(case: tuple[KvBits | None, bool]) -> float:
        kv_bits, is_packed = case
        with patch.object(quantization, "MAX_PACKED_QUERIES", int(is_packed)):
            return sequences[kv_bits].step_seconds()

    print(prepare_device().name)
    formats: list[KvBits | None] = [None, "8", "4"]
    with TemporaryDirectory() as scratch:
        config, dtype = SHAPES[shape][0], cast(Dtype, SHAPES[shape][1])
        folder = write_headers(Path(scratch) / shape, config)
        profile, weights = profile_model(folder, dtype), random_weights(folder, dtype)
        sequences = {k: LongSequence(folder, dtype, profile, weights, k, context) for k in formats}
    cases = [(k, is_packed) for k in formats for is_packed in ((True, False) if k else (False,))]
    steps = interleave(cases, step_seconds, ROUNDS)
    print_header("`kv_bits`", "Attention", "ms a token", "Speed, to `off`", "Error")
    for (kv_bits, is_packed), seconds in zip(cases, steps, strict=True):
        print_row(
            kv_bits or "off",
            "packed" if is_packed else "dequantized" if kv_bits else "plain",
            median_range((s * 1000 for s in seconds), 1),
            ratios(steps[0], seconds, float),
            f"{attention_error(shape, kv_bits, context):.1e}" if kv_bits and is_packed else "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("folder", nargs="?", type=Path, metavar="MODEL_FOLDER")
    model.add_argument("--shape", choices=SHAPES, help="a model with random weights")
    parser.add_argument("--context", type=int, default=30000, help="tokens, for --shape")
    args = parser.parse_args()
    if args.shape:
        measure_shape(args.shape, args.context)
    else:
        asyncio.run(measure_model(args.folder))
