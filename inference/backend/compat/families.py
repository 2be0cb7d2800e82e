"""Which architectures mlx-lm, mlx-vlm and mlx-audio have, found without importing MLX.

Importing mlx-lm or mlx-vlm takes seconds, so their source files are read instead.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from mlx_audio import registry

# mlx-audio also claims these model types, but they are far more often language models.
_ALSO_TEXT = frozenset({"glm", "mimo", "llama", "qwen3"})
# Config keys that identify the audio models whose published configs name no model type.
_AUDIO_KEYS = {
    "deepfilternet": {"nb_erb", "nb_df"},
    "mossformer2_se": {"win_len", "win_inc", "num_mels"},
    "kokoro": {"istftnet", "plbert"},
    "lfm_audio": {"lfm", "depthformer"},
}
# The speech-to-speech architectures that reply to speech, by their model types.
DIALOGUE_ARCHITECTURES = {
    "lfm_audio": "lfm_audio",
    "lfm2_audio": "lfm_audio",
    "lfm3_audio": "lfm3_audio",
    "mimo_audio": "mimo_audio",
    "nemotron_voicechat": "nemotron_voicechat",
}
_MENTIONS_MODEL_ARGS = re.compile(rb"\bModelArgs\b")


def audio_model_type(config: dict[str, Any]) -> str:
    """The model type that mlx-audio knows the config by, or "" if there is no telling."""
    by_keys = (name for name, keys in _AUDIO_KEYS.items() if keys <= config.keys())
    return str(registry.model_type_from_config(config) or next(by_keys, ""))


def audio_family(config: dict[str, Any]) -> str | None:
    """mlx-audio's name for the model's job, such as "stt", "tts" or "sts"."""
    if not (model_type := audio_model_type(config)):
        return None
    family: str | None = registry.classify_model(model_type)
    return None if model_type in _ALSO_TEXT else family


def is_in_mlx_lm(model_type: str) -> bool:
    return model_type in model_types("mlx_lm")


def is_in_mlx_vlm(model_type: str) -> bool:
    return model_type.lower() in model_types("mlx_vlm")


@cache
def model_types(library: Literal["mlx_lm", "mlx_vlm"]) -> dict[str, str]:
    """Maps each `model_type` that the library supports to the module that implements it."""
    package = find_spec(library)
    assert package and package.origin
    root = Path(package.origin).parent
    if library == "mlx_vlm":
        modules = [path.parent.name for path in root.glob("models/*/__init__.py")]
    else:  # mlx-lm keeps files of shared layers in the same folder as its models.
        files = root.glob("models/*.py")
        modules = [path.stem for path in files if _MENTIONS_MODEL_ARGS.search(path.read_bytes())]
    remapping = re.search(
        r"^MODEL_REMAPPING = ({.*?^})", (root / "utils.py").read_text(), re.M | re.S
    )
    assert remapping
    aliases: dict[str, str] = ast.literal_eval(remapping[1])
    return {module: module for module in modules} | aliases
