"""A model's folder as mlx-vlm and mlx-audio may see it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from inference.failure import Failure, Kind

_CODE = frozenset({".py", ".pyc", ".so", ".dylib"})


class DataFolder:
    """Links to a folder's files but its code, since many loaders run that whatever they are told.

    It lasts as long as this object, as some models read voices or codecs on first use.
    """

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.path = folder
        if trust_remote_code:
            return
        self._scratch = tempfile.TemporaryDirectory(prefix="ringlet-")
        self.path = Path(self._scratch.name, folder.name)
        for file in folder.rglob("*"):
            if file.is_file() and file.suffix not in _CODE:
                link = self.path / file.relative_to(folder)
                link.parent.mkdir(parents=True, exist_ok=True)
                if file.name.endswith("config.json"):
                    link.write_text(json.dumps(_without_code(json.loads(file.read_bytes()))))
                else:
                    link.symlink_to(file.absolute())


def _without_code(config: Any) -> Any:
    """An auto_map can also name code in another repo, which transformers would download."""
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


@contextmanager
def blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A bad config or checkpoint can raise anything in a model's code.
        # mlx-lm lists every missing tensor.
        message = f"The model cannot be loaded: {str(error)[:500]}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error
