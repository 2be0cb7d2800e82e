"""Quantized KV: caches store quantized rows, and a layer is handed them lazily dequantized.

A row is one token's key or value in one head. mlx-lm's and mlx-vlm's quantized caches need
attention code that knows them, and batch apart from the rest. Here a quantized row is only a
narrower row in an ordinary KVCache or RotatingKVCache, so any model runs, batches and caches
prefixes as usual.

If a layer passes those very arrays to MLX's attention in a short step, the attention reads the
packed rows instead, and the dequantized ones are never computed.
"""

from functools import cache
from typing import Any, Protocol

import mlx.core as mx

from inference.backend.compat.layer_caches import KVCacheProxy, LayerCaches, PartKey, map_parts
from inference.backend.compat.patches import AttendingArray, let_keys_attend
from inference.backend.compat.turboquant import TurboQuant
from inference.backend.kv_cache.packed_attention import PackedRows, attend_packed
from inference.core.footprint import KvBits

_WORD_BITS = 32  # Rows whose width is no multiple of this stay unquantized.
_TURBO_TEMPORARIES = 16  # Bytes for each value: TurboQuant decodes through 32-bit arrays.
# The longest step that attends over packed rows. That is not fused, so it holds every score.
MAX_PACKED_QUERIES = 8


class _Dequantized(AttendingArray):
    """Lazily dequantized rows, whose `source` is the PackedRows."""

    def attend(self, queries: mx.array, values: mx.array, **options: Any) -> mx.array | None:
        if not (self.source and isinstance(values, _Dequantized) and values.source):
            return None
        given = {name: value for name, value in options.items() if value is not None}
        is_supported = (
            given.keys() <= {"scale", "mask", "sinks"}
            and queries.ndim == 4
            and len(queries) == len(self)
            and queries.shape[2] <= MAX_PACKED_QUERIES
            and queries.dtype == self.dtype == values.dtype
            and self.source.group_size == values.source.group_size == 64  # As CUDA's tiles need.
        )
        return attend_packed(queries, self.source, values.source, **given) if is_supported else None


class _Codec(Protocol):
    """Converts rows between floats `[..., head_dim]` and uint32 words `[..., words]`."""

    def encode(self, rows: mx.array) -> mx.array: ...

    def decode(self, quantized: mx.array, dtype: mx.Dtype) -> mx.array: ...


class _AffineCodec:
    """MLX's quantization, with each group's scale and bias after the words."""

    def __init__(self, width: int, bits: int) -> None:
        self._width, self._format = width, (_group_size(width), bits)
        self._words = width * bits // _WORD_BITS

    def encode(self, rows: mx.array) -> mx.array:
        words, scales, biases = mx.quantize(rows, *self._format)
        return mx.concatenate([words, mx.concatenate([scales, biases], -1).view(mx.uint32)], -1)

    def decode(self, quantized: mx.array, dtype: mx.Dtype) -> mx.array:
        scales, biases = mx.split(quantized[..., self._words :].view(dtype), 2, axis=-1)
        codes = quantized[..., : self._words]
        rows = _Dequantized(mx.dequantize(codes, scales, biases, *self._format))
        rows.source = PackedRows(quantized, self._width, dtype, *self._format)
        return rows


class _TurboCodec:
    """mlx-vlm's TurboQuant, with each row's norm after the words."""

    def __init__(self, width: int, bits: int) -> None:
        self._codec = TurboQuant(width, bits)

    def encode(self, rows: mx.array) -> mx.array:
        norms, words = self._codec.quantize(rows)
        return mx.concatenate([words, norms[..., None].astype(mx.float32).view(mx.uint32)], -1)

    def decode(self, quantized: mx.array, dtype: mx.Dtype) -> mx.array:
        norms, words = quantized[..., -1].view(mx.float32), quantized[..., :-1]
        return self._codec.dequantize(norms, words).astype(dtype)


class _QuantizingCache(KVCacheProxy):
    """Wraps a part for one forward: stores quantized rows, and returns dequantized ones."""

    def __init__(self, part: Any, kv_bits: KvBits) -> None:
        super().__init__(part)
        self._kv_bits = kv_bits

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        new = [(rows, _codec(self._kv_bits, rows.shape[-1])) for rows in (keys, values)]
        encoded = (codec.encode(rows) if codec else rows for rows, codec in new)
        return tuple(
            codec.decode(stored, rows.dtype) if codec else stored
            for stored, (rows, codec) in zip(super().update_and_fetch(*encoded), new, strict=True)
        )


def with_quantized_kv(
    layer_caches: LayerCaches, parts: frozenset[PartKey], kv_bits: KvBits | None
) -> LayerCaches:
    """The caches to hand to one forward, with each of `parts` wrapped if `kv_bits` is set."""
    if not kv_bits:
        return layer_caches
    let_keys_attend()
    return map_parts(
        layer_caches, lambda key, part: _QuantizingCache(part, kv_bits) if key in parts else part
    )


def quantized_size(rows: mx.array, kv_bits: KvBits) -> int:
    """The bytes per token of keys or values `[batch, heads, tokens, head_dim]`, once quantized."""
    _, heads, _, width = rows.shape
    if not _can_quantize(width):
        return heads * width * rows.itemsize
    is_turbo, bits = _parse(kv_bits)
    extra = 4 if is_turbo else 2 * rows.itemsize * width // _group_size(width)
    return heads * (width * bits // 8 + extra)


def dequantizing_size(rows: mx.array, kv_bits: KvBits) -> int:
    """The extra scratch bytes per token that a step needs when these rows are quantized."""
    _, heads, _, width = rows.shape
    if not _can_quantize(width):
        return 0
    temporaries = heads * width * (_TURBO_TEMPORARIES if _parse(kv_bits)[0] else 0)
    return temporaries + 2 * quantized_size(rows, kv_bits)


@cache
def _codec(kv_bits: KvBits, width: int) -> _Codec | None:
    """The codec for rows of `width` values, or None if such rows stay unquantized."""
    is_turbo, bits = _parse(kv_bits)
    return (
        (_TurboCodec if is_turbo else _AffineCodec)(width, bits) if _can_quantize(width) else None
    )


def _parse(kv_bits: KvBits) -> tuple[bool, int]:
    """Whether `kv_bits` names TurboQuant, and its bits for each value."""
    return kv_bits.startswith("turbo"), int(kv_bits[-1])


def _can_quantize(width: int) -> bool:
    return width > 0 and width % _WORD_BITS == 0


def _group_size(width: int) -> int:
    return 64 if width % 64 == 0 else 32
