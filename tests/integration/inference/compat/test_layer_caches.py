"""What compat/layer_caches.py assumes of the installed libraries."""

from functools import partial
from importlib import import_module

import mlx.core as mx
import pytest

from inference.backend.compat import layer_caches as compat
from inference.core.footprint import CACHE_STEP
from tests.integration.inference.compat.assumptions import assuming
from tests.integration.inference.compat.tiny_llama import tiny_llama

assumes = partial(assuming, "layer_caches.py")


@pytest.fixture(params=["mlx_lm", "mlx_vlm"])
def library(request):
    """The module of a library's cache classes."""
    return import_module(f"{request.param}.models.cache")


def feed(part, start, stop):
    """Gives a part tokens whose keys are their positions. Returns the keys that they attend to."""
    keys = mx.arange(start, stop).astype(mx.float32).reshape(1, 1, -1, 1)
    return part.update_and_fetch(keys, -keys)[0].flatten().tolist()


def fed(part, length):
    feed(part, 0, length)
    return part


def test_parts_are_found_and_told_apart(library):
    plain, rotating = fed(library.KVCache(), 3), fed(library.RotatingKVCache(8), 3)
    recurrent, chunked = library.ArraysCache(1), fed(library.ChunkedKVCache(16), 3)
    caches = [library.CacheList(recurrent, plain), rotating, chunked]
    every = [recurrent, plain, rotating, chunked]
    with assumes("a CacheList is built from its parts, and keeps them in `caches`"):
        assert compat.parts(caches) == dict(
            zip([(0, 0), (0, 1), (1, 0), (2, 0)], every, strict=True)
        )
        assert list(compat.leaves(compat.map_parts(caches, lambda _, part: part))) == every
    with assumes("the standard cache classes have their names and attributes"):
        assert all(map(compat.is_part, every))
        assert not any(map(compat.is_model_specific, every))
        assert compat.plain_parts(caches, 3) == {(0, 1)}
        assert list(map(compat.is_recurrent, every)) == [True, False, False, False]
        assert list(map(compat.holds_keys, every)) == [False, True, True, True]
        assert list(map(compat.is_empty, every)) == [True, False, False, False]
        assert list(map(compat.sliding_window, every)) == [0, 0, 8, 0]
        assert list(map(compat.attention_chunk, every)) == [0, 0, 0, 16]


def test_offset_is_a_parts_count_of_tokens(library):
    part = library.KVCache()
    with assumes("a KVCache counts its tokens in `offset` alone, and `trim` drops the last ones"):
        compat.append_blank_tokens(part, 1, 3)
        assert compat.next_positions([part], 2).tolist() == [[3, 4]]
        before = compat.counters(part)
        compat.shift_token_count(part, 2)
        assert compat.token_count(part) == 5
        assert compat.counters(part) == compat.advanced_counters(before, 2)
        compat.trim_to(part, 1)
        assert feed(part, 1, 2) == [0, 1]


def test_plain_kv_can_be_copied_into_a_new_cache(library):
    source, target = fed(library.KVCache(), 5), library.KVCache()
    with assumes("a KVCache is its `keys`, `values` and `offset`, with tokens on axis 2"):
        keys, values = (array[:, :, :3] for array in compat.kv_buffers(source))
        compat.set_kv(target, keys, values, 3)
        assert feed(target, 3, 4) == [0, 1, 2, 3]


def test_a_caches_allocation_is_measured(library):
    part = fed(library.KVCache(), 3)
    with assumes("a KVCache allocates CACHE_STEP tokens at a time, and `nbytes` counts them"):
        assert compat.key_capacity([part]) == CACHE_STEP
        assert compat.allocated_bytes(part) == 2 * CACHE_STEP * 4
        assert sum(array.nbytes for array in compat.all_arrays(part)) == 2 * CACHE_STEP * 4
        assert len(compat.state_arrays(part)) == 2


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_rotating_cache_resumes_from_its_compact_fields(library, tokens):
    source, target = fed(library.RotatingKVCache(4), 10), library.RotatingKVCache(4)
    with assumes("a RotatingKVCache's state is its attributes, cut with `_trim` and `_idx`"):
        fields = compat.compact_fields_of(source)
        assert fields.keys() == compat.fields_of(source).keys()
        assert fields["keys"].shape[2] == 4
        compat.replace_fields(target, fields)
        assert feed(target, 10, 10 + tokens) == feed(source, 10, 10 + tokens)


def test_a_recurrent_state_is_replaced_by_a_copy(library):
    part = library.ArraysCache(2)
    part[0] = state = mx.arange(8)[None, -2:]
    with assumes("an ArraysCache keeps its arrays in the list `cache`"):
        compat.compact_recurrent_states([part])
        assert part[0] is not state and part[0].tolist() == [[6, 7]]


@pytest.mark.parametrize("window", [None, 8])
def test_caches_can_be_batched_and_separated(library, window):
    def single(length):
        return [fed(library.RotatingKVCache(window) if window else library.KVCache(), length)]

    with assumes("caches batch through `merge`, `extend`, `filter` and `extract`"):
        batch = compat.merge([single(2), single(3)])
        compat.extend(batch, compat.merge([single(4)]))
        compat.keep_rows(batch, [2, 0])
        assert compat.next_positions(batch, 1).tolist() == [[4], [2]]
        assert feed(compat.extract(batch, 1)[0], 2, 3) == [0, 1, 2]


def test_a_model_runs_on_proxies_of_its_caches():
    model, tokens = tiny_llama(), mx.array([[1, 2, 3]])
    with assumes("attention reads a KVCache's arrays only through `update_and_fetch`"):
        caches = compat.make_layer_caches(model)
        proxies = compat.map_parts(caches, lambda _, part: compat.KVCacheProxy(part))
        assert mx.allclose(model(tokens, cache=proxies), model(tokens), atol=1e-5)
        assert len(compat.plain_parts(caches, 3)) == len(model.layers)
