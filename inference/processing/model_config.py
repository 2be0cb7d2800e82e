"""Translates a config.json, as transformers reads it, into the keys that MLX's models read.

Those models drop keys that they do not know, and would then compute something else in silence.
`scripts/check/transformers_parity.py` checks the translation against PyTorch's results.
"""

from typing import Any

Config = dict[str, Any]

_TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
_SLIDING, _FULL = "sliding_attention", "full_attention"
# In MLX, these families read rope_parameters, and neither rope_theta nor rope_scaling.
_ROPE_PARAMETERS_FAMILIES = ("gemma4", "qwen3_5", "ministral3")
# By family: a key's name in transformers, and the older name that MLX's model reads.
_LEGACY_NAMES = {
    "gpt2": {"n_positions": "n_ctx"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "gemma3_text": {"_sliding_window_pattern": "sliding_window_pattern"},
}
# Gemma 4: a key of per_layer_config, and MLX's name for its value in full-attention layers.
_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
# Gemma 4's default in transformers and mlx-lm. mlx-vlm's rotates all of a full-attention head.
GEMMA4_ROPES = {
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}

# The forms of GELU differ by less than a 16-bit weight's rounding, and old Gemma configs name the
# wrong one, so they count as one.
_SILU, _GELU = ("silu", "swish"), ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_SWIGLU_FAMILIES = (
    *("llama", "mistral", "ministral3", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen3_next", "phi3", "granite", "granitemoe", "olmo2", "smollm3", "glm4_moe"),
    "qwen3_5_text",
)
# By family: keys that MLX's model ignores, and the values that match what it computes.
_SUPPORTED_VALUES: dict[str, dict[str, tuple[Any, ...]]] = {
    **{family: {"hidden_act": _SILU} for family in _SWIGLU_FAMILIES},
    "deepseek_v3": {"hidden_act": _SILU, "rope_interleave": (True,)},
    "gemma2": {"hidden_activation": _GELU, "use_bidirectional_attention": (False,)},
    "gemma3_text": {
        "hidden_activation": _GELU,
        "use_bidirectional_attention": (False,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
    },
    "gemma4_text": {"hidden_activation": _GELU},
    "gpt_oss": {"swiglu_limit": (7.0,)},
    "gpt2": {
        "activation_function": _GELU,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
}


def translate_config(config: Config) -> Config:
    """`config` with the keys that MLX's model reads. It is equal to `config` if none is needed."""
    nested = {
        key: translate_config(config[key])
        for key in _TEXT_CONFIG_KEYS
        if isinstance(config.get(key), dict)
    }
    renamed = _LEGACY_NAMES.get(config.get("model_type", ""), {})
    legacy = {old: config[new] for new, old in renamed.items() if new in config}
    reads_rope_parameters = str(config.get("model_type")).startswith(_ROPE_PARAMETERS_FAMILIES)
    config = (
        legacy
        | config
        | nested
        | (_rope_parameters(config) if reads_rope_parameters else _legacy_rope_keys(config))
    )
    if config.get("model_type") == "gemma3_text" and _FULL in (config.get("layer_types") or ()):
        period = config["layer_types"].index(_FULL) + 1
        if period != config.get("sliding_window_pattern", 6):
            config["sliding_window_pattern"] = period
    if config.get("model_type") == "gemma4_text" and config.get("per_layer_config"):
        # It lists only the full-attention layers, which are all alike.
        full = next(iter(config["per_layer_config"].values()))
        config = {old: full[new] for new, old in _GLOBAL_KEYS.items() if new in full} | config
    text = nested.get("text_config")
    if config.get("model_type") == "gemma4" and text and not text.get("rope_parameters"):
        config["text_config"] = text | {"rope_parameters": GEMMA4_ROPES}
    return config


def text_config(config: Config) -> Config:
    """The language model's config, which a multimodal config nests, with the legacy RoPE keys."""
    text = config | next((config[key] for key in _TEXT_CONFIG_KEYS if config.get(key)), {})
    return text | _legacy_rope_keys(text)


def rope_type(scaling: Config | None) -> str:
    return str((scaling or {}).get("rope_type") or (scaling or {}).get("type") or "default")


def unsupported_reason(config: Config) -> str | None:
    """Why MLX would run a generating model with this translated config wrongly, or else None."""
    text = text_config(config)
    for key, allowed in _SUPPORTED_VALUES.get(text.get("model_type", ""), {}).items():
        if text.get(key) is not None and text[key] not in allowed:
            return f"its config sets {key} to {text[key]!r}, which MLX's model does not implement"
    if text.get("model_type") == "gemma3_text" and (types := text.get("layer_types")):
        period = text.get("sliding_window_pattern", 6)
        if any((kind == _FULL) != ((at + 1) % period == 0) for at, kind in enumerate(types)):
            return "its config's layer_types follow no period, which MLX's model needs"
    return None


def ignored_windows(config: Config) -> dict[int, int]:
    """By layer index, the sliding windows that transformers applies and MLX's model does not."""
    text = text_config(config)
    window: int = text.get("sliding_window") or 0
    layers = range(text.get("num_hidden_layers") or 0)
    match text.get("model_type"):
        case "mistral" | "ministral3" if not text.get("layer_types"):
            sliding = layers
        case "mixtral" | "phi3":
            sliding = layers
        case "qwen3_moe" if text.get("use_sliding_window"):
            sliding = layers
        case "qwen2" | "qwen3" if text.get("use_sliding_window"):
            sliding = layers[text.get("max_window_layers", 28) :]
        case "qwen2_moe" if text.get("use_sliding_window"):
            sliding = layers[: text.get("max_window_layers", 28) : 2]
        case "gemma2":
            sliding = layers[::2]
        case _:
            return {}
    if not window or (
        window >= text.get("max_position_embeddings", 0) > 0 and not _uses_yarn(text)
    ):
        return {}
    if types := text.get("layer_types"):
        return {at: window for at, kind in enumerate(types) if kind == _SLIDING}
    return dict.fromkeys(sliding, window)


def _uses_yarn(config: Config) -> bool:
    return rope_type(config.get("rope_scaling")) == "yarn"


def _rope_parameters(config: Config) -> Config:
    """`rope_parameters` with any `rope_scaling` merged in, or nothing if there is none to merge.

    Users still lengthen a context by adding `rope_scaling`, and transformers follows it.
    """
    stated, scaling = config.get("rope_parameters") or {}, config.get("rope_scaling")
    if not scaling or rope_type(scaling) == "default" or _FULL in stated:
        return {}
    top_level = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
    }
    kind = dict.fromkeys(("type", "rope_type"), rope_type(scaling))
    return {"rope_parameters": top_level | stated | scaling | kind}


def _legacy_rope_keys(config: Config) -> Config:
    """`rope_theta`, `rope_scaling` and so on, which transformers 5 saves in `rope_parameters`."""
    stated = config.get("rope_parameters") or {}
    full, local = stated.get(_FULL) or stated, stated.get(_SLIDING) or {}
    keys = {key: full[key] for key in ("rope_theta", "partial_rotary_factor") if full.get(key)}
    if _FULL in stated:  # Each layer type has a theta. The names are Gemma's and ModernBERT's.
        theta, local_theta = full.get("rope_theta"), local.get("rope_theta")
        keys = dict.fromkeys(("rope_theta", "rope_global_base_freq", "global_rope_theta"), theta)
        keys |= dict.fromkeys(("rope_local_base_freq", "local_rope_theta"), local_theta)
        keys = {key: value for key, value in keys.items() if value and key not in config}
    scaling = config.get("rope_scaling")
    if not scaling and (rope_type(full) != "default" or "mrope_section" in full):
        scaling = {"type": rope_type(full)} | full
        keys["rope_scaling"] = scaling = {k: v for k, v in scaling.items() if k not in keys}
    elif stated and "rope_scaling" not in config:
        keys["rope_scaling"] = None  # Some models require the key.
    if scaling and rope_type(scaling) == "yarn" and "max_position_embeddings" in config:
        original = config.get("original_max_position_embeddings", config["max_position_embeddings"])
        keys["rope_scaling"] = {"original_max_position_embeddings": original} | scaling
    return keys
