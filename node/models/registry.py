"""The node's interface to models by id, wherever in the cluster their files are."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TypeVar

from inference.backend.base.model_kinds import kind_of
from inference.backend.gateway import Backend
from inference.core.adapters import AdapterRevision
from inference.core.concurrency import together
from inference.core.failures import Failure, FailureKind
from inference.core.footprint import ModelProfile, RankProfile
from inference.core.spec import Dtype, ModelKind, PipelineSpec, Shard, SpeculativeConfig
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import read_card, read_input_limit
from networking.transport.hub import is_repo_id
from node.base.config import Config, format_size
from node.base.tasks import SingleFlight, VersionedCache
from node.cluster.inventory import ModelRevision, is_outdated
from node.cluster.messages import NodeState
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.adapter_files import AdapterFiles
from node.models.catalog import Catalog, notice_loss
from node.models.disk_speed import DiskSpeeds
from node.models.downloader import WeightDownloader
from node.models.draft_heads import (
    BundledHead,
    declares_head,
    head_bytes,
    may_have_assistant,
    may_hold_head,
)
from node.models.folder_comparison import FolderComparer
from node.models.local_store import REMOVE, SUMMARY, LocalModel, LocalModelStore
from node.models.storage.entry import StoreEntry
from node.models.storage.files import is_adapter
from node.models.storage.manifest import (
    ModelSummary,
    has_template_file,
    loaded_size,
    malformed_as_unusable,
    own_weights,
    summarize,
    unsplit_profile,
)
from node.models.storage.pieces import pieces_in, size_of
from node.models.transfers import CANCEL_DOWNLOADS, CancelDownloads, Transfers
from node.models.updates import ModelUpdater, PullResult

log = logging.getLogger(__name__)

T = TypeVar("T")
Tensor = tuple[str, str]  # A file's name, and a tensor's name in it.

MAX_CACHED_TOKENIZERS = 8
MAX_CACHED_DESCRIPTIONS = 4096  # If a list has more models, each list builds them again.
MAX_PULLS = 16  # At once. A pull goes on when its client hangs up.
RESCAN_SECONDS = 3.0
# The most weights fetched just to profile a model that reads some tensors as it is built.
MAX_BYTES_BEFORE_PLACEMENT = 16 * 2**20


@dataclass(frozen=True)
class ModelInfo:
    """What placing a model needs to know about it, learned without loading its weights."""

    fingerprint: str
    dtype: Dtype | None  # None keeps the checkpoint's own.
    profile: ModelProfile
    kind: ModelKind = ModelKind.TEXT
    speculation: SpeculativeConfig = field(default_factory=SpeculativeConfig)
    context: int = 0  # The most tokens that the model itself takes; 0 if it reads no text.
    head: BundledHead = field(default_factory=BundledHead)
    without_head: "ModelInfo | None" = None  # What to place if an optional head does not fit.


class ModelRegistry:
    """Describes models, and gives loaders a folder with the weights that they need.

    Whatever is missing is fetched on demand. Descriptions are cached until the files change.
    """

    def __init__(self, config: Config, view: ClusterView, rpc: Rpc, backend: Backend) -> None:
        self._config, self._view, self._rpc, self._backend = config, view, rpc, backend
        self._local_store = LocalModelStore(config, view, rpc)
        self.store_folder = self._local_store.store.folder
        self.disk_speeds = DiskSpeeds(rpc, self._local_store, config.home)
        self._comparer = FolderComparer(view, rpc, self._local_store)
        self._transfers = transfers = Transfers(view, rpc)
        self._downloader = WeightDownloader(view, rpc, self._local_store, self._comparer, transfers)
        self._on_disk = self._local_store.on_disk
        self._catalog = catalog = Catalog(config, view, rpc, self._local_store, self._downloader)
        self.ids, self.copies, self.not_found = catalog.ids, catalog.copies, catalog.not_found
        self.look_for, self.preferred_copy = catalog.look_for, catalog.preferred_copy
        self.may_download = catalog.may_download
        self._updater = ModelUpdater(view, rpc, catalog, self._local_store, self._downloader)
        self.adapters = AdapterFiles(
            catalog, self._local_store, self._downloader, backend, self._loadable_path
        )
        self._input_processors = VersionedCache[InputProcessor](MAX_CACHED_TOKENIZERS)
        self._summaries = VersionedCache[ModelSummary](MAX_CACHED_DESCRIPTIONS)
        self._profiles = VersionedCache[ModelProfile](MAX_CACHED_DESCRIPTIONS)
        self._heads = VersionedCache[BundledHead](MAX_CACHED_DESCRIPTIONS)
        self._rank_profiles = VersionedCache[RankProfile | str](MAX_CACHED_DESCRIPTIONS)
        self._pulling = SingleFlight[PullResult]()

    async def run(self) -> None:
        await self._on_disk(self._local_store.store.remove_leftovers)
        jobs = self.rescan, self._comparer.compare_loaded, self._updater.settle
        await together(*map(_periodically, jobs))

    async def rescan(self) -> None:
        await self._local_store.rescan()

    def sources(self, model: str) -> list[NodeState]:
        """The nodes that can get the model's weights: all if the model may exist, else none."""
        known = self._catalog.preferred_copy(model) or is_repo_id(model)
        return list(self._view.nodes.values()) if known else []

    async def stamp(self, model: str) -> str:
        """A cheap string that changes when the model's files do. Empty for an unknown model."""
        await self._local_store.refresh(model)
        return chosen[1].stamp if (chosen := self._catalog.preferred_copy(model)) else ""

    async def summary(self, model: str) -> ModelSummary:
        if cached := self._cached_if_files_gone(self._summaries, model):
            return cached

        async def ask() -> ModelSummary:
            node, copy = await self._catalog.locate(model)
            return await self._summaries.get(
                model, copy.stamp, lambda: self._rpc.call(node, SUMMARY, model)
            )

        return await self._despite_losses(ask)

    async def kind(self, model: str) -> ModelKind:
        summary = await self.summary(model)
        with malformed_as_unusable():
            return kind_of(summary.config, summary.files, model)

    async def has_template_file(self, model: str) -> bool:
        """Whether this node's copy of `model` holds a chat template. It loads no tokenizer."""
        local = await self._local_store.best(model)
        return await self._on_disk(has_template_file, local.path, local.names)

    def is_outdated(self, spec: PipelineSpec) -> bool:
        """Whether the model's files have changed since `spec` was placed. It reads no disk."""
        return is_outdated(spec.fingerprint, [copy for _, copy in self.copies(spec.model)])

    async def input_processor(self, model: str) -> InputProcessor:
        """The model's input processor: its tokenizer, chat template and model card."""
        return (await self.current_input_processor(model))[1]

    async def current_input_processor(self, model: str) -> tuple[str, InputProcessor]:
        """The fingerprint of the revision that a new request should use, and its input processor.

        That is the loaded revision, unless it is outdated.
        """

        async def read(fingerprint: str) -> tuple[str, InputProcessor]:
            return fingerprint, await self.input_processor_of(ModelRevision(model, fingerprint))

        async def look_again() -> tuple[str, InputProcessor]:
            return await read((await self._catalog.revision(model)).fingerprint)

        if fingerprint := self._announced_fingerprint(model):
            with suppress(Failure):  # The files may have changed or gone since they were announced.
                return await read(fingerprint)
        return await self._despite_losses(look_again)

    async def input_processor_of(self, revision: ModelRevision) -> InputProcessor:
        """The input processor of exactly `revision`."""
        may_download = self._catalog.may_download(revision.model)

        async def read() -> InputProcessor:
            local = await self._downloader.manifest(revision, may_download=may_download)
            folder = await self._loadable_path(local)
            card = await self._parse(read_card, folder)
            processor = InputProcessor(card, await self._backend.tokenizer(folder))
            await self._on_disk(local.files)  # Raises if the folder has changed meanwhile.
            return processor

        return await self._input_processors.get(revision.model, revision.fingerprint, read)

    async def adapter_revision(self, adapter: str) -> AdapterRevision:
        """An adapter's current files. It asks their node, so as to see a retraining at once."""
        revision = await self._despite_losses(lambda: self._catalog.revision(adapter))
        return AdapterRevision(adapter, revision.fingerprint)

    def _announced_fingerprint(self, model: str) -> str | None:
        """The fingerprint for a new request, if the view tells it without a scan or a call."""
        if (serving := self._view.serving(model)) and not self.is_outdated(serving.spec):
            return serving.spec.fingerprint
        if not (chosen := self._catalog.preferred_copy(model)):
            return None
        _, copy = chosen
        return copy.fingerprint or (copy.stamp if len(self._view.nodes) == 1 else None)

    async def describe(self, model: str) -> ModelInfo:
        """Profile the model from its manifest. Raises a Failure if it cannot be run."""
        revision = await self._catalog.revision(model)
        may_download = self._catalog.may_download(model)
        local = await self._downloader.manifest(revision, may_download=may_download)
        return await self.describe_copy(local, revision, await self._loadable_path(local))

    async def describe_copy(
        self, local: LocalModel, revision: ModelRevision, folder: Path
    ) -> ModelInfo:
        """Like `describe`, for files that the cluster need not use. Loaders read `folder`."""
        model, fingerprint = revision.model, revision.fingerprint
        card = await self._parse(read_card, folder)
        dtype = _cluster_dtype(list(self._view.nodes.values()), card.quantized)
        summary = await self._on_disk(summarize, local.path, local.names)
        with malformed_as_unusable():
            kind = kind_of(summary.config, summary.files, model)
        profile = await self._profiles.get(
            (model, dtype), fingerprint, lambda: self._profile(local, folder, kind, dtype)
        )
        context = card.context if kind.generates else 0
        if kind in (ModelKind.EMBEDDING, ModelKind.RERANK):
            context = await self._parse(read_input_limit, folder)
        head = await self._head(local, fingerprint, dtype) if kind.generates else BundledHead()
        return ModelInfo(fingerprint, dtype, profile, kind, context=context, head=head)

    async def loaded_size(self, model: str, dtype: Dtype | None) -> int:
        """The bytes that all of the model's weights take in memory as `dtype`."""
        local = await self._catalog.local_manifest(model)
        folder = await self._loadable_path(local)
        return await self._on_disk(loaded_size, folder, local.names, dtype)

    async def rank_profile(self, model: str, info: ModelInfo, size: int) -> RankProfile | str:
        """One rank's profile in a tensor-parallel group of `size`, or why there can be none."""

        def job(folder: Path) -> RankProfile | str:
            from inference.backend.loader.tensor_parallel import rank_profile

            trust = self._config.trust_remote_code
            return rank_profile(folder, info.dtype, size, trust_remote_code=trust)

        async def probe() -> RankProfile | str:
            return await self._backend.executor.run(job, await self.header_folder(model))

        return await self._rank_profiles.get((model, info.dtype, size), info.fingerprint, probe)

    async def header_folder(self, model: str) -> Path:
        """A folder with the small files and safetensors headers. Weights may read as zeros."""
        return await self._loadable_path(await self._catalog.local_manifest(model))

    async def shard_folder(self, spec: PipelineSpec, shard: Shard) -> Path:
        """A folder from which `shard` can be loaded. Only the tensors that it needs are fetched."""

        async def needed(local: LocalModel, tensors: set[Tensor]) -> set[Tensor]:
            folder = await self._loadable_path(local)
            summary = await self._on_disk(summarize, folder, local.names)
            if kind_of(summary.config, summary.files, spec.model).generates:
                tensors -= await self._backend.executor.run(self._unneeded_tensors, folder, shard)
            own = await self._on_disk(own_weights, spec.model, folder, local.names)
            return {tensor for tensor in tensors if tensor[0] in own}

        return await self._folder_with(ModelRevision(spec.model, spec.fingerprint), needed)

    async def draft_folder(self, spec: PipelineSpec) -> Path:
        """A folder from which the pipeline's draft model or draft head can be loaded."""

        async def needed(local: LocalModel, tensors: set[Tensor]) -> set[Tensor]:
            if not (head := await self._head(local, spec.fingerprint, spec.dtype)).tensors:
                message = "This node's copy of the model lacks the file that holds it."
                raise Failure(FailureKind.WEIGHTS_UNAVAILABLE, message, "model")
            return {tensor for tensor in tensors if tensor[1] in head.tensors}

        is_optional = spec.speculation.is_automatic
        if draft := spec.speculation.model:
            return await self.whole_folder(draft, is_optional=is_optional)
        revision = ModelRevision(spec.model, spec.fingerprint)
        return await self._folder_with(revision, needed, is_optional=is_optional)

    async def bundled_head(self, model: str) -> BundledHead:
        """What the model's files say of its draft head. It does not build the model."""
        local = await self._catalog.local_manifest(model)
        return await self._head(local, local.fingerprint or local.stamp, None)

    async def whole_folder(self, model: str, *, is_optional: bool = False) -> Path:
        """A folder with all the weights, for a model that runs on this node alone."""
        local = await self._whole_source(model)
        if isinstance(local, StoreEntry):
            await self._check_fit(local, self._view.own.budget)
            await self._fill_whole(local, self._catalog.may_download(model), is_optional)
        return await self._loadable_path(local)

    async def pull(self, model: str, *, by_owner: bool = False, update: bool = False) -> PullResult:
        """Give this node a whole copy. With `update`, first move all nodes to the newest commit.

        With `by_owner`, this works with downloads off, and for a model that does not fit yet.
        """

        async def check_fit(local: LocalModel) -> None:
            if not by_owner:
                await self._check_fit(local, sum(n.budget for n in self._view.nodes.values()))

        async def check_new(local: LocalModel) -> None:
            await check_fit(local)
            if is_adapter(local.names):  # It is checked against a base when it is used with one.
                return
            folder = await self._loadable_path(local)
            info = await self.describe_copy(local, ModelRevision(model, local.stamp), folder)
            if info.kind.generates:
                await self._backend.tokenizer(folder)

        async def fetch() -> PullResult:
            moved = await self._updater.update(model, by_owner, check_new) if update else None
            if moved and moved.fetched is not None:
                return moved
            local, fetched = await self._whole_source(model, by_owner), 0
            if isinstance(local, StoreEntry):
                await check_fit(local)
                await self._on_disk(local.mark_pulled)
                may_download = by_owner or self._catalog.may_download(model)
                fetched = await self._fill_whole(local, may_download)
                await self._view.membership.refresh()
            commit = ModelRevision(model, local.stamp).commit
            return PullResult(moved.previous if moved else commit, commit, fetched)

        key = model, by_owner, update
        if key not in self._pulling.keys and len(self._pulling.keys) >= MAX_PULLS:
            message = f"This node is pulling {MAX_PULLS} models, its limit. Wait for one to finish."
            raise Failure(FailureKind.BUSY, message)
        return await self._pulling.run(
            key, lambda: self._transfers.attempt(model, self._despite_losses(fetch))
        )

    async def cancel_downloads(self, model: str, *, is_removal: bool = False) -> list[str]:
        """End every node's downloads of `model`, and return the ids of the nodes that had one."""
        nodes, request = list(self._view.nodes), CancelDownloads(model, is_removal)
        had_one = await together(*(self._rpc.call(n, CANCEL_DOWNLOADS, request) for n in nodes))
        await self._view.membership.refresh()
        return list(compress(nodes, had_one))

    async def remove(self, model: str) -> int:
        """Delete the model from every live node's store, and return the bytes freed."""
        await self.cancel_downloads(model, is_removal=True)
        nodes = self._view.nodes
        freed = await together(*(self._rpc.call(node, REMOVE, model) for node in nodes))
        await self._view.membership.refresh()
        return sum(freed)

    async def _profile(
        self, local: LocalModel, folder: Path, kind: ModelKind, dtype: Dtype | None
    ) -> ModelProfile:
        """Profile a model. If building it reads a few real tensors, fetch those and try again."""
        if not kind.generates:
            await self._backend.check_task_model(folder, kind, dtype)
            return unsplit_profile(await self._on_disk(loaded_size, folder, local.names, dtype))
        try:
            return await self._backend.profile(folder, dtype)
        except Failure:
            if not isinstance(local, StoreEntry):
                raise
            tensors = await self._on_disk(local.tensors)
            read = await self._backend.executor.run(self._tensors_read_in_building, folder)
            wanted = {piece for tensor in read for piece in tensors.get(tensor, ())}
            if not 0 < size_of(wanted) <= MAX_BYTES_BEFORE_PLACEMENT:
                raise
        may_download = self._catalog.may_download(local.model)
        await self._downloader.fill(local, wanted, may_download=may_download)
        return await self._backend.profile(folder, dtype)

    async def _head(self, local: LocalModel, fingerprint: str, dtype: Dtype | None) -> BundledHead:
        async def find() -> BundledHead:
            config = (await self._on_disk(summarize, local.path, local.names)).config
            names = [name for _, name in await self._on_disk(local.tensors)]
            with malformed_as_unusable():
                if not may_hold_head(config, names):
                    return BundledHead(may_have_assistant=may_have_assistant(config))
                is_declared, caches = declares_head(config), head_bytes(config, dtype)
            if (tensors := await self._backend.head_tensors(config, names)) is None:
                return BundledHead(is_declared, is_supported=False)
            size = await self._on_disk(loaded_size, local.path, local.names, dtype, tensors)
            return BundledHead(is_declared, True, frozenset(tensors), size + caches)

        return await self._heads.get((local.model, dtype), fingerprint, find)

    async def _despite_losses(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work`, and again if a peer that it asks is lost: the rest may have the files too."""
        while True:
            members = set(self._view.nodes)
            try:
                return await work()
            except Failure as failure:
                if not (failure.kind.is_loss and await notice_loss(self._view, members)):
                    raise

    async def _parse(self, read: Callable[[Path], T], folder: Path) -> T:
        with malformed_as_unusable():
            return await self._on_disk(read, folder)

    def _cached_if_files_gone(self, cache: VersionedCache[T], model: str) -> T | None:
        """The last cached value for a loaded model whose folder is gone or is being rewritten.

        This keeps the model serving. For any other model it is None.
        """
        chosen = self._catalog.preferred_copy(model)
        gone = not chosen or (chosen[1].place, chosen[1].share) == ("model-dir", "none")
        return cache.peek(model) if gone and self._view.placements(model) else None

    async def _loadable_path(self, local: LocalModel) -> Path:
        """The path to give a loader: one without code, unless --trust-remote-code covers it."""
        if self._config.trust_remote_code and not isinstance(local, StoreEntry):
            return local.path
        without_code = self._local_store.store.without_code
        return await self._on_disk(without_code, local.path, local.names, local.stamp)

    async def _whole_source(self, model: str, by_owner: bool = False) -> LocalModel:
        """A folder with all the weights that the cluster uses, or else an entry to fill."""
        revision = await self._catalog.revision(model, by_owner)
        may_download = by_owner or self._catalog.may_download(model)
        local = await self._downloader.manifest(revision, may_download=may_download)
        if isinstance(local, StoreEntry) or _is_whole_folder(local, revision):
            return local
        wanted = pieces_in(await self._on_disk(local.tensors))
        return await self._downloader.source(revision, local, wanted, may_download=may_download)

    async def _fill_whole(
        self, entry: StoreEntry, may_download: bool, is_optional: bool = False
    ) -> int:
        wanted = pieces_in(await self._on_disk(entry.tensors))
        return await self._downloader.fill(
            entry, wanted, may_download=may_download, is_optional=is_optional
        )

    async def _folder_with(
        self,
        revision: ModelRevision,
        choose: Callable[[LocalModel, set[Tensor]], Awaitable[set[Tensor]]],
        *,
        is_optional: bool = False,
    ) -> Path:
        """A folder of `revision` with the tensors that `choose` picks, which it may fetch."""
        may_download = self._catalog.may_download(revision.model)
        local = await self._downloader.manifest(revision, may_download=may_download)
        if not _is_whole_folder(local, revision):
            tensors = await self._on_disk(local.tensors)
            wanted = pieces_in({name: tensors[name] for name in await choose(local, set(tensors))})
            local = await self._downloader.source(
                revision, local, wanted, may_download=may_download
            )
            if isinstance(local, StoreEntry):
                await self._downloader.fill(
                    local, wanted, may_download=may_download, is_optional=is_optional
                )
        return await self._loadable_path(local)

    async def _check_fit(self, local: LocalModel, budget: int) -> None:
        model, summary = local.model, await self._on_disk(summarize, local.path, local.names)
        if (size := summary.size) > budget:
            message = (
                f"{model!r} has {format_size(size)} ({size} bytes) of weights, and there is room "
                f"for {format_size(budget)} ({budget} bytes). Raise --memory, or use a smaller one."
            )
            raise Failure(FailureKind.INSUFFICIENT_MEMORY, message, "model")

    def _tensors_read_in_building(self, folder: Path) -> set[Tensor]:
        from inference.backend.loader.tensor_origins import tensors_read_in_building

        return tensors_read_in_building(folder, trust_remote_code=self._config.trust_remote_code)

    def _unneeded_tensors(self, folder: Path, shard: Shard) -> set[Tensor]:
        from inference.backend.loader.tensor_origins import unneeded_tensors

        return unneeded_tensors(folder, shard, trust_remote_code=self._config.trust_remote_code)


async def _periodically(work: Callable[[], Awaitable[None]]) -> None:
    """Do `work` every RESCAN_SECONDS. Its errors are logged: no model's files may end the node."""
    while True:
        await asyncio.sleep(RESCAN_SECONDS)
        try:
            await work()
        except Failure as failure:
            log.warning("%s", failure)
        except Exception:
            log.exception("Looking at the models' files failed")


def _is_whole_folder(local: LocalModel, revision: ModelRevision) -> bool:
    """Whether `local` can be loaded as it is, with nothing to fetch or compare first."""
    is_revision = revision.fingerprint in (local.fingerprint, local.stamp)
    return is_revision and not isinstance(local, StoreEntry)


def _cluster_dtype(nodes: Sequence[NodeState], quantized: bool) -> Dtype | None:
    """The dtype to load in: a node's --dtype, else float32 for unquantized weights on CPUs."""
    chosen = next((node.dtype for node in nodes if node.dtype), None)
    on_cpus = all(node.device.kind == "cpu" for node in nodes)
    return chosen or ("float32" if on_cpus and not quantized else None)
