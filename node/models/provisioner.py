"""Which of a model's weights a node has: those that a load needs, or after a pull all of them."""

from collections.abc import Awaitable, Callable
from itertools import compress
from pathlib import Path

from inference.backend.base.model_kinds import kind_of
from inference.backend.gateway import Backend
from inference.core.concurrency import together
from inference.core.failures import Failure, FailureKind
from inference.core.spec import PipelineSpec, Shard
from node.base.config import Config, format_size
from node.base.tasks import SingleFlight
from node.cluster.inventory import ModelRevision
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.catalog import Catalog
from node.models.describer import ModelDescriber, Tensor
from node.models.downloader import WeightDownloader
from node.models.local_store import REMOVE, LocalModel, LocalModelStore
from node.models.storage.entry import StoreEntry
from node.models.storage.files import is_adapter
from node.models.storage.manifest import (
    own_weights,
    summarize,
)
from node.models.storage.pieces import pieces_in
from node.models.transfers import CANCEL_DOWNLOADS, CancelDownloads, Transfers
from node.models.updates import ModelUpdater, PullResult

MAX_PULLS = 16  # At once. A pull goes on when its client hangs up.


class WeightProvisioner:
    """Has the weights that a load or a pull needs fetched. It also cancels and removes them."""

    def __init__(
        self,
        config: Config,
        view: ClusterView,
        rpc: Rpc,
        backend: Backend,
        *,
        catalog: Catalog,
        local_store: LocalModelStore,
        downloader: WeightDownloader,
        transfers: Transfers,
        describer: ModelDescriber,
        updater: ModelUpdater,
    ) -> None:
        self._config, self._view, self._rpc, self._backend = config, view, rpc, backend
        self._catalog, self._local_store, self._on_disk = catalog, local_store, local_store.on_disk
        self._downloader, self._transfers = downloader, transfers
        self._describer, self._updater = describer, updater
        self._pulling = SingleFlight[PullResult]()

    async def shard_folder(self, spec: PipelineSpec, shard: Shard) -> Path:
        """A folder from which `shard` can be loaded. Only the tensors that it needs are fetched."""

        async def needed(local: LocalModel, tensors: set[Tensor]) -> set[Tensor]:
            folder = await self._local_store.loadable_path(local)
            summary = await self._on_disk(summarize, folder, local.names)
            if kind_of(summary.config, summary.files, spec.model).generates:
                tensors -= await self._backend.executor.run(self._unneeded_tensors, folder, shard)
            own = await self._on_disk(own_weights, spec.model, folder, local.names)
            return {tensor for tensor in tensors if tensor[0] in own}

        return await self._folder_with(ModelRevision(spec.model, spec.fingerprint), needed)

    async def draft_folder(self, spec: PipelineSpec) -> Path:
        """A folder from which the pipeline's draft model or draft head can be loaded."""

        async def needed(local: LocalModel, tensors: set[Tensor]) -> set[Tensor]:
            if not (
                head := await self._describer.head_in(local, spec.fingerprint, spec.dtype)
            ).tensors:
                message = "This node's copy of the model lacks the file that holds it."
                raise Failure(FailureKind.WEIGHTS_UNAVAILABLE, message, "model")
            return {tensor for tensor in tensors if tensor[1] in head.tensors}

        is_optional = spec.speculation.is_automatic
        if draft := spec.speculation.model:
            return await self.whole_folder(draft, is_optional=is_optional)
        revision = ModelRevision(spec.model, spec.fingerprint)
        return await self._folder_with(revision, needed, is_optional=is_optional)

    async def whole_folder(self, model: str, *, is_optional: bool = False) -> Path:
        """A folder with all the weights, for a model that runs on this node alone."""
        local = await self._whole_source(model)
        if isinstance(local, StoreEntry):
            await self._check_fit(local, self._view.own.budget)
            await self._fill_whole(local, self._catalog.may_download(model), is_optional)
        return await self._local_store.loadable_path(local)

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
            folder = await self._local_store.loadable_path(local)
            revision = ModelRevision(model, local.stamp)
            info = await self._describer.describe_copy(local, revision, folder)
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
            key, lambda: self._transfers.attempt(model, self._catalog.despite_losses(fetch))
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
        return await self._local_store.loadable_path(local)

    async def _check_fit(self, local: LocalModel, budget: int) -> None:
        model, summary = local.model, await self._on_disk(summarize, local.path, local.names)
        if (size := summary.size) > budget:
            message = (
                f"{model!r} has {format_size(size)} ({size} bytes) of weights, and there is room "
                f"for {format_size(budget)} ({budget} bytes). Raise --memory, or use a smaller one."
            )
            raise Failure(FailureKind.INSUFFICIENT_MEMORY, message, "model")

    def _unneeded_tensors(self, folder: Path, shard: Shard) -> set[Tensor]:
        from inference.backend.loader.tensor_origins import unneeded_tensors

        return unneeded_tensors(folder, shard, trust_remote_code=self._config.trust_remote_code)


def _is_whole_folder(local: LocalModel, revision: ModelRevision) -> bool:
    """Whether `local` can be loaded as it is, with nothing to fetch or compare first."""
    is_revision = revision.fingerprint in (local.fingerprint, local.stamp)
    return is_revision and not isinstance(local, StoreEntry)
