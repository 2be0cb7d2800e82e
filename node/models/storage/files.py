"""Which files of a folder or repo belong to the model, and the errors for those it lacks."""

import json
from collections.abc import Collection, Iterable

from inference.core.failures import Failure, FailureKind
from inference.core.weight_files import ADAPTER_CONFIG as ADAPTER_CONFIG
from inference.core.weight_files import INDEX as INDEX
from inference.core.weight_files import (
    MLX_ADAPTER,
    PART_FOLDERS,
    PEFT_ADAPTER,
    main_weights,
    matching,
    part_weights,
)
from inference.core.weight_files import head_weights as head_weights
from inference.core.weight_files import is_weights as is_weights

CONFIG = "config.json"
CONFIGS = (CONFIG, ADAPTER_CONFIG)  # Either marks a folder that has an id.
MAX_SMALL_BYTES = 100 * 2**20  # The limit for one small file or safetensors header.
USE_MLX = "Use an MLX or safetensors version of it, such as mlx-community's."

_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
_SMALL = (
    *_VOCABULARIES,
    *("*config*.json", "tokenizer*.json", "*tokens*.json", "*.txt", "normalizer.json"),
    *("*.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("modules.json", INDEX),
    *(f"{folder}/*.{suffix}" for folder in PART_FOLDERS for suffix in ("json", "txt")),
)


def small_files(names: Iterable[str]) -> list[str]:
    """The configs, tokenizer files and templates among `names`: never code or weights."""
    return matching(names, _SMALL)


def weight_files(model: str, names: Collection[str], index: bytes | None) -> list[str]:
    """One complete set of weight files among `names`. Raises a Failure if there is none.

    `index` is the content of the safetensors index, if the model has one.
    """
    if not matching(names, ["*.safetensors"]):
        raise unusable(_why_no_weights(model, names))
    if is_adapter(names):  # Beside it are often checkpoints from earlier in its training.
        if not (found := [name for name in (MLX_ADAPTER, PEFT_ADAPTER) if name in names]):
            raise unusable(f"{model!r} has neither {MLX_ADAPTER} nor {PEFT_ADAPTER}.")
        return found[:1]
    if CONFIG not in names:
        raise unusable(f"{model!r} is missing its {CONFIG}.")
    wanted = main_weights(names, _weight_map(model, index) if index else {})
    if missing := sorted(wanted - {name for name in names if is_weights(name)}):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise unusable(f"{model!r} is missing {missing[0][:100]}{more}. Copy or download it again.")
    return sorted(wanted) + part_weights(set(names) - wanted)


def is_adapter(names: Collection[str]) -> bool:
    """Whether these are a LoRA adapter's files. A merged model may have kept its adapter's too."""
    has_model = any("adapter" not in name for name in matching(names, ["*.safetensors"]))
    return ADAPTER_CONFIG in names and not (CONFIG in names and has_model)


def has_vocabulary(names: Iterable[str]) -> bool:
    return bool(matching(names, _VOCABULARIES))


def unusable(reason: str) -> Failure:
    return Failure(FailureKind.MODEL_UNUSABLE, f"The model cannot be used. {reason}", "model")


def _why_no_weights(model: str, names: Collection[str]) -> str:
    if any(name.lower().endswith(".gguf") for name in names):
        return f"{model!r} has only GGUF weights. {USE_MLX}"
    if any(name.endswith((".bin", ".pt", ".pth", ".npz", ".onnx")) for name in names):
        return f"The format of the weights of {model!r} is not supported. {USE_MLX}"
    return f"{model!r} is missing its weights: it has no .safetensors file."


def _weight_map(model: str, index: bytes) -> dict[str, str]:
    try:
        return {tensor: str(file) for tensor, file in json.loads(index)["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise unusable(f"The {INDEX} of {model!r} is damaged: {error!r}") from error
