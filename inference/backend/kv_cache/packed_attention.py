"""Attention over keys and values in MLX's affine quantization, without dequantizing them.

It is mlx-lm's method of two quantized matmuls, arranged for MLX's CUDA kernels. Those take only
contiguous operands, broadcast no batch of weights, and never divide the axis that they sum over.
"""

import math
from dataclasses import dataclass

import mlx.core as mx

TILE = 128  # Keys are padded to a multiple of this, which the tensor-core kernels need.
PARALLEL_SUMS = 1024  # About how many independent sums of values keep a GPU busy.


@dataclass(frozen=True)
class PackedRows:
    """Keys or values as uint32 `[batch, heads, tokens, words]`: codes, then scales, then biases."""

    rows: mx.array
    width: int  # Values in a row.
    dtype: mx.Dtype
    group_size: int
    bits: int

    def multiply(self, x: mx.array, length: int, *, transpose: bool) -> mx.array:
        """`x` [n, queries, width or length / parts] times the rows, padded with zeros to `length`.

        The rows are taken as n matrices: for each sequence and head, one for each of equal parts.
        """
        code_words = self.width * self.bits // 32
        codes, rest = (
            _padded(words, length).reshape(len(x), -1, words.shape[-1])
            for words in (self.rows[..., :code_words], self.rows[..., code_words:])
        )
        scales, biases = map(mx.contiguous, mx.split(rest.view(self.dtype), 2, axis=-1))
        return mx.quantized_matmul(
            mx.contiguous(x), codes, scales, biases, transpose, self.group_size, self.bits
        )


def attend_packed(
    queries: mx.array,
    keys: PackedRows,
    values: PackedRows,
    *,
    scale: float,
    mask: mx.array | str | None = None,
    sinks: mx.array | None = None,
) -> mx.array:
    """What `mx.fast.scaled_dot_product_attention` gives for the dequantized keys and values."""
    batch, heads, count, width = queries.shape
    _, kv_heads, length, _ = keys.rows.shape
    matrices = batch * kv_heads
    part_length = TILE * math.ceil(length / TILE / max(1, PARALLEL_SUMS // matrices))
    parts = math.ceil(length / part_length)
    padded = parts * part_length

    # The query heads that share a key head become rows of one matrix.
    grouped = (queries * scale).reshape(matrices, -1, width)
    scores = keys.multiply(grouped, padded, transpose=True).reshape(batch, heads, count, padded)
    scores = _masked(scores[..., :length], mask)
    if sinks is not None:
        column = mx.broadcast_to(sinks.reshape(-1, 1, 1), (batch, heads, count, 1))
        scores = mx.concatenate([scores, column.astype(scores.dtype)], axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)[..., :length]

    weights = mx.pad(weights, [(0, 0)] * 3 + [(0, padded - length)])
    by_part = weights.reshape(matrices, -1, parts, part_length).swapaxes(1, 2).flatten(0, 1)
    sums = values.multiply(by_part, padded, transpose=False).reshape(matrices, parts, -1)
    total = sums.astype(mx.float32).sum(axis=1).astype(queries.dtype)
    return total.reshape(batch, heads, count, values.width)


def _masked(scores: mx.array, mask: mx.array | str | None) -> mx.array:
    if mask is None:
        return scores
    if isinstance(mask, str):  # "causal", with the queries as the last of the keys.
        count, length = scores.shape[-2:]
        mask = mx.arange(length - count, length)[:, None] >= mx.arange(length)
    if mask.dtype == mx.bool_:
        return mx.where(mask, scores, mx.finfo(scores.dtype).min)
    return scores + mask.astype(scores.dtype)


def _padded(words: mx.array, length: int) -> mx.array:
    """A contiguous copy of `[batch, heads, tokens, words]`, with zeros up to `length` tokens."""
    batch, heads, tokens, width = words.shape
    if tokens == length:
        return mx.contiguous(words)
    return mx.concatenate([words, mx.zeros((batch, heads, length - tokens, width), words.dtype)], 2)
