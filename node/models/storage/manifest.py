"""A model without its weights: the small files, and each safetensors file's header."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from inference.core.failures import Failure
from inference.core.footprint import LayerSize, ModelProfile
from inference.core.spec import Dtype
from node.cluster.inventory import ModelRevision
from node.models.storage import files, pieces
from node.models.storage.pieces import Piece


@dataclass(frozen=True)
class ManifestFile:
    """One file of a manifest. `size` is the whole file's, in bytes."""

    name: str
    size: int
    head: bytes  # All of a small file, or the header of a safetensors file.


@dataclass(frozen=True)
class ModelManifest:
    """All of a revision but its tensor data: enough to tokenize, profile and plan for it."""

    revision: ModelRevision
    modified: float  # Unix time.
    files: tuple[ManifestFile, ...]


@dataclass(frozen=True)
class ModelSummary:
    """A model's size, file names and config.json: the little that listing it needs."""

    size: int  # Bytes of weights.
    files: tuple[str, ...]
    config_json: bytes  # For an adapter, its adapter_config.json.

    @property
    def is_adapter(self) -> bool:
        return files.is_adapter(self.files)

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.config_json))


def read_file(folder: Path, name: str) -> ManifestFile:
    """Read all of a small file, or the header of a safetensors file."""
    with (folder / name).open("rb") as file:
        length = size = (folder / name).stat().st_size
        if files.is_weights(name):
            length = pieces.header_length(name, file.read(pieces.LENGTH_BYTES), size)
        elif size > files.MAX_SMALL_BYTES:
            raise files.unusable(f"{name} is larger than {files.MAX_SMALL_BYTES // 2**20} MiB.")
        file.seek(0)
        return ManifestFile(name, size, file.read(length))


def tensors_of(manifest_files: Iterable[ManifestFile]) -> dict[tuple[str, str], list[Piece]]:
    """The pieces of each tensor, by file and tensor name."""
    return {
        (file.name, tensor): parts
        for file in manifest_files
        if files.is_weights(file.name)
        for tensor, parts in pieces.tensors_in(file.name, file.head, file.size).items()
    }


def own_weights(model: str, folder: Path, names: Collection[str]) -> list[str]:
    """The weight files among `names` that the model needs. Raises a Failure if some are missing."""
    index = read_file(folder, files.INDEX).head if files.INDEX in names else None
    return files.weight_files(model, names, index)


def read_head_files(
    names: Iterable[str], own: Collection[str], read: Callable[[str], ManifestFile]
) -> list[ManifestFile]:
    """A draft head's own files. The model runs without them, so a damaged one is passed over."""
    found = []
    for name in files.head_weights(names, own):
        with suppress(Failure, OSError):
            tensors_of([file := read(name)])
            found.append(file)
    return found


def loaded_size(
    folder: Path, names: Iterable[str], dtype: Dtype | None, only: Collection[str] | None = None
) -> int:
    """The bytes that the tensors, or `only` some, take in memory, as `dtype` if that is given."""
    float_bytes = None if dtype is None else 4 if dtype == "float32" else 2
    headers = (read_file(folder, name).head for name in filter(files.is_weights, names))
    return sum(pieces.loaded_size(header, float_bytes, only) for header in headers)


def unsplit_profile(size: int) -> ModelProfile:
    """The profile of a model of `size` bytes that always runs whole, and so is not probed."""
    return ModelProfile((LayerSize(0),), size, (), why_whole="this kind of model runs whole")


def summarize(folder: Path, names: Iterable[str]) -> ModelSummary:
    names = tuple(names)
    size = sum((folder / name).stat().st_size for name in names if files.is_weights(name))
    config = files.ADAPTER_CONFIG if files.is_adapter(names) else files.CONFIG
    summary = ModelSummary(size, names, read_file(folder, config).head)
    try:
        _ = summary.config
    except (ValueError, TypeError, RecursionError) as error:
        raise files.unusable(f"Its {config} is not a JSON object: {error}") from error
    return summary


def has_template_file(folder: Path, names: Collection[str]) -> bool:
    """Whether the model's files hold a chat template. Without one, its library may supply it."""
    if "chat_template.jinja" in names:
        return True
    with suppress(FileNotFoundError, ValueError, AttributeError, RecursionError):
        settings = json.loads(read_file(folder, "tokenizer_config.json").head)
        return bool(settings.get("chat_template"))
    return False


@contextmanager
def malformed_as_unusable() -> Iterator[None]:
    """Turn the errors of code that reads a mistyped config or header into MODEL_UNUSABLE."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise files.unusable(
            f"A value in its config or headers is malformed ({reason})."
        ) from error
