"""Configs of tiny models."""

from scripts.dev.checkpoints import END_TOKEN

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

BASE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "max_position_embeddings": 512,
}
LLAMA = BASE | {"model_type": "llama", "tie_word_embeddings": False, "eos_token_id": END_TOKEN}
MIXTURE = LLAMA | {"model_type": "qwen3_moe", "num_hidden_layers": 2, "head_dim": 16}
MIXTURE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MIXTURE |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}

# A config for each kind of layer cache.
BY_CACHE = {
    "plain": LLAMA,
    "sliding": LLAMA
    | {"sliding_window": 6, "layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2},
    "recurrent": BASE
    | {"model_type": "mamba", "state_size": 8, "conv_kernel": 3, "time_step_rank": 4}
    | {"use_bias": False, "use_conv_bias": True},
    "list of caches": BASE
    | {"model_type": "falcon_h1", "head_dim": 16, "mamba_d_head": 16, "mamba_n_heads": 4}
    | {"mamba_d_ssm": 64, "mamba_d_state": 32},
    "shared": {"model_type": "afm7", "vocab_size": 64, "hidden_dim": 64, "num_layers": 6}
    | {"num_kv_reuse_layers": 2, "num_heads": 4, "num_kv_heads": 2},
}
