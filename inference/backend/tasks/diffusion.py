"""Diffusion language models, which write a block of tokens at a time by denoising it."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from inference.backend.base.folders import as_load_failure, cast, read_json
from inference.backend.base.model_kinds import kind_of
from inference.backend.checkpoint.build import normalized_checkpoint
from inference.backend.compat.diffusion import denoise, load_diffusion_model, step_lengths
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.layer_caches import leaves
from inference.core.diffusion import PREFILL_CHUNK, BlockJob, Cancelled
from inference.core.footprint import LOGIT_BYTES, LayerSize, ModelProfile, Scratch
from inference.core.request import Tokens
from inference.core.spec import Dtype, ModelKind
from inference.core.time_sharing import yield_turn

WHY_WHOLE = "its denoising loop calls the layers itself, and shares their caches between steps"
LAYERS_AT_ONCE = 2  # One is computed while the graph of the next is built.


class Denoiser:
    """A loaded diffusion model, and the unfinished reply of each of its sequences.

    It implements `inference.core.diffusion.DiffusionModel`, which documents the public methods.
    """

    def __init__(self, path: Path, dtype: Dtype | None, trust_remote_code: bool) -> None:
        with as_load_failure():
            self._model = _build(path, dtype, trust_remote_code)
            for weight in _text_weights(self._model):
                mx.eval(weight)
                yield_turn()
        mx.clear_cache()
        self._replies: dict[int, Generator[Tokens]] = {}
        self._running: BlockJob | None = None
        self._last_result: Any = None
        for index, layer in enumerate(self._model.layers):
            intercept(layer, partial(self._call_layer, index))

    def next_block(self, job: BlockJob) -> Tokens:
        if job.sequence not in self._replies:
            self._replies[job.sequence] = denoise(self._model, job.request, PREFILL_CHUNK)
        self._running = job
        try:
            return next(self._replies[job.sequence], ())
        finally:
            self._running = self._last_result = None
            mx.synchronize()  # So that no other model gets this one's errors.

    def free(self, sequence: int) -> None:
        if reply := self._replies.pop(sequence, None):
            reply.close()

    def close(self) -> None:
        for sequence in list(self._replies):
            self.free(sequence)
        del self._model

    def _call_layer(self, index: int, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        """The hook on every layer. A block takes dozens of forwards, so it may pause or end here.

        Waiting for the layer before also keeps the scratch within the lease.
        """
        if self._running and self._running.is_cancelled.is_set():
            raise Cancelled
        if index == 0:
            mx.synchronize()
            yield_turn()
        result = layer(*args, **kwargs)
        mx.async_eval(result)
        mx.eval(self._last_result)
        self._last_result = result
        return result


def is_diffusion(path: Path) -> bool:
    with as_load_failure():
        return kind_of(read_json(path / "config.json"), ()) is ModelKind.DIFFUSION


def profile_diffusion_model(
    path: Path, dtype: Dtype | None, trust_remote_code: bool
) -> ModelProfile:
    """The model's memory needs, from its headers and its config. No weight is read."""
    with as_load_failure():
        model = _build(path, dtype, trust_remote_code)
        config = getattr(model.config, "text_config", model.config)
        block, tokens = step_lengths(model, PREFILL_CHUNK)
        caches = model.make_cache()
        model.language_model(mx.zeros((1, 1), mx.int32), cache=caches)
        layers = tuple(_layer_size(cache, tokens) for cache in caches)
        weights = sum(weight.nbytes for weight in _text_weights(model))
        scratch = _scratch(config, block, tokens, max(layer.cache_per_token for layer in layers))
        return ModelProfile(layers, weights, (), why_whole=WHY_WHOLE, scratch=scratch)


def _build(path: Path, dtype: Dtype | None, trust_remote_code: bool) -> Any:
    with normalized_checkpoint(path) as folder:
        return cast(load_diffusion_model(folder, trust_remote_code), dtype)


def _text_weights(model: Any) -> list[mx.array]:
    """All but those of any vision tower, which stay on disk: the model is given no images."""
    weights = dict(tree_flatten(model.parameters()))
    return [weight for name, weight in weights.items() if "vision" not in name]


def _layer_size(cache: Any, tokens: int) -> LayerSize:
    """From a layer's cache that holds one token. It may run `tokens` past its length."""
    per_token = sum(array.nbytes // array.shape[2] for array in leaves((cache.keys, cache.values)))
    if window := getattr(cache, "max_size", 0):
        return LayerSize(
            0, per_token, per_token * tokens, window_per_token=per_token, window=window
        )
    return LayerSize(0, per_token, per_token * tokens, plain_per_token=per_token)


def _scratch(config: Any, block: int, tokens: int, kv_per_token: int) -> Scratch:
    """A bound on the working buffers of a prefill chunk or a denoising step, taken as float32.

    Those do not depend on the chunks that the scheduler would choose, so the table has one row.
    """
    routed = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 0)
    experts = routed * (getattr(config, "moe_intermediate_size", 0) + config.hidden_size)
    per_token = 4 * (12 * config.hidden_size + 4 * (config.intermediate_size + experts))
    logits = 2 * LOGIT_BYTES * block * config.vocab_size

    def size(cached: int) -> int:
        scores = 2 * 4 * config.num_attention_heads * tokens * (cached + tokens)
        layer = tokens * per_token + scores + 2 * kv_per_token * (cached + tokens)
        return int(LAYERS_AT_ONCE * layer + logits)

    return Scratch(sizes=((size(0), size(1)),) * 2)
