"""What compat/batch_rows.py assumes of mlx-lm's and mlx-vlm's batched caches."""

import importlib
from functools import partial

import mlx.core as mx
import pytest

from inference.backend.compat.batch_rows import trim_rows
from tests.integration.inference.compat.assumptions import assuming

assumes = partial(assuming, "batch_rows.py")


@pytest.mark.parametrize("library", ["mlx_lm", "mlx_vlm"])
@pytest.mark.parametrize("window", [None, 4])
def test_rows_give_back_their_last_tokens(on_mlx, library, window):
    def append(part, rows):
        keys = mx.array(rows, mx.float32)[:, None, :, None]
        part.update_and_fetch(keys, keys)

    def check():
        module = importlib.import_module(f"{library}.models.cache")
        singles = [module.RotatingKVCache(window) if window else module.KVCache() for _ in "ab"]
        append(singles[0], [[1, 2, 3, 4, 5]])
        append(singles[1], [[1, 2]])
        batch = singles[0].merge(singles)
        append(batch, [[6, 0, 0], [3, 4, 5]])
        trim_rows([batch], [8, 5], [6, 5])
        append(batch, [[7, 8], [6, 7]])
        return [batch.extract(row) for row in range(2)]

    with assumes("batched caches pad on the left, and keep _idx, offset and left_padding"):
        for part, length in zip(on_mlx(check), (8, 7), strict=True):
            kept = on_mlx(lambda part=part: part.keys.flatten().tolist())[-(window or length) :]
            assert (part.offset, kept) == (length, list(range(1, length + 1))[-len(kept) :])
