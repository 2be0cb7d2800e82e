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

FEW_TOKENS = 32  # The longest step that attends in float32.
LONGEST_CONTEXT = 32768  # No lease counts the float32 copy of a layer's keys and values.

_mlx_attention = mx.fast.scaled_dot_product_attention
_mlx_set_wired_limit = mx.set_wired_limit


def avoid_cudnn_plans() -> None:
    """Keeps steps of a few tokens away from cuDNN, for the rest of the process.

    cuDNN plans attention anew for each context length, which takes as long as seven decode steps,
    and steps that verify draft tokens never meet a length twice.
    """
    mx.fast.scaled_dot_product_attention = attend_without_plans


def attend_without_plans(q: mx.array, k: mx.array, v: mx.array, **options: Any) -> mx.array:
    """MLX's attention, but in float32 for a step of a few tokens, since cuDNN takes no float32.

    `q`, `k` and `v` are `[batch, heads, tokens, head_dim]`.
    """
    if not 1 < q.shape[2] <= FEW_TOKENS or k.shape[2] > LONGEST_CONTEXT:
        return _mlx_attention(q, k, v, **options)
    wide_q, wide_k, wide_v = (array.astype(mx.float32) for array in (q, k, v))
    return _mlx_attention(wide_q, wide_k, wide_v, **options).astype(mx.result_type(q, k, v))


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
