"""Attention over quantized KV, against MLX's own over the dequantized rows."""

import copy

import mlx.core as mx
import pytest
from mlx_lm.models.cache import KVCache

from inference.backend.compat.graph_edges import used_sources
from inference.backend.kv_cache import packed_attention
from inference.backend.kv_cache.quantization import MAX_PACKED_QUERIES, with_quantized_kv

BATCH, HEADS, KV_HEADS = 2, 4, 2


def fetched(kv_bits, length, dtype=mx.float32, widths=(64, 128)):
    (cache,) = with_quantized_kv([KVCache()], frozenset({(0, 0)}), kv_bits)
    rows = (mx.random.normal((BATCH, KV_HEADS, length, width), dtype) for width in widths)
    return cache.update_and_fetch(*rows)


def attend(queries, keys, values, **options):
    """The attention, the same over plain copies, and whether the first reads the packed rows."""
    plain = copy.copy(keys), copy.copy(values)
    got, expected = (
        mx.fast.scaled_dot_product_attention(queries, *rows, scale=0.1, **options)
        for rows in ((keys, values), plain)
    )
    is_packed = not used_sources([got], plain)
    return (got - expected).abs().max().item(), is_packed


@pytest.mark.parametrize(
    ("kv_bits", "length", "count"), [("8", 5, 1), ("4", 256, 1), ("8", 700, 3)]
)
@pytest.mark.parametrize("kind", ["unmasked", "causal", "boolean", "additive", "sinks"])
def test_a_short_step_reads_the_packed_rows(on_mlx, monkeypatch, kv_bits, length, count, kind):
    monkeypatch.setattr(packed_attention, "PARALLEL_SUMS", 3 * BATCH * KV_HEADS)

    def run():
        noise = mx.random.normal((BATCH, 1, count, length))
        options = {
            "causal": {"mask": "causal", "sinks": None},
            "boolean": {"mask": noise >= mx.median(noise, axis=-1, keepdims=True)},
            "additive": {"mask": noise},
            "sinks": {"sinks": mx.arange(HEADS) * 2.0},
        }.get(kind, {})
        queries = mx.random.normal((BATCH, HEADS, count, 64))
        return attend(queries, *fetched(kv_bits, length), **options)

    gap, is_packed = on_mlx(run)
    assert is_packed and gap < 1e-4


@pytest.mark.parametrize("why", ["long", "scaled", "assigned", "derived", "window", "turbo"])
def test_any_other_use_reads_the_dequantized_rows(on_mlx, why):
    def run():
        keys, values = fetched("turbo4" if why == "turbo" else "8", 40)
        if why == "scaled":
            keys *= 2
        if why == "assigned":
            values[..., 0] = 1
        keys = keys + 1 if why == "derived" else keys
        queries = mx.random.normal((BATCH, HEADS, 1 + MAX_PACKED_QUERIES * (why == "long"), 64))
        options = {"mask": "causal", "window_size": 4} if why == "window" else {}
        return attend(queries, keys, values, **options)

    assert on_mlx(run) == (0, False)
