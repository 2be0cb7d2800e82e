"""The models on this node, and those it can download. These calls block."""

from collections.abc import Sequence
from pathlib import Path

from inference.failure import Failure, Kind
from networking import hub
from node.weights import files


class Catalog:
    def __init__(self, model_dirs: Sequence[Path]) -> None:
        self._model_dirs = model_dirs

    def local(self) -> dict[str, Path]:
        """By id. A --model-dir is a folder of models, or a model itself; the first one wins."""
        found: dict[str, Path] = {}
        for root in self._model_dirs:
            for config in (*root.glob(files.CONFIG), *sorted(root.glob(f"*/{files.CONFIG}"))):
                found.setdefault(config.parent.name, config.parent)
        return found

    def ids(self) -> list[str]:
        """The models whose weights are here."""
        cached = (repo for repo in hub.cached_repos() if self._is_cached(repo))
        return sorted({*self.local(), *cached})

    def folder(self, model: str, *, weights: bool) -> Path | None:
        """Downloads what is missing. None if there is no such model."""
        if folder := self.local().get(model):
            if weights and not files.has_weights(folder):
                raise files.unusable(f"The folder of {model!r} lacks {files.WEIGHTS} files.")
            return folder
        if not hub.is_repo_id(model):
            return None
        try:
            return self._from_hub(model, weights)
        except hub.NoSuchRepo:
            return None
        except hub.HubRefused as error:
            raise files.unusable(f"Hugging Face refuses {model!r}: {error}.") from error
        except hub.HubUnavailable as error:
            message = f"{model!r} is not on this node, and downloading it failed: {error}"
            raise Failure(Kind.UNAVAILABLE, message, "model") from error

    def _from_hub(self, repo: str, weights: bool) -> Path:
        folder = hub.cached_snapshot(repo, files.CONFIG)
        if folder and files.has_small_files(folder) and (not weights or files.has_weights(folder)):
            return folder
        # Stay on the cached revision, so that all files belong together.
        names = hub.list_files(repo, folder.name if folder else None)
        if files.CONFIG not in names or not any(n.endswith(".safetensors") for n in names):
            raise files.unusable(f"{repo!r} lacks {files.CONFIG} or safetensors weights.")
        if not folder:
            hub.download(repo, [files.CONFIG], None)
            folder = hub.cached_snapshot(repo, files.CONFIG)
            assert folder
        # The vocabulary last: it marks the small files as complete.
        small = sorted(files.small_files(names), key=files.is_vocabulary)
        hub.download(repo, small, folder.name)
        if weights:
            hub.download(repo, files.weight_files(folder, names), folder.name)
        return folder

    @staticmethod
    def _is_cached(repo: str) -> bool:
        folder = hub.cached_snapshot(repo, files.CONFIG)
        return folder is not None and any(folder.glob(files.WEIGHTS))
