"""Descriptions of a pipeline: its model's kind, its stages, their shards and their devices."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from inference.core.failures import Failure, FailureKind
from inference.core.footprint import Footprint, KvBits

Mode = Literal["pipeline", "tensor"]

Dtype = Literal["float32", "float16", "bfloat16"]


class ModelKind(StrEnum):
    """What a model is for, which decides the routes that serve it."""

    TEXT = "text"
    VISION = "vision"
    DIFFUSION = "diffusion"  # Text, written by denoising.
    EMBEDDING = "embedding"
    RERANK = "rerank"
    TRANSCRIPTION = "transcription"
    SPEECH = "speech"
    AUDIO = "audio"  # Speech in, the same speech out, as from a denoiser.
    DIALOGUE = "dialogue"  # Speech in, a spoken reply out.

    @property
    def generates(self) -> bool:
        """Whether it answers on the chat and completion routes. The others run as a TaskModel."""
        return self.is_autoregressive or self is ModelKind.DIFFUSION

    @property
    def is_autoregressive(self) -> bool:
        """Whether it generates token by token, as a pipeline of stages. The others run whole."""
        return self in (ModelKind.TEXT, ModelKind.VISION)


_PURPOSES = {
    ModelKind.TEXT: "generates text. Use it at /v1/chat/completions",
    ModelKind.VISION: "generates text from text and images. Use it at /v1/chat/completions",
    ModelKind.DIFFUSION: "generates text by diffusion. Use it at /v1/chat/completions",
    ModelKind.EMBEDDING: "makes embeddings. Use it at /v1/embeddings",
    ModelKind.RERANK: "ranks documents. Use it at /v1/rerank",
    ModelKind.TRANSCRIPTION: "transcribes speech. Use it at /v1/audio/transcriptions",
    ModelKind.SPEECH: "speaks text. Use it at /v1/audio/speech",
    ModelKind.AUDIO: "processes speech. Use it at /v1/audio/process",
    ModelKind.DIALOGUE: "replies to speech. Use it at /v1/audio/dialogue",
}


def wrong_model_kind(model: str, kind: ModelKind) -> Failure:
    """The error for a request to a route that does not serve this kind of model."""
    message = f"The model {model!r} cannot do this: it {_PURPOSES[kind]}."
    return Failure(FailureKind.WRONG_MODEL_KIND, message, "model")


@dataclass(frozen=True)
class TensorGroup:
    """How the ranks of a tensor-parallel group reach each other. Each field is by rank."""

    hosts: tuple[str, ...]  # The address at which the rank listens.
    devices: tuple[tuple[str | None, ...], ...] = ()  # Its RDMA device to each rank, for JACCL.

    @property
    def backend(self) -> Literal["ring", "jaccl"]:
        return "jaccl" if self.devices else "ring"


@dataclass(frozen=True)
class Shard:
    """Layers [start, stop) to load. The shard at 0 also has the embeddings and the output head."""

    start: int
    stop: int
    dtype: Dtype | None = None  # None keeps the checkpoint's.
    kv_bits: KvBits | None = None
    footprint: Footprint | None = None  # Its lease's terms, which its steps must stay within.
    store: str = ""  # The node's store, whose files are written to without changing any weight.


@dataclass(frozen=True)
class StageSpec:
    """A node, by its id, and the layers [start, stop) that it runs."""

    node: str
    start: int
    stop: int
    lease: int  # Bytes that it leases when idle. The lease grows with running sequences.
    # In a prefill pipeline: another pipeline on the node, whose weights it uses and does not lease.
    lender: str | None = None


@dataclass(frozen=True)
class SpeculativeConfig:
    """Where a pipeline's draft tokens come from."""

    lookup: bool = True
    model: str | None = None  # A draft model or draft head that is a model of its own.
    sparse_prefill: float | None = None  # The share of a long prompt to keep, chosen by `model`.
    has_bundled_head: bool = False  # Whether the head in the model's own checkpoint is used.
    is_automatic: bool = False  # Whether the drafter was found, not named, and so is optional.
    why: str = ""  # Why these, for users.
    size: int = 0  # The bytes that the drafter adds to the head's weights.

    @property
    def has_weights(self) -> bool:
        return self.has_bundled_head or self.model is not None

    @property
    def name(self) -> str:
        """What is in use, as users see it."""
        return (
            "mtp" if self.has_bundled_head else self.model or ("lookup" if self.lookup else "off")
        )


@dataclass(frozen=True)
class PipelineSpec:
    """One placement of a model: which nodes run which layers, and how.

    It never changes. Other nodes or cuts make another pipeline, with another id.
    """

    id: str
    model: str
    fingerprint: str  # Names the exact files of the model.
    dtype: Dtype | None
    stages: tuple[StageSpec, ...]  # The head first.
    devices: int = 1  # How many stages can compute at once.
    why_whole: str | None = None  # Why the model cannot be split, if it cannot.
    footprints: tuple[Footprint, ...] = ()  # By stage.
    kind: ModelKind = ModelKind.TEXT
    why: str = ""  # Why these nodes and cuts, for users.
    workers: tuple[str, ...] = ()  # The nodes that took work when it was planned.
    had_room: tuple[str, ...] = ()  # Those of them that could have held it whole.
    seconds: float = 0.0  # The predicted time to decode a token.
    min_nodes: int | None = None  # If a client asked for it.
    kv_bits: KvBits | None = None
    speculation: SpeculativeConfig = SpeculativeConfig()
    group: TensorGroup | None = None  # In tensor mode. Each stage is then a rank, with every layer.
    asked_mode: Mode | None = None  # If a client asked for one.
    replica: int = 0  # Tells a model's replicas apart. A later one has a higher number.
    is_prefill_only: bool = False  # It computes prompts for the whole copy on its head's node.

    def __post_init__(self) -> None:
        if not 0 < len(set(self.nodes)) == len(self.stages) == len(self.footprints):
            raise ValueError("a pipeline needs stages, each with its own node and a footprint")
        if self.group and len(self.group.hosts) != len(self.stages):
            raise ValueError("a group needs an address for each rank")

    @property
    def mode(self) -> Mode:
        return "tensor" if self.group else "pipeline"

    @property
    def offloads(self) -> bool:
        """Whether some of its experts stay on disk."""
        return any(footprint.experts for footprint in self.footprints)

    @property
    def droppable_bytes(self) -> int:
        """What its head could free by dropping a draft head that nobody named."""
        return self.speculation.size if self.speculation.is_automatic and not self.group else 0

    def without_draft_head(self) -> "PipelineSpec":
        """The same pipeline once its head has freed `droppable_bytes`."""
        size, stage, footprint = self.droppable_bytes, self.stages[0], self.footprints[0]
        why = "Its draft head was dropped, to make room for another model."
        return replace(
            self,
            stages=(replace(stage, lease=stage.lease - size), *self.stages[1:]),
            footprints=(replace(footprint, weights=footprint.weights - size), *self.footprints[1:]),
            speculation=SpeculativeConfig(is_automatic=True, why=why),
        )

    @property
    def may_move(self) -> bool:
        """Whether it may be replaced to fit a prompt. A group that a client asked for may not."""
        return not (self.group and self.asked_mode == "tensor")

    @property
    def nodes(self) -> list[str]:
        return [stage.node for stage in self.stages]

    @property
    def head(self) -> str:
        return self.stages[0].node


@dataclass(frozen=True)
class Device:
    """What a node computes on."""

    kind: Literal["metal", "cuda", "cpu"]
    name: str
    memory: int  # Bytes that a node may use unless told otherwise.


@dataclass(frozen=True)
class ExpertUse:
    """The experts of a stage that offloads. Each step counts an expert once, as a hit or a miss."""

    resident: int = 0  # The bytes of its pool.
    hits: int = 0
    misses: int = 0
    bytes_read: int = 0


@dataclass(frozen=True)
class MemoryUse:
    """A process's memory as MLX counts it, in bytes."""

    active: int = 0
    peak: int = 0
