"""Takes tokens back from single rows of mlx-lm's and mlx-vlm's batched caches.

A batched cache that holds keys pads its rows on the left, so that all of them end together.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx


def unrotate(parts: Iterable[Any]) -> None:
    """Readies batched parts for a step of several tokens.

    A rotating part does this itself, but only after making its mask, which then hides the first
    token of each row that has padding.
    """
    for part in parts:
        if getattr(part, "rotated", False):
            part._temporal_order()


def trim_rows(parts: Sequence[Any], lengths: Sequence[int], wanted: Sequence[int]) -> None:
    """Shortens rows of `lengths` tokens to `wanted`, in batched parts that hold keys.

    A rotating part can give back only tokens of its last step, which must have had several.
    """
    drops = [length - kept for length, kept in zip(lengths, wanted, strict=True)]
    if not any(drops):
        return
    columns: dict[tuple[int, int], mx.array] = {}  # Parts of one size share their indices.
    offset, left_padding = mx.array(list(wanted)), mx.array([max(wanted) - n for n in wanted])
    for part in parts:
        if hasattr(part, "max_size"):
            part._lengths = offset
            part.finalize()
        elif len(set(drops)) == 1:
            part.trim(drops[0])
        else:
            # Each row moves so that it ends with the longest, which then has no padding.
            if (size := (part._idx, part.keys.shape[2])) not in columns:
                shifts = mx.array([part._idx - drop - max(wanted) for drop in drops])
                moved = mx.clip(shifts[:, None] + mx.arange(size[1]), 0, size[1] - 1)
                columns[size] = moved[:, None, :, None]
            part.keys = mx.take_along_axis(part.keys, columns[size], axis=2)
            part.values = mx.take_along_axis(part.values, columns[size], axis=2)
            # Copies, since the classes change these in place.
            part.offset, part.left_padding = copy.copy(offset), copy.copy(left_padding)
            part._idx = max(wanted)


def recurrent_state(part: Any) -> list[mx.array | None]:
    """A recurrent part's arrays, as they are now. They cost memory only once the part changes."""
    return copy.deepcopy(list(part.cache))


def restore_rows(part: Any, state: Sequence[mx.array | None], is_restored: Sequence[bool]) -> None:
    """Returns some rows of a recurrent part to an earlier `recurrent_state`."""
    chosen = mx.array(list(is_restored))
    for index, old in enumerate(state):
        if old is not None:
            part[index] = mx.where(chosen.reshape(-1, *[1] * (old.ndim - 1)), old, part[index])
