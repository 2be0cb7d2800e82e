"""What compat/vlm.py assumes of mlx-vlm's models and processors."""

import inspect
from functools import partial
from importlib import import_module

import mlx.core as mx
import numpy as np
import pytest

from inference.backend.compat import vlm
from inference.backend.multimodal.processor import MediaProcessor
from inference.core.request import MediaFile
from scripts.dev.media_checkpoints import write_vision
from tests.integration.inference.compat.assumptions import assuming
from tests.support.images import noise

assumes = partial(assuming, "vlm.py")


@pytest.mark.parametrize(
    ("name", "per_token", "per_image"),
    [
        ("qwen3_vl", {vlm.VISUAL_MASK}, {vlm.DEEPSTACK}),
        ("gemma4", {"per_layer_inputs", "mm_token_type_ids"}, set()),
        ("mllama", set(), {vlm.CROSS_STATES, vlm.PATCH_MASK}),
    ],
)
def test_an_images_side_inputs_keep_their_names(on_mlx, tmp_path, name, per_token, per_image):
    def check():
        folder = write_vision(tmp_path, name)
        with assumes("mlx_vlm.utils has load_processor and process_inputs"):
            inputs, span = MediaProcessor(folder, False).process(MediaFile("image", noise(0)))
        inputs = {k: mx.array(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        with assumes("a model's language_model has layers, and gives an object with logits"):
            model = vlm.VisionModel(vlm.load_vlm(folder, False))
            assert model(mx.array([[1, 2]]), model.make_cache()).shape[:2] == (1, 2)
        with assumes("M-RoPE models have get_rope_index, and mllama's layers cross_attn"):
            assert model.takes_positions == (name == "qwen3_vl")
            assert model.has_cross_attention == (name == "mllama")
        with assumes("a vision encoder keeps its blocks in lists"):
            assert len(vlm.vision_blocks(model.whole)) >= 2
        with assumes(f"{name}'s get_input_embeddings returns the side inputs that are named there"):
            encoded = vlm.encode_media(model.whole, inputs, span)
            assert encoded.per_token.keys() >= {vlm.TOKENS, "inputs_embeds", *per_token}
            assert encoded.per_image.keys() == per_image
            assert (encoded.positions is not None) == model.takes_positions
            assert vlm.embed_text(model.whole, mx.array([[1]]))["inputs_embeds"].shape == (1, 1, 64)

    on_mlx(check)


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("gemma4.language", "self._apply_blockwise_bidirectional_overlay("),
        ("qwen3_5.language", "_supports_batch_invariant_decode"),
        ("qwen4_exp.language", "def _supports_batch_invariant_decode("),
        ("molmo_point.molmo_point", "self._image_cache = "),
        ("hunyuan_vl.language", "def get_xdrope_input_positions("),
        ("unlimited_ocr.language", "self.prefill_length = "),
        ("paligemma.config", "use_bidirectional_attention"),
    ],
)
def test_names_that_are_patched_or_refused_still_exist(on_mlx, module, text):
    """They are looked up with `hasattr`, so a new name would raise nothing."""
    with assumes(f"mlx_vlm.models.{module} has `{text}`"):
        assert text in inspect.getsource(on_mlx(import_module, f"mlx_vlm.models.{module}"))
