"""Which of a model's files matter, and what is wrong when some are not there."""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from inference.failure import Failure, Kind

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MAX_SMALL_BYTES = 100 * 2**20  # Of one small file or safetensors header.

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
# Steps of sentence-transformers models, such as 1_Pooling, and parts of speech models.
_SUBFOLDERS = ("[0-9]*_*", "voices", "*tokenizer*", "*codec*", "*vocoder*")
_SMALL = (
    *_VOCABULARIES,
    *("*config*.json", "tokenizer*.json", "*tokens*.json", "*.txt", "normalizer.json"),
    *("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("modules.json", INDEX),
    *(f"{folder}/*.{suffix}" for folder in _SUBFOLDERS for suffix in ("json", "txt")),
)
_EXTRA_WEIGHTS = tuple(f"{folder}/*.safetensors" for folder in _SUBFOLDERS)
_PLAIN_NAME = re.compile(r"(\w[\w.+ -]*/)?\w[\w.+ -]*")
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d{1,5})\.safetensors")


def small_files(names: Iterable[str]) -> list[str]:
    """Configs, tokenizer and templates: never code or weights."""
    return _matching(names, _SMALL)


def weight_files(model: str, names: Collection[str], index: bytes | None) -> list[str]:
    """One set of weights among `names`, or a Failure that says why there is none."""
    present = _matching(names, ["model*.safetensors"]) or _matching(names, ["*.safetensors"])
    if not present:
        raise unusable(_why_no_weights(model, names))
    if CONFIG not in names:
        raise unusable(f"{model!r} is missing its {CONFIG}.")
    listed = _listed(model, index) if index else set()
    # Converters often leave the index of the original behind, which then names no file here.
    wanted = listed if listed.intersection(present) else set(present)
    if parts := next(filter(None, map(_NUMBERED.fullmatch, sorted(wanted))), None):
        stem, number, count = parts.groups()
        if len(wanted) < int(count) and wanted != listed:
            numbers = (str(n).zfill(len(number)) for n in range(1, int(count) + 1))
            wanted |= {f"{stem}-{n}-of-{count}.safetensors" for n in numbers}
    if missing := sorted(wanted.difference(present)):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise unusable(f"{model!r} is missing {missing[0][:100]}{more}. Copy or download it again.")
    return sorted(wanted) + _matching(names, _EXTRA_WEIGHTS)


def is_weights(name: str) -> bool:
    return bool(_matching([name], ("*.safetensors", *_EXTRA_WEIGHTS)))


def has_vocabulary(names: Iterable[str]) -> bool:
    return bool(_matching(names, _VOCABULARIES))


def unusable(reason: str) -> Failure:
    return Failure(Kind.INVALID, f"The model cannot be used. {reason}", "model", "model_unusable")


def _why_no_weights(model: str, names: Collection[str]) -> str:
    remedy = "Use an MLX or safetensors version of it, such as mlx-community's."
    if any(name.lower().endswith(".gguf") for name in names):
        return f"{model!r} has only GGUF weights. {remedy}"
    if any(name.endswith((".bin", ".pt", ".pth", ".npz", ".onnx")) for name in names):
        return f"The format of the weights of {model!r} is not supported. {remedy}"
    return f"{model!r} is missing its weights: it has no .safetensors file."


def _listed(model: str, index: bytes) -> set[str]:
    try:
        return set(map(str, json.loads(index)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise unusable(f"The {INDEX} of {model!r} is damaged: {error!r}") from error


def _matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    def matches(name: str, pattern: str) -> bool:
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

    plain = (name for name in names if _PLAIN_NAME.fullmatch(name) and not name.endswith(".py"))
    return sorted(name for name in plain if any(matches(name, pattern) for pattern in patterns))
