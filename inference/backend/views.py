"""What a model makes of an image, computed once and kept by content.

Each image goes through the model's own `get_input_embeddings`, in a prompt of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from inference.backend.eyes import Processor
from inference.backend.values import Arrays
from inference.images import PlacedImage

BYTES_KEPT = 256 * 2**20
SHIFTS_KEPT = 4096

_BY_TOKEN = ("inputs_embeds", "per_layer_inputs", "visual_pos_masks")
_WHOLE = ("deepstack_visual_embeds", "cross_attention_states")
_REBUILT = ("position_ids", "rope_deltas", "cross_attention_mask", "full_text_row_masked_out_mask")


@dataclass(frozen=True)
class View:
    by_token: Arrays  # Side inputs whose axis 1 is the image's tokens.
    whole: Arrays
    positions: Any  # From the image's first token on, by axis. None if they simply count.
    shift: int  # What the image adds to the positions of later tokens.

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (self.by_token | self.whole).values())


class Gallery:
    def __init__(self, model: Any, make_processor: Callable[[], Processor]) -> None:
        self._model, self._make_processor = model, make_processor
        self._views: dict[str, View] = {}  # Least recently used first.
        self._shifts: dict[str, int] = {}  # The same.

    @cached_property
    def _processor(self) -> Processor:
        return self._make_processor()

    def view(self, image: PlacedImage) -> View:
        view = self._views.pop(image.digest, None) or self._look(image.data)
        while self._views and sum(v.size for v in (view, *self._views.values())) > BYTES_KEPT:
            del self._views[next(iter(self._views))]
        self._views[image.digest] = view
        return view

    def shift(self, image: PlacedImage) -> int:
        """It outlives the view: every turn needs all its images' shifts, even those of a prefix."""
        known = self._shifts.pop(image.digest, None)
        self._shifts[image.digest] = self.view(image).shift if known is None else known
        if len(self._shifts) > SHIFTS_KEPT:
            del self._shifts[next(iter(self._shifts))]
        return self._shifts[image.digest]

    def _look(self, data: bytes) -> View:
        inputs, core = self._processor.process(data)
        inputs = {k: mx.array(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        tokens, pixels = mx.array(inputs.pop("input_ids")), inputs.pop("pixel_values")
        mask = inputs.pop("attention_mask", None)
        output = self._model.get_input_embeddings(tokens, pixels, mask=mask, **inputs).to_dict()
        found = {name: value for name, value in output.items() if value is not None}
        unknown = found.keys() - {*_BY_TOKEN, *_WHOLE, *_REBUILT}
        if unknown or found["inputs_embeds"].shape[:2] != tokens.shape:
            raise ValueError("ringlet cannot yet give images to this architecture")

        by_token = {name: found[name] for name in _BY_TOKEN if name in found} | {"inputs": tokens}
        by_token |= {name: inputs[name] for name in inputs if name.endswith("token_type_ids")}
        by_token = {name: mx.contiguous(mx.array(a)[:, core]) for name, a in by_token.items()}
        whole = {name: mx.stack(list(found[name])) for name in _WHOLE if len(found.get(name, ()))}
        if "cross_attention_mask" in found:
            whole["tile_mask"] = found["cross_attention_mask"][0, 0, core.start]
        mx.eval(by_token, whole)
        if "position_ids" not in found:
            return View(by_token, whole, None, 0)
        positions = np.array(found["position_ids"])[:, 0, core] - core.start
        return View(by_token, whole, positions, int(found["rope_deltas"].item()))
