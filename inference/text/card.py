"""What a model's config files say about using it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from inference.failure import Failure, Kind
from inference.request import SamplingOptions, Tokens

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_context_length",
    "model_max_length",
)
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
UNSTATED_CONTEXT = 32768  # Recurrent models name no limit.


@dataclass(frozen=True)
class ModelCard:
    context: int
    vocabulary: int | None
    end_tokens: Tokens
    sampling: SamplingOptions
    max_tokens: int | None
    quantized: bool


def read_card(folder: Path) -> ModelCard:
    generation = folder / "generation_config.json"
    return card_of(_read(folder / "config.json"), _read(generation) if generation.exists() else {})


def card_of(config: dict[str, Any], generation: dict[str, Any]) -> ModelCard:
    text = config | (config.get("text_config") or {})
    sampling = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        sampling["temperature"] = 0.0
    if sampling.get("top_k", 0) < 0:
        del sampling["top_k"]
    ends = [source.get("eos_token_id") for source in (generation, config, text)]
    end: int | list[int] = next((ids for ids in ends if ids is not None), [])
    return ModelCard(
        context=_context(text),
        vocabulary=text.get("vocab_size"),
        end_tokens=tuple(end) if isinstance(end, list) else (end,),
        sampling=cast(SamplingOptions, sampling),
        max_tokens=generation.get("max_new_tokens"),
        quantized=bool(text.get("quantization") or text.get("quantization_config")),
    )


def _context(config: dict[str, Any]) -> int:
    stated = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), UNSTATED_CONTEXT)
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type", scaling.get("type")) == "yarn":
        original = scaling.get("original_max_position_embeddings", 0)
        return int(max(stated, original * scaling.get("factor", 1)))
    return int(stated)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        message = f"The model's {path.name} cannot be read as a JSON object: {error}"
        raise Failure(Kind.INVALID, message, "model", "model_unusable") from error
