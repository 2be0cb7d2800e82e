"""Assembles each step's side inputs from the encoders' outputs, on the head.

Side inputs are what a vision model takes besides tokens: embeddings, M-RoPE positions and
cross-attention states. `compat.vlm` has their names and shapes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import mlx.core as mx
import numpy as np

from inference.backend.base.arrays import Arrays, as_numpy
from inference.backend.compat import vlm
from inference.backend.multimodal.encoder_cache import EncoderCache
from inference.core.request import EngineRequest, PlacedMedia
from inference.core.step import Row

_MASKED = -1e9  # In an additive mask.


@dataclass
class _PromptState:
    """What the builder keeps for one sequence."""

    media: tuple[PlacedMedia, ...]
    length: int  # In tokens.
    rope_deltas: list[int]  # [n] is the sum over the first n files. It grows as steps reach them.
    has_sent_states: bool = False  # Whether a step has carried the cross-attention states.
    # The outputs of the files that its prefill has reached and not passed, by their start. If the
    # cache evicted one meanwhile, each chunk of a long video would encode all of it again.
    held: dict[int, vlm.EncodedMedia] = field(default_factory=dict)


class MultiModalInputBuilder:
    """Tracks where each sequence's media lie, and builds the side inputs of its steps."""

    def __init__(self, model: Any) -> None:
        """`model` is a VisionModel."""
        self._model = model
        self._encoder_cache = EncoderCache(model.whole, model.make_processor)
        self.encoder_memory = self._encoder_cache.memory_needed
        self._prompts: dict[int, _PromptState] = {}

    def admit(self, sequence: int, request: EngineRequest) -> None:
        self._prompts[sequence] = _PromptState(request.media, len(request.prompt), [0])

    def free(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._prompts.pop(sequence, None)

    def side_inputs(self, rows: Sequence[Row], tokens: mx.array) -> Arrays:
        """The side inputs for a step of `tokens` [batch, tokens].

        Only a step of one row can cover a file's tokens, or have cross-attention to an image.
        """
        prompt, side = self._prompts[rows[0].sequence], {}
        step_span = range(rows[0].start, rows[0].start + tokens.shape[1])
        if in_step := [item for item in prompt.media if _overlap(item, step_span)]:
            side = self._embeddings(prompt, in_step, step_span, tokens)
        if self._model.takes_positions:
            each = [self._positions(row, len(step_span)) for row in rows]
            side[vlm.POSITION_IDS] = mx.array(np.stack(each, axis=1))
        if self._model.has_cross_attention and prompt.media:
            side |= self._cross_attention(prompt, step_span)
        prompt.held = {i.start: prompt.held[i.start] for i in in_step if i.stop > step_span.stop}
        return side

    def _encoded(self, prompt: _PromptState, item: PlacedMedia) -> vlm.EncodedMedia:
        if item.start not in prompt.held:
            prompt.held[item.start] = self._encoder_cache.get(item)
        return prompt.held[item.start]

    def _embeddings(
        self, prompt: _PromptState, media: list[PlacedMedia], step_span: range, tokens: mx.array
    ) -> Arrays:
        """The text's embeddings for `tokens` [1, tokens], with the media's written over them."""
        text = vlm.embed_text(self._model.whole, tokens)
        side: Arrays = {}
        stacks = []
        for item in media:
            encoded, overlap = self._encoded(prompt, item), _overlap(item, step_span)
            target, source = _relative(overlap, step_span.start), _relative(overlap, item.start)
            for name, array in encoded.per_token.items():
                if name not in side:
                    blank = text.get(name) is None
                    # Multiplying makes a copy, since the array is written to below.
                    side[name] = mx.zeros(tokens.shape, array.dtype) if blank else text[name] * 1
                side[name][:, target] = array[:, source]
            if (stack := encoded.per_image.get(vlm.DEEPSTACK)) is not None:
                # DeepStack has rows for the visual tokens only, not for the image's delimiters.
                visual = as_numpy(encoded.per_token[vlm.VISUAL_MASK][0])
                first, last = int(visual[: source.start].sum()), int(visual[: source.stop].sum())
                stacks += [stack[:, first:last]] if first < last else []
        if stacks:
            side[vlm.DEEPSTACK] = mx.concatenate(stacks, axis=1)
        return side

    def _positions(self, row: Row, count: int) -> Any:
        """M-RoPE positions, NumPy [3, count]. An image takes fewer positions than tokens."""
        prompt, step_span = self._prompts[row.sequence], range(row.start, row.start + count)
        positions = np.tile(np.arange(step_span.start, step_span.stop, dtype=np.int32), (3, 1))
        for index, item in enumerate(prompt.media):
            if item.start >= step_span.stop:
                break
            if len(prompt.rope_deltas) == index + 1:
                prompt.rope_deltas.append(
                    prompt.rope_deltas[-1] + self._encoder_cache.rope_delta(item)
                )
            before, after = prompt.rope_deltas[index : index + 2]
            positions[:, max(0, item.stop - step_span.start) :] += after - before
            if overlap := _overlap(item, step_span):
                own = self._encoded(prompt, item).positions[:, _relative(overlap, item.start)]
                positions[:, _relative(overlap, step_span.start)] = own + item.start + before
        return positions

    def _cross_attention(self, prompt: _PromptState, step_span: range) -> Arrays:
        """Cross-attention masks, and with a sequence's first step the images' states.

        As in mlx-vlm, a prompt's token attends to the last run of adjacent images before it, and a
        reply's token to all the images.
        """
        if prompt.has_sent_states and step_span.start >= prompt.length:
            return {}
        encoded_items = [self._encoder_cache.get(item).per_image for item in prompt.media]
        states = mx.concatenate([encoded[vlm.CROSS_STATES] for encoded in encoded_items], axis=1)
        at, end, seen = np.array(step_span)[:, None], prompt.length, []
        pairs = list(zip_longest(prompt.media, prompt.media[1:]))
        for item, following in reversed(pairs):
            end = following.start if following and following.start > item.stop else end
            seen.append((item.start <= at) & (at < end))
        patches = [as_numpy(encoded[vlm.PATCH_MASK] >= 0) for encoded in encoded_items]
        visible = np.hstack([s & p for s, p in zip(reversed(seen), patches, strict=True)])
        visible |= at >= prompt.length
        sees_any = visible.any(axis=1, keepdims=True)
        mask = mx.array(np.where(sees_any & ~visible, _MASKED, 0)).astype(states.dtype)
        side = {
            vlm.CROSS_MASK: mask[None, None],
            vlm.CROSS_ROW_MASK: mx.array(sees_any.tolist())[None, None],
        }
        if not prompt.has_sent_states:  # They are sent once, and each stage keeps them.
            side[vlm.CROSS_STATES], prompt.has_sent_states = states, True
        return side


def _overlap(item: PlacedMedia, step_span: range) -> range:
    return range(max(item.start, step_span.start), min(item.stop, step_span.stop))


def _relative(span: range, origin: int) -> slice:
    """`span` as a slice of an array whose first item is at position `origin`."""
    return slice(span.start - origin, span.stop - origin)
