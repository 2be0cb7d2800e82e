"""Models that need no MLX, and the services that would need a disk or a device."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inference.backend.loader.resident import ResidentWeights
from inference.core.failures import Failure, FailureKind
from inference.core.footprint import LayerSize, ModelProfile, PrefillCosts, PrefixCosts
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest, Tokens
from inference.core.spec import MemoryUse, PipelineSpec, Shard
from inference.core.step import (
    Block,
    CacheOp,
    EvictBlocks,
    LoadBlocks,
    Packet,
    Rewind,
    SaveBlocks,
    Step,
    StepKind,
)
from inference.prefix_cache.disk import LayerBlock
from inference.prefix_cache.offloader import WantedBlocks
from node.cluster.messages import NodeState
from node.cluster.view import ClusterView
from node.models.describer import ModelInfo
from node.models.draft_heads import BundledHead
from node.placement.policy.plans import PlacementSearch
from node.placement.policy.rings import Candidate

MB = 10**6
PROFILE = ModelProfile((LayerSize(100 * MB, 2000, 0, 2000),) * 6, 50 * MB, (1, 2, 3, 4, 5))
JOB_SECONDS, LOAD_SECONDS = 0.02, 1.0


def next_token(history: Sequence[int]) -> int:
    """The toy model. It hashes the whole history, so that a lost or repeated token shows."""
    return hashlib.sha256(bytes(history)).digest()[0]


def reply_to(prompt: Tokens, length: int) -> list[int]:
    """The reply that an undisturbed pipeline gives."""
    history = list(prompt)
    for _ in range(length):
        history.append(next_token(history))
    return history[len(prompt) :]


class ToyShard:
    """A LoadedShard whose KV cache is the list of a sequence's tokens.

    `step_error` gives the error, if any, with which MLX fails a step. As in a ModelShard, an error
    travels on in the packet, and frees the caches of the step's sequences.
    """

    vocabulary, supports_batching, prefix_costs = 256, True, PrefixCosts(12_000)
    prefill_costs = PrefillCosts()
    supports_speculation, supports_batched_speculation, profile = True, True, PROFILE
    draft_rows, draft_failure = 0, ""

    def __init__(
        self, step_error: Callable[[], str | None] = lambda: None, layers: range = range(1)
    ) -> None:
        self._step_error, self._layers = step_error, layers
        self._fetched: dict[int, dict[str, list[int]]] = {}
        self._caches: dict[int, list[int]] = {}
        self._blocks: dict[str, list[int]] = {}
        self._sampled: dict[int, int] = {}
        self._results: dict[int, list[list[OutputToken]] | Failure] = {}

    @property
    def sequences(self) -> int:
        return len(self._caches)

    @property
    def tokens(self) -> int:
        """How many have KV here, for a sequence or in the prefix cache."""
        return sum(map(len, (*self._caches.values(), *self._blocks.values())))

    def forward(self, packet: Packet) -> Packet:
        step, error = packet.step, packet.error
        for operation in step.operations:
            with suppress(KeyError):  # After a failed step. A sequence that needed it fails below.
                self._apply(operation)
        for sequence in step.free:
            self._caches.pop(sequence, None)
            self._fetched.pop(sequence, None)
        for row in step.rows:
            cache = self._caches.setdefault(row.sequence, [])
            if row.start != len(cache):
                error = error or f"The step starts at {row.start}, and the cache at {len(cache)}."
            cache += row.tokens or [self._sampled.get(row.sequence, 0)]
        if not step.rows or not (error := error or self._step_error()):
            return packet
        for row in step.rows:
            del self._caches[row.sequence]
        return replace(packet, hidden=b"", error=error)

    def begin(self, step: Step, requests: Sequence[EngineRequest]) -> Packet:
        packet = self.forward(Packet(step, b"hidden"))
        self._results[step.id] = results = [list[OutputToken]() for _ in step.rows]
        for row, result in () if packet.error else zip(step.rows, results, strict=True):
            if step.kind is StepKind.DECODE:
                self._sampled[row.sequence] = next_token(self._caches[row.sequence])
                result.append(OutputToken(self._sampled[row.sequence], 0.0))
            elif step.kind is StepKind.VERIFY:
                cache = self._caches[row.sequence]
                ends = range(max(row.num_committed, row.start + 1), len(cache) + 1)
                result += (OutputToken(next_token(cache[:end]), 0.0) for end in ends)
        self._keep_error(packet)
        return packet

    def read(self, step: Step) -> list[list[OutputToken]] | Failure:
        return self._results.pop(step.id)

    def finish(self, packet: Packet) -> None:
        if packet.step.kind is StepKind.VERIFY and not packet.hidden:  # It was cancelled.
            self._results[packet.step.id] = [[] for _ in packet.step.rows]
        self._keep_error(packet)

    def storage_indices_of(self, block: Block) -> list[int]:
        return list(self._layers)

    def export(self, wanted: WantedBlocks) -> dict[tuple[str, int], LayerBlock]:
        return {
            (block, layer): LayerBlock("", {"tokens": np.array(self._blocks[block])})
            for block in wanted
            for layer in wanted[block]
            if block in self._blocks and layer in self._layers
        }

    def hold(self, sequence: int, pieces: Mapping[str, dict[int, LayerBlock]]) -> None:
        for block, parts in pieces.items():
            tokens = parts[self._layers[-1]].arrays["tokens"].tolist()
            self._fetched.setdefault(sequence, {})[block] = tokens

    def prebuild_graphs(self) -> None: ...

    def load_draft(self, *arguments: object) -> None: ...

    def drop_draft(self) -> None: ...

    def close(self) -> None: ...

    def _keep_error(self, packet: Packet) -> None:
        if packet.error:
            message = f"The model failed on this request: {packet.error}"
            self._results[packet.step.id] = Failure(FailureKind.INTERNAL, message)

    def _apply(self, operation: CacheOp) -> None:
        match operation:
            case SaveBlocks(sequence, blocks, staying):
                cache = self._caches[sequence]
                self._blocks |= {b.id: cache[b.start : b.stop] for b in blocks[:staying]}
            case LoadBlocks(sequence, blocks, length):
                held = self._blocks | self._fetched.pop(sequence, {})
                tokens = [token for block in blocks for token in held[block.id]]
                self._caches[sequence] = tokens[:length]
            case EvictBlocks(ids):
                self._blocks = {key: b for key, b in self._blocks.items() if key not in ids}
            case Rewind(sequence, length):
                del self._caches[sequence][length:]


class ToyBackend:
    """A Backend that is also its own executor, on which each job takes JOB_SECONDS."""

    def __init__(self) -> None:
        self.executor, self.jobs_done, self._free_at = self, 0, 0.0
        self.held: dict[int, int] = {}  # Bytes of weights, by the id of their ResidentWeights.
        self._shards: dict[ToyShard, Shard] = {}
        self.slowdown = 1.0  # Faults that a scenario injects.
        self.step_error: str | None = None
        self.load_error: Exception | None = None

    @property
    def cache_bytes(self) -> int:
        return sum(PROFILE.cache_bytes(s.start, s.stop, t.tokens) for t, s in self._shards.items())

    def submit(self, job: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        def work() -> None:
            self.jobs_done += 1
            if not future.cancelled():
                try:
                    future.set_result(job(*args))
                except Exception as error:  # noqa: BLE001 (raised again where it is awaited)
                    future.set_exception(error)

        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._free_at = max(self._free_at, loop.time()) + JOB_SECONDS * self.slowdown
        loop.call_at(self._free_at, work)
        return future

    run = submit

    def new_queue(self) -> "ToyBackend":
        return self

    def close(self) -> None: ...

    async def load(
        self, path: Path, shard: Shard, resident: ResidentWeights, disk: None
    ) -> ToyShard:
        self.held[id(resident)] = PROFILE.weight_bytes(shard.start, shard.stop)
        await asyncio.sleep(LOAD_SECONDS * self.slowdown)
        if self.load_error:
            raise self.load_error
        loaded = ToyShard(lambda: self.step_error, range(shard.start, shard.stop))
        self._shards[loaded] = shard
        return loaded

    async def unload(self, *loaded: object) -> None:
        def free() -> None:
            self._shards = {toy: s for toy, s in self._shards.items() if toy not in loaded}
            for each in loaded:
                self.held.pop(id(each), None)

        await self.submit(free)

    async def memory_use(self) -> MemoryUse:
        await self.submit(int)
        return MemoryUse(sum(self.held.values()))

    async def limit_memory(self, budget: int, wired: int) -> None: ...


class ToyRegistry:
    """A ModelRegistry in which every node has every model, each of the size of PROFILE."""

    store_folder = Path("store")

    def __init__(self, view: ClusterView) -> None:
        self._view = view
        self.fingerprint = "first"  # Of every model's files.
        self.head = BundledHead()
        self.describe_error: Exception | None = None  # Faults that a scenario injects.
        self.fetch_error: Exception | None = None

    def ids(self) -> list[str]:
        return []

    def sources(self, model: str) -> list[NodeState]:
        return list(self._view.nodes.values())

    def is_outdated(self, spec: PipelineSpec) -> bool:
        return spec.fingerprint != self.fingerprint

    async def stamp(self, model: str) -> str:
        return model

    async def describe(self, model: str) -> ModelInfo:
        if self.describe_error:
            raise self.describe_error
        return ModelInfo(self.fingerprint, None, PROFILE, context=4096, head=self.head)

    async def shard_folder(self, spec: PipelineSpec, shard: Shard) -> Path:
        if self.fetch_error:
            raise self.fetch_error
        return Path()

    async def draft_folder(self, spec: PipelineSpec) -> Path:
        return Path()


class ToyProfiler:
    """A Profiler with given speeds for each node. Placement sees no measured links."""

    def __init__(
        self, view: ClusterView, speeds: Mapping[str, float], prefill_speeds: Mapping[str, float]
    ) -> None:
        self._view, self._speeds, self._prefill_speeds = view, speeds, prefill_speeds

    def prefill_speed(self, node: NodeState) -> float | None:
        return self._prefill_speeds.get(node.id)

    def bandwidth(self, sender: str, receiver: str) -> float:
        return 1e9

    def placement_search(self, held: Mapping[str, range] | None = None) -> PlacementSearch:
        candidates = [
            Candidate(n.id, n.budget, False, self._speeds[n.id], (held or {}).get(n.id, range(0)))
            for n in self._view.nodes.values()
        ]
        return PlacementSearch(candidates, {})
