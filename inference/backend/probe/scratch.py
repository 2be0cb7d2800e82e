"""Measures a step's scratch (its working buffers) and caches' growth from a model's lazy graphs.

The graphs are built for this device, so attention that MLX fuses here shows no scores, and
attention that expands its cache, as MLA's prefill does, shows the expansion.
"""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from inference.backend.base.arrays import placeholder
from inference.backend.compat.graphs import Graph
from inference.backend.compat.hooks import Layer, intercept, restore
from inference.backend.compat.layer_caches import (
    LayerCaches,
    all_arrays,
    allocated_bytes,
    is_part,
    is_recurrent,
    leaves,
    make_layer_caches,
)
from inference.core.footprint import CACHE_STEP, SMALLEST_CHUNK, Scratch
from inference.core.time_sharing import yield_turn

log = logging.getLogger(__name__)

# The context lengths to measure at. Each fills a cache exactly, so that the step must enlarge it.
CACHED_LENGTHS = (CACHE_STEP, 1024, 4096, 32768 - CACHE_STEP, 131072)
CHUNKS = (SMALLEST_CHUNK, 256, 2048)
LOOPING_CHUNKS = (SMALLEST_CHUNK, 2 * SMALLEST_CHUNK)  # For a forward that loops over its tokens.
# Kernels allocate buffers that no graph shows, mostly to copy activations into another layout.
MARGIN, ACTIVATION_MARGIN = 0.05, 0.35
# A forward that reads its tokens' values computes for real, perhaps on every pair of them, so its
# context is capped.
MAX_CONCRETE_TOKENS = 4096
LAYERS_PER_KIND = 2  # How many layers of one kind are traced. The rest would only repeat them.


def measure_scratch(model: Any, window: int, config: Mapping[str, Any]) -> Scratch:
    """The scratch of the model's steps, by chunk size and context length.

    `window` is the model's sliding window, or 0. This leaves `model` unusable.
    """
    model.update(tree_map(lambda w: placeholder(w.shape, w.dtype), model.parameters()))
    layers = _LayerSkipper(model)
    cached = sorted({*CACHED_LENGTHS, math.ceil(window / CACHE_STEP) * CACHE_STEP} - {0})
    for layers.concrete_tokens, layers.skips in product((False, True), (True, False)):
        lengths = [n for n in cached if n <= MAX_CONCRETE_TOKENS or not layers.concrete_tokens]
        try:
            return _measure_table(model, layers, lengths)
        except Exception:  # Model code can raise anything. The next way of tracing may work.
            log.debug("A step's graph could not be built", exc_info=True)
    return _estimate_from_config(config)  # The forward cannot be traced without real values.


def measure_growth(model: Any, is_wanted: Callable[[Any], bool]) -> list[tuple[int, int]] | None:
    """By layer, the bytes per token and per sequence that it adds to the wanted cache parts.

    None if the forward cannot be traced without real values. No layer of `model` may be intercepted
    already.
    """
    layers = _LayerSkipper(model)
    layers.skips = False
    try:
        for layers.concrete_tokens in (False, True):
            longest = MAX_CONCRETE_TOKENS if layers.concrete_tokens else 2**16
            try:
                return _measure_growth(model, layers, is_wanted, longest)
            except Exception:  # Model code can raise anything. The next way of tracing may work.
                log.debug("A long prompt's graph could not be built", exc_info=True)
        return None
    finally:
        for layer in model.layers:
            restore(layer)


def _measure_growth(
    model: Any, layers: "_LayerSkipper", is_wanted: Callable[[Any], bool], longest: int
) -> list[tuple[int, int]]:
    """Fits a line to each layer's cache bytes at two lengths, up to about `longest`."""
    lengths, added_bytes = (longest // 2 + CACHE_STEP, longest + CACHE_STEP), []

    def build(tracer: mx.array) -> list[list[mx.array]]:
        layers.tracer = tracer
        for length in lengths:
            cache, layers.added_bytes = make_layer_caches(model), Counter()
            layers.watched = list(filter(is_wanted, leaves(cache)))
            layers.fill(cache, length)
            # What the forward itself adds is counted with the first layer.
            layers.added_bytes[0] += _nbytes(layers.watched) - layers.added_bytes.total()
            added_bytes.append([layers.added_bytes[index] for index in range(len(model.layers))])
        return [[tracer + 1]]

    yield_turn()
    Graph(build, mx.array(0))
    slopes = [max(0, b - a) / (lengths[1] - lengths[0]) for a, b in zip(*added_bytes, strict=True)]
    return [
        (math.ceil(slope), max(0, int(size - slope * lengths[0])))
        for slope, size in zip(slopes, added_bytes[0], strict=True)
    ]


def _estimate_from_config(config: Mapping[str, Any]) -> Scratch:
    """A generous estimate, for attention that is not fused and expands its keys and values."""
    text = {**config, **(config.get("text_config") or {})}

    def number(*keys: str) -> int:
        return max((text[key] for key in keys if isinstance(text.get(key), int)), default=0)

    hidden, heads = (
        number("hidden_size", "n_embd", "d_model"),
        number("num_attention_heads", "n_head", "n_heads"),
    )
    widest, expanded = max(number("intermediate_size"), 4 * hidden), 2 * hidden

    def size(chunk: int, cached: int) -> int:
        per_attended = 2 * heads * chunk + expanded * (chunk > 1)
        return mx.float32.size * (6 * widest * chunk + per_attended * (cached + chunk))

    chunks = (1, *CHUNKS)
    return Scratch(
        chunks, CACHED_LENGTHS, tuple(tuple(size(c, n) for n in CACHED_LENGTHS) for c in chunks)
    )


def _measure_table(model: Any, layers: "_LayerSkipper", cached: Sequence[int]) -> Scratch:
    """The scratch for each chunk size at each of the `cached` lengths, with margins."""
    (_, few_ops), (_, more_ops) = _measure_steps(model, layers, CACHE_STEP, LOOPING_CHUNKS)[1:]
    loops_over_tokens = more_ops - few_ops > 3 * SMALLEST_CHUNK
    chunks = LOOPING_CHUNKS if loops_over_tokens else CHUNKS
    columns = [
        [peak for peak, _ in _measure_steps(model, layers, length, chunks)] for length in cached
    ]
    # A long step is followed by shorter ones, which some devices compute less frugally.
    by_chunk = zip(*(accumulate(column, max) for column in columns), strict=True)
    sizes = (
        tuple(
            int((1 + MARGIN) * peak + ACTIVATION_MARGIN * row[0]) for peak in accumulate(row, max)
        )
        for row in by_chunk
    )
    return Scratch((1, *chunks), tuple(cached), tuple(sizes))


def _measure_steps(
    model: Any, layers: "_LayerSkipper", cached: int, chunks: Sequence[int]
) -> list[tuple[int, int]]:
    """The peak bytes and operation count of a decode step, then of a prefill of each chunk."""
    steps: list[tuple[int, range, int]] = []  # Arguments of Graph.peak.

    def build(tracer: mx.array) -> list[list[mx.array]]:
        layers.tracer = tracer
        groups: list[list[mx.array]] = []

        def run(cache: LayerCaches, length: int) -> mx.array:
            logits: mx.array = model(layers.tokens(length), cache=cache)
            return logits

        def add_step(cache: LayerCaches, length: int) -> None:
            given, before = len(groups), [all_arrays(layer_cache) for layer_cache in cache]
            groups.append([copy.copy(array) for arrays in before for array in arrays])
            logits = run(cache, length)
            groups.extend(all_arrays(layer_cache) for layer_cache in cache)
            groups.append([logits] if length == 1 else [])  # A prefill computes no logits.
            steps.append((given, range(given + 1, len(groups)), len(cache)))

        full = make_layer_caches(model)
        layers.fill(full, cached)
        for index, array in enumerate(all_arrays(full)):
            # Drop the graph that made the array. The fillers differ because MLX would merge equal
            # ones.
            if array.ndim > 2:
                array[...] = mx.full(array.shape, index).astype(array.dtype)
        decoding = copy.deepcopy(full)
        run(decoding, 1)  # This step enlarges the cache, so the measured one need not.
        add_step(decoding, 1)
        for chunk in chunks:
            add_step(copy.deepcopy(full), chunk)
        return groups

    yield_turn()
    graph = Graph(build, mx.array(0))
    yield_turn()
    return [
        (graph.peak(given, groups, keeps=keeps), graph.count(given, groups))
        for given, groups, keeps in steps
    ]


class _LayerSkipper:
    """Hooks a model's layers, and keeps its graphs small by skipping those that repeat others."""

    def __init__(self, model: Any) -> None:
        self.skips = True  # Whether layers that repeat earlier ones are skipped.
        self.concrete_tokens = False  # Whether the forward may read its tokens' values.
        # The traced input. It is added to the hidden states, so that reading their values raises
        # rather than computes.
        self.tracer = mx.array(0)
        self.watched: list[Any] = []  # The cache parts whose growth is measured.
        self.added_bytes = Counter[int]()  # By layer: the bytes that it has added to `watched`.
        self._skips_recurrent = False
        self._results: dict[int, Any] = {}  # Each layer's latest result.
        self._kinds: dict[int, str] = {}
        self._model, self._layer_count = model, len(model.layers)
        for index, layer in enumerate(model.layers):
            shapes = [weight.shape for weight in leaves(layer.parameters())]
            intercept(layer, partial(self._call, index, repr(shapes)))

    def tokens(self, length: int) -> mx.array:
        """Token ids `[1, length]` for a traced step."""
        return mx.broadcast_to(mx.array(0) if self.concrete_tokens else self.tracer, (1, length))

    def fill(self, cache: LayerCaches, length: int) -> None:
        """Brings empty caches to `length` tokens. Recurrent layers see only the last two.

        The other tokens come in one step, since some models loop over the tokens of any step but
        their first.
        """
        # A short step first gives every layer a result for `_pass_through` to imitate.
        self._model(self.tokens(2), cache=make_layer_caches(self._model))
        self._skips_recurrent = True
        try:
            self._model(self.tokens(length - 2), cache=cache)
        finally:
            self._skips_recurrent = False
        self._model(self.tokens(2), cache=cache)

    def _call(self, index: int, shapes: str, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        if index == 0 and args and isinstance(args[0], mx.array):
            args = (args[0] + self.tracer.astype(args[0].dtype), *args[1:])
        parts = [each for each in leaves((args, kwargs)) if is_part(each)]
        self._kinds.setdefault(index, shapes + repr([type(part) for part in parts]))
        alike = Counter(self._kinds[i] for i in range(index) if i in self._kinds)
        repeats = alike[self._kinds[index]] >= LAYERS_PER_KIND and index < self._layer_count - 1
        if self.skips and repeats and index - 1 in self._results:
            self._results[index] = self._results[index - 1]
        elif self._skips_recurrent and parts and all(map(is_recurrent, parts)):
            self._results[index] = _pass_through(self._results[index], [*args, *kwargs.values()])
        else:
            before = _nbytes(self.watched)
            self._results[index] = layer(*args, **kwargs)
            self.added_bytes[index] += _nbytes(self.watched) - before
        return self._results[index]


def _pass_through(result: Any, arguments: list[Any]) -> Any:
    """What a skipped layer returns: its own arguments, in the form of its earlier `result`."""
    if isinstance(result, tuple):
        return tuple(_pass_through(each, arguments) for each in result)
    return next((each for each in arguments if type(each) is type(result)), result)


def _nbytes(parts: list[Any]) -> int:
    return sum(map(allocated_bytes, parts))
