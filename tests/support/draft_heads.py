"""Tiny draft heads with random weights, and the configs of their target models."""

import importlib
import json

import inference.backend  # noqa: F401 (loads OpenBLAS, which must come before MLX)

# isort: split
import mlx.core as mx
from mlx.utils import tree_flatten

from tests.support.models import BASE, LLAMA

_HYBRID = BASE | {"model_type": "qwen3_5", "head_dim": 16, "partial_rotary_factor": 0.5}
_HYBRID |= {"linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 3}
_HYBRID |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "tie_word_embeddings": False}
_HYBRID |= {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
QWEN = {"model_type": "qwen3_5", "text_config": _HYBRID, "vocab_size": 320}  # It declares a head.

_TYPES = ["sliding_attention", "full_attention"]
_ROPE = {kind: {"rope_theta": 1e4, "rope_type": "default"} for kind in _TYPES}
_SLIDING = BASE | {"head_dim": 16, "sliding_window": 6, "layer_types": _TYPES * 2}
_SLIDING |= {"rope_parameters": _ROPE}
_GEMMA = _SLIDING | {"model_type": "gemma4_text", "global_head_dim": 32}
_GEMMA |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_MELLUM = _SLIDING | {"model_type": "mellum", "num_experts": 2, "num_experts_per_tok": 2}
_MELLUM |= {"moe_intermediate_size": 32, "norm_topk_prob": True, "tie_word_embeddings": False}
_MELLUM |= {"num_nextn_predict_layers": 1}
_ONE_LAYER = BASE | {"num_hidden_layers": 1, "head_dim": 16}

# By mlx-vlm's name for a kind of head: its target's config, and its own.
HEADS = {
    "eagle3": (
        LLAMA,
        {"transformer_layer_config": _ONE_LAYER, "draft_vocab_size": 320}
        | {"eagle_aux_hidden_state_layer_ids": [1, 2, 4]},
    ),
    "qwen3_dflash": (
        LLAMA,
        _ONE_LAYER | {"dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 2]}},
    ),
    "qwen3_5_mtp": (QWEN, {"text_config": _HYBRID}),
    "mellum_mtp": (_MELLUM, {"text_config": _MELLUM}),
    "gemma4_assistant": (
        _GEMMA,
        {"text_config": _GEMMA | {"num_hidden_layers": 2, "layer_types": _TYPES}}
        | {"backbone_hidden_size": 64},
    ),
}


def _build(kind):
    module = importlib.import_module(f"mlx_vlm.speculative.drafters.{kind}")
    config = {"model_type": kind.removesuffix("_dflash")} | HEADS[kind][1]
    mx.random.seed(1)
    weights = dict(tree_flatten(module.Model(module.ModelConfig.from_dict(config)).parameters()))
    if kind == "qwen3_dflash":  # Or its draft tokens would hardly depend on the hidden states.
        weights |= {name: 30 * weights[name] for name in weights if "v_proj" in name}
    return config, weights


def write_head(folder, kind):
    """Write a head as a model of its own. Call it on the MLX thread."""
    config, weights = _build(kind)
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def add_head_file(folder, name="mtp.safetensors"):
    """Give a checkpoint of QWEN a head in a file of its own, which its index does not list."""
    own = dict.fromkeys(mx.load(str(folder / "model.safetensors")), "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": own}))
    (folder / name).parent.mkdir(exist_ok=True)
    head = {f"mtp.{tensor}": weight for tensor, weight in _build("qwen3_5_mtp")[1].items()}
    mx.save_safetensors(str(folder / name), head, {"format": "mlx"})
    return folder


def bundle_head(folder, without=()):
    """Add a head's tensors, but for those `without`, to a checkpoint of QWEN."""
    head = {f"mtp.{name}": w for name, w in _build("qwen3_5_mtp")[1].items() if name not in without}
    weights = mx.load(str(folder / "model.safetensors")) | head
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    return folder
