"""Proves, without reading a weight, that a model's forward goes through an adapter's modules.

A forward may use a layer's weight without calling the layer, or keep something that it has made of
the weight. The adapter would then be ignored, so the lazy graph is searched for that.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from inference.backend.adapters.binding import Swap, bind
from inference.backend.adapters.formats import MERGE, AdapterError, AdapterWeights, read_adapter
from inference.backend.adapters.pool import applied
from inference.backend.base.folders import as_load_failure
from inference.backend.checkpoint.build import build_published
from inference.backend.compat.graph_edges import used_sources
from inference.backend.compat.layer_caches import make_layer_caches
from inference.backend.compat.patches import suppress_async_eval
from inference.core.time_sharing import yield_turn

TRIED_STEPS = (16, 1)  # The tokens of a prefill, then of a decode step.


def check_adapter(base: Path, adapter: Path, subject: str, *, trust_remote_code: bool) -> None:
    """Raises a Failure that says why `subject`, the adapter, cannot be applied to the model."""
    with as_load_failure():
        model = build_published(base, None, trust_remote_code)
    with as_load_failure(subject):
        _try_adapter(model, read_adapter(adapter))


@suppress_async_eval()
def _try_adapter(model: Any, adapter: AdapterWeights) -> None:
    """Raises an AdapterError unless `adapter` can be applied. This leaves `model` unusable."""
    # Broadcasts take no memory, even where a layer evaluates mid-forward.
    blanks = tree_map(lambda w: mx.broadcast_to(mx.array(0, w.dtype), w.shape), model.parameters())
    model.update(blanks)
    swaps = bind(model, adapter)
    _run(model, [])  # The base goes first, as it may on a stage.
    try:
        with applied(swaps):
            ignored = _run(model, swaps)
    except (AttributeError, KeyError, TypeError) as error:
        message = f"the base's code uses more of a layer than its result ({error}). {MERGE}"
        raise AdapterError(message) from error
    if ignored:
        raise AdapterError(f"the base's code would bypass its update of {ignored[0]}. {MERGE}")


def _run(model: Any, swaps: list[Swap]) -> list[str]:
    """The paths of the swaps whose base weights some step uses without the adapter's arrays."""
    cache, ignored = make_layer_caches(model), []
    for length in TRIED_STEPS:
        yield_turn()
        logits = model(mx.zeros((1, length), mx.int32), cache=cache)
        ours = _used(logits, (swap.arrays[0] for swap in swaps))
        unused = [swap for swap in swaps if id(swap.arrays[0]) not in ours]
        bypassed = _used(logits, (swap.base_weights[0] for swap in unused))
        ignored += [swap.path for swap in unused if id(swap.base_weights[0]) in bypassed]
    return ignored


def _used(logits: mx.array, arrays: Iterable[mx.array]) -> set[int]:
    """The ids of those of `arrays` that `logits` are computed from."""
    distinct = list({id(array): array for array in arrays}.values())
    return {id(distinct[index]) for index in used_sources([logits], distinct)}
