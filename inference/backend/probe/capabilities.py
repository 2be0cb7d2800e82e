"""Probes what a model can do, by running its unmodified code on blank weights."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from inference.backend.base.arrays import Arrays, Unsendable
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.graph_edges import is_lazy
from inference.backend.compat.patches import suppress_async_eval
from inference.backend.probe.memory import MemoryProfiler
from inference.backend.probe.miniature import MiniatureSpec
from inference.backend.probe.trials import trial_results
from inference.backend.split.trace import LayerDependencies, Unsplittable, trace
from inference.core.footprint import KvBits, ModelProfile, PrefixCosts
from inference.core.time_sharing import yield_turn

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelCapabilities:
    """What `probe` found out about a model."""

    profile: ModelProfile
    dependencies: LayerDependencies | None  # None for a model that must run whole.
    vocabulary: int  # The width of the logits.
    runs_batched: bool  # Whether a batch runs without an error, at the model's real sizes.
    miniature_spec: MiniatureSpec
    decodes_lazily: bool  # Whether a decode step evaluates nothing, and so can be prebuilt.
    plain: frozenset[compat.PartKey]  # The cache parts that can be cut at any position.
    quantizable: frozenset[compat.PartKey]  # The cache parts that `kv_bits` applies to.
    window: int  # The most tokens that any KV which is not plain holds, or 0 for no limit.
    has_cross_attention: bool  # Whether its text attends to images through cross-attention.

    @property
    def supports_batching(self) -> bool:
        """Whether several sequences may decode in one step. The first call may take seconds."""
        # Cross-attention states and late token counts are handled for one sequence at a time.
        is_single_only = self.has_cross_attention or (
            self.dependencies and self.dependencies.counted_late
        )
        return (
            self.runs_batched
            and not is_single_only
            and trial_results(self.miniature_spec).supports_batching
        )

    @property
    def supports_batched_prefill(self) -> bool:
        """Whether prompts that are padded into one step fill their caches as each would alone."""
        return trial_results(self.miniature_spec).supports_batched_prefill

    @property
    def supports_speculation(self) -> bool:
        """Whether a step of several tokens gives the logits that a step for each would."""
        return trial_results(self.miniature_spec).supports_speculation

    @property
    def supports_batched_speculation(self) -> bool:
        """Whether that holds for a batch too, and its rows can be rewound apart."""
        passed = trial_results(self.miniature_spec).supports_batched_speculation
        return passed and self.supports_batching

    @property
    def prefix_costs(self) -> PrefixCosts:
        costs = PrefixCosts.of(self.profile.layers)
        return replace(costs, window=self.window, sees_later_images=self.has_cross_attention)

    def with_kv_bits(self, kv_bits: KvBits | None) -> "ModelCapabilities":
        return replace(self, profile=self.profile.with_kv_bits(kv_bits))


def weights_of(module: Any) -> Arrays:
    """A module's parameters by their dotted paths."""
    return dict(tree_flatten(module.parameters()))


# Some layers launch their work mid-forward, which at a real model's size would take minutes.
@suppress_async_eval()
def probe(model: Any) -> ModelCapabilities:
    """Finds a model's capabilities without reading a weight. This leaves `model` unusable."""
    # Broadcasts take no memory, even where a layer evaluates mid-forward.
    blanks = tree_map(lambda w: mx.broadcast_to(mx.array(0, w.dtype), w.shape), model.parameters())
    model.update(blanks)
    weights = weights_of(model)
    profiler = MemoryProfiler(model)
    capabilities = partial(
        ModelCapabilities,
        vocabulary=profiler.vocabulary,
        runs_batched=_can_batch(model),
        miniature_spec=MiniatureSpec.of(model),
        decodes_lazily=_decodes_lazily(model),
        plain=profiler.plain,
        quantizable=profiler.quantizable,
        window=profiler.window,
        # Only mlx-vlm's models have this attribute.
        has_cross_attention=getattr(model, "has_cross_attention", False),
    )
    model.update(blanks)  # Some forwards replace their weights.
    try:
        dependencies = trace(model, weights)
    except (Unsplittable, Unsendable) as reason:
        return capabilities(profiler.whole_profile(weights, str(reason)), None)
    return capabilities(profiler.split_profile(weights, dependencies), dependencies)


def _prefill(model: Any, length: int) -> compat.LayerCaches:
    yield_turn()
    cache = compat.make_layer_caches(model)
    model(mx.zeros((1, length), mx.int32), cache=cache)
    return cache


def _decodes_lazily(model: Any) -> bool:
    """Whether building a decode step's graph evaluates nothing."""
    tokens = mx.zeros((1, 1), mx.int32) + 1
    cache = _prefill(model, 2)
    with suppress_async_eval() as launched:
        model(tokens, cache=cache)
    return is_lazy(tokens) and not launched


def _can_batch(model: Any) -> bool:
    """Whether the model survives all that batched decoding does to its caches."""
    try:
        batch = compat.merge([_prefill(model, length) for length in (2, 3, 4)])
        compat.extend(batch, compat.merge([_prefill(model, 2)]))
        compat.keep_rows(batch, [0, 2, 3])
        logits = model(mx.zeros((3, 1), mx.int32), cache=batch)
        model(mx.zeros((1, 1), mx.int32), cache=compat.extract(batch, 0))
    except Exception:  # Model code can raise anything, and any error means no.
        log.debug("The model decodes one sequence a step", exc_info=True)
        return False
    return bool(logits.shape[:2] == (3, 1))
