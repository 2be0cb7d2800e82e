"""What a model is made of, found without reading a weight."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from inference.backend import slots as adapter
from inference.backend.packing import packed, packed_size
from inference.backend.trace import Unsplittable, Wiring, trace
from inference.backend.values import Arrays, Unsendable, is_lazy
from inference.spec import KV_BITS, KvBits, LayerSize, ModelProfile, PrefixCosts, SharedWeight

log = logging.getLogger(__name__)

# These run batched without complaint, but take padding for positions, which changes their logits.
WRONG_IN_BATCHES = frozenset({"afm7", "minimax_m3_vl", "mllama"})
# These mask a step of several tokens otherwise than steps of one.
WRONG_WITH_GUESSES = frozenset({"phi3small", "plamo3"})


@dataclass(frozen=True)
class Anatomy:
    profile: ModelProfile
    wiring: Wiring | None  # None for a model that must run whole.
    vocabulary: int
    batches: bool
    checks_guesses: bool
    lazy: bool  # Whether a decode step evaluates nothing, and so can be built ahead.
    plain: frozenset[adapter.Place]
    window: int  # The most tokens that any other KV holds; 0 for no limit.
    attends_across: bool

    @property
    def prefix_costs(self) -> PrefixCosts:
        costs = PrefixCosts.of(self.profile.layers)
        return replace(costs, window=self.window, sees_later_images=self.attends_across)

    def packed(self, kv_bits: KvBits | None) -> "Anatomy":
        return replace(self, profile=self.profile.packed(kv_bits))


@dataclass(frozen=True)
class _Probe:
    """A cache after a short prefill."""

    cache: adapter.Slots
    plain: frozenset[adapter.Place]
    packs: bool

    def layer(self, weights: int, slots: Collection[int]) -> LayerSize:
        parts = adapter.parts(self.cache)
        plain = [parts[place] for place in self.plain if place[0] in slots]
        rows = [array for part in plain for array in (part.keys, part.values)]
        sizes = tuple(sum(packed_size(each, bits) for each in rows) for bits in KV_BITS)
        whole = adapter.size_of([self.cache[slot] for slot in slots])
        return LayerSize(weights, *whole, adapter.size_of(plain)[0], sizes if self.packs else ())

    @property
    def window(self) -> int:
        others = (part for at, part in adapter.parts(self.cache).items() if at not in self.plain)
        windows = [getattr(p, "max_size", 0) for p in others if adapter.size_of(p)[0]]
        return max(windows, default=0) if all(windows) else 0


def weights_of(module: Any) -> Arrays:
    return dict(tree_flatten(module.parameters()))


def dissect(model: Any) -> Anatomy:
    """This ruins `model`: pass a spare."""
    # Broadcasts take no memory, even where a layer evaluates mid-forward.
    blanks = tree_map(lambda w: mx.broadcast_to(mx.array(0, w.dtype), w.shape), model.parameters())
    model.update(blanks)
    weights, count = weights_of(model), len(model.layers)
    cache, vocabulary = _prefill(model, 3)
    plain = adapter.plain_places(cache, 3)
    probe = _Probe(cache, plain, _can_pack(model, plain))
    across = getattr(model, "attends_across", False)  # Of a VisionModel.
    steps = _can_batch(model), _name_of(model) not in WRONG_WITH_GUESSES, _decodes_lazily(model)
    traits = vocabulary, *steps, plain, probe.window, across
    model.update(blanks)  # Some forwards replace their weights.
    try:
        wiring = trace(model, weights)
    except (Unsplittable, Unsendable) as reason:
        total = sum(weight.nbytes for weight in weights.values())
        layers = (probe.layer(0, range(len(cache))), *[LayerSize(0)] * (count - 1))
        return Anatomy(ModelProfile(layers, total, (), why_whole=str(reason)), None, *traits)
    return Anatomy(_profile(wiring, weights, probe), wiring, *traits)


def _name_of(model: Any) -> str:
    inner = model.get("whole", model)  # Of a VisionModel.
    return type(inner).__module__.rpartition(".")[2]


def _prefill(model: Any, length: int) -> tuple[adapter.Slots, int]:
    cache = adapter.make_slots(model)
    logits = model(mx.zeros((1, length), mx.int32), cache=cache)
    return cache, logits.shape[-1]


def _decodes_lazily(model: Any) -> bool:
    tokens = mx.zeros((1, 1), mx.int32) + 1
    model(tokens, cache=_prefill(model, 2)[0])
    return is_lazy(tokens)


def _can_pack(model: Any, plain: frozenset[adapter.Place]) -> bool:
    cache = adapter.make_slots(model)
    try:
        for length in (2, 1):
            model(mx.zeros((1, length), mx.int32), cache=packed(cache, plain, KV_BITS[0]))
    except Exception:
        log.debug("The model's KV cannot be packed", exc_info=True)
        return False
    return True


def _can_batch(model: Any) -> bool:
    """Try all that decoding in a group does to a cache."""
    if _name_of(model) in WRONG_IN_BATCHES:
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


def _profile(wiring: Wiring, weights: Arrays, probe: _Probe) -> ModelProfile:
    def size(paths: set[str]) -> int:
        return sum(weights[path].nbytes for path in paths)

    layers, counted = [], set[int]()
    for own, slots in zip(wiring.own, wiring.slots, strict=True):
        layers.append(probe.layer(size(own), slots - counted))
        counted |= slots
    if loose := set(range(len(probe.cache))) - counted:  # The forward itself may fill these.
        layers[0] = probe.layer(layers[0].weights, wiring.slots[0] | loose)
    shared = tuple(
        SharedWeight(size({path}), tuple(i for i, b in enumerate(wiring.borrowed) if path in b))
        for path in sorted(set().union(*wiring.borrowed))
    )
    return ModelProfile(tuple(layers), size(wiring.outside), wiring.cuts, shared)
