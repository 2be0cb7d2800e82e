"""Descriptions of models, shards and pipelines."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class Shard:
    """Layers [start, stop). The shard that starts at 0 also has embedding and output head."""

    start: int
    stop: int
    dtype: Dtype | None = None  # None keeps the checkpoint's.


@dataclass(frozen=True)
class LayerSize:
    weights: int
    cache_per_token: int = 0
    cache_per_sequence: int = 0  # Recurrent state, whatever the length.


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

    def weight_bytes(self, start: int, stop: int) -> int:
        own = sum(layer.weights for layer in self.layers[start:stop])
        if start == 0:
            return own + self.head_weights
        return own + sum(w.size for w in self.shared if any(start <= i < stop for i in w.layers))

    def cache_bytes(self, start: int, stop: int, tokens: int) -> int:
        layers = self.layers[start:stop]
        return sum(layer.cache_per_token * tokens + layer.cache_per_sequence for layer in layers)


@dataclass(frozen=True)
class StageSpec:
    node: str
    start: int
    stop: int
    lease: int  # Bytes.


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
