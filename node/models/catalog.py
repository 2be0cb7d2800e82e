"""The models that the cluster knows, and which copy of each it uses."""

import difflib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from inference.core.concurrency import together, within
from inference.core.failures import Failure, FailureKind
from networking.transport.hub import is_repo_id
from node.base.config import Config
from node.cluster.inventory import ModelCopy, ModelRevision, preferred
from node.cluster.messages import NodeState
from node.cluster.methods import Method
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.models.downloader import WeightDownloader, downloads_are_off
from node.models.local_store import FINGERPRINT, LocalModel, LocalModelStore
from node.settings.sync import with_settings_problem

T = TypeVar("T")

LOSS_NOTICE_SECONDS = 3.0
PEER_SCAN_SECONDS = 2.0  # The longest that an unknown name waits for peers to look at their disks.

RESCAN = Method[None, None]("rescan", None, None)


async def notice_loss(view: ClusterView, members: set[str]) -> bool:
    """Whether one of `members` leaves the view soon. A call to a node fails before it has left."""
    return await within(LOSS_NOTICE_SECONDS, view.until(lambda: members - view.nodes.keys()))


class Catalog:
    """Looks models up in the inventories that all nodes announce, and failing that on the Hub.

    `by_owner` marks a request from the node's own machine, which may download with downloads off.
    """

    def __init__(
        self,
        config: Config,
        view: ClusterView,
        rpc: Rpc,
        local_store: LocalModelStore,
        downloader: WeightDownloader,
    ) -> None:
        self._config, self._view, self._rpc = config, view, rpc
        self._local_store, self._downloader = local_store, downloader
        self._origins: dict[str, str] = {}  # By model: the node in whose folder it was last seen.
        rpc.serve(RESCAN, lambda _: local_store.rescan())

    def ids(self) -> list[str]:
        return sorted(
            {model for node in self._view.nodes.values() for model in node.inventory.models}
        )

    def copies(self, model: str) -> list[tuple[NodeState, ModelCopy]]:
        """Every copy of `model` with the node that has it, this node's first."""
        nodes = self._view.nodes.values()
        return [(n, copy) for n in nodes for copy in n.inventory.copies if copy.model == model]

    def preferred_copy(self, model: str) -> tuple[str, ModelCopy] | None:
        """A node's id and its copy of the files that the cluster uses. None if there is no copy."""
        copies = self.copies(model)
        if not (best := preferred(copy for _, copy in copies)):
            return None
        node = next(node.id for node, copy in copies if copy.stamp == best.stamp)
        if best.place == "model-dir":
            self._origins[model] = node
        # Only a part is left though the folder's node is up: the user deleted the folder.
        deleted = not best.may_be_completed and self._origins.get(model) in self._view.nodes
        return None if deleted and not self._view.placements(model) else (node, best)

    async def look_for(self, model: str) -> None:
        """If no node has announced `model`, have each look at its disk: the folder may be new."""

        async def ask(node: str) -> None:
            with suppress(Failure):
                await self._rpc.call(node, RESCAN, None)

        async def ask_peers() -> None:
            await together(*map(ask, self._view.nodes.keys() - {self._view.own.id}))
            await self._view.membership.refresh()

        if not self.preferred_copy(model):
            await self._local_store.rescan()
        if not self.preferred_copy(model):
            await within(PEER_SCAN_SECONDS, ask_peers())

    async def locate(self, model: str, by_owner: bool = False) -> tuple[str, ModelCopy]:
        """Like `preferred_copy`, but rescans and asks the Hub before it raises a Failure."""
        await self.look_for(model)
        if not self.preferred_copy(model) and is_repo_id(model):
            if not (by_owner or self.may_download(model)):
                raise downloads_are_off(model)
            await self._downloader.discover(model, lambda: self.preferred_copy(model))
        if not (found := self.preferred_copy(model)):
            raise self.not_found(model)
        return found

    async def revision(self, model: str, by_owner: bool = False) -> ModelRevision:
        """The revision of `model` that the cluster uses."""
        await self._local_store.refresh(model)
        node, copy = await self.locate(model, by_owner)
        if copy.place != "model-dir":
            return ModelRevision(model, copy.stamp)
        if len(self._view.nodes) == 1:  # No other node has to recognize the folder.
            folder = await self._local_store.best(model)
            return ModelRevision(model, folder.fingerprint or folder.stamp)
        return ModelRevision(model, await self._rpc.call(node, FINGERPRINT, model))

    async def local_manifest(self, model: str) -> LocalModel:
        """A copy on this node with the small files and headers of the cluster's revision."""
        revision = await self.revision(model)
        return await self._downloader.manifest(revision, may_download=self.may_download(model))

    async def despite_losses(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do `work`, and again if a peer that it asks is lost: the rest may have the files too."""
        while True:
            members = set(self._view.nodes)
            try:
                return await work()
            except Failure as failure:
                if not (failure.kind.is_loss and await notice_loss(self._view, members)):
                    raise

    def may_download(self, model: str) -> bool:
        """Whether requests may download `model`. The one named by --model always may be."""
        return self._config.download or model == self._config.model

    def not_found(self, model: str) -> Failure:
        """The Failure for an unknown model, with the nearest known id as a hint."""
        nearest = difflib.get_close_matches(model[:200], self.ids(), n=1, cutoff=0.4)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "See /v1/models."
        if model.startswith(("/", "./", "../", "~/")):
            hint = "A path is no id: start a node with it as --model-dir, and name the folder."
        message = (
            f"The model {model[:200]!r} is neither a folder in a --model-dir "
            f"nor a Hugging Face repo that this node may read. {hint}"
        )
        return Failure(
            FailureKind.MODEL_NOT_FOUND, with_settings_problem(message, self._view), "model"
        )
