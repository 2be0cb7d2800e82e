"""Descriptions of models, shards and pipelines."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal, get_args

from inference.group import Group, Mode
from inference.kinds import ModelKind

Dtype = Literal["float32", "float16", "bfloat16"]
KvBits = Literal["8", "4", "turbo4", "turbo3", "turbo2"]
KV_BITS: tuple[KvBits, ...] = get_args(KvBits)

CACHE_STEP = 256  # mlx-lm grows a cache by this many tokens.


@dataclass(frozen=True)
class Shard:
    """Layers [start, stop). The shard that starts at 0 also has embedding and output head."""

    start: int
    stop: int
    dtype: Dtype | None = None  # None keeps the checkpoint's.
    kv_bits: KvBits | None = None


@dataclass(frozen=True)
class LayerSize:
    weights: int
    cache_per_token: int = 0
    cache_per_sequence: int = 0  # Recurrent state, whatever the length.
    plain_per_token: int = 0  # The part of `cache_per_token` that can be cut at any position.
    packed_per_token: tuple[int, ...] = ()  # That part for each of KV_BITS, if it can be packed.

    def packed(self, kv_bits: KvBits) -> "LayerSize":
        if not self.packed_per_token:
            return self
        plain = self.packed_per_token[KV_BITS.index(kv_bits)]
        whole = self.cache_per_token - self.plain_per_token + plain
        return replace(self, cache_per_token=whole, plain_per_token=plain)


@dataclass(frozen=True)
class PrefixCosts:
    """The bytes that keeping a prefix takes, and where it can be reused."""

    per_token: int  # Plain KV.
    per_window_token: int = 0
    per_state: int = 0
    window: int = 0  # The most tokens that other KV holds; 0 for no limit.
    sees_later_images: bool = False  # Then no prefix serves a prompt with other images.

    @classmethod
    def of(cls, layers: Sequence[LayerSize]) -> "PrefixCosts":
        plain = sum(layer.plain_per_token for layer in layers)
        other = sum(layer.cache_per_token for layer in layers) - plain
        return cls(plain, other, sum(layer.cache_per_sequence for layer in layers))

    @property
    def trims(self) -> bool:
        """Whether a prefix can be reused up to any position, not only from a snapshot."""
        return not (self.per_window_token or self.per_state)

    def snapshot(self, length: int) -> int:
        held = min(length + CACHE_STEP, self.window or length + CACHE_STEP)
        return self.per_window_token * held + self.per_state

    def share_of(self, whole: "PrefixCosts") -> float:
        """The largest fraction of any block that these layers can hold."""
        pairs = zip(astuple(self)[:3], astuple(whole)[:3], strict=True)
        return float(max((part / total for part, total in pairs if total), default=0))


@dataclass(frozen=True)
class SharedWeight:
    """A weight outside the layers that `layers` use, wherever they run."""

    size: int
    layers: tuple[int, ...]


@dataclass(frozen=True)
class ModelProfile:
    """What placement needs to know of a model. Sizes are bytes."""

    layers: tuple[LayerSize, ...]
    head_weights: int
    cuts: tuple[int, ...]  # Layers at which a stage may begin.
    shared: tuple[SharedWeight, ...] = ()
    why_whole: str | None = None  # Given when there are no cuts.

    @property
    def can_pack(self) -> bool:
        return any(layer.packed(KV_BITS[0]) != layer for layer in self.layers)

    def packed(self, kv_bits: KvBits | None) -> "ModelProfile":
        layers = tuple(layer.packed(kv_bits) if kv_bits else layer for layer in self.layers)
        return replace(self, layers=layers)

    def weight_bytes(self, start: int, stop: int) -> int:
        own = sum(layer.weights for layer in self.layers[start:stop])
        if start == 0:
            return own + self.head_weights
        return own + sum(w.size for w in self.shared if any(start <= i < stop for i in w.layers))

    def cache_bytes(self, start: int, stop: int, tokens: int) -> int:
        layers = self.layers[start:stop]
        return sum(layer.cache_per_token * tokens + layer.cache_per_sequence for layer in layers)


@dataclass(frozen=True)
class Demand:
    """What a pipeline's running sequences need of each of its stages."""

    tokens: int = 0  # In caches, padding and copies included.
    sequences: int = 0
    chunk: int = 0  # The most tokens in a step.
    context: int = 0  # The most that they attend to.


@dataclass(frozen=True)
class Footprint:
    """The bytes that one stage takes."""

    weights: int
    per_token: int = 0
    per_sequence: int = 0
    per_chunk_token: int = 0  # One layer's activations.
    per_score: int = 0  # Unfused attention scores each token of a chunk against the context.
    prefix_share: float = 1.0  # Of the bytes that kept prefixes take over all stages.

    def size(self, demand: Demand) -> int:
        caches = self.per_token * demand.tokens + self.per_sequence * demand.sequences
        scratch = demand.chunk * (self.per_chunk_token + self.per_score * demand.context)
        return self.weights + caches + scratch


@dataclass(frozen=True)
class StageSpec:
    node: str
    start: int
    stop: int
    lease: int  # Bytes, at first and when idle.


@dataclass(frozen=True)
class Drafting:
    """What guesses tokens at the head."""

    lookup: bool = True
    model: str | None = None  # In place of lookup.
    sparse_prefill: float | None = None  # The share of a long prompt that `model` leaves.


@dataclass(frozen=True)
class PipelineSpec:
    """Immutable: other members make another pipeline, with another id."""

    id: str
    model: str
    fingerprint: str
    dtype: Dtype | None
    stages: tuple[StageSpec, ...]  # The head first.
    devices: int = 1  # How many stages can compute at once.
    why_whole: str | None = None
    footprints: tuple[Footprint, ...] = ()  # By stage.
    kind: ModelKind = ModelKind.TEXT
    why: str = ""  # These nodes and cuts.
    seconds: float = 0.0  # Predicted, for a token.
    min_nodes: int | None = None  # If a client asked for it.
    kv_bits: KvBits | None = None
    drafting: Drafting = Drafting()
    group: Group | None = None  # In tensor mode, where each stage is a rank and has every layer.
    asked_mode: Mode | None = None  # If a client asked for one.

    def __post_init__(self) -> None:
        if not 0 < len(set(self.nodes)) == len(self.stages) == len(self.footprints):
            raise ValueError("a pipeline needs stages, each with its own node and a footprint")
        if self.group and len(self.group.hosts) != len(self.stages):
            raise ValueError("a group needs an address for each rank")

    @property
    def mode(self) -> Mode:
        return "tensor" if self.group else "pipeline"

    @property
    def nodes(self) -> list[str]:
        return [stage.node for stage in self.stages]

    @property
    def head(self) -> str:
        return self.stages[0].node


@dataclass(frozen=True)
class Device:
    kind: Literal["metal", "cuda", "cpu"]
    name: str
    memory: int  # Bytes that a node may use unless told otherwise.


@dataclass(frozen=True)
class MemoryUse:
    """As MLX counts it, in bytes."""

    active: int = 0
    peak: int = 0
