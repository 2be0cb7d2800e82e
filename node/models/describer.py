"""What a model is and what memory it needs, from its configs and safetensors headers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inference.backend.base.model_kinds import kind_of
from inference.backend.gateway import Backend
from inference.core.failures import Failure
from inference.core.footprint import ModelProfile, RankProfile
from inference.core.spec import Dtype, ModelKind, SpeculativeConfig
from inference.processing.model_card import read_card, read_input_limit
from node.base.config import Config
from node.base.tasks import VersionedCache
from node.cluster.inventory import ModelRevision
from node.cluster.messages import NodeState
from node.cluster.view import ClusterView
from node.models.catalog import Catalog
from node.models.downloader import WeightDownloader
from node.models.draft_heads import (
    BundledHead,
    declares_head,
    head_bytes,
    may_have_assistant,
    may_hold_head,
)
from node.models.local_store import LocalModel, LocalModelStore
from node.models.storage.entry import StoreEntry
from node.models.storage.manifest import (
    loaded_size,
    malformed_as_unusable,
    summarize,
    unsplit_profile,
)
from node.models.storage.pieces import size_of

Tensor = tuple[str, str]  # A file's name, and a tensor's name in it.

MAX_CACHED_DESCRIPTIONS = 4096  # If a list has more models, each list builds them again.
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


class ModelDescriber:
    """Profiles models without loading their weights. Profiles are cached until the files change."""

    def __init__(
        self,
        config: Config,
        view: ClusterView,
        catalog: Catalog,
        local_store: LocalModelStore,
        downloader: WeightDownloader,
        backend: Backend,
    ) -> None:
        self._config, self._view, self._catalog, self._backend = config, view, catalog, backend
        self._local_store, self._downloader = local_store, downloader
        self._on_disk = local_store.on_disk
        self._profiles = VersionedCache[ModelProfile](MAX_CACHED_DESCRIPTIONS)
        self._heads = VersionedCache[BundledHead](MAX_CACHED_DESCRIPTIONS)
        self._rank_profiles = VersionedCache[RankProfile | str](MAX_CACHED_DESCRIPTIONS)

    async def describe(self, model: str) -> ModelInfo:
        """Profile the model from its manifest. Raises a Failure if it cannot be run."""
        revision = await self._catalog.revision(model)
        may_download = self._catalog.may_download(model)
        local = await self._downloader.manifest(revision, may_download=may_download)
        return await self.describe_copy(
            local, revision, await self._local_store.loadable_path(local)
        )

    async def describe_copy(
        self, local: LocalModel, revision: ModelRevision, folder: Path
    ) -> ModelInfo:
        """Like `describe`, for files that the cluster need not use. Loaders read `folder`."""
        model, fingerprint = revision.model, revision.fingerprint
        card = await self._local_store.parse(read_card, folder)
        dtype = _cluster_dtype(list(self._view.nodes.values()), card.quantized)
        summary = await self._on_disk(summarize, local.path, local.names)
        with malformed_as_unusable():
            kind = kind_of(summary.config, summary.files, model)
        profile = await self._profiles.get(
            (model, dtype), fingerprint, lambda: self._profile(local, folder, kind, dtype)
        )
        context = card.context if kind.generates else 0
        if kind in (ModelKind.EMBEDDING, ModelKind.RERANK):
            context = await self._local_store.parse(read_input_limit, folder)
        head = await self.head_in(local, fingerprint, dtype) if kind.generates else BundledHead()
        return ModelInfo(fingerprint, dtype, profile, kind, context=context, head=head)

    async def loaded_size(self, model: str, dtype: Dtype | None) -> int:
        """The bytes that all of the model's weights take in memory as `dtype`."""
        local = await self._catalog.local_manifest(model)
        folder = await self._local_store.loadable_path(local)
        return await self._on_disk(loaded_size, folder, local.names, dtype)

    async def rank_profile(self, model: str, info: ModelInfo, size: int) -> RankProfile | str:
        """One rank's profile in a tensor-parallel group of `size`, or why there can be none."""

        def job(folder: Path) -> RankProfile | str:
            from inference.backend.loader.tensor_parallel import rank_profile

            trust = self._config.trust_remote_code
            return rank_profile(folder, info.dtype, size, trust_remote_code=trust)

        async def probe() -> RankProfile | str:
            local = await self._catalog.local_manifest(model)
            folder = await self._local_store.loadable_path(local)
            return await self._backend.executor.run(job, folder)

        return await self._rank_profiles.get((model, info.dtype, size), info.fingerprint, probe)

    async def bundled_head(self, model: str) -> BundledHead:
        """What the model's files say of its draft head. It does not build the model."""
        local = await self._catalog.local_manifest(model)
        return await self.head_in(local, local.fingerprint or local.stamp, None)

    async def head_in(
        self, local: LocalModel, fingerprint: str, dtype: Dtype | None
    ) -> BundledHead:
        """The draft head in the checkpoint itself. It has no tensors if there is none."""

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

    def _tensors_read_in_building(self, folder: Path) -> set[Tensor]:
        from inference.backend.loader.tensor_origins import tensors_read_in_building

        return tensors_read_in_building(folder, trust_remote_code=self._config.trust_remote_code)


def _cluster_dtype(nodes: Sequence[NodeState], quantized: bool) -> Dtype | None:
    """The dtype to load in: a node's --dtype, else float32 for unquantized weights on CPUs."""
    chosen = next((node.dtype for node in nodes if node.dtype), None)
    on_cpus = all(node.device.kind == "cpu" for node in nodes)
    return chosen or ("float32" if on_cpus and not quantized else None)
