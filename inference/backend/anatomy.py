"""What a model is made of, found without reading a weight."""

import logging
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from inference.backend import slots as adapter
from inference.backend.trace import Unsplittable, Wiring, trace
from inference.backend.values import Arrays, Unsendable, is_lazy
from inference.spec import LayerSize, ModelProfile, SharedWeight

log = logging.getLogger(__name__)

# These run batched without complaint, but take padding for positions, which changes their logits.
WRONG_IN_BATCHES = frozenset({"afm7", "minimax_m3_vl", "mllama"})


@dataclass(frozen=True)
class Anatomy:
    profile: ModelProfile
    wiring: Wiring | None  # None for a model that must run whole.
    vocabulary: int
    batches: bool
    lazy: bool  # Whether a decode step evaluates nothing, and so can be built ahead.


def weights_of(module: Any) -> Arrays:
    return dict(tree_flatten(module.parameters()))


def dissect(model: Any) -> Anatomy:
    """This ruins `model`: pass a spare."""
    # Broadcasts take no memory, even where a layer evaluates mid-forward.
    blanks = tree_map(lambda w: mx.broadcast_to(mx.array(0, w.dtype), w.shape), model.parameters())
    model.update(blanks)
    weights, count = weights_of(model), len(model.layers)
    cache, vocabulary = _prefill(model, 3)
    batches, lazy = _can_batch(model), _decodes_lazily(model)
    model.update(blanks)  # Some forwards replace their weights.
    try:
        wiring = trace(model, weights)
    except (Unsplittable, Unsendable) as reason:
        total = sum(weight.nbytes for weight in weights.values())
        layers = (LayerSize(0, *adapter.size_of(cache)), *[LayerSize(0)] * (count - 1))
        profile = ModelProfile(layers, total, (), why_whole=str(reason))
        return Anatomy(profile, None, vocabulary, batches, lazy)
    return Anatomy(_profile(wiring, weights, cache), wiring, vocabulary, batches, lazy)


def _prefill(model: Any, length: int) -> tuple[adapter.Slots, int]:
    cache = adapter.make_slots(model)
    logits = model(mx.zeros((1, length), mx.int32), cache=cache)
    return cache, logits.shape[-1]


def _decodes_lazily(model: Any) -> bool:
    tokens = mx.zeros((1, 1), mx.int32) + 1
    model(tokens, cache=_prefill(model, 2)[0])
    return is_lazy(tokens)


def _can_batch(model: Any) -> bool:
    """Try all that decoding in a group does to a cache."""
    inner = model.get("whole", model)  # Of a VisionModel.
    if type(inner).__module__.rpartition(".")[2] in WRONG_IN_BATCHES:
        return False
    try:
        batch = adapter.merged([_prefill(model, length)[0] for length in (2, 3, 4)])
        adapter.extend(batch, adapter.merged([_prefill(model, 2)[0]]))
        adapter.keep_rows(batch, [0, 2, 3])
        logits = model(mx.zeros((3, 1), mx.int32), cache=batch)
        model(mx.zeros((1, 1), mx.int32), cache=adapter.extracted(batch, 0))
    except Exception:  # Any error at all is the probe's answer.
        log.debug("The model decodes one sequence a step", exc_info=True)
        return False
    return bool(logits.shape[:2] == (3, 1))


def _profile(wiring: Wiring, weights: Arrays, cache: adapter.Slots) -> ModelProfile:
    def size(paths: set[str]) -> int:
        return sum(weights[path].nbytes for path in paths)

    layers, counted = [], set[int]()
    for own, slots in zip(wiring.own, wiring.slots, strict=True):
        layers.append(LayerSize(size(own), *adapter.size_of([cache[s] for s in slots - counted])))
        counted |= slots
    shared = tuple(
        SharedWeight(size({path}), tuple(i for i, b in enumerate(wiring.borrowed) if path in b))
        for path in sorted(set().union(*wiring.borrowed))
    )
    return ModelProfile(tuple(layers), size(wiring.outside), wiring.cuts, shared)
