"""The vision and audio encoders' outputs, computed once for each file and cached by its content.

Each file goes through the model's own `get_input_embeddings` in a prompt of its own, so that its
output does not depend on the text around it.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from cachetools import Cache, LRUCache

from inference.backend.compat.graphs import Graph
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.layer_caches import leaves
from inference.backend.compat.vlm import (
    TOKENS,
    EncodedMedia,
    embed_media_prompt,
    encode_media,
    vision_blocks,
)
from inference.backend.multimodal.processor import MediaProcessor
from inference.core.request import EncoderMemory, MediaFile, PlacedMedia, longest_unsplit_span
from inference.core.time_sharing import yield_turn

log = logging.getLogger(__name__)

CACHE_BYTES = 256 * 2**20
CACHED_ROPE_DELTAS = CACHED_COSTS = 4096  # Files.
FALLBACK_SCRATCH_RATIO = 64  # Bytes of scratch per byte of pixels, if the graph cannot be traced.
SCRATCH_MARGIN = 0.35  # For buffers that no graph shows. On a CPU they added up to 0.28.


class _Cost(NamedTuple):
    """The bytes that encoding one file takes at its peak, and those that its output keeps."""

    peak: int
    features: int


def _evaluate_and_yield(arrays: list[mx.array]) -> None:
    mx.eval(arrays)
    yield_turn()


class EncoderCache:
    """Runs a model's encoders on the head, and caches the outputs by the file's digest.

    The cache holds CACHE_BYTES of the most recently used outputs, or a single larger one.
    """

    def __init__(self, model: Any, make_processor: Callable[[], MediaProcessor]) -> None:
        """`model` is mlx-vlm's whole model."""
        self._model, self._make_processor = model, make_processor
        # An output larger than the cache counts as just filling it, or it could not be stored.
        self._outputs: LRUCache[str, EncodedMedia] = LRUCache(
            CACHE_BYTES, getsizeof=lambda output: min(output.nbytes, CACHE_BYTES)
        )
        self._rope_deltas: LRUCache[str, int] = LRUCache(CACHED_ROPE_DELTAS)
        self._costs: LRUCache[int | str, _Cost] = LRUCache(CACHED_COSTS)
        self._reserved = 0  # Bytes that the outputs may come to, for the files admitted so far.
        # Otherwise MLX would queue many of the encoder's blocks, each holding its scratch.
        self._after_block: Callable[[list[mx.array]], object] = _evaluate_and_yield
        for block in vision_blocks(model):
            intercept(block, self._run_block)

    @cached_property
    def _processor(self) -> MediaProcessor:
        return self._make_processor()

    def memory_needed(self, media: Sequence[PlacedMedia]) -> EncoderMemory:
        """The memory to reserve for encoding and caching `media`. The encoder does not run."""
        uncached = {item.digest: item for item in media if item.digest not in self._outputs}
        costs = [self._cost(item) for item in uncached.values()]
        self._reserved = min(CACHE_BYTES, self._reserved + sum(cost.features for cost in costs))
        # Read through the base class, which does not count as a use.
        sizes = {key: Cache.__getitem__(self._outputs, key).nbytes for key in self._outputs}
        sizes |= {digest: cost.features for digest, cost in zip(uncached, costs, strict=True)}
        spanning = (i for i in media if longest_unsplit_span([i]) < i.stop - i.start)
        return EncoderMemory(
            scratch=max((cost.peak for cost in costs), default=0),
            cache=max([self._reserved, *sizes.values()]),
            held=max((sizes[item.digest] for item in spanning), default=0),
        )

    def get(self, item: PlacedMedia) -> EncodedMedia:
        """The encoder's output for `item`, which is computed if it is not cached."""
        if item.digest not in self._outputs:
            output = self._encode(item.file)
            if output.per_token[TOKENS].shape[1] != item.stop - item.start:
                raise ValueError(
                    f"two nodes decode its {item.file.modality} differently. Give them the same "
                    "versions of ringlet's dependencies and of ffmpeg"
                )
            self._outputs[item.digest], self._rope_deltas[item.digest] = output, output.rope_delta
        return self._outputs[item.digest]

    def rope_delta(self, item: PlacedMedia) -> int:
        """What `item` adds to later tokens' positions.

        It is cached apart from the output, and for longer: every turn needs it for all its files,
        even those that the prefix cache covers.
        """
        if item.digest not in self._rope_deltas:
            self._rope_deltas[item.digest] = self.get(item).rope_delta
        return self._rope_deltas[item.digest]

    def _encode(self, file: MediaFile) -> EncodedMedia:
        return encode_media(self._model, *self._inputs(file))

    def _run_block(self, block: Layer, *args: Any, **kwargs: Any) -> Any:
        result = block(*args, **kwargs)
        self._after_block([each for each in leaves(result) if isinstance(each, mx.array)])
        return result

    def _cost(self, item: PlacedMedia) -> _Cost:
        # Only an image's cost follows from its number of tokens: Gemma 3n pads every sound's.
        is_clip = item.file.modality != "image"
        key = item.digest if is_clip else item.stop - item.start
        if key not in self._costs:
            self._costs[key] = self._predict_cost(self._inputs(item.file)[0])
        return self._costs[key]

    def _predict_cost(self, inputs: dict[str, Any]) -> _Cost:
        """Traces the encoder's graph, with one group of arrays for each block's output."""
        groups: list[list[mx.array]] = [[]]

        def build(_: mx.array) -> list[list[mx.array]]:
            output = leaves(embed_media_prompt(self._model, inputs))
            return [*groups, [each for each in output if isinstance(each, mx.array)]]

        pixels = sum(each.nbytes for each in leaves(inputs) if isinstance(each, mx.array))
        self._after_block = lambda arrays: groups.append(copy.deepcopy(arrays))
        try:
            graph = Graph(build, mx.zeros(1))
        except Exception:  # Any error at all: the real run reports those that matter.
            log.debug("The vision encoder's graph could not be built", exc_info=True)
            return _Cost(FALLBACK_SCRATCH_RATIO * pixels, pixels)
        finally:
            self._after_block = _evaluate_and_yield
        blocks = range(1, len(groups) + 1)
        peak = pixels + graph.peak(0, blocks, keeps=len(groups), with_kernel_copies=True)
        return _Cost(int((1 + SCRATCH_MARGIN) * peak), graph.size(len(groups)))

    def _inputs(self, file: MediaFile) -> tuple[dict[str, Any], slice]:
        """The processor's output as MLX arrays, and the span of the image's tokens in it."""
        inputs, span = self._processor.process(file)
        inputs = {k: mx.array(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()}
        return inputs | {"input_ids": mx.array(inputs["input_ids"])}, span
