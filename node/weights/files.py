"""Which of a model's files matter."""

import hashlib
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from inference.failure import Failure, Kind

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model*.safetensors"  # What mlx-lm loads.
_SMALL = (
    *("*config.json", "tokenizer*.json", "*tokens*.json", "vocab.*", "merges.txt"),
    *("*.jinja", "chat_template.json", "*.model", "*.tiktoken", INDEX),
)
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def small_files(names: Iterable[str]) -> list[str]:
    """Configs, tokenizer and templates: never code, weights or anything in a subfolder."""
    return _matching(names, _SMALL)


def weight_files(folder: Path, names: Iterable[str]) -> list[str]:
    """One set of weights, given a folder with the small files and the names on offer."""
    if not (folder / INDEX).exists():
        return _matching(names, [WEIGHTS])
    try:
        listed = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    except (ValueError, KeyError, TypeError) as error:
        raise unusable(f"Its {INDEX} is damaged: {error!r}") from error
    return _matching(set(listed), [WEIGHTS])


def names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]


def has_small_files(folder: Path) -> bool:
    names = names_in(folder)
    return CONFIG in names and any(map(is_vocabulary, names))


def is_vocabulary(name: str) -> bool:
    return bool(_matching([name], _VOCABULARIES))


def has_weights(folder: Path) -> bool:
    names = names_in(folder)
    needed = weight_files(folder, names)
    return bool(needed) and set(needed) <= set(names)


def fingerprint(folder: Path) -> str:
    """Tells checkpoints apart by their config, sizes and samples spread through the weights."""
    digest = hashlib.sha256((folder / CONFIG).read_bytes())
    for path in sorted(folder.glob(WEIGHTS)):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def unusable(reason: str) -> Failure:
    return Failure(Kind.INVALID, f"The model cannot be used. {reason}", "model", "model_unusable")


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return sorted(
        name
        for name in names
        if "/" not in name
        and not name.endswith(".py")
        and any(fnmatchcase(name, pattern) for pattern in patterns)
    )
