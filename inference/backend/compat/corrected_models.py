"""mlx-lm's models whose prefill and decoding disagree, mended to attend as published.

They are subclasses, so that a model's miniature is corrected too, even in another process.
"""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import phi3small, plamo3
from mlx_lm.models.cache import KVCache, RotatingKVCache
from mlx_lm.utils import _get_classes

from inference.backend.compat.hooks import Layer, intercept
from inference.processing.model_config import Config


class Plamo3(plamo3.Model):  # type: ignore[misc]
    """PLaMo 3, whose window is `window_size` tokens besides the query's own.

    mlx-lm masks a prefill that way, but its cache holds one token too few for a decode step.
    """

    def make_cache(self) -> list[Any]:
        size = self.config.window_size + 1
        return [KVCache() if layer.full_attn else RotatingKVCache(size) for layer in self.layers]


class Phi3Small(phi3small.Model):  # type: ignore[misc]
    """Phi-3-small, with its block-sparse layers run as ordinary attention under a mask.

    mlx-lm's own sparse attention adds a boolean mask to its scores, so a prompt's tokens see later
    ones. It also counts a step's blocks back from its end, and not from the start of the text.
    """

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        ruled_out = self._dummy_tokenizer_ids.tolist()  # type: ignore[has-type]
        self._dummy_tokenizer_ids = mx.array(
            [t for t in ruled_out if t < args.vocab_size], mx.int32
        )
        for number, layer in enumerate(self.layers, 1):
            layer.self_attn.block_sparse = False
            if number % args.dense_attention_every_n_layers:
                intercept(layer.self_attn, partial(_attend_block_sparse, args))


def _attend_block_sparse(args: Any, attend: Layer, x: mx.array, mask: Any, cache: Any) -> Any:
    """Calls `attend` on `x` [batch, queries, hidden], with `mask` narrowed to some blocks.

    A query sees the nearest blocks, and every `vert_stride`th before them, starting from one that
    depends on its head.
    """
    count, size, heads = x.shape[1], args.blocksparse_block_size, args.num_attention_heads
    offset = 0 if cache is None else cache.offset  # For each row, if the batch is padded.
    length = offset + count if mask is None else mask.shape[-1]
    if length <= size * args.blocksparse_num_local_blocks:
        return attend(x, mask, cache)
    # [batch, 1, 1, keys]. The queries are the last of the keys, and padding comes first.
    key_blocks = (mx.array(offset).reshape(-1, 1, 1, 1) + mx.arange(count - length, count)) // size
    query_blocks = key_blocks[..., -count:].swapaxes(2, 3)
    stride = args.blocksparse_vert_stride
    shifts = mx.arange(heads)[:, None, None] * max(1, stride // heads) + 1
    is_near = query_blocks - key_blocks < args.blocksparse_num_local_blocks
    visible = is_near | ((key_blocks + shifts) % stride == 0)
    return attend(x, visible if mask is None else visible & mask, cache)


_CORRECTED = {plamo3.Model: Plamo3, phi3small.Model: Phi3Small}


def model_classes(config: Config) -> tuple[Any, Any]:
    """mlx-lm's model and argument classes for `config`, with the model corrected if need be."""
    model, arguments = _get_classes(config)
    return _CORRECTED.get(model, model), arguments


def has_corrected_class(model: Any) -> bool:
    return type(model) in _CORRECTED.values()
