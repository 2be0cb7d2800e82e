"""What can be said of a model before it is opened: roughly what it needs, and what to suggest."""

from dataclasses import dataclass
from typing import Any

from inference.spec import Dtype, LayerSize, ModelProfile
from node.config import SMALL_MODEL

MB = 10**6
MOST_LAYERS = 256
SUGGESTED = 3
HEADROOM = 1.25  # For a context worth having.
_WIDTHS = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Suggestion:
    id: str
    size: int  # Bytes to download, roughly.
    note: str


_FOR_CPUS = (Suggestion(SMALL_MODEL, 269 * MB, "Tiny: for trying things out"),)
_FOR_GPUS = (
    *_FOR_CPUS,
    Suggestion("mlx-community/Qwen3-0.6B-4bit", 340 * MB, "Very small and quick"),
    Suggestion("mlx-community/Qwen3-4B-4bit", 2_300 * MB, "Small, with reasoning and tools"),
    Suggestion("mlx-community/Qwen3-8B-4bit", 4_600 * MB, "General chat, reasoning and tools"),
    Suggestion("mlx-community/Qwen3-30B-A3B-4bit", 17_200 * MB, "Quick for its size"),
    Suggestion("mlx-community/Llama-3.3-70B-Instruct-4bit", 39_700 * MB, "Large; general chat"),
    Suggestion("mlx-community/Qwen3-235B-A22B-4bit", 132_000 * MB, "Very large; reasoning"),
)


def suggestions(budget: int, has_gpu: bool) -> list[Suggestion]:
    """The largest few that `budget` bytes hold."""
    offered, growth = (_FOR_GPUS, 1) if has_gpu else (_FOR_CPUS, 2)  # A CPU computes in float32.
    held = [each for each in offered if each.size * growth * HEADROOM <= budget]
    return held[::-1][:SUGGESTED]


def rough_profile(
    size: int, config: dict[str, Any], dtype: Dtype | None, on_cpus: bool, splits: bool
) -> ModelProfile:
    """Takes the layers to be alike. The real profile needs the model built, which is slow."""
    text = config | (config.get("text_config") or {})
    bits = (text.get("quantization") or text.get("quantization_config") or {}).get("bits")
    stored = _WIDTHS.get(text.get("dtype") or text.get("torch_dtype") or "")
    width = _WIDTHS[dtype] if dtype else 4 if on_cpus and not bits else stored or 2
    if stored and not bits:
        size = size * width // stored
    if not splits:
        return ModelProfile((LayerSize(size),), 0, ())
    count = min(max(int(text.get("num_hidden_layers") or text.get("n_layer") or 1), 1), MOST_LAYERS)
    hidden, heads = text.get("hidden_size") or 0, text.get("num_attention_heads") or 1
    kv_width = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden / heads)
    tables = 1 if text.get("tie_word_embeddings") else 2
    head = int(tables * int(text.get("vocab_size") or 0) * hidden * (bits / 8 if bits else width))
    head = min(head, size)
    layer = LayerSize((size - head) // count, int(text.get("kv_lora_rank") or 2 * kv_width) * width)
    return ModelProfile((layer,) * count, head, tuple(range(1, count)))
