"""Which draft head a model has, in its own checkpoint or in a sibling, and what a drafter takes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from inference.core.footprint import CACHE_STEP
from inference.core.spec import Dtype
from inference.spec_decode.proposers import (
    DRAFT_CONTEXT,
    HEAD_CONTEXT,
    MAX_DRAFTED_ROWS,
    reads_hidden_states,
)

Config = Mapping[str, Any]

_DEPTH_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers")
_HEAD_TENSOR = re.compile(r"(^|\.)mtp[._]")
_SIBLING_MARK = re.compile(r"-(mtp|assistant)(?=-|$)", re.IGNORECASE)
_PRECISION = re.compile(r"(-(mlx|\d+bit|bf16|fp16|fp8|mxfp\d|nvfp\d|dwq))+$", re.IGNORECASE)


@dataclass(frozen=True)
class BundledHead:
    """What a model's config and safetensors headers say of its multi-token prediction head."""

    is_declared: bool = False
    is_supported: bool = True  # Whether mlx-vlm runs this architecture's heads.
    tensors: frozenset[str] = frozenset()  # Empty if the checkpoint does not hold the head.
    size: int = 0  # Bytes on the head's node: the weights, and what it keeps of sequences.
    may_have_assistant: bool = False  # Its family's heads are always published apart.

    @property
    def sibling_mark(self) -> str | None:
        """The word in the name of a sibling that may hold the head. None if none is expected."""
        is_missing = self.is_declared and self.is_supported and not self.tensors
        return "MTP" if is_missing else "assistant" if self.may_have_assistant else None


def declares_head(config: Config) -> bool:
    return _declared_depth(config) > 0


def may_have_assistant(config: Config) -> bool:
    return str(config.get("model_type")).startswith("gemma4") and not reads_hidden_states(config)


def may_hold_head(config: Config, tensors: Iterable[str]) -> bool:
    """Whether it is worth asking mlx-vlm, which takes seconds to import."""
    return declares_head(config) or any(map(_HEAD_TENSOR.search, tensors))


def sibling_stem(model: str) -> str:
    """How the ids of the model's siblings begin, in some mix of cases."""
    return _PRECISION.sub("", model)


def sibling_heads(model: str, ids: Iterable[str]) -> list[str]:
    """The ids that name a head of `model`, as Qwen3.5-9B-MTP-bf16 does for Qwen3.5-9B-4bit.

    Only the same owner's count. One in the model's own precision comes first.
    """
    unmarked = {each: _SIBLING_MARK.sub("", each).lower() for each in ids if each != model}
    stem = sibling_stem(model).lower()
    found = (
        each
        for each, name in unmarked.items()
        if name != each.lower() and _PRECISION.sub("", name) == stem
    )
    return sorted(found, key=lambda each: (unmarked[each] != model.lower(), each))


def fits_target(head: Config, target: Config) -> bool:
    """Whether a head's config is for hidden states as wide as the target's."""
    width = head.get("backbone_hidden_size") or _text(head).get("hidden_size")
    return bool(width == _text(target).get("hidden_size"))


def draft_model_bytes(config: Config, dtype: Dtype | None) -> int:
    """What a draft model takes besides its weights: one sequence's KV."""
    layers = int(_text(config).get("num_hidden_layers") or 1)
    return layers * _kv_values(config) * _float_bytes(config, dtype) * DRAFT_CONTEXT


def head_bytes(config: Config, dtype: Dtype | None) -> int:
    """What a draft head takes besides its weights: KV, a copy to regroup it, and unread taps.

    It is worked out from the config, since a head cannot be built without its target.
    """
    text = _text(config)
    layers = _declared_depth(config) or int(text.get("num_hidden_layers") or 1)
    tapped = text.get("target_layer_ids") or text.get("eagle_aux_hidden_state_layer_ids") or [0]
    hidden = int(config.get("backbone_hidden_size") or text.get("hidden_size") or 0)
    kv = 2 * layers * _kv_values(config) * (HEAD_CONTEXT + CACHE_STEP)
    taps = len(tapped) * hidden * int(text.get("hc_mult") or 1) * HEAD_CONTEXT // 2
    return MAX_DRAFTED_ROWS * (kv + taps) * _float_bytes(config, dtype)


def _text(config: Config) -> dict[str, Any]:
    nested = ("text_config", "transformer_layer_config", "dflash_config")
    return {k: v for part in (config, *map(config.get, nested)) for k, v in (part or {}).items()}


def _declared_depth(config: Config) -> int:
    depths = map(_text(config).get, _DEPTH_KEYS)
    return max((depth for depth in depths if isinstance(depth, int)), default=0)


def _kv_values(config: Config) -> int:
    """For each token, in one layer."""
    text = _text(config)
    hidden, heads = text.get("hidden_size") or 0, text.get("num_attention_heads") or 1
    width = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or hidden // heads)
    return int(text.get("kv_lora_rank") or 2 * width)


def _float_bytes(config: Config, dtype: Dtype | None) -> int:
    text = _text(config)
    return 4 if (dtype or text.get("dtype") or text.get("torch_dtype")) == "float32" else 2
