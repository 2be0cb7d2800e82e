"""Runs a range of a model's layers by running its whole, unmodified forward.

This is cheap because MLX is lazy. Layers of other stages are hooked to return the value that came
over the wire, and whatever the forward computes from other stages' weights is dropped unevaluated.
Only the head runs the forward to its end. Other stages abandon it after their last layer.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mlx.core as mx
from greenlet import getcurrent, greenlet

from inference.backend.adapters.pool import AdapterPool, is_adapter_input
from inference.backend.base.arrays import Arrays
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.layer_caches import (
    KVCacheProxy,
    LayerCaches,
    PartKey,
    append_blank_tokens,
    holds_keys,
    leaves,
    make_layer_caches,
    shift_token_count,
)
from inference.backend.multimodal.inputs import MultiModalInputBuilder
from inference.backend.split.trace import LayerDependencies

# A tap is a side input that asks for a layer's result. It is empty until that layer has run.
_TAP_PREFIX = "tap:"


def tap_name(layer: int) -> str:
    """The name of the side input that carries a layer's hidden states to a draft head."""
    return f"{_TAP_PREFIX}{layer}"


def kv_tap_name(layer: int) -> str:
    """Likewise for the step's keys and values in that layer: [batch, tokens, heads, 2 * width]."""
    return f"{_TAP_PREFIX}kv:{layer}"


def taps_in(side_inputs: Arrays) -> Arrays:
    return {name: array for name, array in side_inputs.items() if name.startswith(_TAP_PREFIX)}


class PausedForward(greenlet):  # type: ignore[misc]
    """One call of the model on tokens `[batch, tokens]`, paused after this stage's last layer.

    `result` is that layer's result, or the logits if the model is whole. The head resumes the call
    with the last stage's result. Calling the model again instead would repeat the code before the
    first layer, which may change the cache.
    """

    def __init__(
        self,
        model: Any,
        tokens: mx.array,
        cache: LayerCaches,
        received: Any,
        eager: bool,
        side_inputs: Arrays,
        with_adapter: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.taps, self._with_adapter = taps_in(side_inputs), with_adapter
        inputs = {
            n: a for n, a in side_inputs.items() if not (n in self.taps or is_adapter_input(n))
        }
        super().__init__(partial(model, tokens, cache=cache, **inputs))
        self.tokens, self.cache, self.eager = tokens, cache, eager
        self.layer_results: list[Any] = []  # The results of layers that have not been launched yet.
        # Parts whose tokens were counted at the pause, and that resuming counts again.
        self.precounted: list[Any] = []
        self._receive(received)
        with with_adapter():
            self.result = self.switch()  # The logits, if the model is whole.

    def resume(self, received: Any) -> mx.array:
        """Runs the rest of the forward, and returns logits `[batch, tokens, vocabulary]`."""
        self._receive(received)
        self.parent = getcurrent()  # It returns to its parent, and each job is a greenlet.
        with self._with_adapter():
            logits: mx.array = self.switch()
        for part in self.precounted:
            shift_token_count(part, -self.tokens.shape[1])
        return logits

    def launch(self) -> None:
        """Starts evaluating the layers built so far, one after another."""
        for result in self.layer_results:
            mx.async_eval(result)
        self.layer_results.clear()

    def abandon(self) -> None:
        """Ends a call that will not be resumed."""
        self.parent = getcurrent()
        self.throw()  # A paused greenlet is never collected.

    def _receive(self, received: Any) -> None:
        # Skipped layers return `dummy`, since the forward may change a result in place. Only the
        # layer before the range and the model's last layer return `received` itself.
        self.received, self.dummy = received, copy.deepcopy(received)


class LayerRange:
    """Layers [start, stop) of a model. Without `dependencies` the range must be all of them.

    `wrap_caches` is applied to the caches for each forward, to quantize their KV.
    """

    def __init__(
        self,
        model: Any,
        dependencies: LayerDependencies | None,
        start: int,
        stop: int,
        mm_inputs: MultiModalInputBuilder | None = None,
        wrap_caches: Callable[[LayerCaches], LayerCaches] = list,
    ) -> None:
        self.mm_inputs, self._wrap_caches = mm_inputs, wrap_caches
        self.model, self._start, self._stop = model, start, stop
        self._layer_count = len(model.layers)
        self.is_last = stop == self._layer_count
        self.is_head = start == 0
        self.is_whole = self.is_head and self.is_last
        self._dependencies = dependencies
        self.adapters = AdapterPool(
            model, dependencies.weights(start, stop) if dependencies else None
        )
        # By cache index: the index of the cache that the forward is handed in that place.
        self._sources = list(range(len(make_layer_caches(model))))
        self.filled = set(self._sources)  # The cache indices that hold real data on this stage.
        self.storage_offset = 0  # See BlockCopier.storage_offset.
        self._shadows: list[PartKey] = []
        if dependencies and not self.is_whole:
            self._substitute_remote_caches(dependencies)
            for index, layer in enumerate(model.layers):
                intercept(layer, partial(self._call_layer, index))

    def make_layer_caches(self) -> LayerCaches:
        """A new sequence's caches, with None for each that another one substitutes for."""
        return [
            layer_cache if self._sources[index] == index else None
            for index, layer_cache in enumerate(make_layer_caches(self.model))
        ]

    def advance_shadows(self, layer_caches: LayerCaches, rows: int, length: int) -> None:
        """Adds `length` tokens to the shadow caches, which only count tokens."""
        for cache_index, part_index in self._shadows:
            append_blank_tokens(list(leaves(layer_caches[cache_index]))[part_index], rows, length)

    def prepare_taps(self, names: Iterable[str]) -> None:
        """Hooks layers so that a forward can ask for these taps."""
        if not self.is_whole:  # A split model's layers are all intercepted already.
            return
        for index in {int(name.rpartition(":")[2]) for name in names}:
            intercept(self.model.layers[index], partial(_call_and_tap, index))

    def sends(self, path: str) -> bool:
        """Whether a later stage, or the output head, reads this array of the range's result."""
        assert self._dependencies
        if self.is_last:
            return path in self._dependencies.read_by_logits
        return path not in self._dependencies.unused_results[self._stop - 1]

    def run(
        self,
        tokens: mx.array,
        layer_caches: LayerCaches,
        received: Any,
        side_inputs: Arrays,
        *,
        eager: bool,
    ) -> PausedForward:
        """Builds a step's graph on `received`, the previous stage's result (None on the head).

        `eager` starts the device on the first layers before the last are built.
        """
        layer_caches = self._wrap_caches(layer_caches)
        cache = [layer_caches[source] for source in self._sources]
        with_adapter = partial(self.adapters.applied, tuple(side_inputs))
        return PausedForward(self.model, tokens, cache, received, eager, side_inputs, with_adapter)

    def _substitute_remote_caches(self, dependencies: LayerDependencies) -> None:
        """Chooses a substitute for each cache that only other stages fill.

        The forward reads masks and offsets from fixed cache indices, which may be another stage's.
        A local cache of the same kind serves. Failing that, the cache becomes a shadow, which
        stores blanks only to count tokens.
        """
        by_layer = dependencies.cache_indices
        ours = set().union(*by_layer[self._start : self._stop])
        theirs = set().union(*by_layer[: self._start], *by_layer[self._stop :])
        if ours & theirs:
            # Each stage fills only its own layers' share of such a cache, so each stores its own.
            self.storage_offset = len(self._sources) * (
                self._start * self._layer_count + self._stop
            )
        by_kind = {dependencies.cache_kinds[cache_index]: cache_index for cache_index in ours}
        for cache_index in sorted(theirs - ours):
            self.filled.remove(cache_index)
            self._sources[cache_index] = by_kind.setdefault(
                dependencies.cache_kinds[cache_index], cache_index
            )
            if self._sources[cache_index] == cache_index:
                self._shadows += [
                    (cache_index, part) for part in dependencies.counting_parts[cache_index]
                ]

    def _call_layer(self, index: int, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        """The hook on every layer: runs it if it is in the range, and otherwise skips it."""
        forward = getcurrent()
        if index == 0:  # The masks are built by now.
            self.advance_shadows(forward.cache, *forward.tokens.shape)
        if not self._start <= index < self._stop:
            is_read = index in (self._start - 1, self._layer_count - 1)
            return forward.received if is_read else forward.dummy
        result = _call_and_tap(index, layer, *args, **kwargs)
        if index == self._stop - 1:
            self._pause(forward, result)
        else:  # The device works on each layer while the CPU prepares the next.
            forward.layer_results.append(copy.deepcopy(result))
            if forward.eager:
                forward.launch()
        return result

    def _pause(self, forward: PausedForward, result: Any) -> None:
        """Switches from the forward back to its caller, with the range's result.

        Some forwards count a step's tokens after their last layer. Only the head resumes, and later
        steps may come first, so those tokens are counted here.
        """
        assert self._dependencies
        counted_late = (
            list(leaves(forward.cache[cache_index]))[index]
            for cache_index, index in self._dependencies.counted_late
        )
        forward.precounted = list({id(part): part for part in counted_late}.values())
        for part in forward.precounted:
            shift_token_count(part, forward.tokens.shape[1])
        forward.parent.switch(result)


class _TappedCache(KVCacheProxy):
    """Wraps a part for one layer's call, and records the keys and values that it is given."""

    def __init__(self, part: Any, taps: Arrays, name: str) -> None:
        super().__init__(part)
        self._taps, self._name = taps, name

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        self._taps[self._name] = mx.concatenate([keys, values], axis=-1).swapaxes(1, 2)
        return super().update_and_fetch(keys, values)


def _call_and_tap(index: int, layer: Layer, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer, and records whichever of its taps the running forward asks for."""
    taps = getattr(getcurrent(), "taps", None)
    if taps and (name := kv_tap_name(index)) in taps:
        args = tuple(_TappedCache(a, taps, name) if holds_keys(a) else a for a in args)
        kwargs = {k: _TappedCache(a, taps, name) if holds_keys(a) else a for k, a in kwargs.items()}
    result = layer(*args, **kwargs)
    if taps and tap_name(index) in taps:
        taps[tap_name(index)] = copy.copy(next(leaves(result)))
    return result
