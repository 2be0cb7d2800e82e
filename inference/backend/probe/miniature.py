"""A model's miniature: a narrow copy with random weights, which is cheap to run on real numbers.

It keeps the model's class, depth, head width and every switch of its config. Only the sizes that
cost time and memory shrink, and the windows, so that a short text outgrows them.
"""

import copy
import dataclasses
import re
import zlib
from functools import cache
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from inference.backend.base.arrays import is_float
from inference.backend.compat.layer_caches import leaves
from inference.backend.compat.model_conventions import config_of, language_model_of

VOCABULARY = 64
HEADS = 2
WINDOW = 6
MAX_PARAMETERS = 400_000_000  # This bounds the time.
MAX_PARAMETERS_PER_WEIGHT = 8_000_000  # Layers share their arrays, so this bounds the memory.

_WIDTH = re.compile(
    r"hidden_size|hidden_dim|d_model|model_dim|n_embd|dim|block_dim|conv_dim(_out)?"
)
_HEADS = re.compile(r"(swa_|hybrid_mla_)?num_attention_heads|num_heads|n_heads?")
_KEY_HEADS = re.compile(r"(swa_)?(num|n)_(global_)?(key_value|kv)_heads|num_attention_groups")
# The most that a config's other numbers may be, by their names. The first match holds.
_LIMITS = {
    r".*vocab_size(_per_layer_input|_base)?|embedding_size|engram_num_embeddings": VOCABULARY,
    r".*(intermediate|ffn_hidden|moe_hidden|expert_hidden|latent)_(size|dim)(_mlp)?": 64,
    r".*_lora_rank|share_expert_dim|block_ff_dim|ff_dim|n_inner|hc_lowrank": 64,
    r"(moe_)?(num|n)_(routed_|local_)?experts|expert_end": 4,
    r"(num_)?experts_per_tok(en)?|moe_(k|top_?k)|top_k_experts|zero_expert_num": 2,
    r"n_groups?|mamba_n_groups|topk_group|num_expert_group|o_groups": 1,
    r"(linear|mamba)_(num|n)_(key_|value_)?heads|sparse_num_index_heads": HEADS,
    r"(sliding_|attention_|local_attention_)?window(_size)?|attention_chunk_size": WINDOW,
    r"index_topk|indexer_budget|topk": 8,
    r"index_kpool|(sparse|index|candidate)_block(_size)?|.*topk_blocks|index_keep": 2,
    r"hc_sinkhorn_iters": 2,
    r".*_token_(ids?|index)": VOCABULARY - 1,
}


@dataclasses.dataclass(frozen=True)
class MiniatureSpec:
    """What is needed to build a model's miniature. Equal specs build the same one."""

    identity: str  # The classes and the narrowed config, as text.
    # The model's class, then that of its wrapper, if any.
    classes: tuple[type, ...] = dataclasses.field(compare=False)
    config: Any = dataclasses.field(compare=False)
    real_bytes: int = dataclasses.field(compare=False)  # The bytes of the real model's weights.

    @classmethod
    def of(cls, model: Any) -> "MiniatureSpec":
        inner = model.get("whole", model)  # A VlmTextModel wraps mlx-vlm's model.
        classes = (type(inner),) if inner is model else (type(inner), type(model))
        config = _narrowed(config_of(inner))
        size = sum(weight.nbytes for weight in leaves(model.parameters()))
        return cls(f"{classes} {config}", classes, config, size)

    def build(self, seed: int) -> Any:
        """Builds the miniature. Raises if the narrowed config is inconsistent, or too large."""

        @cache
        def noise(role: str, shape: tuple[int, ...]) -> mx.array:
            return mx.random.normal(shape, key=mx.random.key(zlib.crc32(role.encode()) + seed))

        def randomized(path: str, weight: mx.array) -> mx.array:
            if not is_float(weight):
                return weight
            drawn = noise(re.sub(r"\d+", "", path), weight.shape)
            # A vector's initial values mean something, such as a rate of decay, so they stay close.
            return scaled(drawn) if weight.ndim > 1 else weight.astype(mx.float32) + 0.1 * drawn

        matrices: dict[int, mx.array] = {}

        def scaled(drawn: mx.array) -> mx.array:
            return matrices.setdefault(id(drawn), drawn * drawn.shape[-1] ** -0.5)

        model = copy.deepcopy(self.config)
        for model_class in self.classes:
            model = model_class(model)
        model.eval()
        text = language_model_of(model)
        # A vision or audio tower's weights stay lazy, and so cost nothing.
        weights = leaves([module.parameters() for module in (text, *model.layers)])
        sizes = {id(weight): weight.size for weight in weights}.values()
        if sum(sizes) > MAX_PARAMETERS or max(sizes) > MAX_PARAMETERS_PER_WEIGHT:
            raise ValueError(f"the miniature would have {sum(sizes):,} weights")
        # MLX would crash on an empty weight or an index out of range, rather than raise.
        ids = (a for a in text.values() if isinstance(a, mx.array) and not is_float(a))
        if not min(sizes) or any((array >= VOCABULARY).any() for array in ids):
            raise ValueError("the miniature has an empty weight, or a token past its vocabulary")
        model.update(tree_map_with_path(randomized, model.parameters()))
        return model


def _narrowed(config: Any) -> Any:
    """A copy of a config, whether a dataclass or a dict, with it and its sub-configs shrunk."""
    if isinstance(config, dict):
        return config | _narrow_fields(config)
    if not dataclasses.is_dataclass(config):
        return config
    narrow = copy.copy(config)  # The config's constructor would derive some fields a second time.
    vars(narrow).update(_narrow_fields(vars(config)))
    return narrow


def _narrow_fields(fields: dict[Any, Any]) -> dict[str, Any]:
    counts = [n for name, n in fields.items() if _HEADS.fullmatch(str(name)) and type(n) is int]
    heads = max(counts[0], HEADS) if counts else 0

    def narrow(name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(narrow(name, each) for each in value)
        if name == "model_path":  # Whatever the model would read there has the real sizes.
            return None
        if type(value) is not int:
            return value if name in ("vision_config", "audio_config") else _narrowed(value)
        if _WIDTH.fullmatch(name):  # A head's width is often derived from this.
            return value // heads * HEADS if heads and value % heads == 0 else min(value, 128)
        if _HEADS.fullmatch(name):
            return min(value, HEADS)
        if _KEY_HEADS.fullmatch(name):
            return min(value, HEADS if value == heads else 1)
        if name == "mamba_d_ssm":  # The heads' total width.
            return min(value, HEADS * int(fields["mamba_d_head"]))
        limits = (limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name))
        return min(value, next(limits, value))

    return {name: narrow(name, value) for name, value in fields.items() if isinstance(name, str)}
