"""Replacements for functions of `mlx.core`, which change what unmodified model code does.

They work because mlx-lm, mlx-vlm and mlx-audio look such functions up in `mlx.core` at each call.
Each applies to the whole process, so install one only from the MLX thread.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from inference.core.time_sharing import job_context

FEW_TOKENS = 32  # The longest step that attends as decode steps do.
WIDEST_HEAD = 128  # Of MLX's decoding kernel.
# A call for each query is the quicker way up to this many queries, or beyond this many keys.
FEW_CALLS, MANY_KEYS = 4, 4096
MAX_FOLDED_SCORES = 2**18  # Queries times keys. Beyond it, a new cuDNN plan costs less.

_mlx_attention = mx.fast.scaled_dot_product_attention
_mlx_set_wired_limit = mx.set_wired_limit


def avoid_cudnn_plans() -> None:
    """Keeps steps of a few tokens away from cuDNN, for the rest of the process.

    cuDNN plans attention anew for each context length, which takes as long as seven decode steps,
    and steps that verify draft tokens never meet a length twice.
    """
    mx.fast.scaled_dot_product_attention = attend_without_plans


def attend_without_plans(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """MLX's attention, but a step of a few tokens uses the kernels of a decode step.

    `q`, `k` and `v` are `[batch, heads, tokens, head_dim]`.
    """
    queries, keys, mask = q.shape[2], k.shape[2], options.get("mask")
    has_decoding_kernel = q.shape[3] == v.shape[3] <= WIDEST_HEAD
    if 1 < queries <= min(FEW_TOKENS, keys) and has_decoding_kernel and q.dtype != mx.float32:
        if isinstance(mask, str) and (queries <= FEW_CALLS or keys > MANY_KEYS):
            return _attend_each_query(q, k, v, **options | {"mask": None})
        if mask is not None and queries * keys <= MAX_FOLDED_SCORES:
            return _attend_queries_as_heads(q, k, v, **options)
    return _mlx_attention(q, k, v, **options)


def _attend_each_query(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """Causal attention, as one decode step for each query."""
    ends = range(k.shape[2] - q.shape[2] + 1, k.shape[2] + 1)
    results = [
        _mlx_attention(query, k[:, :, :end], v[:, :, :end], **options)
        for query, end in zip(mx.split(q, q.shape[2], axis=2), ends, strict=True)
    ]
    return mx.concatenate(results, axis=2)


def _attend_queries_as_heads(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    mask: mx.array | str,
    sinks: mx.array | None = None,
    **options: Any,
) -> mx.array:
    """Masked attention, as one decode step in which each query of each head is a head."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if isinstance(mask, str):  # "causal", with the queries as the last of the keys.
        mask = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)
    folded = batch, heads * queries, 1, -1
    mask = mx.broadcast_to(mask, (batch, heads, queries, keys)).reshape(folded)
    sinks = None if sinks is None else mx.repeat(sinks, queries)
    result = _mlx_attention(q.reshape(folded), k, v, mask=mask, sinks=sinks, **options)
    return result.reshape(batch, heads, queries, -1)


class AttendingArray(mx.array):
    """Keys or values that may know a quicker way to be attended to than by MLX's own kernel.

    Whatever is computed from one is a plain array, and changing one in place clears `source`.
    """

    source: Any = None  # What the array is lazily computed from.

    def attend(self, queries: mx.array, values: mx.array, **options: Any) -> mx.array | None:
        """Attention with this array as its keys, or None to leave it to MLX."""
        raise NotImplementedError


def _clearing_source(name: str) -> Callable[..., Any]:
    def change(self: AttendingArray, *args: Any) -> Any:
        self.source = None
        return getattr(mx.array, name)(self, *args)

    return change


for _name in (
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "imatmul",
):
    setattr(AttendingArray, f"__{_name}__", _clearing_source(f"__{_name}__"))


def let_keys_attend() -> None:
    """Makes MLX's attention ask an AttendingArray first, for the rest of the process."""
    attention = mx.fast.scaled_dot_product_attention
    if getattr(attention, "func", None) is not _attend_by_keys:
        mx.fast.scaled_dot_product_attention = partial(_attend_by_keys, attention)


def _attend_by_keys(
    attention: Any, /, q: mx.array, k: mx.array, v: mx.array, **options: Any
) -> Any:
    result = k.attend(q, v, **options) if isinstance(k, AttendingArray) else None
    return attention(q, k, v, **options) if result is None else result


def lock_wired_limit() -> None:
    """Makes `mx.set_wired_limit` do nothing, so that only `set_wired_limit` here can wire memory.

    Some of mlx-audio's models would wire all memory as they run, even with --no-wire.
    """
    mx.set_wired_limit = lambda limit: 0


def set_wired_limit(limit: int) -> None:
    """Sets MLX's wired limit, in bytes, even after `lock_wired_limit`."""
    _mlx_set_wired_limit(limit)


def _patched(module: Any, **functions: Any) -> AbstractContextManager[None]:
    """Replaces functions of `module` for the running job alone."""
    return job_context(lambda: patch.multiple(module, **functions))


@contextmanager
def suppress_async_eval() -> Iterator[list[int]]:
    """Makes `mx.async_eval` evaluate nothing. Yields each call's number of arguments."""
    calls: list[int] = []
    with _patched(mx, async_eval=lambda *arrays: calls.append(len(arrays))):
        yield calls


@contextmanager
def observe_loads(on_load: Callable[[Path, dict[str, mx.array]], None]) -> Iterator[None]:
    """Calls `on_load(file, tensors)` with the lazy tensors of each file that `mx.load` opens."""
    load = mx.load

    def observed(file: Any, *args: Any, **options: Any) -> Any:
        arrays = load(file, *args, **options)
        if isinstance(arrays, dict):
            # Copies, because `x += y` rebinds the original.
            on_load(Path(file), {name: copy.copy(array) for name, array in arrays.items()})
        return arrays

    with _patched(mx, load=observed):
        yield


class SimulatedGroup:
    """Passes for rank 0 of an `mx.distributed.Group` of `size` ranks in a model's `shard()`."""

    def __init__(self, size: int) -> None:
        self._size = size

    def size(self) -> int:
        return self._size

    def rank(self) -> int:
        return 0


@contextmanager
def simulate_collectives(size: int) -> Iterator[list[int]]:
    """Makes collectives give the shapes that `size` ranks would. Yields each call's bytes."""
    call_bytes: list[int] = []

    def all_sum(array: mx.array, **_: Any) -> mx.array:
        call_bytes.append(array.nbytes)
        return array

    def all_gather(array: mx.array, **_: Any) -> mx.array:
        return all_sum(mx.concatenate([array] * size))

    with _patched(mx.distributed, all_sum=all_sum, all_gather=all_gather):
        yield call_bytes
