"""Tells what a model is for from its config and file names, without importing MLX."""

from collections.abc import Collection
from typing import Any

from inference.backend.compat.families import (
    DIALOGUE_ARCHITECTURES,
    audio_family,
    audio_model_type,
    is_in_mlx_vlm,
)
from inference.core.spec import ModelKind

_AUDIO = {"stt": ModelKind.TRANSCRIPTION, "tts": ModelKind.SPEECH, "sts": ModelKind.AUDIO}
_ENCODERS = frozenset({"bert", "modernbert", "xlm-roberta", "xlm_roberta", "roberta", "mpnet"})
# Nemotron's diffusion models also generate token by token, which is mlx-vlm's default for them.
_DIFFUSION = frozenset({"diffusion_gemma", "llada2_moe"})
_SENTENCE_FILES = frozenset(
    {"modules.json", "config_sentence_transformers.json", "1_Pooling/config.json"}
)
_PROCESSOR_FILES = frozenset({"preprocessor_config.json", "processor_config.json"})


def kind_of(config: dict[str, Any], file_names: Collection[str], name: str = "") -> ModelKind:
    """The kind of a model, such as text, vision or embedding.

    `name` is the model's id. It is the only clue for a decoder that reranks or embeds but has the
    files of a chat model.
    """
    model_type = str(config.get("model_type", "")).lower()
    architectures = " ".join(map(str, config.get("architectures") or ()))
    name = name.rpartition("/")[2].lower()
    if audio_model_type(config) in DIALOGUE_ARCHITECTURES:
        return ModelKind.DIALOGUE
    if audio := _AUDIO.get(audio_family(config) or ""):
        return audio
    if "ForSequenceClassification" in architectures or "rerank" in name:
        return ModelKind.RERANK
    if "1_LogitScore/config.json" in file_names:
        return ModelKind.RERANK
    if model_type in _ENCODERS or _SENTENCE_FILES.intersection(file_names) or "embedding" in name:
        return ModelKind.EMBEDDING
    if model_type in _DIFFUSION:
        return ModelKind.DIFFUSION
    takes_images = config.get("vision_config") and _PROCESSOR_FILES.intersection(file_names)
    return ModelKind.VISION if takes_images and is_in_mlx_vlm(model_type) else ModelKind.TEXT
