"""mlx-audio's loaders, and what its models offer besides `generate`.

A family is mlx-audio's name for a job: "stt", "tts" or "sts". Its packages take seconds to import,
so each function imports only what it needs.
"""

import io
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import Any

from inference.backend.compat.families import audio_model_type


def audio_format(data: bytes) -> str | None:
    """The name of a file's format, such as "wav" or "m4a", as `audio_io.read` would detect it."""
    from mlx_audio.audio_io import _detect_format

    name: str | None = _detect_format(io.BytesIO(data))
    return name


def load_audio_model(family: str, path: Path) -> Any:
    """Loads a model by its config alone. mlx-audio would also guess from the folder's name."""
    from mlx_audio.registry import model_type_from_config
    from mlx_audio.utils import base_load_model, load_config

    utils, config = import_module(f"mlx_audio.{family}.utils"), load_config(path)
    if model_type_from_config(config):
        return utils.load_model(path, model_name_parts=[])
    options = {"model_type": audio_model_type(config), "strict": family == "tts"}
    return base_load_model(path, family, utils.MODEL_REMAPPING, model_name_parts=[], **options)


def import_audio_architecture(family: str, config: dict[str, Any]) -> Any:
    """The module that runs `config`. Raises if none does."""
    from mlx_audio.utils import get_model_class

    remapping = import_module(f"mlx_audio.{family}.utils").MODEL_REMAPPING
    return get_model_class(audio_model_type(config), [], family, remapping)[0]


def enhance_method(model: Any) -> Callable[..., Any]:
    """The method from samples to enhanced samples, of a speech-to-speech model or of its class."""
    methods = (getattr(model, name, None) for name in ("enhance_array", "enhance"))
    enhance: Callable[..., Any] | None = next(filter(None, methods), None)
    if not enhance:
        raise ValueError("ringlet does not serve this speech-to-speech architecture")
    return enhance


def voice_options(model: Any, voice: str | None) -> dict[str, str]:
    """Options for `generate` that follow from a voice. Kokoro's first letter is its language."""
    is_kokoro = ".kokoro." in type(model).__module__
    return {"lang_code": voice[0]} if is_kokoro and voice and voice[0] in "abefhijpz" else {}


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
