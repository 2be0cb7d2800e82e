"""The node's interface to models by id, wherever in the cluster their files are."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from inference.backend.base.model_kinds import kind_of
from inference.backend.gateway import Backend
from inference.core.adapters import AdapterRevision
from inference.core.concurrency import together
from inference.core.failures import Failure
from inference.core.spec import ModelKind, PipelineSpec
from inference.processing.input_processor import InputProcessor
from inference.processing.model_card import read_card
from networking.transport.hub import is_repo_id
from node.base.config import Config
from node.base.tasks import VersionedCache
from node.cluster.inventory import ModelRevision, is_outdated
from node.cluster.messages import NodeState
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.adapter_files import AdapterFiles
from node.models.catalog import Catalog
from node.models.describer import MAX_CACHED_DESCRIPTIONS, ModelDescriber
from node.models.disk_speed import DiskSpeeds
from node.models.downloader import WeightDownloader
from node.models.folder_comparison import FolderComparer
from node.models.local_store import SUMMARY, LocalModelStore
from node.models.provisioner import WeightProvisioner
from node.models.storage.manifest import (
    ModelSummary,
    has_template_file,
    malformed_as_unusable,
)
from node.models.transfers import Transfers
from node.models.updates import ModelUpdater

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CACHED_TOKENIZERS = 8
RESCAN_SECONDS = 3.0


class ModelRegistry:
    """The one object through which the rest of the node finds, describes and fetches models.

    It reads their summaries and tokenizers itself, and caches those until the files change. Its
    other methods are those of the catalog, the describer and the provisioner.
    """

    def __init__(self, config: Config, view: ClusterView, rpc: Rpc, backend: Backend) -> None:
        self._view, self._rpc, self._backend = view, rpc, backend
        self._local_store = store = LocalModelStore(config, view, rpc)
        self._on_disk = store.on_disk
        self._comparer, transfers = FolderComparer(view, rpc, store), Transfers(view, rpc)
        downloader = WeightDownloader(view, rpc, store, self._comparer, transfers)
        catalog = Catalog(config, view, rpc, store, downloader)
        self._catalog, self._downloader = catalog, downloader
        self._updater = ModelUpdater(view, rpc, catalog, store, downloader)
        describer = ModelDescriber(config, view, catalog, store, downloader, backend)
        weights = WeightProvisioner(
            config,
            view,
            rpc,
            backend,
            catalog=catalog,
            local_store=store,
            downloader=downloader,
            transfers=transfers,
            describer=describer,
            updater=self._updater,
        )
        self._input_processors = VersionedCache[InputProcessor](MAX_CACHED_TOKENIZERS)
        self._summaries = VersionedCache[ModelSummary](MAX_CACHED_DESCRIPTIONS)

        self.adapters = AdapterFiles(catalog, store, downloader, backend)
        self.store_folder = store.store.folder
        self.disk_speeds = DiskSpeeds(rpc, store, config.home)
        self.ids, self.copies, self.not_found = catalog.ids, catalog.copies, catalog.not_found
        self.look_for, self.preferred_copy = catalog.look_for, catalog.preferred_copy
        self.describe, self.describe_copy = describer.describe, describer.describe_copy
        self.loaded_size, self.rank_profile = describer.loaded_size, describer.rank_profile
        self.shard_folder, self.whole_folder = weights.shard_folder, weights.whole_folder
        self.pull, self.remove = weights.pull, weights.remove
        self.draft_folder, self.cancel_downloads = weights.draft_folder, weights.cancel_downloads
        self.may_download, self.bundled_head = catalog.may_download, describer.bundled_head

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

        return await self._catalog.despite_losses(ask)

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
        return await self._catalog.despite_losses(look_again)

    async def input_processor_of(self, revision: ModelRevision) -> InputProcessor:
        """The input processor of exactly `revision`."""
        may_download = self._catalog.may_download(revision.model)

        async def read() -> InputProcessor:
            local = await self._downloader.manifest(revision, may_download=may_download)
            folder = await self._local_store.loadable_path(local)
            card = await self._local_store.parse(read_card, folder)
            processor = InputProcessor(card, await self._backend.tokenizer(folder))
            await self._on_disk(local.files)  # Raises if the folder has changed meanwhile.
            return processor

        return await self._input_processors.get(revision.model, revision.fingerprint, read)

    async def adapter_revision(self, adapter: str) -> AdapterRevision:
        """An adapter's current files. It asks their node, so as to see a retraining at once."""
        revision = await self._catalog.despite_losses(lambda: self._catalog.revision(adapter))
        return AdapterRevision(adapter, revision.fingerprint)

    def _announced_fingerprint(self, model: str) -> str | None:
        """The fingerprint for a new request, if the view tells it without a scan or a call."""
        if (serving := self._view.serving(model)) and not self.is_outdated(serving.spec):
            return serving.spec.fingerprint
        if not (chosen := self._catalog.preferred_copy(model)):
            return None
        _, copy = chosen
        return copy.fingerprint or (copy.stamp if len(self._view.nodes) == 1 else None)

    def _cached_if_files_gone(self, cache: VersionedCache[T], model: str) -> T | None:
        """The last cached value for a loaded model whose folder is gone or is being rewritten.

        This keeps the model serving. For any other model it is None.
        """
        chosen = self._catalog.preferred_copy(model)
        gone = not chosen or (chosen[1].place, chosen[1].share) == ("model-dir", "none")
        return cache.peek(model) if gone and self._view.placements(model) else None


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
