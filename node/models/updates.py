"""Moves the cluster to a repo's newest commit, and fetches only the files that changed.

The node that is asked leads, and the old revision is in use until the last step:

1. Each node that has the model stages the new revision, with the files that did not change.
2. The leader completes its copy, from its peers and the Hub.
3. The others fetch from the leader the tensors that they held before.
4. The leader marks its copy as updated. That one rename moves the cluster: see `preferred`.

Each node then marks its own copy, and deletes the old revision once no pipeline has it loaded.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from inference.core.concurrency import together
from inference.core.failures import Failure, FailureKind
from networking.transport.hub import RepoListing
from node.cluster.inventory import ModelCopy, ModelRevision, preferred, update_times
from node.cluster.methods import Method, RequestT
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.catalog import Catalog
from node.models.downloader import WeightDownloader, downloads_are_off
from node.models.local_store import LocalModel, LocalModelStore
from node.models.storage import reuse
from node.models.storage.entry import StoreEntry
from node.models.storage.hub import list_commit, read_manifest
from node.models.storage.manifest import ManifestFile, ModelManifest
from node.models.storage.pieces import pieces_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageUpdate:
    """Asks a node to stage a new revision, with the weight files that it has under an older one."""

    manifest: ModelManifest
    same: reuse.SameFiles


STAGE_UPDATE = Method[StageUpdate, None]("stage_update", StageUpdate, None)
FILL_UPDATE = Method[ModelRevision, None]("fill_update", ModelRevision, None)
SETTLE_UPDATES = Method[None, None]("settle_updates", None, None)


@dataclass(frozen=True)
class PullResult:
    """What a pull or an update did."""

    previous: str | None  # The commit that was in use, if the cluster had the model.
    commit: str | None
    fetched: int | None  # Bytes of weights, by this node. None if an update had nothing to do.


def superseded(
    own: Collection[ModelCopy], copies: Collection[ModelCopy], loaded: Collection[str]
) -> set[str]:
    """The stamps of a node's `own` copies of a model that an update has made needless.

    `copies` are the whole cluster's, and `loaded` the fingerprints of the model's pipelines. A
    whole copy goes only for a whole one, so a node that missed the update loses nothing.
    """
    best = preferred(copies)
    if not best or not update_times(copies)[best.stamp]:
        return set()
    shares = {copy.share for copy in own if copy.stamp == best.stamp}
    old = (c for c in own if c.place == "store" and c.on_hub and not c.is_staged)
    replaced = (c for c in old if "whole" in shares or (shares and c.share != "whole"))
    return {copy.stamp for copy in replaced} - {best.stamp, *loaded}


class ModelUpdater:
    """Leads the updates that this node is asked for, and takes part in those of its peers."""

    def __init__(
        self,
        view: ClusterView,
        rpc: Rpc,
        catalog: Catalog,
        local_store: LocalModelStore,
        downloader: WeightDownloader,
    ) -> None:
        self._view, self._rpc, self._catalog = view, rpc, catalog
        self._local_store, self._downloader = local_store, downloader
        self._on_disk, self._store = local_store.on_disk, local_store.store
        rpc.serve(STAGE_UPDATE, self._stage)
        rpc.serve(FILL_UPDATE, self._fill)
        rpc.serve(SETTLE_UPDATES, lambda _: self.settle())

    async def update(
        self, model: str, by_owner: bool, check: Callable[[LocalModel], Awaitable[object]]
    ) -> PullResult:
        """Move `model` to the head of its main branch, unless every node is there already.

        `check` raises a Failure for a revision that cannot be used, before its weights are fetched.
        """
        was_known = bool(self._catalog.preferred_copy(model))
        current = await self._catalog.revision(model, by_owner)
        if not current.commit:
            message = f"{model!r} comes from a --model-dir. To update it, replace its folder."
            raise Failure(FailureKind.INVALID, message, "model")
        if not (by_owner or self._catalog.may_download(model)):
            raise downloads_are_off(model)
        if not (listing := await self._list(model, None)):
            message = f"Hugging Face no longer shows {model!r} to this node. Its files are kept."
            raise Failure(FailureKind.MODEL_NOT_FOUND, message, "model")
        is_alone = all(copy.has(current.fingerprint) for _, copy in self._catalog.copies(model))
        if listing.commit == current.commit and is_alone:
            return PullResult(current.commit if was_known else None, current.commit, None)
        request = await self._compare(listing, current)
        revision, own = request.manifest.revision, self._view.own.id
        peers = {node.id for node, copy in self._catalog.copies(model) if copy.on_hub} - {own}

        await self._stage(request)
        entry, local = await self._entry(revision), await self._local_store.find(revision)
        if revision != current:
            await check(local or entry)
        await self._on_each(peers, STAGE_UPDATE, request)
        await self._view.membership.refresh()  # So that each knows who has the unchanged files.
        fetched = 0
        if isinstance(local, StoreEntry):  # Or else the Hugging Face cache has this commit.
            wanted = pieces_in(await self._on_disk(entry.tensors))
            fetched = await self._downloader.fill(entry, wanted, may_download=True)
        await self._view.membership.refresh()
        await self._on_each(peers, FILL_UPDATE, revision)

        await self._on_disk(entry.mark_pulled)
        copies = [copy for _, copy in self._catalog.copies(model)]
        latest = max(update_times(copies).values(), default=0.0)  # Clocks may differ.
        await self._on_disk(entry.mark_updated, max(time.time(), latest + 1))
        log.info("%r is at the commit %s", model, listing.commit)
        await self._local_store.rescan()
        await self._view.membership.refresh()
        with suppress(Failure):  # Each node does this by itself within seconds.
            await self._on_each({own, *peers}, SETTLE_UPDATES, None)
        await self._view.membership.refresh()
        return PullResult(current.commit if was_known else None, listing.commit, fetched)

    async def settle(self) -> None:
        """Record finished updates in this node's store, and delete the revisions they replaced."""
        nodes = self._view.nodes.values()
        for model in {c.model for node in nodes for c in node.inventory.copies if c.updated_at}:
            copies = [copy for _, copy in self._catalog.copies(model)]
            own = [copy for copy in self._view.own.inventory.copies if copy.model == model]
            loaded = [placement.spec.fingerprint for placement in self._view.placements(model)]
            times, needless = update_times(copies), superseded(own, copies, loaded)
            behind = (c for c in own if c.place == "store" and c.updated_at < times[c.stamp])
            if (marks := {copy.stamp: times[copy.stamp] for copy in behind}) or needless:
                await self._on_disk(self._settle_store, model, marks, needless)
                await self._local_store.rescan()

    def _settle_store(self, model: str, marks: dict[str, float], needless: set[str]) -> None:
        for entry in self._store.entries():
            if entry.model == model and entry.stamp in marks:
                entry.mark_updated(marks[entry.stamp])
        self._store.remove(lambda entry: entry.model == model and entry.stamp in needless)

    async def _list(self, model: str, commit: str | None) -> RepoListing | None:
        request = partial(list_commit, model, commit, with_metadata=True)
        return await self._downloader.ask_hub(model, request)

    async def _compare(self, new: RepoListing, current: ModelRevision) -> StageUpdate:
        """The manifest of `new`, and which of its files the cluster's other revisions have."""
        model, revision = new.repo, ModelRevision.on_hub(new.repo, new.commit)
        stamps = {copy.stamp for _, copy in self._catalog.copies(model) if copy.on_hub}
        same, known = reuse.SameFiles(), dict[str, ManifestFile]()
        for stamp in sorted(stamps - {revision.fingerprint}):
            old = ModelRevision(model, stamp)
            local = await self._local_store.find(old)
            if old == current and not local:
                local = await self._downloader.manifest(old, may_download=True)
            ids: dict[str, str | None] = {}
            if listing := await self._list(model, old.commit):
                ids = {name: file.content_id for name, file in listing.files.items()}
            elif local:  # The repo's history was squashed.
                ids = await self._on_disk(reuse.hash_weights, local, new)
            same[stamp] = reuse.same_weights(new, ids)
            if local:
                found = await self._on_disk(local.files)
                known |= await self._on_disk(reuse.unchanged_files, new, found, same[stamp])
        if revision.fingerprint in stamps:
            local = await self._local_store.find(revision)
            if revision == current and not local:
                local = await self._downloader.manifest(revision, may_download=True)
            known |= {file.name: file for file in await self._on_disk(local.files)} if local else {}
        manifest = await self._downloader.ask_hub(model, partial(read_manifest, new, known))
        return StageUpdate(manifest, same)

    async def _on_each(
        self, nodes: Collection[str], method: Method[RequestT, None], request: RequestT
    ) -> None:
        async def call(node: str) -> None:
            try:
                await self._rpc.call(node, method, request)
            except Failure as failure:
                message = f"On {self._view.name_of(node)!r}: {failure}"
                raise replace(failure, message=message) from failure

        await together(*map(call, nodes))

    async def _stage(self, request: StageUpdate) -> None:
        revision = request.manifest.revision

        def is_abandoned(entry: StoreEntry) -> bool:
            return entry.model == revision.model and entry.is_staged and entry.revision != revision

        older = await self._older_copies(revision)
        if await self._local_store.folder_of(revision):
            older = []
        await self._on_disk(reuse.stage, self._store, request.manifest, older, request.same)
        await self._on_disk(self._store.remove, is_abandoned)
        await self._local_store.rescan()

    async def _fill(self, revision: ModelRevision) -> None:
        if await self._local_store.folder_of(revision):
            return
        entry, older = await self._entry(revision), await self._older_copies(revision)
        was_pulled = any(isinstance(local, StoreEntry) and local.pulled for local in older)
        wanted = await self._on_disk(reuse.pieces_to_keep, entry, older)
        await self._downloader.fill(entry, wanted, may_download=False)
        if was_pulled:
            await self._on_disk(entry.mark_pulled)

    async def _older_copies(self, revision: ModelRevision) -> list[LocalModel]:
        await self._local_store.rescan()
        copies = self._local_store.copies_of(revision.model)
        return [each for each in copies if each.copy.on_hub and each.stamp != revision.fingerprint]

    async def _entry(self, revision: ModelRevision) -> StoreEntry:
        if not (entry := await self._on_disk(self._store.find, revision)):
            raise self._local_store.missing_files(revision.model)
        return entry
