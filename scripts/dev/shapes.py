"""The models that benchmarks run: realistic sizes, with random weights."""

import json
import multiprocessing
from pathlib import Path
from typing import Any

from safetensors import safe_open

_LLAMA = {"model_type": "llama", "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}
_MINISTRAL_ROPE = {
    "rope_theta": 1e6,
    "llama_4_scaling_beta": 0.1,
    "original_max_position_embeddings": 16384,
}
# Each shape's config and dtype.
SHAPES: dict[str, tuple[dict[str, Any], str]] = {
    "8b": (
        _LLAMA
        | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
        | {"tie_word_embeddings": False}
        # Ministral 3 is Llama with scaled queries, and mlx-lm can run it as a pipeline.
        | {"model_type": "ministral3", "rope_parameters": _MINISTRAL_ROPE},
        "bfloat16",
    ),
    "30b-a3b": (
        {"model_type": "qwen3_moe", "rms_norm_eps": 1e-6, "max_position_embeddings": 262144}
        | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48}
        | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
        | {"vocab_size": 151936, "tie_word_embeddings": False, "rope_theta": 1e7},
        "bfloat16",
    ),
    "tiny": (  # To try a benchmark out.
        _LLAMA
        | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 2048}
        | {"tie_word_embeddings": False},
        "float32",
    ),
    "400mb": (
        _LLAMA
        | {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16}
        | {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 4096},
        "float32",
    ),
    "1500mb": (
        _LLAMA
        | {"hidden_size": 1280, "intermediate_size": 3072, "num_hidden_layers": 24}
        | {"num_attention_heads": 20, "num_key_value_heads": 4, "vocab_size": 4096},
        "float32",
    ),
}
SHAPES["small-moe"] = (
    SHAPES["30b-a3b"][0]
    | {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 8}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 4096},
    "float32",
)


def make_model(
    scratch: Path, shape: str, bits: int | None = None, layers: int | None = None
) -> Path:
    """Write a model of one of SHAPES under `scratch`, and return its folder."""
    # A child process builds it, so that the benchmark's own process holds no device memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_write, (scratch / shape, shape, bits, layers))
    return scratch / shape


def _write(folder: Path, shape: str, bits: int | None, layers: int | None) -> None:
    from scripts.dev.checkpoints import write_tokenizer, write_weights

    config, dtype = SHAPES[shape]
    config = config | {"num_hidden_layers": layers or config["num_hidden_layers"]}
    write_weights(folder, config, dtype=dtype, bits=bits)
    # The end token lies outside the model's vocabulary, so every reply runs to `max_tokens`.
    write_tokenizer(folder, config["vocab_size"] + 1, end=config["vocab_size"])
    with safe_open(folder / "model.safetensors", "numpy") as file:  # For mlx-lm's pipeline.
        index = {"weight_map": dict.fromkeys(file.keys(), "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
