"""Loads one stage's shard of any mlx-lm or mlx-vlm model, or profiles the model for placement."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from greenlet import getcurrent
from mlx.utils import tree_map, tree_unflatten

from inference.backend.base.arrays import placeholder
from inference.backend.base.folders import as_load_failure, has_vision, read_json
from inference.backend.checkpoint.build import build_published, is_corrected
from inference.backend.checkpoint.tokenizers import load_tokenizer
from inference.backend.compat.layer_caches import (
    compact_recurrent_states,
    is_recurrent,
    leaves,
    states,
)
from inference.backend.experts.discovery import find_blocks, has_experts, with_expert_sizes
from inference.backend.experts.pool import ExpertPool
from inference.backend.experts.reader import ExpertReader
from inference.backend.kv_cache.block_pool import BlockCopier, BlockPool
from inference.backend.kv_cache.quantization import with_quantized_kv
from inference.backend.loader.resident import ResidentWeights
from inference.backend.multimodal.inputs import MultiModalInputBuilder
from inference.backend.probe.capabilities import ModelCapabilities, probe, weights_of
from inference.backend.probe.scratch import measure_scratch
from inference.backend.split.forward import LayerRange, PausedForward
from inference.backend.worker.shard import ModelShard
from inference.core.footprint import SMALLEST_CHUNK, ModelProfile
from inference.core.spec import Dtype, Shard
from inference.core.time_sharing import yield_turn
from inference.prefix_cache.disk import DiskCache

# A block's id covers the model's files, but not how they are read. A corrected model adds this to
# its storage indices, so that it never loads blocks that an uncorrected one computed.
CORRECTED_STORAGE_OFFSET = 1_000_000
QUANTIZED_WINDOWS_STORAGE_OFFSET = 2_000_000  # Likewise: stored blocks may hold plain windows.


def profile_model(
    path: Path, dtype: Dtype | None = None, *, trust_remote_code: bool = False
) -> ModelProfile:
    """A model's memory needs and possible cuts, found without reading its weights."""
    with as_load_failure():
        model, spare = (build_published(path, dtype, trust_remote_code) for _ in range(2))
        capabilities, config = probe(model), read_json(path / "config.json")
        profile = replace(
            capabilities.profile, scratch=measure_scratch(spare, capabilities.window, config)
        )
        if profile.why_whole or not has_experts(model):
            return profile
        return with_expert_sizes(profile, find_blocks(path, dtype, trust_remote_code))


def lazy_weights(path: Path, shard: Shard, *, trust_remote_code: bool = False) -> list[mx.array]:
    """The arrays that loading `shard` would evaluate."""
    with as_load_failure():
        _, model, needed = _build_lazily(path, shard, trust_remote_code)
        weights = weights_of(model)
        return [weights[name] for name in needed]


def load_model_shard(
    path: Path,
    shard: Shard,
    *,
    trust_remote_code: bool = False,
    resident: ResidentWeights | None = None,
    disk: DiskCache | None = None,
    rank: int = 0,
    shard_tensors: Callable[[Any], None] | None = None,
) -> ModelShard:
    """Builds the whole model lazily, and reads only the weights that `shard` needs.

    In tensor mode, `shard_tensors` leaves the model with the slices of `rank`, and the model takes
    no images. If the shard's footprint leaves experts on disk, `resident` gets their pool.
    """
    with as_load_failure():
        capabilities, model, needed = _build_lazily(
            path, shard, trust_remote_code, as_text=bool(shard_tensors)
        )
        if shard_tensors:  # Sharding may rename weights.
            unneeded = weights_of(model).keys() - needed
            shard_tensors(model)
            needed = sorted(weights_of(model).keys() - unneeded)
        resident = resident or ResidentWeights()
        if shard.footprint and shard.footprint.experts:
            _load_all_but_experts(model, needed, resident, path, shard, trust_remote_code)
            capabilities = replace(capabilities, decodes_lazily=False)
        else:
            _load_weights(model, needed, resident)
        mm_inputs = (
            MultiModalInputBuilder(model)
            if shard.start == 0 and has_vision(path) and not shard_tensors
            else None
        )
        wrap_caches = partial(
            with_quantized_kv, parts=capabilities.quantizable, kv_bits=shard.kv_bits
        )
        layer_range = LayerRange(
            model, capabilities.dependencies, shard.start, shard.stop, mm_inputs, wrap_caches
        )
        storage_offset = layer_range.storage_offset + rank * len(layer_range.filled)
        if is_corrected(model):
            storage_offset += CORRECTED_STORAGE_OFFSET
        if shard.kv_bits and capabilities.quantizable - capabilities.plain:
            storage_offset += QUANTIZED_WINDOWS_STORAGE_OFFSET
        is_trimmable = capabilities.prefix_costs.is_trimmable
        copier = BlockCopier(layer_range.filled, capabilities.plain, is_trimmable, storage_offset)
        tokenizer = partial(load_tokenizer, path, trust_remote_code=trust_remote_code)
        return ModelShard(
            layer_range,
            capabilities.with_kv_bits(shard.kv_bits),
            BlockPool(copier, disk),
            tokenizer,
            shard.footprint,
        )


def _build_lazily(
    path: Path, shard: Shard, trust_remote_code: bool, as_text: bool = False
) -> tuple[ModelCapabilities, Any, list[str]]:
    """The model's capabilities, the unevaluated model, and the paths of the weights to load."""
    capabilities = probe(build_published(path, shard.dtype, trust_remote_code, as_text=as_text))
    cuts, count = capabilities.profile.cuts, len(capabilities.profile.layers)
    start, stop = shard.start, shard.stop
    if not (start < stop and start in (0, *cuts) and stop in (*cuts, count)):
        raise ValueError(f"layers [{start}, {stop}) of {count} are no stage; cuts are {cuts}")
    model = build_published(path, shard.dtype, trust_remote_code, as_text=as_text)
    needed = (
        capabilities.dependencies.weights(start, stop)
        if capabilities.dependencies
        else weights_of(model).keys()
    )
    return capabilities, model, sorted(needed)


def _load_all_but_experts(
    model: Any,
    needed: list[str],
    resident: ResidentWeights,
    path: Path,
    shard: Shard,
    trust_remote_code: bool,
) -> None:
    found = find_blocks(path, shard.dtype, trust_remote_code)
    blocks = [block for block in found if shard.start <= block.layer < shard.stop]
    assert shard.footprint
    if sum(block.count * block.expert_bytes for block in blocks) != shard.footprint.experts:
        raise ValueError("this node cannot offload the experts that its lease leaves out")
    weights, modules = weights_of(model), dict(model.named_modules())
    on_disk = {id(modules[b.path][stack][name]) for b in blocks for stack, name in b.weights}
    needed = [name for name in needed if id(weights[name]) not in on_disk]
    del weights
    with ExitStack() as on_failure:
        # It opens the files first, since they may be replaced while the other weights are read.
        reader = ExpertReader(blocks, Path(shard.store) if shard.store else None)
        on_failure.callback(reader.close)
        _load_weights(model, needed, resident)
        resident.experts = ExpertPool(blocks, modules, reader, _release_activations)
        on_failure.pop_all()


def _release_activations() -> None:
    """Computes the running prefill's recurrent states, each of which holds its layer's inputs."""
    forward = getcurrent()
    if isinstance(forward, PausedForward) and forward.tokens.shape[1] > SMALLEST_CHUNK:
        compact_recurrent_states(forward.cache)
        mx.eval(states(list(filter(is_recurrent, leaves(forward.cache)))))


def _load_weights(model: Any, needed: list[str], resident: ResidentWeights) -> None:
    """Evaluates the `needed` weights, reusing resident ones, and makes the rest placeholders."""
    if reused := resident.keep_only(set(needed)):
        model.update(tree_unflatten(reused))
    weights = weights_of(model)
    # By identity, since a shared module's weights have several paths.
    needed_by_id = {id(weights[name]): (name, weights[name]) for name in needed}
    del weights
    model.update(
        tree_map(
            lambda w: w if id(w) in needed_by_id else placeholder(w.shape, w.dtype),
            model.parameters(),
        )
    )
    # One by one, so that converting never holds much more than the result.
    for name, weight in needed_by_id.values():
        mx.eval(weight)
        resident.add(name, weight)
        yield_turn()
    mx.clear_cache()
