"""The memory that a model takes, as plain numbers. Sizes are bytes.

The backend probes a ModelProfile from a model's headers. Placement cuts it into a Footprint for
each stage. A stage's lease is its Footprint's size for the MemoryDemand of the running sequences.

Plain KV is a cache with a row for every position, which can be cut anywhere. Sliding windows and
recurrent state cannot be.

A model that offloads leaves its experts on disk. They are then no part of its weights, and fill
whatever a stage's lease has to spare.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal, get_args

KvBits = Literal["8", "4", "turbo4", "turbo3", "turbo2"]
KV_BITS: tuple[KvBits, ...] = get_args(KvBits)

CACHE_STEP = 256  # mlx-lm grows a cache by this many tokens.
SMALLEST_CHUNK = 32  # Tokens that prefill chunks may shrink to. No step with drafts is longer.
LOGIT_BYTES = 24  # For each logit: itself, and the float32 arrays that sampling makes of it.
# MLX queues layers ahead of the device, each with its own scratch. These bound the total.
RUN_AHEAD_DIVISOR, MOST_RUN_AHEAD = 32, 512 * 2**20  # Of a stage's weights; in bytes.
# Long chunks are used only where memory is free, so their share is up to this many times larger.
MOST_RUN_AHEAD_GROWTH = 4
# A decode step is too short to wait between layers, so each row may always queue this much.
ROW_RUN_AHEAD_DIVISOR, MOST_ROW_RUN_AHEAD = 8, 32 * 2**20
# Experts on their way from the disk take at most this share of one layer's.
READ_BUFFER_SHARE = 1 / 2
# By device: a dense model's step overhead, and its attention parity as a share of the position at
# which the KV is as large as the weights. Metal's are estimates from Macs' published speeds.
_PREFILL_FACTORS = {"cpu": (32, 0.1), "metal": (32, 0.5), "cuda": (256, 0.5)}
# Roughly how many times longer a GPU's step takes over weights that are partly on disk.
_DISK_SLOWDOWN = 32


@dataclass(frozen=True)
class Scratch:
    """The working buffers that a model's costliest layer takes in a step of one row.

    It is a table of measurements, by the step's tokens and by the tokens cached before them.
    """

    chunks: tuple[int, ...] = (1, 2)  # Tokens in the step.
    cached: tuple[int, ...] = (0, 1)  # Tokens before it.
    sizes: tuple[tuple[int, ...], ...] = ((0, 0), (0, 0))  # For each chunk, by tokens cached.

    def at(self, chunk: int, cached: int) -> int:
        """The bytes for a step of `chunk` tokens after `cached` others, interpolated."""
        by_chunk = [_interpolated(self.cached, row, cached) for row in self.sizes]
        return _interpolated(self.chunks, by_chunk, chunk)

    def covering(self, other: "Scratch") -> "Scratch":
        """A table with the larger of the two at every point."""
        chunks = tuple(sorted({*self.chunks, *other.chunks}))
        cached = tuple(sorted({*self.cached, *other.cached}))
        rows = (tuple(max(self.at(c, n), other.at(c, n)) for n in cached) for c in chunks)
        return Scratch(chunks, cached, tuple(rows))

    def plus(self, extra: Callable[[int, int], int]) -> "Scratch":
        """A table with `extra(chunk, cached)` more bytes at every point."""
        sizes = (
            tuple(size + extra(chunk, n) for size, n in zip(row, self.cached, strict=True))
            for chunk, row in zip(self.chunks, self.sizes, strict=True)
        )
        return replace(self, sizes=tuple(sizes))


def _interpolated(xs: Sequence[int], ys: Sequence[int], x: int) -> int:
    """The value at `x` on straight lines through the points, extended past their ends."""
    i = min(max(bisect_left(xs, x), 1), len(xs) - 1)
    return max(0, ys[i - 1] + (ys[i] - ys[i - 1]) * (x - xs[i - 1]) // (xs[i] - xs[i - 1]))


@dataclass(frozen=True)
class ExpertSizes:
    """The bytes of those of a layer's experts that can be read from the checkpoint one by one."""

    loaded: int = 0  # All of them, in memory. They are part of the layer's weights.
    per_token: int = 0  # Those that one token is routed to, as they are on disk.


@dataclass(frozen=True)
class LayerSize:
    """The bytes that one layer takes."""

    weights: int
    cache_per_token: int = 0
    cache_per_sequence: int = 0  # Recurrent state, whatever the length.
    plain_per_token: int = 0  # The part of `cache_per_token` that is plain KV.
    quantized_per_token: tuple[int, ...] = ()  # The plain part, quantized to each of KV_BITS.
    dequantizing_per_token: tuple[int, ...] = ()  # For each: the scratch that it adds to a step.
    window_per_token: int = 0  # The part of `cache_per_token` in sliding-window caches.
    window: int = 0  # The most tokens that those hold.
    inactive: int = 0  # The part of `weights` in experts that a token is not routed to.
    # For each of KV_BITS: what it takes off `window_per_token`, and the scratch that that adds.
    window_saving_per_token: tuple[int, ...] = ()
    window_dequantizing_per_token: tuple[int, ...] = ()
    experts: ExpertSizes = ExpertSizes()

    def cache_bytes(self, tokens: int) -> int:
        """The layer's cache for one sequence of `tokens` tokens."""
        dropped = self.window_per_token * max(0, tokens - self.window)
        return self.cache_per_token * tokens - dropped + self.cache_per_sequence

    def with_kv_bits(self, kv_bits: KvBits) -> "LayerSize":
        """The same layer with its plain KV and sliding windows quantized, if they can be."""
        if not self.quantized_per_token:
            return self
        plain = _for_bits(self.quantized_per_token, kv_bits)
        saved = _for_bits(self.window_saving_per_token, kv_bits)
        return replace(
            self,
            cache_per_token=self.cache_per_token - self.plain_per_token + plain - saved,
            plain_per_token=plain,
            window_per_token=self.window_per_token - saved,
        )

    def dequantizing_bytes(self, kv_bits: KvBits, chunk: int, cached: int) -> int:
        """The scratch that quantized KV adds to a step of `chunk` tokens after `cached` others."""
        plain = _for_bits(self.dequantizing_per_token, kv_bits) * cached
        in_window = min(cached, self.window) + chunk
        return plain + _for_bits(self.window_dequantizing_per_token, kv_bits) * in_window


def _for_bits(sizes: Sequence[int], kv_bits: KvBits) -> int:
    return sizes[KV_BITS.index(kv_bits)] if sizes else 0


@dataclass(frozen=True)
class PrefixCosts:
    """The bytes that a prefix takes in the prefix cache, and where it can be reused."""

    per_token: int  # Plain KV.
    per_window_token: int = 0  # Other KV, mostly sliding windows.
    per_state: int = 0  # Recurrent state, in each snapshot.
    window: int = 0  # The most tokens that other KV holds; 0 for no limit.
    # Whether a token's KV depends on the images after it, so a prefix suits only the same images.
    sees_later_images: bool = False

    @classmethod
    def of(cls, layers: Sequence[LayerSize]) -> "PrefixCosts":
        plain = sum(layer.plain_per_token for layer in layers)
        other = sum(layer.cache_per_token for layer in layers) - plain
        return cls(plain, other, sum(layer.cache_per_sequence for layer in layers))

    @property
    def is_trimmable(self) -> bool:
        """Whether a prefix can be reused up to any position, not only from a snapshot."""
        return not (self.per_window_token or self.per_state)

    def snapshot(self, length: int) -> int:
        """The bytes of the sliding windows and recurrent state after `length` tokens."""
        held = min(length + CACHE_STEP, self.window or length + CACHE_STEP)
        return self.per_window_token * held + self.per_state

    def share_of(self, whole: "PrefixCosts") -> float:
        """The largest fraction of any block of the `whole` model that these layers can hold."""
        pairs = zip(astuple(self)[:3], astuple(whole)[:3], strict=True)
        return float(max((part / total for part, total in pairs if total), default=0))


@dataclass(frozen=True)
class PrefillCosts:
    """Roughly what a model's prefill steps cost on a device, in tokens at the start of a prompt."""

    step_overhead: int = 0  # What every step costs besides its tokens: reading the weights.
    attention_parity: float = math.inf  # The position at which attention doubles a token's cost.
    supports_batching: bool = False  # Whether several prompts may share a step.

    @classmethod
    def of(
        cls,
        profile: "ModelProfile",
        device_kind: str,
        *,
        supports_batching: bool,
        offloads: bool = False,
    ) -> "PrefillCosts":
        """A token uses only some experts, but a chunk reads them all, so their steps cost more."""
        overhead, parity = _PREFILL_FACTORS[device_kind]
        if offloads and device_kind != "cpu":  # A CPU is hardly faster than its disk.
            overhead *= _DISK_SLOWDOWN
        layers = profile.layers
        weights, inactive = sum(s.weights for s in layers), sum(s.inactive for s in layers)
        if profile.why_whole:  # Its weights are not told apart by layer.
            weights, inactive = profile.head_weights, profile.head_inactive
        active = max(1, weights - inactive)
        growing = sum(layer.cache_per_token - layer.window_per_token for layer in layers)
        attention_parity = parity * active / growing if growing else math.inf
        return cls(overhead * weights // active, attention_parity, supports_batching)


@dataclass(frozen=True)
class SharedWeight:
    """A weight outside the layers. Every stage that runs one of `layers` needs a copy."""

    size: int
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelProfile:
    """All that placement needs to know of a model. Methods take layers [start, stop)."""

    layers: tuple[LayerSize, ...]
    head_weights: int  # Outside the layers: embeddings, the output head, any vision tower.
    cuts: tuple[int, ...]  # Layers at which a stage may begin.
    shared: tuple[SharedWeight, ...] = ()
    why_whole: str | None = None  # Given when there are no cuts.
    scratch: Scratch = Scratch()
    vocabulary: int = 0
    head_inactive: int = 0  # Of `head_weights`: what a token does not read, such as embeddings.
    offloads: bool = False  # Whether its experts stay on disk.

    @property
    def can_offload(self) -> bool:
        return any(layer.experts.loaded for layer in self.layers)

    def offloaded(self) -> "ModelProfile":
        return replace(self, offloads=self.can_offload)

    @property
    def read_buffer(self) -> int:
        """What a stage that offloads needs for reading experts, and for resizing their pool."""
        return int(max(layer.experts.loaded for layer in self.layers) * READ_BUFFER_SHARE)

    def offloaded_bytes(self, start: int, stop: int) -> int:
        """The memory that the experts which stay on disk would take."""
        return sum(s.experts.loaded for s in self.layers[start:stop]) if self.offloads else 0

    @property
    def can_quantize_kv(self) -> bool:
        return any(layer.with_kv_bits(KV_BITS[0]) != layer for layer in self.layers)

    def with_drafter(self, size: int) -> "ModelProfile":
        """The profile with `size` more bytes on the head, which a plain step does not read."""
        return replace(
            self, head_weights=self.head_weights + size, head_inactive=self.head_inactive + size
        )

    def with_kv_bits(self, kv_bits: KvBits | None) -> "ModelProfile":
        """The same model with quantized KV, and the scratch to dequantize one layer."""
        if not kv_bits:
            return self
        kinds = set(self.layers)
        scratch = self.scratch.plus(
            lambda chunk, cached: max(k.dequantizing_bytes(kv_bits, chunk, cached) for k in kinds)
        )
        layers = tuple(layer.with_kv_bits(kv_bits) for layer in self.layers)
        return replace(self, layers=layers, scratch=scratch)

    def weight_bytes(self, start: int, stop: int) -> int:
        """What a stage holds whatever the demand."""
        offloaded = self.offloaded_bytes(start, stop)
        return self.all_weight_bytes(start, stop) + (offloaded and self.read_buffer - offloaded)

    def all_weight_bytes(self, start: int, stop: int) -> int:
        """A stage's weights, with any that stay on disk."""
        own = sum(layer.weights for layer in self.layers[start:stop])
        if start == 0:
            return own + self.head_weights
        return own + sum(w.size for w in self.shared if any(start <= i < stop for i in w.layers))

    def cache_bytes(self, start: int, stop: int, tokens: int) -> int:
        return sum(layer.cache_bytes(tokens) for layer in self.layers[start:stop])

    def read_bytes(self, start: int, stop: int, tokens: int) -> int:
        """What decoding one token reads after `tokens` others: active weights, and the cache."""
        inactive = sum(layer.inactive for layer in self.layers[start:stop])
        inactive += self.head_inactive if start == 0 else 0
        return self.all_weight_bytes(start, stop) - inactive + self.cache_bytes(start, stop, tokens)

    def footprint(self, start: int, stop: int) -> "Footprint":
        layers = self.layers[start:stop]
        in_windows = sum(layer.window_per_token for layer in layers)
        return Footprint(
            weights=self.weight_bytes(start, stop),
            per_token=sum(layer.cache_per_token for layer in layers) - in_windows,
            per_window_token=in_windows,
            window=max(layer.window for layer in self.layers),
            per_sequence=sum(layer.cache_per_sequence for layer in layers),
            layers=len(layers),
            scratch=self.scratch,
            vocabulary=self.vocabulary if start == 0 else 0,
            prefix_share=PrefixCosts.of(layers).share_of(PrefixCosts.of(self.layers)),
            experts=self.offloaded_bytes(start, stop),
        )


@dataclass(frozen=True)
class MemoryDemand:
    """What a pipeline's running sequences need of each of its stages."""

    tokens: int = 0  # In all caches, with padding and the copy that regrouping makes.
    sequences: int = 0  # With those copies too.
    chunk: int = 0  # The most tokens of one sequence in a step.
    context: int = 0  # The length of the longest sequence.
    logits: int = 0  # The most positions that a step computes logits for.
    encoder: int = 0  # Bytes on the head, for encoding media and for their features.
    scratch_factor: int = 1  # How many times the model's own scratch its steps may take.

    def window_tokens(self, window: int) -> int:
        """How many of `tokens` are in sliding windows: a window and a chunk for each sequence."""
        return min(self.tokens, self.sequences * (window + self.chunk))

    def layer_scratch(self, scratch: Scratch) -> int:
        """One layer's scratch in the costliest step, be it prefill or decode."""
        prefill = scratch.at(self.chunk, self.context - self.chunk)
        return max(prefill, self.sequences * scratch.at(1, self.context))

    def head_bytes(self, vocabulary: int) -> int:
        """What only the head needs: logits, and the vision encoder's memory."""
        return self.logits * vocabulary * LOGIT_BYTES + self.encoder


def run_ahead_growth(tokens: int) -> int:
    """How many times the usual scratch a step of `tokens` tokens may queue."""
    return min(max(1, tokens // CACHE_STEP), MOST_RUN_AHEAD_GROWTH)


class _Integers:
    """What `Footprint` asks of NumPy, for plain integers."""

    minimum, maximum = staticmethod(min), staticmethod(max)


@dataclass(frozen=True)
class Footprint:
    """What one stage takes, as a function of demand.

    Placement sizes many stages at once: it fills the fields with arrays, and passes NumPy as `ops`.
    """

    weights: int
    per_token: int = 0
    per_window_token: int = 0
    window: int = 0
    per_sequence: int = 0
    layers: int = 1
    scratch: Scratch = Scratch()
    vocabulary: int = 0  # On the head; 0 on other stages.
    prefix_share: float = 1.0  # This stage's fraction of the prefix cache's bytes.
    experts: int = 0  # The memory that its experts would take, if it leaves them on disk.

    def run_ahead(self, tokens: int, ops: Any = _Integers) -> int:
        """The scratch that the layers queued together may hold in all, in a step of `tokens`."""
        usual: int = ops.minimum(self.weights // RUN_AHEAD_DIVISOR, MOST_RUN_AHEAD)
        return run_ahead_growth(tokens) * usual

    def row_run_ahead(self, ops: Any = _Integers) -> int:
        """The same, for each row of a decode step."""
        size: int = ops.minimum(self.weights // ROW_RUN_AHEAD_DIVISOR, MOST_ROW_RUN_AHEAD)
        return size

    def size(self, demand: MemoryDemand, ops: Any = _Integers) -> int:
        """The lease that the stage needs for `demand`."""
        caches = (
            self.per_token * demand.tokens
            + self.per_window_token * demand.window_tokens(self.window)
            + self.per_sequence * demand.sequences
        )
        one = demand.layer_scratch(self.scratch)
        prefill = ops.minimum(one * self.layers, self.run_ahead(demand.chunk, ops))
        row = ops.minimum(self.scratch.at(1, demand.context) * self.layers, self.row_run_ahead(ops))
        scratch: int = ops.maximum(ops.maximum(one, prefill), demand.sequences * row)
        head = demand.head_bytes(self.vocabulary) * (self.vocabulary > 0)
        return self.weights + caches + demand.scratch_factor * scratch + head

    def layers_at_once(self, rows: int, chunk: int, cached: int) -> int | None:
        """How many layers of a step may be queued on the device together. None for all."""
        one = rows * self.scratch.at(chunk, cached)
        allowed = max(self.run_ahead(rows * chunk), rows * self.row_run_ahead() * (chunk == 1))
        return None if one * self.layers <= allowed else max(1, allowed // one)


@dataclass(frozen=True)
class RankProfile:
    """What each rank of a tensor-parallel group holds, and what it exchanges with the others."""

    profile: ModelProfile  # Of a rank's slices of all the layers.
    sums: int  # All-reduce calls in a step.
    summed: int  # The bytes in all of them, for one token.

    def with_kv_bits(self, kv_bits: KvBits | None) -> "RankProfile":
        return replace(self, profile=self.profile.with_kv_bits(kv_bits))
