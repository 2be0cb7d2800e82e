"""Models by id, wherever in the cluster their files are."""

import asyncio
import difflib
import json
import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inference.backend.gateway import Backend
from inference.failure import Failure, Kind
from inference.spec import Dtype, ModelProfile, PipelineSpec, Shard
from inference.text.card import read_card
from inference.text.prompts import TextModel
from networking.hub import is_repo_id
from node.cluster.codec import Method
from node.cluster.lifetime import SingleFlight
from node.cluster.messages import NodeState
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView
from node.config import Config
from node.weights import files
from node.weights.catalog import Catalog
from node.weights.inventory import Inventory

TOKENIZERS_KEPT = 8
RESCAN_SECONDS = 5.0


@dataclass(frozen=True)
class Described:
    fingerprint: str
    dtype: Dtype | None
    profile: ModelProfile


@dataclass(frozen=True)
class Summary:
    size: int  # Bytes of weights.
    config: dict[str, Any]
    files: tuple[str, ...]


@dataclass(frozen=True)
class File:
    name: str
    content: bytes


SMALL_FILES = Method[str, File]("small_files", str, File)


class Library:
    def __init__(self, config: Config, view: ClusterView, rpc: Rpc, backend: Backend) -> None:
        self._view, self._rpc, self._backend = view, rpc, backend
        self._catalog = Catalog(config.model_dirs)
        self._texts: dict[str, TextModel] = {}  # Least recently used first.
        self._reading = SingleFlight[TextModel]()
        rpc.serve_stream(SMALL_FILES, self._small_files)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RESCAN_SECONDS)
            await self.rescan()

    def ids(self) -> list[str]:
        return sorted(
            {model for node in self._view.nodes.values() for model in node.inventory.models}
        )

    def sources(self, model: str) -> list[NodeState]:
        """The nodes that have the model's weights or can download them."""
        nodes = self._view.nodes.values()
        return [node for node in nodes if model in node.inventory.models or is_repo_id(model)]

    async def rescan(self) -> None:
        self._view.update(inventory=Inventory(tuple(await asyncio.to_thread(self._catalog.ids))))

    async def text(self, model: str) -> TextModel:
        text = self._texts.pop(model, None) or await self._reading.run(
            model, lambda: self._read_text(model)
        )
        self._texts[model] = text
        for stale in list(self._texts)[:-TOKENIZERS_KEPT]:
            del self._texts[stale]
        return text

    async def describe(self, model: str) -> Described:
        folder = await self._weights(model)
        card = await asyncio.to_thread(read_card, folder)
        dtype = _dtype([self._view.own, *self.sources(model)], card.quantized)
        profile = await self._backend.profile(folder, dtype)
        return Described(await asyncio.to_thread(files.fingerprint, folder), dtype, profile)

    async def shard_folder(self, spec: PipelineSpec, shard: Shard) -> Path:
        """A folder from which `shard` can be loaded."""
        folder = await self._weights(spec.model)
        if spec.fingerprint != await asyncio.to_thread(files.fingerprint, folder):
            where = self._view.own.name
            raise files.unusable(f"The files of {spec.model!r} on {where!r} differ from others'.")
        return folder

    async def revision(self, model: str) -> str:
        """A cheap token that changes when the model's files do."""
        folder = (await asyncio.to_thread(self._catalog.local)).get(model)
        return await asyncio.to_thread(files.fingerprint, folder) if folder else ""

    async def summary(self, model: str) -> Summary:
        folder = await self.header_folder(model)

        def read() -> Summary:
            size = sum(path.stat().st_size for path in folder.glob(files.WEIGHTS))
            config = json.loads((folder / files.CONFIG).read_bytes())
            return Summary(size, config, tuple(files.names_in(folder)))

        return await asyncio.to_thread(read)

    async def header_folder(self, model: str) -> Path:
        """A folder with the small files. The weights may be absent."""
        if folder := await asyncio.to_thread(self._catalog.folder, model, weights=False):
            return folder
        raise self.not_found(model)

    async def whole_folder(self, model: str) -> Path:
        return await self._weights(model)

    async def _weights(self, model: str) -> Path:
        folder = await asyncio.to_thread(self._catalog.folder, model, weights=True)
        if not folder:
            raise self.not_found(model)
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
        holder = next(
            (n.id for n in self._view.nodes.values() if model in n.inventory.models), None
        )
        if holder not in (None, self._view.own.id):
            return await self._borrow_text(model, holder)
        folder = await asyncio.to_thread(self._catalog.folder, model, weights=False)
        if not folder:
            raise self.not_found(model)
        return await self._text_in(folder)

    async def _borrow_text(self, model: str, holder: str) -> TextModel:
        with tempfile.TemporaryDirectory() as scratch:
            async with aclosing(self._rpc.stream(holder, SMALL_FILES, model)) as sent:
                async for file in sent:
                    if files.small_files([file.name]):
                        await asyncio.to_thread(Path(scratch, file.name).write_bytes, file.content)
            return await self._text_in(Path(scratch))

    async def _text_in(self, folder: Path) -> TextModel:
        card = await asyncio.to_thread(read_card, folder)
        return TextModel(card, await self._backend.tokenizer(folder))

    async def _small_files(self, model: str) -> AsyncGenerator[File]:
        folder = None
        if model in self._view.own.inventory.models:
            folder = await asyncio.to_thread(self._catalog.folder, model, weights=False)
        if not folder:
            raise self.not_found(model)
        for name in files.small_files(files.names_in(folder)):
            yield File(name, await asyncio.to_thread((folder / name).read_bytes))


def _dtype(nodes: Sequence[NodeState], quantized: bool) -> Dtype | None:
    chosen = next((node.dtype for node in nodes if node.dtype), None)
    on_cpus = all(node.device.kind == "cpu" for node in nodes)
    return chosen or ("float32" if on_cpus and not quantized else None)
