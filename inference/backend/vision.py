"""An mlx-vlm model, made to look like a text model that takes side inputs."""

from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import load_model

from inference.backend.eyes import Processor
from inference.backend.folders import cast
from inference.spec import Dtype


class VisionModel(nn.Module):  # type: ignore[misc]
    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        super().__init__()
        self.whole = cast(load_model(path, lazy=True, trust_remote_code=trust_remote_code), dtype)
        self.make_processor = partial(Processor, path, trust_remote_code)
        # Such a model keeps its last prompt's positions in itself, unless it is given them.
        self.takes_positions = hasattr(self.whole.language_model, "get_rope_index")
        self.attends_across = any("cross_attn" in layer for layer in self.layers)
        decoder = self.whole.language_model.get("model")
        if hasattr(decoder, "_apply_blockwise_bidirectional_overlay"):
            decoder._apply_blockwise_bidirectional_overlay = _within_images

    @property
    def layers(self) -> Any:
        return self.whole.language_model.layers

    def make_cache(self) -> Any:
        return make_prompt_cache(self.whole.language_model)

    def __call__(self, tokens: mx.array, cache: Any, **side: mx.array) -> Any:
        if self.takes_positions and "position_ids" not in side:  # In a probe, where any will do.
            side["position_ids"] = mx.zeros((3, *tokens.shape), mx.int32)
        if self.attends_across and "cross_attention_states" not in side:
            side |= self._nothing_to_see(*tokens.shape)
        return self.whole.language_model(side.pop("inputs", tokens), cache=cache, **side).logits

    def _nothing_to_see(self, rows: int, length: int) -> dict[str, mx.array]:
        """Makes cross-attention layers add zero. mlx-vlm would have the text attend to itself."""
        like = self.layers[0].input_layernorm.weight
        return {
            "cross_attention_states": mx.zeros((rows, 1, like.size), like.dtype),
            "full_text_row_masked_out_mask": mx.zeros((rows, 1, length, 1), mx.bool_),
        }


def _within_images(mask: mx.array, token_types: mx.array) -> mx.array:
    """Lets an image's tokens see each other. Gemma 4's own does so only with no cache."""
    is_image = token_types == 1
    runs = mx.cumsum(~is_image, axis=1)
    same = (runs[:, :, None] == runs[:, None]) & is_image[:, :, None] & is_image[:, None]
    return mask | mx.pad(same, [(0, 0), (0, 0), (mask.shape[-1] - same.shape[-1], 0)])[:, None]
