"""The memory that each layer's weights and cache take, found without reading a weight."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from inference.backend.base.arrays import Arrays
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.model_conventions import is_expert_stack, routed_experts
from inference.backend.kv_cache.quantization import (
    dequantizing_size,
    quantized_size,
    with_quantized_kv,
)
from inference.backend.probe.scratch import measure_growth
from inference.backend.split.trace import LayerDependencies
from inference.core.footprint import (
    CACHE_STEP,
    KV_BITS,
    SMALLEST_CHUNK,
    LayerSize,
    ModelProfile,
    SharedWeight,
)
from inference.core.time_sharing import yield_turn

log = logging.getLogger(__name__)

PROBED_TOKENS = 3
PREFILL_ONLY_TOKENS = 32768  # Past these, mlx-vlm stops filling MLA's cache of expanded keys.


class MemoryProfiler:
    """Makes a model's profile, from its cache and its experts' routing after a short prefill."""

    def __init__(self, model: Any) -> None:
        self.layer_caches, self._layer_count = compat.make_layer_caches(model), len(model.layers)
        self._modules: dict[str, Any] = dict(model.named_modules())
        # By the path of an expert stack: the share of its experts that a token uses.
        self._active: dict[str, float] = {}
        for path, module in self._modules.items():
            if is_expert_stack(module):
                intercept(module, partial(self._note_routing, path))
        tokens = mx.zeros((1, PROBED_TOKENS), mx.int32)
        self.vocabulary: int = model(tokens, cache=self.layer_caches).shape[-1]
        self._routed = dict(self._active)  # Later steps overwrite `_active`.
        self.plain = compat.plain_parts(self.layer_caches, PROBED_TOKENS)
        choices = self.plain | _sliding_windows(self.layer_caches), self.plain
        self.quantizable = next(
            (parts for parts in choices if parts and _can_quantize_kv(model, parts)), frozenset()
        )
        self._prefill_only = _prefill_only_parts(model, self.layer_caches)
        # A model's own cache class may compress its tokens or serve several layers.
        has_specific_parts = any(map(compat.is_model_specific, compat.leaves(self.layer_caches)))
        self._growth = (
            measure_growth(model, compat.is_model_specific) if has_specific_parts else None
        )

    @property
    def window(self) -> int:
        """The most tokens that any KV which is not plain holds, or 0 for no limit."""
        others = (p for key, p in compat.parts(self.layer_caches).items() if key not in self.plain)
        windows = [_window_of(part) for part in others if _size_of(part)[0]]
        grows = any(per_token for per_token, _ in self._growth or ()) or self._prefill_only
        return max(windows, default=0) if all(windows) and not grows else 0

    def whole_profile(self, weights: Arrays, why: str) -> ModelProfile:
        """The profile of a model that cannot be split. Its first layer is given all the cache."""
        everything = self._layer_size(
            weights, weights.keys(), range(len(self.layer_caches)), slice(None)
        )
        layers = (
            replace(everything, weights=0, inactive=0),
            *[LayerSize(0)] * (self._layer_count - 1),
        )
        return ModelProfile(
            layers,
            everything.weights,
            cuts=(),
            why_whole=why,
            vocabulary=self.vocabulary,
            head_inactive=everything.inactive,
        )

    def split_profile(self, weights: Arrays, dependencies: LayerDependencies) -> ModelProfile:
        """The profile of a model that can be split. A shared cache counts with its first layer."""
        layers, counted = [], set[int]()
        for index, paths in enumerate(dependencies.layer_weights):
            cache_indices = dependencies.cache_indices[index]
            layers.append(
                self._layer_size(weights, paths, cache_indices - counted, slice(index, index + 1))
            )
            counted |= cache_indices
        # The forward itself may fill the caches that no layer is handed.
        if unowned := set(range(len(self.layer_caches))) - counted:
            layers[0] = self._layer_size(
                weights,
                dependencies.layer_weights[0],
                dependencies.cache_indices[0] | unowned,
                slice(1),
            )
        shared = tuple(
            SharedWeight(
                weights[path].nbytes,
                tuple(i for i, b in enumerate(dependencies.borrowed_weights) if path in b),
            )
            for path in sorted(set().union(*dependencies.borrowed_weights))
        )
        head = sum(weights[path].nbytes for path in dependencies.outside_weights)
        active = self._output_head_bytes(weights, dependencies.outside_weights) or head
        return ModelProfile(
            tuple(layers),
            head,
            dependencies.cuts,
            shared,
            vocabulary=self.vocabulary,
            head_inactive=head - active,
        )

    def _note_routing(self, path: str, experts: Layer, *args: Any, **kwargs: Any) -> Any:
        """The hook on each expert stack: records the share of its experts that a token uses."""
        if (indices := routed_experts(args, kwargs)) is not None:
            count = len(self._modules[path].weight)
            self._active[path] = min(1, indices.size / PROBED_TOKENS / count)
        return experts(*args, **kwargs)

    def _output_head_bytes(self, weights: Arrays, outside_weights: Collection[str]) -> int:
        """The bytes of the output head, taken to be the smallest table with a row for each token.

        A step reads all of that table, whereas it only looks up rows of an embedding.
        """
        tables = Counter[str]()
        for path in outside_weights:
            if weights[path].shape[:1] == (self.vocabulary,) and weights[path].ndim == 2:
                tables[_module_of(path)] += weights[path].nbytes
        return min(tables.values(), default=0)

    def _layer_size(
        self, weights: Arrays, paths: Collection[str], cache_indices: Collection[int], layers: slice
    ) -> LayerSize:
        """The size of the weights at `paths` and of the caches that `layers` fill."""
        parts = {
            key: part
            for key, part in compat.parts(self.layer_caches).items()
            if key[0] in cache_indices
        }
        plain = [part for key, part in parts.items() if key in self.plain]
        unmeasured = [
            p for p in parts.values() if not (self._growth and compat.is_model_specific(p))
        ]
        sliding = list(filter(_window_of, unmeasured))
        prefill_only = sum(size for key, size in self._prefill_only.items() if key in parts)
        sizes = [_size_of(unmeasured), (prefill_only, 0), *(self._growth or [])[layers]]
        rows = [array for part in plain for array in compat.kv_buffers(part)]
        windows = [part for key, part in parts.items() if key in self.quantizable - self.plain]
        window_rows = [array for part in windows for array in compat.kv_buffers(part)]
        kv_formats = KV_BITS if self.quantizable else ()
        unused = (weights[p].nbytes * (1 - self._routed.get(_module_of(p), 1)) for p in paths)
        return LayerSize(
            sum(weights[path].nbytes for path in paths),
            cache_per_token=sum(per_token for per_token, _ in sizes),
            cache_per_sequence=sum(per_sequence for _, per_sequence in sizes),
            plain_per_token=_size_of(plain)[0],
            quantized_per_token=tuple(
                sum(quantized_size(each, k) for each in rows) for k in kv_formats
            ),
            dequantizing_per_token=tuple(
                sum(dequantizing_size(each, k) for each in rows) for k in kv_formats
            ),
            window_per_token=_size_of(sliding)[0] + prefill_only,
            window=max([PREFILL_ONLY_TOKENS if prefill_only else 0, *map(_window_of, sliding)]),
            inactive=int(sum(unused)),
            window_saving_per_token=tuple(
                _size_of(windows)[0] - sum(quantized_size(each, k) for each in window_rows)
                for k in kv_formats
            ),
            window_dequantizing_per_token=tuple(
                sum(dequantizing_size(each, k) for each in window_rows) for k in kv_formats
            ),
        )


def _module_of(path: str) -> str:
    return path.rpartition(".")[0]


def _prefill_only_parts(model: Any, probed: compat.LayerCaches) -> dict[compat.PartKey, int]:
    """The bytes per token of the KV that only long steps fill, such as MLA's expanded keys."""
    parts = compat.parts(probed).items()
    empty = [key for key, part in parts if compat.is_kv_cache(part) and compat.is_empty(part)]
    if not empty:
        return {}
    layer_caches = compat.make_layer_caches(model)
    model(mx.zeros((1, SMALLEST_CHUNK), mx.int32), cache=layer_caches)
    return {key: size for key in empty if (size := _size_of(compat.parts(layer_caches)[key])[0])}


def _window_of(part: Any) -> int:
    """The most tokens that a part holds, or 0 for no limit."""
    # A chunked cache drops old tokens, then allocates ahead again.
    if chunk := compat.attention_chunk(part):
        return chunk + CACHE_STEP
    return compat.sliding_window(part)


def _sliding_windows(layer_caches: compat.LayerCaches) -> frozenset[compat.PartKey]:
    """The keys of the rotating caches that are in use, if they are of the libraries' own class."""
    return frozenset(
        key
        for key, part in compat.parts(layer_caches).items()
        if compat.sliding_window(part)
        and not (compat.is_model_specific(part) or compat.is_empty(part))
    )


def _can_quantize_kv(model: Any, parts: frozenset[compat.PartKey]) -> bool:
    """Whether the model runs with these parts quantized. It cannot if it reads them directly."""
    layer_caches = compat.make_layer_caches(model)
    try:
        for length in (2, 1):
            yield_turn()
            model(
                mx.zeros((1, length), mx.int32),
                cache=with_quantized_kv(layer_caches, parts, KV_BITS[0]),
            )
    except Exception:
        log.debug("The model's KV cannot be quantized", exc_info=True)
        return False
    return True


def _size_of(caches: Any) -> tuple[int, int]:
    """The bytes per token and per sequence of caches or parts that hold one sequence."""
    per_token = per_sequence = 0
    for part in compat.leaves(caches):
        arrays = compat.state_arrays(part)
        size = sum(array.nbytes for array in arrays)
        if size and compat.holds_keys(part):
            per_token += size // arrays[0].shape[-2]
        else:
            per_sequence += size
    return per_token, per_sequence
