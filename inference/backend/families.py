"""Which architectures mlx-vlm and mlx-audio have, found without importing MLX."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mlx_audio import registry

# mlx-audio also answers to these, but they are far more often language models.
_ALSO_TEXT = frozenset({"glm", "mimo", "llama", "qwen3"})
# Speech processors whose configs name no model type.
_PROCESSOR_KEYS = ({"nb_erb", "nb_df"}, {"win_len", "win_inc", "num_mels"})


def audio_family(config: dict[str, Any]) -> str | None:
    """mlx-audio's name for the model's job, such as "stt", "tts" or "sts"."""
    model_type = registry.model_type_from_config(config)
    if not model_type:
        return "sts" if any(keys <= config.keys() for keys in _PROCESSOR_KEYS) else None
    family: str | None = registry.classify_model(str(model_type))
    return None if model_type in _ALSO_TEXT else family


def is_in_mlx_vlm(model_type: str) -> bool:
    package = find_spec("mlx_vlm")
    assert package and package.origin
    return (
        model_type.isidentifier() and (Path(package.origin).parent / "models" / model_type).is_dir()
    )
