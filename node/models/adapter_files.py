"""The files of LoRA adapters, which are found, stored and fetched as any model's are."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from inference.backend.gateway import Backend
from inference.core.adapters import AdapterRevision
from inference.core.failures import Failure, FailureKind
from inference.core.weight_files import matching
from inference.processing.input_processor import InputProcessor
from networking.transport.hub import is_repo_id
from node.base.tasks import VersionedCache
from node.cluster.inventory import ModelRevision
from node.models.catalog import Catalog
from node.models.downloader import WeightDownloader
from node.models.local_store import LocalModel, LocalModelStore
from node.models.storage import files
from node.models.storage.entry import StoreEntry
from node.models.storage.manifest import has_template_file, read_file
from node.models.storage.pieces import checksum, pieces_in
from node.settings.names import match_ignoring_case

MAX_CACHED_CHECKS = 4096
MAX_CACHED_TOKENIZERS = 8
_SNAPSHOT = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")  # In the Hugging Face cache.
_TOKENIZER_FILES = (
    *("tokenizer*", "*tokens*.json", "vocab.*", "merges.txt", "*.tiktoken"),
    "chat_template.*",
)


def base_of(adapter: str, config: dict[str, Any], names: Collection[str]) -> str:
    """The name of an adapter's base. `names` has the cluster's ids and aliases.

    Trainers write what they were given, which is often a path on another machine. Its last two
    parts, or its last, may then be one of `names`.
    """
    written = config.get("model") or config.get("base_model_name_or_path")
    if isinstance(written, str):
        snapshot, parts = _SNAPSHOT.search(written), written.rstrip("/").split("/")
        name = "/".join(snapshot.groups()) if snapshot else written
        for candidate in (name, "/".join(parts[-2:]), parts[-1]):
            if found := match_ignoring_case(candidate, names):
                return found
        if is_repo_id(name):
            return name
    named = f"has the base {written[:200]!r}, which no node has" if isinstance(written, str) else ""
    message = (
        f"The adapter {adapter!r} {named or 'names no base'}. Give the base's id as `model` in its "
        f"{files.ADAPTER_CONFIG}, or make it the `adapter` of one of the base's profiles."
    )
    raise Failure(FailureKind.MODEL_UNUSABLE, message, "model")


class AdapterFiles:
    """Checks adapters against their bases, and gives each stage the tensors that it needs."""

    def __init__(
        self,
        catalog: Catalog,
        local_store: LocalModelStore,
        downloader: WeightDownloader,
        backend: Backend,
    ) -> None:
        self._loadable_path = local_store.loadable_path
        self._catalog, self._downloader, self._backend = catalog, downloader, backend
        self._store, self._on_disk = local_store.store, local_store.on_disk
        self._checks = VersionedCache[Failure | None](MAX_CACHED_CHECKS)
        self._tokenizer_digests = VersionedCache[str](MAX_CACHED_CHECKS)
        self._processors = VersionedCache[InputProcessor](MAX_CACHED_TOKENIZERS)

    async def _check(self, adapter: AdapterRevision, base: ModelRevision) -> None:
        """Raise a Failure that says how `adapter` does not suit `base`. No weights are read."""

        async def find_fault() -> Failure | None:
            local, folder = await self.manifest(adapter), await self._base_folder(base)
            subject = f"The adapter {adapter.model!r} for {base.model!r}"
            try:
                await self._backend.check_adapter(folder, local.path, subject)
            except Failure as failure:
                if failure.kind is not FailureKind.MODEL_UNUSABLE:
                    raise
                await self._on_disk(local.files)  # Raises if the folder has changed meanwhile.
                return replace(failure)
            return None

        key, version = (adapter.model, base.model), f"{adapter.fingerprint} {base.fingerprint}"
        if fault := await self._checks.get(key, version, find_fault):
            raise replace(fault)

    async def input_processor(
        self, adapter: AdapterRevision | None, base: ModelRevision, of_base: InputProcessor
    ) -> InputProcessor:
        """`of_base`, but with any tokenizer or chat template that was saved with the adapter.

        Raises a Failure if the adapter does not suit `base`.
        """
        if not adapter:
            return of_base
        await self._check(adapter, base)

        async def digest() -> str:
            return await self._on_disk(_tokenizer_digest, await self.manifest(adapter))

        async def load() -> InputProcessor:
            local, folder = await self.manifest(adapter), await self._base_folder(base)
            with TemporaryDirectory(prefix="ringlet-") as merged:
                await self._on_disk(self._merge_tokenizers, Path(merged), folder, local)
                tokenizer = await self._backend.tokenizer(Path(merged))
            return InputProcessor(of_base.card, tokenizer)

        if own := await self._tokenizer_digests.get(adapter.model, adapter.fingerprint, digest):
            return await self._processors.get((base.model, own), base.fingerprint, load)
        return of_base

    async def manifest(self, adapter: AdapterRevision | ModelRevision) -> LocalModel:
        """A copy on this node with the small files and headers. Its tensors may read as zeros."""
        revision = ModelRevision(adapter.model, adapter.fingerprint)
        may_download = self._catalog.may_download(adapter.model)
        return await self._downloader.manifest(revision, may_download=may_download)

    async def with_tensors(self, adapter: AdapterRevision, names: Collection[str]) -> LocalModel:
        """A copy on this node in which the tensors called `names` can be read."""
        local = await self.manifest(adapter)
        is_revision = adapter.fingerprint in (local.fingerprint, local.stamp)
        if is_revision and not isinstance(local, StoreEntry):
            return local
        revision = ModelRevision(adapter.model, adapter.fingerprint)
        may_download = self._catalog.may_download(adapter.model)
        tensors = await self._on_disk(local.tensors)
        wanted = pieces_in({key: pieces for key, pieces in tensors.items() if key[1] in names})
        local = await self._downloader.source(revision, local, wanted, may_download=may_download)
        if isinstance(local, StoreEntry):
            await self._downloader.fill(local, wanted, may_download=may_download)
        return local

    async def check_unchanged(self, local: LocalModel) -> None:
        await self._on_disk(local.files)

    async def _base_folder(self, base: ModelRevision) -> Path:
        return await self._loadable_path(await self.manifest(base))

    def _merge_tokenizers(self, merged: Path, base: Path, adapter: LocalModel) -> None:
        """Link the base's files into `merged`, with the adapter's tokenizer files over them."""
        own = self._store.without_code(adapter.path, adapter.names, adapter.stamp)
        links = {file.name: file for file in base.iterdir()}
        names = matching(adapter.names, _TOKENIZER_FILES)
        if has_template_file(adapter.path, adapter.names):  # The base's file would win over it.
            links = {n: file for n, file in links.items() if not n.startswith("chat_template.")}
        for name, file in (links | {name: own / name for name in names}).items():
            (merged / name).symlink_to(file.absolute())


def _tokenizer_digest(adapter: LocalModel) -> str:
    """The same for adapters that were saved with the same tokenizer, and empty without one."""
    found = [read_file(adapter.path, name) for name in matching(adapter.names, _TOKENIZER_FILES)]
    return checksum(repr([(f.name, checksum(f.head)) for f in found]).encode()) if found else ""
