"""Finds the place in a model of each of an adapter's updates, and checks that it fits there."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from inference.backend.adapters.formats import (
    MERGE,
    AdapterError,
    AdapterWeights,
    LowRank,
    Replacement,
)
from inference.backend.adapters.layers import (
    LoraEmbedding,
    LoraExperts,
    LoraLinear,
    OutputHead,
    TiedEmbedding,
    dense_shape,
    is_offloaded,
    with_weights,
)
from inference.backend.base.arrays import is_float
from inference.backend.compat.model_conventions import is_expert_stack, is_rescaled_on_load
from inference.backend.compat.vlm import VisionModel

# Each library wraps the same decoder in modules of its own.
_WRAPPERS = re.compile(r"^((whole|model|language_model|transformer|backbone|gpt_neox)\.)*")
_HEAD = "lm_head"
_EMBEDDINGS = ("embed_tokens", "wte", "embeddings")
_LINEAR, _EMBEDDING = (nn.Linear, nn.QuantizedLinear), (nn.Embedding, nn.QuantizedEmbedding)


@dataclass(frozen=True)
class Swap:
    """What stands at `parent[key]` while the adapter is active, in place of `original`."""

    path: str
    parent: Any  # A module, list or dict.
    key: str | int
    original: Any
    adapted: Any
    arrays: list[mx.array]  # The adapter's, which `adapted` holds.
    tensors: list[str]  # Their names in the adapter's file.

    @property
    def base_weights(self) -> list[mx.array]:
        return _arrays_in(self.original)

    @property
    def held(self) -> list[mx.array]:
        """Every array that takes memory only for this swap, such as DoRA's gains."""
        shared = set(map(id, self.base_weights))
        arrays = {id(array): array for array in (*self.arrays, *_arrays_in(self.adapted))}
        return [array for key, array in arrays.items() if key not in shared]


@dataclass
class _ModuleUpdates:
    """All that an adapter does to one module."""

    low_rank: LowRank | None = None
    replacements: dict[str, Replacement] = field(default_factory=dict)  # Its weight or bias.


def bind(model: Any, adapter: AdapterWeights) -> list[Swap]:
    """The swaps that apply `adapter` to `model`. Nothing is evaluated, and `model` is unchanged."""
    if adapter.replacements and not adapter.is_peft:
        paths = _by_short_path(dict(tree_flatten(model.parameters())))
        swaps = [_swap_weight(model, _find(paths, n), r) for n, r in adapter.replacements.items()]
    else:
        swaps = _swap_modules(model, adapter)
    if isinstance(model, VisionModel):
        for swap in swaps:  # Images are encoded, and their prompts embedded, outside the forward.
            if "language_model" not in swap.path or "embed_tokens" in swap.path:
                what = f"{_short(swap.path)} of a vision model, and only its decoder can be adapted"
                raise AdapterError(f"it changes {what}. {MERGE}")
    return swaps


def _swap_modules(model: Any, adapter: AdapterWeights) -> list[Swap]:
    updates = defaultdict[str, _ModuleUpdates](_ModuleUpdates)
    for name, low_rank in adapter.low_rank.items():
        updates[_short(name)].low_rank = low_rank
    for name, replacement in adapter.replacements.items():
        module, _, leaf = name.rpartition(".")
        updates[_short(module)].replacements[leaf] = replacement
    paths, swaps = _by_short_path(path for path, _ in model.named_modules()), []
    if adapter.is_peft:
        if scaled := next((n for n in updates if is_rescaled_on_load(model, n)), None):
            raise AdapterError(f"MLX rescales {scaled} of this base, and PEFT does not. {MERGE}")
        tied = next((name for name in _EMBEDDINGS if name in paths and _HEAD not in paths), None)
        if tied and updates.keys() & {tied, _HEAD}:
            both = (updates.pop(name, _ModuleUpdates()) for name in (tied, _HEAD))
            swaps.append(_swap_tied(model, _find(paths, tied), *both))
    for name, update in updates.items():
        parent, key = _place_of(model, path := _find(paths, name))
        adapted, arrays = _adapt(name, parent[key], update, adapter.is_peft)
        swaps.append(Swap(path, parent, key, parent[key], adapted, arrays, _tensors_of(update)))
    return swaps


def _swap_tied(model: Any, path: str, inputs: _ModuleUpdates, outputs: _ModuleUpdates) -> Swap:
    parent, key = _place_of(model, path)
    embedding, arrays = _adapt(_short(path), parent[key], inputs, True)
    head, more = _adapt(_HEAD, OutputHead(parent[key]), outputs, True)
    tensors = _tensors_of(inputs) + _tensors_of(outputs)
    adapted = TiedEmbedding(embedding, head)
    return Swap(path, parent, key, parent[key], adapted, arrays + more, tensors)


def _swap_weight(model: Any, path: str, replacement: Replacement) -> Swap:
    parent, key = _place_of(model, path)
    array = _like(replacement, parent[key].shape, parent[key])
    return Swap(path, parent, key, parent[key], array, [array], [replacement.tensor])


def _adapt(
    name: str, module: Any, updates: _ModuleUpdates, is_peft: bool
) -> tuple[Any, list[mx.array]]:
    """The module that stands for `module`, and the adapter's arrays in it."""
    is_embedding = type(module) in _EMBEDDING
    is_experts = is_expert_stack(module) or is_offloaded(module)
    is_linear = type(module) in (*_LINEAR, OutputHead)
    if not (is_linear or is_embedding or (is_experts and not updates.replacements)):
        kind = type(module).__name__
        raise AdapterError(f"it changes {name}, and a {kind} cannot be adapted. {MERGE}")
    shape, weights = dense_shape(module), {}
    for leaf, replacement in updates.replacements.items():
        if leaf != "weight" and (leaf != "bias" or leaf not in module):
            raise AdapterError(f"the base has no {name}.{leaf}")
        like = next(filter(is_float, _arrays_in(module)), replacement.array)
        weights[leaf] = _like(replacement, shape if leaf == "weight" else shape[:1], like)
    if weights:
        module = with_weights(module, weights, is_embedding=is_embedding)
    if not (update := updates.low_rank):
        return module, [*weights.values()]
    _check_shapes(name, update, shape[::-1] if is_linear else shape, is_embedding and not is_peft)
    if is_experts:
        module = LoraExperts(module, update)
    elif is_embedding:
        module = LoraEmbedding(module, update, gain_by_token=not is_peft)
    else:
        module = LoraLinear(module, update)
    return module, [*weights.values(), *update.arrays]


def _check_shapes(name: str, update: LowRank, shape: tuple[int, ...], gain_by_input: bool) -> None:
    """`shape` is the base's `[inputs, outputs]`, or `[experts, outputs, inputs]`."""
    rank = update.a.shape[1]
    if len(shape) == 3:
        experts, outputs, inputs = shape
        wanted: list[tuple[int, ...]] = [(experts, rank, inputs), (experts, outputs, rank)]
    else:
        inputs, outputs = shape
        wanted = [(inputs, rank), (rank, outputs)]
        wanted += [(inputs if gain_by_input else outputs,)] * (update.magnitude is not None)
        wanted += [(outputs,)] * (update.bias is not None)
    if (found := [array.shape for array in update.arrays]) != wanted:
        raise AdapterError(
            f"its tensors for {name} have the shapes {_listed(found)}, and the base, with {inputs} "
            f"inputs and {outputs} outputs there, needs {_listed(wanted)}"
        )
    if not all(map(is_float, update.arrays)):
        raise AdapterError(f"its tensors for {name} are not floats")


def _like(replacement: Replacement, shape: tuple[int, ...], weight: mx.array) -> mx.array:
    """The replacement in the dtype of the base's `weight`, if it has `shape`."""
    array = replacement.array
    if array.shape != shape:
        shapes = f"the shape {list(array.shape)}, and the base's has {list(shape)}"
        raise AdapterError(f"its {replacement.tensor} has {shapes}")
    if is_float(array) != is_float(weight):
        raise AdapterError(f"only one of its {replacement.tensor} and the base's is quantized")
    return array.astype(weight.dtype)


def _short(path: str) -> str:
    """`path` without what differs between the libraries, and between transformers' releases."""
    return _WRAPPERS.sub("", path).replace(".block_sparse_moe.", ".mlp.")


def _by_short_path(paths: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for path in paths:
        found[_short(path)].append(path)
    return dict(found)


def _find(paths: dict[str, list[str]], name: str) -> str:
    if len(found := paths.get(_short(name), [])) != 1:
        raise AdapterError(f"the base has {'several of' if found else 'no'} {_short(name)}")
    return found[0]


def _place_of(model: Any, path: str) -> tuple[Any, str | int]:
    """The container of what is at `path`, and its key there."""
    value = model
    for part in path.split("."):
        parent, key = value, int(part) if isinstance(value, list) else part
        value = parent[key]
    return parent, key


def _arrays_in(tree: Any) -> list[mx.array]:
    return [value for value in dict(tree_flatten(tree)).values() if isinstance(value, mx.array)]


def _tensors_of(updates: _ModuleUpdates) -> list[str]:
    replaced = [replacement.tensor for replacement in updates.replacements.values()]
    return [*replaced, *(updates.low_rank.tensors if updates.low_rank else ())]


def _listed(shapes: Iterable[tuple[int, ...]]) -> str:
    return ", ".join(str(list(shape)) for shape in shapes)
