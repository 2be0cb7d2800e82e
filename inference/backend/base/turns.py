"""Cuts a model's long work into pieces, between which other models have the MLX thread."""

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from inference.backend.compat.graphs import evaluate_unless_traced
from inference.backend.compat.hooks import Layer, intercept
from inference.backend.compat.layer_caches import leaves
from inference.core.time_sharing import is_shared, yield_turn


def load_weights(model: Any) -> None:
    for weight in leaves(model.parameters()):
        mx.eval(weight)
        yield_turn()


def yield_between_blocks(model: Any) -> None:
    """Hooks the model's blocks, the outermost items of its lists, to yield the turn after each.

    The hooks do nothing while the node has no other model.
    """
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    listed = {path for path in modules if path.rpartition(".")[2].isdigit()}
    outermost = (p for p in listed if not any(p.startswith(f"{other}.") for other in listed))
    hook = partial(_run_block, mx.default_stream(mx.default_device()))
    for block in {id(modules[path]): modules[path] for path in outermost}.values():
        intercept(block, hook)


def _run_block(stream: mx.Stream, block: Layer, *args: Any, **kwargs: Any) -> Any:
    result = block(*args, **kwargs)
    arrays = is_shared() and [each for each in leaves(result) if isinstance(each, mx.array)]
    if arrays and evaluate_unless_traced(arrays):
        with mx.stream(stream):  # A model may have chosen a stream that others must not get.
            yield_turn()
    return result
