"""mlx-audio's loaders, and what its models offer besides `generate`.

A family is mlx-audio's name for a job: "stt", "tts" or "sts". Its packages take seconds to import,
so each function imports only what it needs.
"""

import io
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import Any


def audio_format(data: bytes) -> str | None:
    """The name of a file's format, such as "wav" or "m4a", as `audio_io.read` would detect it."""
    from mlx_audio.audio_io import _detect_format

    name: str | None = _detect_format(io.BytesIO(data))
    return name


def load_audio_model(family: str, path: Path) -> Any:
    """Loads a model by its config alone. mlx-audio would also guess from the folder's name."""
    return import_module(f"mlx_audio.{family}.utils").load_model(path, model_name_parts=[])


def import_audio_architecture(family: str, config: dict[str, Any]) -> Any:
    """The module that runs `config`, or None if that names no model type. Raises if none does."""
    from mlx_audio.registry import model_type_from_config
    from mlx_audio.utils import get_model_class

    if not (model_type := model_type_from_config(config)):
        return None
    remapping = import_module(f"mlx_audio.{family}.utils").MODEL_REMAPPING
    return get_model_class(model_type, [], family, remapping)[0]


def enhance_method(model: Any) -> Callable[..., Any]:
    """The method from samples to enhanced samples, of a speech-to-speech model or of its class."""
    methods = (getattr(model, name, None) for name in ("enhance_array", "enhance"))
    enhance: Callable[..., Any] | None = next(filter(None, methods), None)
    if not enhance:
        raise ValueError("of speech-to-speech models, only those that enhance are served")
    return enhance


def is_whisper(model: Any) -> bool:
    return hasattr(model, "is_multilingual")


def run_whisper_in_float32(model: Any) -> dict[str, Any]:
    """Has a Whisper with float32 weights compute in float32. Returns options for `generate`."""
    import mlx.core as mx

    model.dtype = mx.float32
    return {"fp16": False}


def whisper_languages() -> Collection[str]:
    """The language codes that Whisper knows."""
    from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES

    return frozenset(LANGUAGES)
