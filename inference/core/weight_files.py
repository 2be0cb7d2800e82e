"""Which of a checkpoint's safetensors files are its weights. Store and loaders both ask here."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
MLX_ADAPTER, PEFT_ADAPTER = "adapters.safetensors", "adapter_model.safetensors"
# Steps of sentence-transformers models, such as 1_Pooling, and parts of speech models.
PART_FOLDERS = ("[0-9]*_*", "voices", "*tokenizer*", "*codec*", "*vocoder*")

_PLAIN_NAME = re.compile(r"(\w[\w.+ -]*/)?\w[\w.+ -]*")
# The total is bounded, since a name is made for each missing file. DeepSeek pads it to six digits.
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(0*\d{1,5})\.safetensors")
_HEAD_FILE = re.compile(r"(?<![a-z])(mtp|nextn)(?![a-z])", re.IGNORECASE)
_MTP_TENSOR = re.compile(r"(^|\.)mtp\.")


def main_weights(names: Collection[str], weight_map: Mapping[str, str]) -> set[str]:
    """The files that hold the model itself, which may not all be among `names`.

    `weight_map` is the index's, from tensor to file, or empty.
    """
    usual = matching(names, ["model*.safetensors"])
    present = set(usual or matching(names, ["*.safetensors"]))
    # Converters often leave the index of the original behind, which then names no file here.
    if present.intersection(weight_map.values()):
        # A model runs without its multi-token prediction head, so that head's file may be absent.
        return {
            file
            for tensor, file in weight_map.items()
            if file in present or not _MTP_TENSOR.search(tensor)
        }
    if parts := next(filter(None, map(_NUMBERED.fullmatch, sorted(present))), None):
        stem, number, count = parts.groups()
        if len(present) < int(count):
            numbers = (str(n).zfill(len(number)) for n in range(1, int(count) + 1))
            present |= {f"{stem}-{n}-of-{count}.safetensors" for n in numbers}
    return present


def part_weights(names: Iterable[str]) -> list[str]:
    """The weights in subfolders, such as a speech model's codec."""
    return matching(names, [f"{folder}/*.safetensors" for folder in PART_FOLDERS])


def head_weights(names: Iterable[str], own: Collection[str]) -> list[str]:
    """The files besides the model's `own` that hold its draft head, such as mtp.safetensors."""
    return sorted(n for n in names if n not in own and is_weights(n) and _HEAD_FILE.search(n))


def is_numbered(name: str) -> bool:
    """Whether the file is one of a set, as model-00001-of-00002.safetensors is."""
    return bool(_NUMBERED.fullmatch(name))


def is_weights(name: str) -> bool:
    return bool(matching([name], ("*.safetensors", "*/*.safetensors")))


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """The names that match a pattern, sorted. Never code, nor a path out of the model's folder."""

    def matches(name: str, pattern: str) -> bool:
        return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)

    plain = (name for name in names if _PLAIN_NAME.fullmatch(name) and not name.endswith(".py"))
    return sorted(name for name in plain if any(matches(name, pattern) for pattern in patterns))
