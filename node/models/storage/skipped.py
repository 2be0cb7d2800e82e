"""What in a --model-dir looks like a model but is not listed as one, and why. Calls block."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from node.cluster.inventory import SkippedPath
from node.models.storage import files
from node.models.storage.folders import ModelFolder, children, is_model

MODEL_DEPTH = 2  # Of `org/name`.
# These bound each rescan's work, since a --model-dir may hold much else.
MAX_DEPTH = 5
MAX_EXAMINED = 1000
MAX_SKIPPED = 50


def find_skipped(
    model_dirs: Sequence[Path], folders: Sequence[ModelFolder]
) -> tuple[SkippedPath, ...]:
    """The paths in `model_dirs` that were passed over when `folders` were found."""
    found = {folder.path: folder for folder in folders}
    return tuple(sorted(set(islice(_walk(model_dirs, found), MAX_SKIPPED))))


def _walk(model_dirs: Sequence[Path], found: dict[Path, ModelFolder]) -> Iterator[SkippedPath]:
    """Look breadth first, so that MAX_EXAMINED leaves out only the deepest paths."""
    queue, examined = deque((root, root) for root in model_dirs), 0
    while queue and examined < MAX_EXAMINED:
        root, path = queue.popleft()
        if (folder := found.get(path)) and folder.listed:
            continue
        examined += 1
        parts = path.relative_to(root).parts
        try:
            reason = _why_unlisted(folder) if folder else _why_not_found(path, len(parts))
        except OSError as error:
            reason = f"It cannot be read: {error.strerror}."
        if reason:
            yield SkippedPath(Path(root.name, *parts).as_posix(), reason)
        elif len(parts) < MAX_DEPTH:
            queue.extend((root, child) for child in sorted(children(path)))


def _why_unlisted(folder: ModelFolder) -> str | None:
    if dangling := min(filter(_is_dangling, children(folder.path)), default=None):
        return f"Its {dangling.name} is a link to something that is not there."
    return folder.error_message


def _why_not_found(path: Path, depth: int) -> str | None:
    if _is_dangling(path):
        return "It is a link to something that is not there. Is a disk not mounted?"
    if depth and not path.is_dir():
        return f"It has only GGUF weights. {files.USE_MLX}" if path.suffix == ".gguf" else None
    next(path.iterdir(), None)  # Raises if the folder is gone, or not ours to read.
    if not (is_model(path) if depth else (path / files.CONFIG).exists()):
        return None
    if depth > MODEL_DEPTH:
        return "It is too deep: a model's folder must be NAME or ORG/NAME in a --model-dir."
    return "An earlier --model-dir has a folder of the same name."


def _is_dangling(path: Path) -> bool:
    return path.is_symlink() and not path.exists()
