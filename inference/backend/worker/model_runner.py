"""Runs steps through this stage's layers, and prebuilds decode steps' graphs before they arrive.

Building a graph takes about as long as running it, and a stage has time for that while the others
work. It assumes that the same rows come back one position on, and builds on a copy of their caches,
so a graph that is not used costs nothing else. Copying an MLX array copies no data.
"""

import copy
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from inference.backend.base.arrays import Arrays
from inference.backend.compat.layer_caches import (
    LayerCaches,
    compact_recurrent_states,
    key_capacity,
    states,
)
from inference.backend.kv_cache.block_pool import BlockPool
from inference.backend.kv_cache.sequence_caches import SequenceCaches
from inference.backend.split.forward import LayerRange, PausedForward
from inference.backend.split.intermediates import (
    InputPlaceholders,
    IntermediateTensors,
    LazyOutputs,
)
from inference.core.footprint import SMALLEST_CHUNK, Footprint
from inference.core.request import EngineRequest
from inference.core.step import (
    CacheOp,
    EvictBlocks,
    LoadBlocks,
    Rewind,
    Row,
    SaveBlocks,
    Step,
    StepKind,
    width_of,
)
from inference.core.time_sharing import is_shared, yield_turn
from inference.spec_decode.proposers import HEAD_CONTEXT, MAX_DRAFTED_ROWS

log = logging.getLogger(__name__)

_Sequences = tuple[int, ...]

# This side input is too large to send with every step. It comes with a sequence's first step, and
# each stage keeps it.
_CROSS_ATTENTION = "cross_attention_states"


@dataclass(frozen=True)
class _StepGraph:
    """One step's lazy graph on this stage."""

    layer_caches: LayerCaches
    forward: PausedForward
    outputs: LazyOutputs | None  # None if there is nothing to send.
    placeholders: InputPlaceholders | None = None  # The inputs of a graph built before they came.


@dataclass
class _PrebuiltGraph:
    """The expected next decode step of a batch, and its graph once that is built."""

    layer_caches: LayerCaches
    layout: bytes  # The layout of the intermediate tensors expected. It is empty on the head.
    graph: _StepGraph | None = None


class ModelRunner:
    """Owns a stage's running caches, and builds and evaluates each step's forward pass.

    Token arrays are `[batch, tokens]`. `can_prebuild` turns false for good if the model is found to
    evaluate while its graph is built.
    """

    def __init__(
        self,
        layer_range: LayerRange,
        block_pool: BlockPool,
        footprint: Footprint | None,
        *,
        can_prebuild: bool,
    ) -> None:
        self._throttle = LayerThrottle(footprint, sorted(layer_range.filled))
        self.caches = SequenceCaches(layer_range.make_layer_caches)
        self.can_prebuild = can_prebuild
        self.taps: tuple[str, ...] = ()  # On the head: the names of those that a drafter reads.
        self._layer_range, self._block_pool = layer_range, block_pool
        self._prebuilt: dict[_Sequences, _PrebuiltGraph] = {}
        # The input layout of the last decode step, by batch size.
        self._last_layouts: dict[int, bytes] = {}
        self._cross_attention: dict[int, Arrays] = {}

    def admit(self, sequence: int, request: EngineRequest) -> None:
        """On the head: registers a request's media and adapter before its first step."""
        self._layer_range.adapters.admit(sequence, request)
        if self._layer_range.mm_inputs:
            self._layer_range.mm_inputs.admit(sequence, request)

    def apply(self, operation: CacheOp) -> None:
        """Carries out one of the cache operations that come before a step's rows."""
        match operation:
            case SaveBlocks(sequence, blocks) if self.caches.length(sequence) >= blocks[-1].stop:
                self._block_pool.save(operation, self.caches.extract(sequence))
            case LoadBlocks(sequence, _, length):
                layer_caches = self._layer_range.make_layer_caches()
                self._block_pool.load(operation, layer_caches)
                self._layer_range.advance_shadows(layer_caches, 1, length)
                self.caches.begin(sequence, layer_caches, length)
            case EvictBlocks():
                self._block_pool.evict(operation)
            case Rewind(sequence, length):
                self.caches.rewind(sequence, length)

    def free(self, sequences: Iterable[int]) -> None:
        self.caches.free(sequences)
        self._throttle.free(sequences)
        self._discard_prebuilt(sequences)
        for sequence in sequences:
            self._cross_attention.pop(sequence, None)
            self._block_pool.free(sequence)
            self._layer_range.adapters.free(sequence)
        if self._layer_range.mm_inputs:
            self._layer_range.mm_inputs.free(sequences)

    def close(self) -> None:
        self._discard_prebuilt([sequence for sequences in self._prebuilt for sequence in sequences])

    def run_whole(self, step: Step, tokens: mx.array) -> tuple[mx.array | None, Arrays]:
        """Runs a step of a model that is not split, and returns its logits and taps.

        The logits, `[batch, tokens, vocabulary]`, are still being computed. A prefill has none.
        """
        layer_caches = self._advance(step)
        side_inputs = self._with_cross_attention(
            _sequences(step), self._side_inputs(step.rows, tokens)
        )
        forward = self._layer_range.run(tokens, layer_caches, None, side_inputs, eager=False)
        self._settle(step, layer_caches)
        _evaluate_in_turn(self._throttle.rounds(step, layer_caches))
        if step.kind is StepKind.PREFILL:
            mx.eval(states(layer_caches), forward.taps)
            return None, forward.taps
        mx.async_eval(forward.result, states(layer_caches), forward.taps)
        return forward.result, forward.taps

    def run_on_tokens(self, step: Step, tokens: mx.array) -> tuple[PausedForward, bytes]:
        """On the head: runs the first layers. Returns the paused forward and the bytes to send."""
        graph = self._take_prebuilt(step, b"") or self._build(
            step, tokens, self._side_inputs(step.rows, tokens)
        )
        return graph.forward, self._evaluate(step, graph, b"")

    def run_on_intermediates(self, step: Step, intermediates: IntermediateTensors) -> bytes:
        """On a later stage: runs its layers, and returns the bytes to send on."""
        if (graph := self._take_prebuilt(step, intermediates.layout)) and graph.placeholders:
            graph.placeholders.fill(intermediates)
        else:
            placeholders = InputPlaceholders(intermediates.layout).fill(intermediates)
            graph = self._build(
                step, placeholders.tokens, placeholders.side_inputs, placeholders.result
            )
            graph.forward.abandon()
        return self._evaluate(step, graph, intermediates.layout)

    def prebuild_on_tokens(self, step: Step, tokens: mx.array) -> None:
        """On the head: builds the step after `step`, on the lazy tokens that `step` will sample."""
        if prebuilt := self._prebuilt.get(_sequences(step)):
            side_inputs = self._side_inputs(
                [replace(row, start=row.start + 1) for row in step.rows], tokens
            )
            prebuilt.graph = self._prebuild(_sequences(step), tokens, side_inputs)

    def prebuild_on_placeholders(self) -> None:
        """On a later stage: builds each expected decode step, on inputs to be filled in later."""
        for sequences, prebuilt in self._prebuilt.items():
            if prebuilt.layout and not prebuilt.graph and self.can_prebuild:
                try:
                    placeholders = InputPlaceholders(prebuilt.layout)
                    graph = self._prebuild(
                        sequences, placeholders.tokens, placeholders.side_inputs, placeholders
                    )
                except Exception:  # The step itself will fail in the same way, and be reported.
                    log.debug("Prebuilding a decode step's graph failed", exc_info=True)
                    continue
                graph.forward.abandon()
                # A graph that read its placeholders has computed on zeros.
                self.can_prebuild = not placeholders.was_read()
                prebuilt.graph = graph if self.can_prebuild else None

    def _take_prebuilt(self, step: Step, layout: bytes) -> _StepGraph | None:
        """The graph prebuilt for `step`, whose caches become the real ones, or None."""
        prebuilt = self._prebuilt.get(_sequences(step))
        if not (
            prebuilt
            and prebuilt.graph
            and prebuilt.layout == layout
            and step.kind is StepKind.DECODE
        ):
            self._discard_prebuilt(_sequences(step))
            return None
        layer_caches = self._advance(step)
        del self._prebuilt[_sequences(step)]
        layer_caches[:] = (
            prebuilt.graph.layer_caches
        )  # With the old arrays gone, the cache is updated in place.
        return _StepGraph(
            layer_caches,
            prebuilt.graph.forward,
            prebuilt.graph.outputs,
            prebuilt.graph.placeholders,
        )

    def _build(
        self, step: Step, tokens: mx.array, side_inputs: Arrays, received: object = None
    ) -> _StepGraph:
        layer_range, layer_caches = self._layer_range, self._advance(step)
        inputs = self._with_cross_attention(_sequences(step), side_inputs)
        forward = layer_range.run(
            tokens, layer_caches, received, inputs, eager=not self._throttle.may_apply(step)
        )
        self._settle(step, layer_caches)
        if step.kind is StepKind.PREFILL and layer_range.is_last:
            taps = forward.taps
            return _StepGraph(
                layer_caches, forward, LazyOutputs(tokens, None, bool, taps) if taps else None
            )
        return _StepGraph(layer_caches, forward, self._outputs(forward, side_inputs))

    def _advance(self, step: Step) -> LayerCaches:
        return self.caches.advance(step.rows, verifies=step.kind is StepKind.VERIFY)

    def _settle(self, step: Step, layer_caches: LayerCaches) -> None:
        """Drops a prefill's padding, and stops recurrent states from keeping its activations."""
        if step.kind in (StepKind.PREFILL, StepKind.SCORE):
            self.caches.drop_padding(step.rows)
            compact_recurrent_states(layer_caches)

    def _prebuild(
        self,
        sequences: _Sequences,
        tokens: mx.array,
        side_inputs: Arrays,
        placeholders: InputPlaceholders | None = None,
    ) -> _StepGraph:
        layer_caches = copy.deepcopy(self._prebuilt[sequences].layer_caches)
        inputs = self._with_cross_attention(sequences, side_inputs)
        forward = self._layer_range.run(
            tokens, layer_caches, placeholders and placeholders.result, inputs, eager=False
        )
        return _StepGraph(layer_caches, forward, self._outputs(forward, side_inputs), placeholders)

    def _side_inputs(self, rows: Sequence[Row], tokens: mx.array) -> Arrays:
        """The forward's multimodal inputs, and the draft head's taps near the end of a prompt."""
        side_inputs = (
            self._layer_range.mm_inputs.side_inputs(rows, tokens)
            if self._layer_range.mm_inputs
            else {}
        )
        remaining = rows[0].num_committed - rows[0].start - tokens.shape[1]
        if self.taps and len(rows) <= MAX_DRAFTED_ROWS and remaining < HEAD_CONTEXT // 2:
            side_inputs |= dict.fromkeys(self.taps, mx.zeros(0))
        return side_inputs | self._layer_range.adapters.side_inputs(rows)

    def _with_cross_attention(self, sequences: _Sequences, side_inputs: Arrays) -> Arrays:
        """Adds the cross-attention states that came with the sequence's first step."""
        if _CROSS_ATTENTION in side_inputs:
            self._cross_attention[sequences[0]] = {_CROSS_ATTENTION: side_inputs[_CROSS_ATTENTION]}
        return self._cross_attention.get(sequences[0], {}) | side_inputs

    def _outputs(self, forward: PausedForward, side_inputs: Arrays) -> LazyOutputs:
        onward = forward.taps if self._layer_range.is_last else side_inputs | forward.taps
        return LazyOutputs(forward.tokens, forward.result, self._layer_range.sends, onward)

    def _evaluate(self, step: Step, graph: _StepGraph, layout: bytes) -> bytes:
        """Evaluates a step's graph, notes the step expected next, and returns the bytes to send."""
        try:
            if rounds := self._throttle.rounds(step, graph.layer_caches):
                graph.forward.layer_results.clear()  # These would keep every layer's result alive.
                _evaluate_in_turn(rounds)
            graph.forward.launch()
            # Cache state that no result depends on would otherwise pile up as a lazy graph.
            mx.eval(graph.outputs and graph.outputs.buffer, states(graph.layer_caches))
        except Exception:
            graph.forward.abandon()
            raise
        if step.kind is StepKind.DECODE:
            if self._last_layouts.get(len(step.rows), layout) == layout:
                self._prebuilt[_sequences(step)] = _PrebuiltGraph(graph.layer_caches, layout)
            self._last_layouts[len(step.rows)] = layout
        return graph.outputs.to_bytes() if graph.outputs else b""

    def _discard_prebuilt(self, sequences: Iterable[int]) -> None:
        discarded = set(sequences)
        for key in [key for key in self._prebuilt if discarded.intersection(key)]:
            if graph := self._prebuilt.pop(key).graph:
                graph.forward.abandon()


def _evaluate_in_turn(rounds: list[LayerCaches]) -> None:
    for layer_caches in rounds:
        mx.eval(states(layer_caches))
        if mx.default_device() == mx.gpu:
            mx.synchronize()  # It frees the round's scratch only some time after its results.
        yield_turn()


def _sequences(step: Step) -> _Sequences:
    return tuple(row.sequence for row in step.rows)


class LayerThrottle:
    """Keeps a step's scratch within the stage's lease, by limiting the layers queued at once.

    MLX queues many layers ahead of the device, and each holds its scratch until it has run. A step
    whose scratch is large therefore runs a few layers at a time, by waiting for their caches.

    Beside another model, a prompt runs one layer at a time, so that the other has turns between.
    """

    def __init__(self, footprint: Footprint | None, filled: Sequence[int]) -> None:
        """`filled` is the cache indices that the stage's layers fill, in order."""
        self._footprint, self._filled = footprint, filled
        self._capacities: dict[int, int] = {}  # Each batch's key capacity, by its first sequence.

    def may_apply(self, step: Step) -> bool:
        """Whether the step may be throttled. Unlike `rounds`, this needs no graph."""
        if self._footprint and self._footprint.experts:  # It waits at each layer's router anyway.
            return False
        return self._layers_at_once(step, min_chunk=SMALLEST_CHUNK) is not None

    def rounds(self, step: Step, layer_caches: LayerCaches) -> list[LayerCaches]:
        """The groups of caches to evaluate in turn, once the step's graph is built.

        The list is empty if the step needs no throttling, as most decode steps do not.
        """
        count = self._layers_at_once(step, min_chunk=SMALLEST_CHUNK)
        if count and not self._is_resized(step, layer_caches) and step.kind is StepKind.DECODE:
            count = self._layers_at_once(step, min_chunk=1)
        if not count:
            return []
        ours = [layer_caches[index] for index in self._filled]
        return [ours[first : first + count] for first in range(0, len(ours), count)]

    def free(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._capacities.pop(sequence, None)

    def _layers_at_once(self, step: Step, min_chunk: int) -> int | None:
        if step.kind in (StepKind.PREFILL, StepKind.SCORE) and is_shared():
            return 1
        if not self._footprint:
            return None
        chunk, cached = width_of(step.rows), max(row.start for row in step.rows)
        return self._footprint.layers_at_once(len(step.rows), max(chunk, min_chunk), cached)

    def _is_resized(self, step: Step, layer_caches: LayerCaches) -> bool:
        """Whether the step copies its cache into a larger one. Call it once for each step."""
        capacity = key_capacity(layer_caches)
        before = self._capacities.get(step.rows[0].sequence)
        self._capacities[step.rows[0].sequence] = capacity
        return capacity != before
