"""Tensor parallelism: one rank's slice of a model.

The model's own `shard()` divides its weights, and MLX's collectives sum the ranks' results.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.utils import load_config

from inference.backend.base.arrays import placeholder
from inference.backend.base.folders import as_load_failure
from inference.backend.base.threads import short_slices
from inference.backend.checkpoint.build import build_published
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.patches import SimulatedGroup, simulate_collectives
from inference.backend.loader.shards import load_model_shard
from inference.backend.probe.capabilities import probe
from inference.backend.worker.shard import ModelShard
from inference.core.failures import Failure, FailureKind
from inference.core.footprint import RankProfile
from inference.core.spec import Dtype, Shard, TensorGroup


def rank_profile(
    path: Path, dtype: Dtype | None, size: int, *, trust_remote_code: bool = False
) -> RankProfile | str:
    """The profile of one of `size` ranks, or the reason why the model does not divide so.

    It reads no weight, and needs no distributed group.
    """
    with as_load_failure():
        whole, model = (
            build_published(path, dtype, trust_remote_code, as_text=True) for _ in range(2)
        )
        config = load_config(path)
        text_config = config | (config.get("text_config") or {})
        widths = _head_widths(_trace_decode_step(whole))
    if not hasattr(model, "shard"):
        return f"there is no shard() for {config['model_type']}"
    heads, kv_heads = (
        text_config.get(f"num_{kind}_heads") or 0 for kind in ("attention", "key_value")
    )
    if heads % size:
        return f"its {heads} attention heads do not divide by {size}"
    try:
        model.shard(SimulatedGroup(size))
        with simulate_collectives(size) as collective_bytes:
            if _head_widths(_trace_decode_step(model)) != widths:
                raise ValueError("a head would be cut in two")
        with simulate_collectives(size):
            profile = probe(model).profile
    except Exception as error:  # noqa: BLE001 (model code can raise anything)
        if kv_heads % size:  # Not checked first, since some models repeat theirs.
            return f"its {kv_heads} key-value heads do not divide by {size}"
        return f"it does not divide by {size}: {str(error)[:200]}"
    return RankProfile(profile, len(collective_bytes), sum(collective_bytes))


def distributed_environment(
    group: TensorGroup, ports: Sequence[int], rank: int, folder: Path
) -> dict[str, str]:
    """The environment variables for `mx.distributed.init`. Writes their files to `folder`."""
    addresses = [f"{host}:{port}" for host, port in zip(group.hosts, ports, strict=True)]
    file = folder / "group.json"
    if group.backend == "jaccl":
        file.write_text(json.dumps(group.devices))
        local = {"MLX_IBV_DEVICES": str(file), "MLX_JACCL_COORDINATOR": addresses[0]}
    else:
        file.write_text(json.dumps([[address] for address in addresses]))
        local = {"MLX_HOSTFILE": str(file)}
    return local | {"MLX_RANK": str(rank)}


def join(group: TensorGroup, ports: Sequence[int], rank: int) -> Any:
    """Joins MLX's distributed group, and returns it. A process can do this only once.

    It blocks until the other ranks have called it too.
    """
    for name in list(os.environ):
        # These would override the settings below.
        if name.startswith(("JACCL_", "MLX_JACCL_", "MLX_RING_SOURCE")):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as folder, short_slices():
        os.environ.update(distributed_environment(group, ports, rank, Path(folder)))
        try:
            return mx.distributed.init(strict=True, backend=group.backend)
        except (RuntimeError, ValueError) as error:
            raise Failure(FailureKind.UNAVAILABLE, str(error)) from error


def load_rank(path: Path, shard: Shard, mlx_group: Any, **options: Any) -> ModelShard:
    """Loads this rank's slice. `mlx_group` is from `join`, and `options` go to load_model_shard."""

    def on_first_ranks_tokens(forward: Layer, tokens: mx.array, **arguments: Any) -> Any:
        """Runs the model on rank 0's tokens, since unlike chips may sample different ones."""
        local = tokens * int(mlx_group.rank() == 0)
        return forward(mx.distributed.all_sum(local, group=mlx_group), **arguments)

    def shard_tensors(model: Any) -> None:
        model.shard(mlx_group)
        # A plain slice would keep its whole tensor in memory.
        model.update(tree_map(mx.contiguous, model.parameters()))
        intercept(model, on_first_ranks_tokens)

    return load_model_shard(
        path, shard, rank=mlx_group.rank(), shard_tensors=shard_tensors, **options
    )


def _trace_decode_step(model: Any) -> compat.LayerCaches:
    """Builds one token's graph on blank weights, and returns the caches that it fills."""
    model.update(tree_map(lambda w: placeholder(w.shape, w.dtype), model.parameters()))
    cache = compat.make_layer_caches(model)
    model(mx.zeros((1, 1), mx.int32), cache=cache)
    return cache


def _head_widths(cache: compat.LayerCaches) -> list[int]:
    """The `head_dim` of each array of keys or values in the caches."""
    states = compat.states([part for part in compat.leaves(cache) if compat.holds_keys(part)])
    return [a.shape[-1] for a in compat.leaves(states) if isinstance(a, mx.array) and a.ndim == 4]
