"""Everything that reads or changes the insides of mlx-lm's and mlx-vlm's cache classes.

A model's *layer caches* are the list that `make_prompt_cache` returns. A *cache index* is a
position in that list, which need not match a layer's: layers may share a cache or have several.
A layer cache is one *part*, such as a KVCache, or a CacheList of parts. A *plain* part is a
KVCache with keys and values for every token, `[batch, kv_heads, tokens, head_dim]`, and so can be
cut at any position.

Classes are told by name or by attribute, since each library has its own copy of them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

LayerCaches = list[Any]
PartKey = tuple[int, int]  # A part's cache index, and its index among that layer cache's parts.
Fields = dict[str, Any]  # A part's attributes by name. The prefix cache stores these names on disk.

_STANDARD_CLASSES = ("KVCache", "RotatingKVCache", "ChunkedKVCache", "ArraysCache")


def make_layer_caches(model: Any) -> LayerCaches:
    return list(make_prompt_cache(model))


# Finding parts.


def leaves(tree: Any) -> Iterator[Any]:
    """Everything but None within nested lists, tuples, dicts and CacheLists, in order."""
    if _is_cache_list(tree):
        tree = tree.caches
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves(branch)
    elif tree is not None:
        yield tree


def parts(layer_caches: LayerCaches) -> dict[PartKey, Any]:
    return {
        (cache_index, part_index): part
        for cache_index, layer_cache in enumerate(layer_caches)
        for part_index, part in enumerate(leaves(layer_cache))
    }


def map_parts(layer_caches: LayerCaches, change: Callable[[PartKey, Any], Any]) -> LayerCaches:
    """A list of the same structure, with `change(key, part)` in place of each part."""

    def mapped(tree: Any, cache_index: int, part_indices: Iterator[int]) -> Any:
        if _is_cache_list(tree):
            return type(tree)(*(mapped(each, cache_index, part_indices) for each in tree.caches))
        return None if tree is None else change((cache_index, next(part_indices)), tree)

    return [mapped(each, index, itertools.count()) for index, each in enumerate(layer_caches)]


def plain_parts(layer_caches: LayerCaches, length: int) -> frozenset[PartKey]:
    """The keys of the plain parts, in caches that have been given `length` tokens."""
    return frozenset(
        key
        for key, part in parts(layer_caches).items()
        if is_kv_cache(part) and part.offset == length
    )


# Kinds of part.


def is_part(value: Any) -> bool:
    return hasattr(value, "state")


def is_kv_cache(part: Any) -> bool:
    """Whether the part's class is KVCache itself, and not a subclass."""
    return type(part).__name__ == "KVCache"


def is_recurrent(part: Any) -> bool:
    """Whether the part holds a state of fixed size, as an ArraysCache does."""
    return hasattr(part, "cache")


def is_model_specific(part: Any) -> bool:
    """Whether the part's class is one whose growth cannot be told from its shapes."""
    return type(part).__name__ not in _STANDARD_CLASSES


def holds_keys(part: Any) -> bool:
    return hasattr(part, "update_and_fetch")


def is_empty(part: Any) -> bool:
    return hasattr(part, "empty") and bool(part.empty())


def sliding_window(part: Any) -> int:
    """The most tokens that a rotating cache holds, or 0 for any other part."""
    return getattr(part, "max_size", 0) or 0


def attention_chunk(part: Any) -> int:
    """The tokens in each chunk of a cache for chunked attention, or 0 for any other part."""
    return int(getattr(part, "chunk_size", 0) or 0)


# Positions.


def token_count(part: Any) -> int:
    """The tokens that one sequence's part has been given, or 0 if it does not count them."""
    offset = getattr(part, "offset", None)
    return offset if isinstance(offset, int) else 0


def next_positions(layer_caches: LayerCaches, count: int) -> mx.array:
    """The positions of the next `count` tokens: `[batch, count]`, or `[1, count]` if shared."""
    counting = (part for part in leaves(layer_caches) if holds_keys(part) and not is_empty(part))
    offset = next((part.offset for part in counting), 0)
    return mx.array(offset).reshape(-1, 1) + mx.arange(count)


def shift_token_count(part: Any, tokens: int) -> None:
    """Changes the part's count of tokens, and nothing that it stores."""
    part.offset += tokens


def append_blank_tokens(part: Any, batch: int, tokens: int) -> None:
    """Advances a part that holds keys, with keys and values that are one zero wide."""
    keys, values = (mx.zeros((batch, 1, tokens, 1)) for _ in range(2))
    part.update_and_fetch(keys, values)


def trim_to(part: Any, length: int) -> None:
    """Drops a plain part's tokens from position `length` on."""
    part.trim(part.offset - length)


def counters(part: Any) -> dict[str, int]:
    """The part's integer attributes: its positions, and settings such as a window's size."""
    return {name: value for name, value in vars(part).items() if isinstance(value, int)}


def advanced_counters(before: dict[str, int], tokens: int) -> dict[str, int]:
    """What `counters` gives once `shift_token_count` has added `tokens`."""
    return before | {"offset": before.get("offset", 0) + tokens}


# Arrays and their sizes.


def states(layer_caches: Any) -> list[Any]:
    """Each part's state: what to evaluate so that the caches are up to date."""
    return [part.state for part in leaves(layer_caches)]


def state_arrays(part: Any) -> list[mx.array]:
    return [each for each in leaves(part.state) if isinstance(each, mx.array)]


def all_arrays(tree: Any) -> list[mx.array]:
    """Every array that the parts in `tree` hold, whole. A state may show only the tokens in use."""
    found = []
    for each in leaves(tree):
        if isinstance(each, mx.array):
            found.append(each)
        elif type(each).__module__.startswith(("mlx_lm.", "mlx_vlm.")):
            found += all_arrays(getattr(each, "__dict__", None))
    return found


def allocated_bytes(part: Any) -> int:
    """The part's bytes, with the room that it has allocated ahead if its class reports that."""
    if hasattr(part, "nbytes"):
        return int(part.nbytes)
    return sum(array.nbytes for array in all_arrays(part.state))


def key_capacity(layer_caches: LayerCaches) -> int:
    """The elements allocated for keys, which changes when a cache is copied into a larger one."""
    keys = (getattr(part, "keys", None) for part in leaves(layer_caches))
    return sum(each.size for each in keys if isinstance(each, mx.array))


def grow_in_steps(layer_caches: LayerCaches, length: int, wanted: int) -> None:
    """Gives plain parts of `length` tokens room for `wanted`, in a whole number of their steps.

    A part's own growth keeps any odd size that it has, and at such a size CUDA attends with a
    kernel that is several times slower.
    """
    for part in leaves(layer_caches):
        if is_kv_cache(part) and part.offset == length and not part.empty():
            capacity = part.keys.shape[2]
            if capacity < wanted or capacity % part.step:
                room = [(0, 0), (0, 0), (0, wanted - length + -wanted % part.step), (0, 0)]
                part.keys, part.values = (mx.pad(a[:, :, :length], room) for a in kv_buffers(part))


def compact_recurrent_states(layer_caches: LayerCaches) -> None:
    """Copies each recurrent state, which is often a slice that keeps a step's activations alive."""
    for part in leaves(layer_caches):
        if isinstance(state := getattr(part, "cache", None), list):
            state[:] = [mx.contiguous(a) if isinstance(a, mx.array) else a for a in state]


# Saving and restoring.


def kv_buffers(part: Any) -> tuple[mx.array, mx.array]:
    """A plain part's keys and values, with the room that it has allocated ahead."""
    return part.keys, part.values


def set_kv(part: Any, keys: mx.array, values: mx.array, length: int) -> None:
    """Fills an empty plain part with the keys and values of `length` tokens."""
    part.keys, part.values, part.offset = keys, values, length


def fields_of(part: Any) -> Fields:
    """All of the part's attributes. The arrays are its own, not copies."""
    return dict(vars(part))


def compact_fields_of(part: Any) -> Fields:
    """Like `fields_of`, but without the tokens that a rotating cache holds beyond its window."""
    fields = fields_of(part)
    rotates = type(part).__name__ == "RotatingKVCache" and not part.empty()
    # After a prefill it holds the whole chunk too, which its next step would drop in this way.
    if rotates and (excess := part.keys.shape[2] - part.max_size) > 0:
        keys, values = part._trim(excess, part.keys), part._trim(excess, part.values)
        fields |= {"keys": keys, "values": values, "_idx": part.max_size}
    return fields


def update_fields(part: Any, fields: Mapping[str, Any]) -> None:
    vars(part).update(fields)


def replace_fields(part: Any, fields: Mapping[str, Any]) -> None:
    """Like `update_fields`, but also removes the attributes that `fields` lacks."""
    vars(part).clear()
    vars(part).update(fields)


class KVCacheProxy:
    """Passes for a plain part. A subclass overrides `update_and_fetch` to change what is stored.

    A model that reaches for the stored arrays in any other way gets a TypeError.
    """

    def __init__(self, part: Any) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        if name in ("keys", "values", "state", "keys_and_values"):
            raise TypeError("this model reads its cache directly")
        return getattr(self._part, name)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """Appends a step's keys and values, and returns those of all tokens so far."""
        return tuple(self._part.update_and_fetch(keys, values))


# Batching.


def merge(singles: Sequence[LayerCaches]) -> LayerCaches:
    """New batched caches, with a row for each single sequence's caches."""
    return _zip_parts(lambda *parts: parts[0].merge(parts), *singles)


def extract(batch: LayerCaches, row: int) -> LayerCaches:
    """One row of batched caches, as a single sequence's. `batch` keeps the row."""
    return _zip_parts(lambda part: part.extract(row), batch)


def keep_rows(batch: LayerCaches, rows: list[int]) -> None:
    """Leaves only `rows` in batched caches, in that order."""
    _zip_parts(lambda part: part.filter(rows), batch)


def extend(batch: LayerCaches, more: LayerCaches) -> None:
    """Appends the rows of the batched caches `more` to `batch`."""

    def extended(part: Any, other: Any) -> Any:
        # Some models keep a part only for prefill, and put an unbatched, empty one in its place.
        if type(other) is not type(part) and is_empty(other):
            return other
        part.extend(other)
        return part

    batch[:] = _zip_parts(extended, batch, more)


def pad_rows(batch: LayerCaches, lengths: list[int]) -> None:
    """Tells batched caches that the next step's rows have these lengths, and padding after them."""
    padding = [max(lengths) - length for length in lengths]
    for part in leaves(batch):
        if hasattr(part, "prepare"):
            part.prepare(lengths=lengths, right_padding=padding)


def drop_padding(batch: LayerCaches, blank: LayerCaches) -> None:
    """Ends what `pad_rows` began. A part that the step left empty becomes that of `blank`."""
    unbatched = parts(blank)

    def finished(key: PartKey, part: Any) -> Any:
        if is_empty(part):
            return unbatched[key]
        part.finalize()
        return part

    batch[:] = map_parts(batch, finished)


def empty_batch(blank: LayerCaches, rows: int) -> LayerCaches:
    """Batched caches for `rows` new sequences, of the kinds in one new sequence's `blank`."""
    return map_parts(blank, lambda _, p: p.merge([p] * rows) if hasattr(p, "merge") else p)


def _zip_parts(operation: Callable[..., Any], *caches: Sequence[Any]) -> LayerCaches:
    """Calls `operation` with the corresponding parts of each of `caches`, keeping the structure."""

    def apply(*same: Any) -> Any:
        if _is_cache_list(same[0]):
            return type(same[0])(*_zip_parts(operation, *(each.caches for each in same)))
        # A part that no layer here fills has no rows, and some such parts cannot be batched.
        return same[0] if same[0] is None or is_empty(same[0]) else operation(*same)

    return [apply(*same) for same in zip(*caches, strict=True)]


def _is_cache_list(value: Any) -> bool:
    return hasattr(value, "caches")
