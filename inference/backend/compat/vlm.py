"""mlx-vlm's models and media processors, behind the interface of mlx-lm's models.

mlx-vlm documents neither the arguments of its language models nor what `get_input_embeddings`
returns, so their names are kept here. It takes seconds to import, so each function imports it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from inference.backend.compat.layer_caches import LayerCaches, next_positions
from inference.core.time_sharing import off_thread

# Side inputs: the keyword arguments that a language model takes besides its tokens and cache.
TOKENS = "inputs"  # [batch, tokens], in place of the step's own.
POSITION_IDS = "position_ids"  # [3, batch, tokens], for M-RoPE.
VISUAL_MASK = "visual_pos_masks"  # [batch, tokens], true at visual tokens.
DEEPSTACK = "deepstack_visual_embeds"  # [layers, visual tokens, hidden]
CROSS_STATES = "cross_attention_states"  # [batch, patches, hidden]
CROSS_MASK = "cross_attention_mask"  # [batch, 1, tokens, patches], additive.
CROSS_ROW_MASK = "full_text_row_masked_out_mask"  # [batch, 1, tokens, 1], true if any is visible.
PATCH_MASK = "tile_mask"  # [patches], one row of CROSS_MASK. It is not passed to the model.

# What `get_input_embeddings` may return, by how it is cached.
_PER_TOKEN = ("inputs_embeds", "per_layer_inputs", VISUAL_MASK)
_PER_IMAGE = (DEEPSTACK, CROSS_STATES)
_REBUILT = (POSITION_IDS, "rope_deltas", CROSS_MASK, CROSS_ROW_MASK)  # Made anew for each step.


class _PositionLayout(Enum):
    """The shape of a model's `position_ids`."""

    FLAT = "batch, tokens"
    AXES_FIRST = "3, batch, tokens"
    AXES_LAST = "batch, tokens, 3"


class VlmTextModel(nn.Module):  # type: ignore[misc]
    """An mlx-vlm model, `whole`, called as mlx-lm's are: from tokens and a cache to logits."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.whole = whole
        language = self.whole.language_model
        # A model with a layout is always given positions, or it would reuse its last prompt's.
        self._position_layout = _find_position_layout(language)
        # M-RoPE's positions, by time, height and width. Only the head knows an image's.
        self.takes_positions = self._position_layout in (
            _PositionLayout.AXES_FIRST,
            _PositionLayout.AXES_LAST,
        )
        # That decode path does not call the layers, so a stage could not intercept them.
        if hasattr(language, "_supports_batch_invariant_decode"):
            language._supports_batch_invariant_decode = lambda: False
        self._splits_rows = type(language.get("model")).__name__.startswith("Qwen3_5")
        self.has_cross_attention = any(
            "cross_attn" in layer for layer in self.layers
        )  # As in mllama.

    @property
    def layers(self) -> Any:
        return self.whole.language_model.layers

    @property
    def shard(self) -> Any:
        """The method that shards the model for tensor parallelism. Most models have none."""
        return getattr(self.whole, "shard", None) or self.whole.language_model.shard

    def make_cache(self) -> Any:
        from mlx_vlm.models.cache import make_prompt_cache

        return make_prompt_cache(self.whole.language_model)

    def __call__(self, tokens: mx.array, cache: LayerCaches, **side: mx.array) -> Any:
        """Logits [batch, tokens, vocabulary] for `tokens` [batch, tokens] and any side inputs."""
        if self._position_layout and POSITION_IDS not in side:
            positions = next_positions(cache, tokens.shape[1])
            axes = (3,) if self.takes_positions else ()
            side[POSITION_IDS] = mx.broadcast_to(positions, (*axes, *tokens.shape))
        if self._position_layout is _PositionLayout.AXES_LAST:
            side[POSITION_IDS] = mx.moveaxis(side[POSITION_IDS], 0, -1)
        if self.has_cross_attention and CROSS_STATES not in side:
            side |= self._empty_cross_attention(*tokens.shape)
        # Qwen3.5 runs a batch of several tokens row by row, in caches that it replaces, unless it
        # is asked for hidden states. It then ignores padding on the right, so prompts do not ask.
        verifies = self._splits_rows and min(tokens.shape) > 1 and not _is_padded(cache)
        options = {"capture_layer_ids": ()} if verifies else {}
        tokens = side.pop(TOKENS, tokens)
        return self.whole.language_model(tokens, cache=cache, **side, **options).logits

    def _empty_cross_attention(self, batch: int, length: int) -> dict[str, mx.array]:
        """Inputs with which cross-attention adds zero. Without them the text attends to itself."""
        like = self.layers[0].input_layernorm.weight
        return {
            CROSS_STATES: mx.zeros((batch, 1, like.size), like.dtype),
            CROSS_ROW_MASK: mx.zeros((batch, 1, length, 1), mx.bool_),
        }


class VisionModel(VlmTextModel):
    """A VlmTextModel that is given media. `make_processor` loads its MediaProcessor."""

    def __init__(self, whole: Any, make_processor: Callable[[], Any] | None = None) -> None:
        super().__init__(whole)
        self.make_processor = make_processor
        decoder = self.whole.language_model.get("model")
        if hasattr(decoder, "_apply_blockwise_bidirectional_overlay"):
            decoder._apply_blockwise_bidirectional_overlay = _bidirectional_image_mask


def _is_padded(cache: LayerCaches) -> bool:
    return any(getattr(part, "lengths", None) is not None for part in cache)


def load_vlm(path: Path, trust_remote_code: bool) -> Any:
    """mlx-vlm's whole model, built lazily. Raises ValueError for one that cannot be served."""
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.utils import load_model

    whole = load_model(path, lazy=True, trust_remote_code=trust_remote_code)
    text = getattr(whole.config, "text_config", None)
    if getattr(text, "use_bidirectional_attention", None) is True:  # As in PaliGemma.
        raise ValueError("it must read a whole prompt at once, and ringlet reads it in chunks")
    language = whole.language_model
    if hasattr(language, "_image_cache") or hasattr(language, "get_xdrope_input_positions"):
        raise ValueError("it keeps one request's state in the model, which all requests share")
    if any(hasattr(part, "prefill_length") for part in make_prompt_cache(language)):
        raise ValueError("its cache must be told where the prompt ends, which ringlet cannot do")
    return whole


def _find_position_layout(language: Any) -> _PositionLayout | None:
    """The shape of the positions that the model makes for 4 tokens, or None if it makes none."""
    if not hasattr(language, "get_rope_index"):
        return None
    try:
        positions, _ = language.get_rope_index(mx.zeros((1, 4), mx.int32), mx.array([[1, 2, 2]]))
    except Exception:  # noqa: BLE001 (it looked for the image's tokens, and there are none)
        return _PositionLayout.AXES_FIRST
    layouts = {(1, 4): _PositionLayout.FLAT, (1, 4, 3): _PositionLayout.AXES_LAST}
    return layouts.get(positions.shape, _PositionLayout.AXES_FIRST)


def _bidirectional_image_mask(mask: mx.array, token_types: mx.array) -> mx.array:
    """Lets an image's tokens attend to each other, which Gemma 4 does only with an empty cache.

    `mask` is boolean [..., queries, keys], and `token_types` [batch, queries] is 1 at an image's
    tokens, and 2 at those of a video's frame.
    """
    is_image = (token_types == 1) | (token_types == 2)
    runs = mx.cumsum(~is_image, axis=1)
    same = (runs[:, :, None] == runs[:, None]) & is_image[:, :, None] & is_image[:, None]
    return mask | mx.pad(same, [(0, 0), (0, 0), (mask.shape[-1] - same.shape[-1], 0)])[:, None]


@dataclass(frozen=True)
class EncodedMedia:
    """An encoder's output for one image, video or audio file, wherever in a prompt it stands."""

    per_token: dict[str, mx.array]  # Side inputs shaped [1, image tokens, ...].
    per_image: dict[str, mx.array]  # Side inputs that have no axis of tokens.
    positions: Any  # NumPy [3, image tokens], from the image's start. None without M-RoPE.
    rope_delta: int  # What the image adds to the positions of later tokens.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.per_token | self.per_image).values())


def embed_text(whole: Any, tokens: mx.array) -> dict[str, Any]:
    """The side inputs for `tokens` [1, tokens] without media. Those that are absent are None."""
    return dict(whole.get_input_embeddings(tokens, None).to_dict()) | {TOKENS: tokens}


def embed_media_prompt(whole: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The side inputs, still lazy, for a processor's output."""
    extra = dict(inputs)
    tokens, pixels = extra.pop("input_ids"), extra.pop("pixel_values", None)
    mask = extra.pop("attention_mask", None)
    output = whole.get_input_embeddings(tokens, pixels, mask=mask, **extra).to_dict()
    return {name: value for name, value in output.items() if value is not None}


def encode_media(whole: Any, inputs: dict[str, Any], span: slice) -> EncodedMedia:
    """Runs the encoder on a prompt of one file, whose tokens are at `span`."""
    tokens, output = inputs["input_ids"], embed_media_prompt(whole, inputs)
    unknown = output.keys() - {*_PER_TOKEN, *_PER_IMAGE, *_REBUILT}
    if unknown or output["inputs_embeds"].shape[:2] != tokens.shape:
        raise ValueError("ringlet cannot yet give media to this architecture")

    per_token = {name: output[name] for name in _PER_TOKEN if name in output} | {TOKENS: tokens}
    per_token |= {name: inputs[name] for name in inputs if name.endswith("token_type_ids")}
    per_token = {name: mx.contiguous(mx.array(a)[:, span]) for name, a in per_token.items()}
    per_image = {n: mx.stack(list(output[n])) for n in _PER_IMAGE if len(output.get(n, ()))}
    if CROSS_MASK in output:
        per_image[PATCH_MASK] = output[CROSS_MASK][0, 0, span.start]
    mx.eval(per_token, per_image, output.get(POSITION_IDS))  # NumPy's read would drop an error.
    if POSITION_IDS not in output:
        return EncodedMedia(per_token, per_image, None, 0)
    positions = np.array(output[POSITION_IDS])[:, 0, span] - span.start
    return EncodedMedia(per_token, per_image, positions, int(output["rope_deltas"].item()))


def vision_blocks(whole: Any) -> list[Any]:
    """The encoders' blocks: the outermost items of lists outside the language model."""
    modules = dict(whole.named_modules())
    language = {id(module) for _, module in whole.language_model.named_modules()}
    listed = [
        p for p, m in modules.items() if p.rpartition(".")[2].isdigit() and id(m) not in language
    ]
    outermost = (p for p in listed if not any(p.startswith(f"{other}.") for other in listed))
    return list({id(modules[path]): modules[path] for path in outermost}.values())


def load_vlm_processor(path: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    """The processor that mlx-vlm would use for the model with this config."""
    from mlx_vlm.utils import get_model_and_args, load_processor

    get_model_and_args(config)  # Importing a model's package registers its processor.
    return off_thread(load_processor, path, False, trust_remote_code=trust_remote_code)


def process_image_prompt(processor: Any, prompt: str, image: Any) -> dict[str, Any]:
    """The model's inputs, such as `input_ids` and `pixel_values`, for a prompt and a PIL image."""
    from mlx_vlm.utils import process_inputs

    return dict(process_inputs(processor, [prompt], [image]))
