"""Models by id, wherever in the cluster their files are."""

import asyncio
import difflib
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path

from inference.backend.gateway import Backend
from inference.failure import Failure, Kind
from inference.text.card import read_card
from inference.text.prompts import TextModel
from networking.hub import is_repo_id
from node.cluster import messages
from node.cluster.lifetime import SingleFlight
from node.cluster.messages import File, NodeState
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.weights import files
from node.weights.catalog import Catalog

TOKENIZERS_KEPT = 8


class Library:
    def __init__(self, catalog: Catalog, view: ClusterView, rpc: Rpc, backend: Backend) -> None:
        self._catalog, self._view, self._rpc, self._backend = catalog, view, rpc, backend
        self._texts: dict[str, TextModel] = {}  # Least recently used first.
        self._reading = SingleFlight[TextModel]()
        rpc.serve_stream(messages.SMALL_FILES, self._small_files)

    def ids(self) -> list[str]:
        return sorted({model for node in self._view.nodes.values() for model in node.models})

    def resolve(self, model: str | None) -> str:
        """The id to use for the one that a client gave, if it gave any."""
        if model and model.strip():
            return model.strip()
        defaults = [node.default_model for node in self._view.nodes.values() if node.default_model]
        loaded = sorted({placement.spec.model for placement in self._view.placements()})
        if defaults or len(loaded) == 1:
            return (defaults or loaded)[0]
        message = "model: name one (see /v1/models), or start the node with --model."
        raise Failure(Kind.INVALID, message, "model")

    def sources(self, model: str) -> list[NodeState]:
        """The nodes that have the model's weights or can download them."""
        nodes = self._view.nodes.values()
        return [node for node in nodes if model in node.models or is_repo_id(model)]

    async def rescan(self) -> None:
        self._view.update(models=tuple(await asyncio.to_thread(self._catalog.ids)))

    async def text(self, model: str) -> TextModel:
        text = self._texts.pop(model, None) or await self._reading.run(
            model, lambda: self._read_text(model)
        )
        self._texts[model] = text
        for stale in list(self._texts)[:-TOKENIZERS_KEPT]:
            del self._texts[stale]
        return text

    async def weights(self, model: str, fingerprint: str | None = None) -> Path:
        folder = await asyncio.to_thread(self._catalog.folder, model, weights=True)
        if not folder:
            raise self.not_found(model)
        if fingerprint and fingerprint != await asyncio.to_thread(files.fingerprint, folder):
            where = self._view.own.name
            raise files.unusable(f"The files of {model!r} on {where!r} differ from other nodes'.")
        return folder

    def not_found(self, model: str) -> Failure:
        nearest = difflib.get_close_matches(model[:200], self.ids(), n=1, cutoff=0.4)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "See /v1/models."
        message = (
            f"The model {model[:200]!r} is neither a folder in a --model-dir "
            f"nor a Hugging Face repo that this node may read. {hint}"
        )
        return Failure(Kind.NOT_FOUND, message, "model", "model_not_found")

    async def _read_text(self, model: str) -> TextModel:
        await self.rescan()
        holder = next((n.id for n in self._view.nodes.values() if model in n.models), None)
        if holder not in (None, self._view.own.id):
            return await self._borrow_text(model, holder)
        folder = await asyncio.to_thread(self._catalog.folder, model, weights=False)
        if not folder:
            raise self.not_found(model)
        return await self._text_in(folder)

    async def _borrow_text(self, model: str, holder: str) -> TextModel:
        with tempfile.TemporaryDirectory() as scratch:
            async with aclosing(self._rpc.stream(holder, messages.SMALL_FILES, model)) as sent:
                async for file in sent:
                    if files.small_files([file.name]):
                        await asyncio.to_thread(Path(scratch, file.name).write_bytes, file.content)
            return await self._text_in(Path(scratch))

    async def _text_in(self, folder: Path) -> TextModel:
        card = await asyncio.to_thread(read_card, folder)
        return TextModel(card, await self._backend.tokenizer(folder))

    async def _small_files(self, model: str) -> AsyncGenerator[File]:
        folder = None
        if model in self._view.own.models:
            folder = await asyncio.to_thread(self._catalog.folder, model, weights=False)
        if not folder:
            raise self.not_found(model)
        for name in files.small_files(files.names_in(folder)):
            yield File(name, await asyncio.to_thread((folder / name).read_bytes))
