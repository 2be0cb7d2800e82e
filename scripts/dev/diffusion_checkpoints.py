"""Tiny diffusion language models with random weights, and mlx-vlm's own replies from them."""

from pathlib import Path
from typing import Any

from scripts.dev.checkpoints import BY_MLX_VLM, END_TOKEN, Config

_SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "max_position_embeddings": 100_000,
    "eos_token_id": END_TOKEN,
}
_LLADA = {"num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "mask_token_id": 319}
_GEMMA = {"head_dim": 16, "global_head_dim": 32, "top_k_experts": 2, "sliding_window": 24}
CONFIGS: dict[str, Config] = {
    "llada": BY_MLX_VLM | _SIZES | _LLADA | {"model_type": "llada2_moe"},
    "gemma": BY_MLX_VLM
    | {"model_type": "diffusion_gemma", "canvas_length": 16, "eos_token_id": END_TOKEN}
    | {"text_config": _SIZES | _GEMMA, "vision_config": None}
    | {"generation_config": {"max_denoising_steps": 6}},
}


def mlx_vlm_reply(folder: Path, prompt: str, **options: Any) -> str:
    """The text of `mlx_vlm.generate`, without the end token. Call on the MLX thread."""
    from mlx_vlm import generate  # Takes seconds.
    from mlx_vlm.tokenizer_utils import NaiveStreamingDetokenizer
    from mlx_vlm.utils import StoppingCriteria, load_model
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.detokenizer = NaiveStreamingDetokenizer(tokenizer)
    tokenizer.stopping_criteria = StoppingCriteria([END_TOKEN], tokenizer)
    result = generate(load_model(folder), tokenizer, prompt, skip_special_tokens=True, **options)
    return str(result.text)
