"""Finds where a model can be cut into stages, by watching its own forward build a lazy graph.

A mark is an array whose uses are looked for in that graph. Each layer's result is swapped for fresh
marks, which severs the graph there. If a result still depends on the mark of any layer but the one
before, a value has bypassed the layers between, and no cut may separate the two. Code that only
runs for a context longer than TRACED_TOKENS is not seen.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_map

from inference.backend.base.arrays import Arrays, flatten_value, is_float, unflatten_value
from inference.backend.compat.graph_edges import used_sources
from inference.backend.compat.hooks import Layer, intercept, on_access
from inference.backend.compat.layer_caches import (
    PartKey,
    advanced_counters,
    counters,
    holds_keys,
    leaves,
    make_layer_caches,
    parts,
    states,
    token_count,
)
from inference.core.time_sharing import yield_turn

TRACED_STEPS = (16, 1)  # The tokens of a prefill, then of a decode step.
TRACED_TOKENS = sum(TRACED_STEPS)


class Unsplittable(Exception):
    """The model must run whole. The message says why."""


class _ResultArray(NamedTuple):
    """Names one array in a layer's result, by its path from `flatten_value`."""

    layer: int
    path: str


_Label = str | _ResultArray  # A weight's path, or an array in a layer's result.


@dataclass(frozen=True)
class LayerDependencies:
    """How a model's layers depend on its weights, its cache and each other."""

    cuts: tuple[int, ...]  # The layers, other than 0, at which a stage may start.
    layer_weights: list[set[str]]  # By layer: the paths of its weights.
    outside_weights: set[str]  # Weights in no layer. The head has them all.
    borrowed_weights: list[set[str]]  # By layer: the outside weights that it uses.
    unused_results: list[set[str]]  # By layer: the arrays in its result that nothing reads.
    read_by_logits: set[str]  # The arrays in the last layer's result that the logits come from.
    cache_indices: list[set[int]]  # By layer: the caches that it is handed.
    cache_kinds: list[str]  # By cache index. Caches of one kind give the same masks and offsets.
    counting_parts: list[list[int]]  # By cache index: parts whose token count the forward reads.
    counted_late: frozenset[PartKey]  # Parts whose tokens the forward counts after its last layer.

    def weights(self, start: int, stop: int) -> set[str]:
        """The paths of the weights that a stage of layers [start, stop) needs."""
        outside_weights = (
            [self.outside_weights] if start == 0 else self.borrowed_weights[start:stop]
        )
        return set().union(*self.layer_weights[start:stop], *outside_weights)


def trace(model: Any, weights: Arrays) -> LayerDependencies:
    """Traces `model`, whose `weights` should be placeholders, and leaves it unusable.

    Raises Unsplittable if there is no cut.
    """
    tracer = _Tracer(model, weights)
    for length in TRACED_STEPS:
        tracer.run(length)
    return tracer.dependencies()


class _Tracer:
    """Hooks a model's layers and caches, and records what each layer uses as steps run."""

    def __init__(self, model: Any, weights: Arrays) -> None:
        self._model, self._layer_caches = model, make_layer_caches(model)
        layers = list(model.layers)
        self._layer_count = len(layers)
        paths = {id(weight): path for path, weight in weights.items()}
        self._layer_weights = [
            {paths[id(w)] for w in leaves(layer.parameters())} for layer in layers
        ]
        self._outside_weights = set(paths.values()).difference(*self._layer_weights)
        self._marks: list[tuple[_Label, mx.array]] = [
            (p, weights[p]) for p in self._outside_weights
        ]
        self._mark_layers_weights(paths)
        # The marks that each layer uses, and lastly those that the logits use.
        self._uses: list[set[_Label]] = [set() for _ in range(self._layer_count + 1)]
        self._cache_indices: list[set[int]] = [set() for _ in layers]
        self._cache_index_of = {id(part): key[0] for key, part in parts(self._layer_caches).items()}
        self._called: list[int] = []
        self._in_forward = False  # Whether the forward is running, outside any layer.
        self._read_by_forward: set[PartKey] = set()  # Parts read outside any layer.
        self._counted_late: set[PartKey] = set()
        # Each part's counters just after the last layer.
        self._after_layers: dict[PartKey, dict[str, int]] = {}
        self._indivisible: set[int] = set()  # Caches whose layers must all run on one stage.
        for key, part in parts(self._layer_caches).items():
            on_access(part, partial(self._note_read, key))
        for index, layer in enumerate(layers):
            intercept(layer, partial(self._trace_layer, index))

    def _mark_layers_weights(self, paths: dict[int, str]) -> None:
        """Derives each layer's weights from one mark, since each mark slows every search."""
        owners = defaultdict[str, list[int]](list)
        for index, layer_weights in enumerate(self._layer_weights):
            for path in layer_weights:
                owners[path].append(index)
        roots: dict[tuple[object, ...], mx.array] = {}

        def rooted(weight: mx.array) -> mx.array:
            if (path := paths[id(weight)]) in self._outside_weights:
                return weight
            if (key := (weight.dtype, *owners[path])) not in roots:
                roots[key] = mx.array(0, weight.dtype)
                self._marks.append((path, roots[key]))
            return mx.broadcast_to(roots[key], weight.shape)

        self._model.update(tree_map(rooted, self._model.parameters()))

    def run(self, length: int) -> None:
        """Traces one step of `length` tokens."""
        self._called.clear()
        self._in_forward = True
        logits = self._model(mx.zeros((1, length), mx.int32), cache=self._layer_caches)
        self._in_forward = False
        if self._called != list(range(self._layer_count)):
            raise Unsplittable("its forward does not call each layer once, in order")
        for key, part in parts(self._layer_caches).items():
            before, after = self._after_layers[key], counters(part)
            if after == advanced_counters(before, length):
                self._counted_late.add(key)
            elif after != before:
                raise Unsplittable("its forward changes the cache after its last layer")
        used = self._reached(logits)
        last = {label for label, _ in self._marks if _is_from(label, self._layer_count - 1)}
        # If evaluation erased the graph, assume that all of the last layer's result was used.
        self._uses[-1] |= used if used & last else used | last

    def _note_read(self, key: PartKey) -> None:
        if self._in_forward:
            self._read_by_forward.add(key)

    def _trace_layer(self, index: int, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        """The hook on every layer: records the marks that it uses, and returns fresh ones."""
        yield_turn()
        self._called.append(index)
        self._in_forward = False
        cache_indices = self._cache_indices[index]
        cache_indices |= {
            self._cache_index_of[id(a)]
            for a in leaves((args, kwargs))
            if id(a) in self._cache_index_of
        }
        offered = self._reached((args, kwargs))
        arrays: Arrays = {}
        cache = {cache_index: self._layer_caches[cache_index] for cache_index in cache_indices}
        kinds_before = {
            cache_index: _cache_kind(cache[cache_index]) for cache_index in cache_indices
        }
        # A cache that is shared with earlier layers already depends on their marks.
        shares = any(
            cache_indices & other for other in self._cache_indices if other is not cache_indices
        )
        inherited = self._reached(states(cache)) if shares else set()
        containers = [
            (a, copy.copy(a)) for a in (*args, *kwargs.values()) if type(a) in (list, dict)
        ]
        data = flatten_value(layer(*args, **kwargs), arrays)
        for changed, before in containers:
            self._mark_additions(index, changed, before)
        used = self._reached((arrays, states(cache)))
        if shares:
            used = used - inherited | self._reached(arrays)
        # Evaluating mid-forward erases the graph; then assume that every argument was used.
        intact = any(_is_from(label, index - 1) for label in used)
        self._uses[index] |= used if intact else used | offered
        # Layers on different stages may each fill a share of one cache, but only if the graph shows
        # what each does, and the forward, not the layer, counts the cache's tokens.
        seen = intact or (index == 0 and not used.isdisjoint(self._outside_weights))
        self._indivisible |= {
            s for s in cache_indices if not seen or _cache_kind(cache[s]) != kinds_before[s]
        }
        fresh = {path: mx.zeros(array.shape, array.dtype) for path, array in arrays.items()}
        # Copies, because `x += y` rebinds the original.
        self._marks += [(_ResultArray(index, path), copy.copy(a)) for path, a in fresh.items()]
        if index == self._layer_count - 1:
            self._after_layers = {
                key: counters(part) for key, part in parts(self._layer_caches).items()
            }
        self._in_forward = True
        return unflatten_value(data, fresh)

    def _mark_additions(self, index: int, changed: Any, before: Any) -> None:
        """Marks the arrays that a layer added to a list or dict among its arguments.

        They exist only on that layer's stage, so they are labelled as one of its weights.
        """
        known = set(map(id, leaves(before)))
        items = changed.items() if isinstance(changed, dict) else enumerate(changed)
        for key, value in list(items):
            if isinstance(value, mx.array) and id(value) not in known:
                changed[key] = mx.zeros(value.shape, value.dtype)
                self._marks.append((min(self._layer_weights[index]), copy.copy(changed[key])))

    def _reached(self, tree: Any) -> set[_Label]:
        """The labels of the marks that the lazy arrays in `tree` depend on."""
        outputs = [each for each in leaves(tree) if isinstance(each, mx.array)]
        used = used_sources(outputs, [array for _, array in self._marks])
        return {self._marks[index][0] for index in used}

    def dependencies(self) -> LayerDependencies:
        # A cache that no layer is handed is updated by the forward itself, so on every stage.
        owned = set().union(*self._cache_indices)
        unowned = [each for index, each in enumerate(self._layer_caches) if index not in owned]
        everywhere = self._reached(states(unowned))
        uses = [used | everywhere for used in self._uses]
        read = set().union(*uses)
        unused_results: list[set[str]] = [set() for _ in self._layer_weights]
        for label, array in self._marks:
            # Floats only: were one read after all, its placeholder's NaN would show.
            if isinstance(label, _ResultArray) and label not in read and is_float(array):
                unused_results[label.layer].add(label.path)
        # The forward reads these parts' token counts, so each stage needs a shadow of each, or a
        # cache of its own of the same kind.
        counting_parts = {
            key: p
            for key, p in parts(self._layer_caches).items()
            if key in self._read_by_forward and token_count(p) > 0
        }
        shadowed = {key for key, part in counting_parts.items() if _can_be_shadowed(part)}
        needed = {
            _cache_kind(self._layer_caches[cache_index])
            for cache_index, _ in counting_parts.keys() - shadowed
            if cache_index in owned
        }
        return LayerDependencies(
            cuts=self._drop_narrow_stages(self._cuts(uses), needed),
            layer_weights=self._layer_weights,
            outside_weights=self._outside_weights,
            borrowed_weights=[self._outside_weights.intersection(used) for used in uses[:-1]],
            unused_results=unused_results,
            read_by_logits={label.path for label in uses[-1] if isinstance(label, _ResultArray)},
            cache_indices=self._cache_indices,
            cache_kinds=[_cache_kind(layer_cache) for layer_cache in self._layer_caches],
            counting_parts=[
                [i for s, i in sorted(shadowed) if s == cache_index]
                for cache_index in range(len(self._layer_caches))
            ],
            counted_late=frozenset(self._counted_late),
        )

    def _cuts(self, uses: list[set[_Label]]) -> tuple[int, ...]:
        """The layers at which a stage may start, given the marks that each layer uses."""
        layer_of = {
            path: index for index, paths in enumerate(self._layer_weights) for path in paths
        }
        illegal: set[int] = set()
        for index, (used, layer_weights) in enumerate(
            zip(uses, [*self._layer_weights, set()], strict=True)
        ):
            tied = [index]  # Layers that must run on one stage. The last index is the logits.
            for label in used - layer_weights - self._outside_weights:
                tied.append(label.layer + 1 if isinstance(label, _ResultArray) else layer_of[label])
            if index < self._layer_count:
                tied += [
                    i
                    for i in range(index)
                    if self._cache_indices[i] & self._cache_indices[index] & self._indivisible
                ]
            illegal.update(range(min(tied) + 1, max(tied) + 1))
        cuts = tuple(index for index in range(1, self._layer_count) if index not in illegal)
        if self._layer_count in illegal or not cuts:
            raise Unsplittable("more than one layer's result would have to cross any cut")
        return cuts

    def _drop_narrow_stages(self, cuts: tuple[int, ...], needed: set[str]) -> tuple[int, ...]:
        """Drops cuts until every possible stage has its own cache of each `needed` kind."""

        def has_all(start: int, stop: int) -> bool:
            held = set().union(*self._cache_indices[start:stop])
            return needed <= {_cache_kind(self._layer_caches[cache_index]) for cache_index in held}

        kept = [0]
        for cut in cuts:
            if has_all(kept[-1], cut) and has_all(cut, self._layer_count):
                kept.append(cut)
        if not kept[1:]:
            raise Unsplittable("a stage could not keep the others' caches in step")
        return tuple(kept[1:])


def _is_from(label: _Label, layer: int) -> bool:
    return isinstance(label, _ResultArray) and label.layer == layer


def _cache_kind(layer_cache: Any) -> str:
    """A description that is equal for layer caches that give the same masks and offsets."""
    return repr([(type(part).__name__, counters(part)) for part in leaves(layer_cache)])


def _can_be_shadowed(part: Any) -> bool:
    """Whether giving the part blank keys and values keeps its count of tokens right."""
    return token_count(part) == TRACED_TOKENS and holds_keys(part)
