"""The peer protocol: what nodes publish, and what they ask of each other."""

from dataclasses import dataclass, field
from enum import StrEnum

from inference.events import Progress
from inference.request import Journal
from inference.spec import Device, Dtype, MemoryUse, PipelineSpec
from inference.step import Packet
from node.cluster.codec import Method
from node.weights.inventory import Inventory


class Phase(StrEnum):
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"


@dataclass(frozen=True)
class Placement:
    """A pipeline, as its head announces it."""

    spec: PipelineSpec
    phase: Phase


@dataclass(frozen=True)
class Lease:
    pipeline: str
    model: str
    size: int


@dataclass(frozen=True)
class NodeState:
    id: str
    name: str
    device: Device
    machine: str  # Nodes on one machine share its GPU.
    budget: int
    min_nodes: int = 1
    dtype: Dtype | None = None
    default_model: str | None = None
    inventory: Inventory = field(default_factory=Inventory)
    leases: tuple[Lease, ...] = ()
    placements: tuple[Placement, ...] = ()  # Of which it is the head.
    memory: MemoryUse = field(default_factory=MemoryUse)
    sequences: int = 0  # With a cache here.
    rtt_ms: dict[str, float] = field(default_factory=dict)

    @property
    def used(self) -> int:
        return sum(lease.size for lease in self.leases)


@dataclass(frozen=True)
class PlaceModel:
    model: str
    min_nodes: int | None = None


@dataclass(frozen=True)
class Generate:
    pipeline: str
    journal: Journal


# To a placer. Answers once the pipeline is ready.
PLACE = Method[PlaceModel, PipelineSpec]("place", PlaceModel, PipelineSpec)

# To a head. Where the request is a string, it is a pipeline's id.
START = Method[PipelineSpec, None]("start", PipelineSpec, None)
AWAIT_READY = Method[str, None]("await_ready", str, None)
GENERATE = Method[Generate, Progress]("generate", Generate, Progress)
UNLOAD = Method[str, None]("unload", str, None)

# To any stage.
RESERVE = Method[PipelineSpec, None]("reserve", PipelineSpec, None)
LOAD = Method[str, None]("load", str, None)
PACKETS = Method[str, Packet]("packets", str, Packet)  # One edge of the ring.
RELEASE = Method[str, None]("release", str, None)
