"""The peer protocol: the state that nodes publish, and the methods that they call.

A field named `pipeline` holds a pipeline's id. Sizes are bytes, and a ttl is seconds.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from inference.core.footprint import KvBits
from inference.core.jobs import Job, JobResult
from inference.core.outputs import EngineOutput
from inference.core.request import EngineRequest
from inference.core.spec import Device, Dtype, ExpertUse, MemoryUse, Mode, PipelineSpec
from inference.core.step import Block, Packet
from inference.engine.stats import EngineStats
from inference.prefix_cache.offloader import BlockFile, WantedBlocks
from node.cluster.inventory import Inventory
from node.cluster.load import PipelineLoad, PromptDigest
from node.cluster.methods import Method
from node.cluster.requests import RequestSummary

Replicas = int | Literal["auto"]


class Phase(StrEnum):
    """Where a pipeline is in its life. A draining one finishes its requests and takes no more."""

    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"


class Condition(StrEnum):
    """A node's health, as it reports it."""

    WELL = "well"
    SHORT_OF_MEMORY = "short_of_memory"  # The machine is, even if the budget has room.
    STUCK = "stuck"  # Its executor hangs.
    LEAVING = "leaving"


@dataclass(frozen=True)
class PipelineStatus:
    """A pipeline, as its head announces it."""

    spec: PipelineSpec
    phase: Phase
    idle_since: float | None = None  # Unix time on the head. None while loading or busy.
    pinned: bool = False
    ttl: float | None = None
    loading_seconds: float = 0.0
    stats: EngineStats = field(default_factory=EngineStats)
    ready_since: float | None = None  # Unix time on the head.
    requests: int = 0  # Sequences or jobs, running or queued.
    replicas: Replicas | None = None  # If a load gave the number, in place of the model's setting.
    prefill: PipelineSpec | None = None  # The pipeline that helps it with long prompts.
    adapters: tuple[str, ...] = ()  # The ids of those that it has loaded.


@dataclass(frozen=True)
class MemoryClaim:
    """The memory that a queued load will lease, and the pipelines that must end first."""

    sizes: dict[str, int] = field(default_factory=dict)  # By node.
    victims: tuple[str, ...] = ()


@dataclass(frozen=True)
class QueuedLoad:
    """A model whose requests wait for memory. The lowest ticket in the cluster goes first."""

    model: str
    ticket: int
    claim: MemoryClaim


@dataclass(frozen=True)
class Lease:
    """The memory that one node has granted to one pipeline's stage."""

    pipeline: str
    model: str
    size: int
    layers: tuple[int, int] = (0, 0)
    weights: int = 0  # The part of `size` for weights. The rest is for caches and buffers.
    loaded: int = 0  # The bytes of weights loaded so far.
    is_retained: bool = False  # A lost pipeline's weights, held for the next.
    prefixes: int = 0  # Bytes of prefix cache beyond `size`, which count as free.
    is_prefill_only: bool = False  # Its stage ends as soon as any other lease needs the memory.
    experts: ExpertUse | None = None  # If it leaves some on disk.

    @property
    def counts_as_free(self) -> bool:
        return self.is_retained or self.is_prefill_only


@dataclass(frozen=True)
class NodeState:
    """Everything that a node publishes about itself in its heartbeats."""

    id: str
    name: str
    device: Device
    machine: str  # Nodes on one machine share its GPU.
    budget: int
    min_nodes: int = 1
    dtype: Dtype | None = None
    kv_bits: KvBits | None = None
    default_model: str | None = None
    allows_tensor: bool = False
    settings_problem: str | None = None  # Why its settings.toml is not in use.
    inventory: Inventory = field(default_factory=Inventory)
    reachable_peers: tuple[str, ...] = ()  # The peers that answer it.
    condition: Condition = Condition.WELL
    used: int = 0  # The part of the budget that is leased, prefix caches included.
    leases: tuple[Lease, ...] = ()
    placements: tuple[PipelineStatus, ...] = ()  # The pipelines of which it is the head.
    queued_loads: tuple[QueuedLoad, ...] = ()  # Of the models that it places.
    memory: MemoryUse = field(default_factory=MemoryUse)
    sequences: int = 0  # How many have a KV cache on this node.
    rtt_ms: dict[str, float] = field(default_factory=dict)  # By peer.
    started_at: float = 0.0  # Unix time.
    history: bytes = b""  # The digest of the events that it knows.
    requests: RequestSummary = field(default_factory=RequestSummary)  # Of its own clients.

    @property
    def device_id(self) -> str:
        """The same for nodes that compete for one GPU."""
        return self.id if self.device.kind == "cpu" else self.machine

    @property
    def takes_work(self) -> bool:
        return self.condition not in (Condition.LEAVING, Condition.STUCK)


@dataclass(frozen=True)
class PlaceModel:
    """Asks the placer for a ready pipeline of a model."""

    model: str
    min_nodes: int | None = None
    is_explicit_load: bool = False  # Try even if the last load failed.
    mode: Mode | None = None
    prompt: Annotated[int, Field(ge=0)] = 0  # Tokens that the pipeline must have room for.
    # Otherwise a model may load without room for the prompt while busy models hold that memory, so
    # that shorter prompts need not wait. It then has to move.
    insists_on_prompt: bool = False

    @property
    def required_mode(self) -> Mode | None:
        """The mode that a client's load demands. In a replay the mode is only a preference."""
        return self.mode if self.is_explicit_load else None

    def accepts(self, spec: PipelineSpec) -> bool:
        return self.required_mode in (None, spec.mode)


@dataclass(frozen=True)
class Reserve:
    """Asks a node for a lease of `size` bytes, or to resize the lease to that."""

    spec: PipelineSpec
    size: int
    replacing: tuple[str, ...] = ()  # Pipelines marked for eviction, whose memory counts as free.

    def __post_init__(self) -> None:
        if self.size < 0:
            raise ValueError("a lease cannot be negative")


@dataclass(frozen=True)
class PrefixLease:
    """Asks a node for `size` bytes in all for a pipeline's prefix cache."""

    pipeline: str
    size: Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class ShrinkPrefixCache:
    """Asks a head to drop a fraction of its prefix cache, and whether to offload that first."""

    pipeline: str
    fraction: Annotated[float, Field(ge=0, le=1)]
    offload: bool = True


@dataclass(frozen=True)
class FetchBlocks:
    """Asks a stage to read blocks from the disk tier, for a sequence that will start from them."""

    pipeline: str
    sequence: int
    blocks: tuple[Block, ...]
    source: PipelineSpec | None = None  # A pipeline whose stages' memory to read instead.


@dataclass(frozen=True)
class ExportBlocks:
    """Asks a stage for those of the wanted parts of blocks that it has in memory."""

    pipeline: str
    wanted: WantedBlocks


@dataclass(frozen=True)
class ReadLayerBlock:
    """Asks a node for the file on its disk that holds one layer cache's part of a block."""

    block: Block
    cache_index: int


@dataclass(frozen=True)
class Unload:
    """Asks a head to end a pipeline: after its running requests, or at once if `force`."""

    pipeline: str
    force: bool = False
    why: str = ""  # For the cluster's history, if it was not a user's wish.


@dataclass(frozen=True)
class SetTtl:
    """Sets how long a pipeline may stay idle before it is unloaded."""

    pipeline: str
    ttl: float


@dataclass(frozen=True)
class SetReplicas:
    """Tells one replica how many its model is to have, for as long as it stays loaded."""

    pipeline: str
    replicas: Replicas


@dataclass(frozen=True)
class AskLoad:
    """Asks a head for its load. It leaves out the requests of `ingress`, which counts its own."""

    pipeline: str
    prompt: PromptDigest
    ingress: str


@dataclass(frozen=True)
class Choose:
    """Tells a head that `ingress` has chosen its pipeline for a request."""

    pipeline: str
    ingress: str


@dataclass(frozen=True)
class Release:
    """Ends a node's stage of a pipeline. `keep_weights` leaves them briefly for its replacement."""

    pipeline: str
    keep_weights: bool = False


@dataclass(frozen=True)
class RunJob:
    """Asks a head to run a job on a model that does not generate, such as an embedding model."""

    pipeline: str
    job: Job
    ingress: str = ""  # The node that routed it.
    tenant: str = ""


@dataclass(frozen=True)
class Generate:
    """Asks a head to generate one sequence."""

    pipeline: str
    request: EngineRequest
    ttl: float | None = None  # Set by the request's profile. It holds until the next request.
    ingress: str = ""  # The node that routed it.


# To the placer. Replies once the pipeline is ready.
PLACE = Method[PlaceModel, PipelineSpec]("place", PlaceModel, PipelineSpec)
# To the placer. Replies once a model has its fixed number of replicas, or all that fit.
SCALE = Method[str, None]("scale", str, None)

# To a head. A request that is a string is a pipeline's id.
START = Method[PipelineSpec, None]("start", PipelineSpec, None)
AWAIT_READY = Method[str, None]("await_ready", str, None)
GENERATE = Method[Generate, EngineOutput]("generate", Generate, EngineOutput)
RUN_JOB = Method[RunJob, JobResult]("run_job", RunJob, JobResult)
SET_TTL = Method[SetTtl, None]("set_ttl", SetTtl, None)
SET_REPLICAS = Method[SetReplicas, None]("set_replicas", SetReplicas, None)
ASK_LOAD = Method[AskLoad, PipelineLoad]("ask_load", AskLoad, PipelineLoad)
# Replies with how often other ingresses have chosen the pipeline.
CHOOSE = Method[Choose, int]("choose", Choose, int)
UNLOAD = Method[Unload, None]("unload", Unload, None)
# Ends the pipeline at once, so that its requests are replayed on its replacement.
HAND_OVER = Method[str, None]("hand_over", str, None)
# Replies once the head's lease has shrunk. Running requests go on.
DROP_DRAFT_HEAD = Method[str, None]("drop_draft_head", str, None)
# Replies once the stages have freed the memory.
SHRINK_PREFIX_CACHE = Method[ShrinkPrefixCache, None]("shrink_prefixes", ShrinkPrefixCache, None)

# To a head: eviction in two phases. Marking fails unless the pipeline is idle or an extra replica,
# and makes new requests wait for one of the other two calls.
MARK_FOR_EVICTION = Method[str, None]("mark_for_eviction", str, None)
EVICT = Method[str, None]("evict", str, None)
CANCEL_EVICTION = Method[str, None]("cancel_eviction", str, None)

# To any stage.
RESERVE = Method[Reserve, None]("reserve", Reserve, None)
RESIZE = Method[Reserve, None]("resize", Reserve, None)
LOAD = Method[str, None]("load", str, None)
PACKETS = Method[str, Packet]("packets", str, Packet)  # The stage's output: one edge of the ring.
RELEASE = Method[Release, None]("release", Release, None)
LEASE_PREFIXES = Method[PrefixLease, int]("lease_prefixes", PrefixLease, int)
RECLAIM_PREFIXES = Method[PrefixLease, None]("reclaim_prefixes", PrefixLease, None)
FETCH_BLOCKS = Method[FetchBlocks, int]("fetch_blocks", FetchBlocks, int)
EXPORT_BLOCKS = Method[ExportBlocks, BlockFile]("export_blocks", ExportBlocks, BlockFile)

# To any node.
READ_LAYER_BLOCK = Method[ReadLayerBlock, bytes]("read_layer_block", ReadLayerBlock, bytes)
CLEAR_DISK = Method[None, None]("clear_disk", None, None)
