"""Finds the experts of a model that can be read from its checkpoint one at a time.

A *stack* is a module like SwitchLinear, with one projection of every expert. A *block* is a module
whose children are stacks, like SwitchGLU. Both are known by their form, whatever the architecture.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from inference.backend.checkpoint.build import build_published
from inference.backend.compat.layer_caches import make_layer_caches
from inference.backend.compat.model_conventions import is_expert_stack
from inference.backend.compat.patches import suppress_async_eval
from inference.backend.compat.weight_graphs import STORED, MarkedTensors, WeightNode, marking_loads
from inference.backend.experts.selection import NotStored, Selection, Selector, Span
from inference.core.footprint import ExpertSizes, ModelProfile
from inference.core.spec import Dtype
from inference.core.time_sharing import yield_turn

log = logging.getLogger(__name__)

WeightKey = tuple[str, str]  # A stack's name in its block, and a weight's name in the stack.
# Reading an expert may take this many times its bytes in memory, as from a float32 checkpoint.
MOST_READ_FACTOR = 2


@dataclass(frozen=True)
class ExpertBlock:
    """One block's experts, as they lie in the checkpoint."""

    path: str
    layer: int
    weights: dict[WeightKey, WeightNode]  # Those of three axes. Smaller ones stay in memory.
    selector: Selector
    per_token: int = 0  # How many experts a token is routed to.

    @property
    def count(self) -> int:
        return next(iter(self.weights.values())).shape[0]

    @property
    def stacks(self) -> set[str]:
        return {stack for stack, _ in self.weights}

    @property
    def expert_bytes(self) -> int:
        """One expert's size in memory."""
        return sum(w.shape[1] * w.shape[2] * w.dtype.size for w in self.weights.values())

    @property
    def files(self) -> set[Path]:
        nodes, files = list(self.weights.values()), set()
        while nodes:
            node = nodes.pop()
            nodes += node.inputs
            if node.operation == STORED:
                files.add(node.arguments[0])
        return files

    def select(self, expert: int, keys: Collection[WeightKey]) -> dict[WeightKey, Selection]:
        return {key: self.selector.expert(self.weights[key], expert) for key in keys}

    def spans(self, expert: int) -> set[Span]:
        return {span for part in self.select(expert, self.weights).values() for span in part.spans}

    def stored_bytes(self, expert: int = 0) -> int:
        return sum(span.size for span in self.spans(expert))


class StackSubstitute(nn.Module):  # type: ignore[misc]
    """Takes a stack's place, and hands its calls to `compute`.

    It has no weights. So a model's fused kernels, which would index them by expert, either stand
    aside or raise, and cannot compute with the wrong experts.
    """

    def __init__(self, stack: Any, compute: Callable[[mx.array, mx.array], mx.array]) -> None:
        super().__init__()
        self.num_experts, self.compute = stack.num_experts, compute
        self.input_dims, self.output_dims = stack.input_dims, stack.output_dims

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        return self.compute(x, indices)


def has_experts(model: Any) -> bool:
    return any(map(is_expert_stack, model.modules()))


def find_blocks(path: Path, dtype: Dtype | None, trust_remote_code: bool) -> list[ExpertBlock]:
    """The blocks that can be offloaded. It builds the model once more, and reads only headers."""
    try:
        with marking_loads() as marked:
            model = build_published(path, dtype, trust_remote_code)
        blocks = [] if marked.were_read else list(_stored_blocks(model, marked))
        return _with_routing(model, blocks) if blocks else []
    except Exception:  # Model code can raise anything, and the model still runs without offloading.
        log.debug("The model's experts cannot be offloaded", exc_info=True)
        return []


def with_expert_sizes(profile: ModelProfile, blocks: Collection[ExpertBlock]) -> ModelProfile:
    layers = list(profile.layers)
    for block in blocks:
        before = layers[block.layer].experts
        sizes = ExpertSizes(
            before.loaded + block.count * block.expert_bytes,
            before.per_token + block.per_token * block.stored_bytes(),
        )
        layers[block.layer] = replace(layers[block.layer], experts=sizes)
    return replace(profile, layers=tuple(layers))


def _stored_blocks(model: Any, marked: MarkedTensors) -> Iterator[ExpertBlock]:
    """The blocks of a single layer each, whose weights are the checkpoint's own bytes."""
    paths, selector = {id(module): path for path, module in model.named_modules()}, Selector()
    owned = [(index, each) for index, layer in enumerate(model.layers) for each in layer.modules()]
    owners = Counter(id(module) for _, module in owned)
    for layer, module in owned:
        children = ((n, child) for n, child in module.items() if isinstance(child, nn.Module))
        arrays = {
            (stack_name, name): weight
            for stack_name, stack in children
            if is_expert_stack(stack) and owners[id(stack)] == 1
            for name, weight in stack.items()
            if isinstance(weight, mx.array) and weight.ndim == 3
        }
        if len({len(array) for array in arrays.values()}) != 1:
            continue
        yield_turn()
        path = paths[id(module)]
        try:
            weights = {key: _stored_graph(array, marked, selector) for key, array in arrays.items()}
            block = ExpertBlock(path, layer, weights, selector)
            most = max(map(block.stored_bytes, (0, block.count - 1)))
        except NotStored as operation:
            log.debug("%s stays in memory, since its weights come from %s", path, operation)
            continue
        if most <= MOST_READ_FACTOR * block.expert_bytes:
            yield block


def _stored_graph(weight: mx.array, marked: MarkedTensors, selector: Selector) -> WeightNode:
    """Raises NotStored, which spares tracing a block's other weights: computed ones are slow."""
    if not (graph := marked.graph_of(weight)):
        raise NotStored("a graph that cannot be traced")
    selector.expert(graph, 0)
    return graph


@suppress_async_eval()
def _with_routing(model: Any, blocks: list[ExpertBlock]) -> list[ExpertBlock]:
    """Builds one token's graph with substitutes for the stacks, and keeps the sparse blocks."""
    blanks = tree_map(lambda w: mx.broadcast_to(mx.array(0, w.dtype), w.shape), model.parameters())
    model.update(blanks)
    modules, routed = dict(model.named_modules()), dict[str, int]()

    def counting(block: ExpertBlock, stack: Any) -> StackSubstitute:
        def compute(x: mx.array, indices: mx.array) -> mx.array:
            routed[block.path] = indices.size
            result: mx.array = stack(x, indices)
            return result

        return StackSubstitute(stack, compute)

    for block in blocks:
        for name in block.stacks:
            modules[block.path][name] = counting(block, modules[block.path][name])
    model(mx.zeros((1, 1), mx.int32), cache=make_layer_caches(model))
    sparse = (block for block in blocks if routed.get(block.path, block.count) < block.count)
    return [replace(block, per_token=routed[block.path]) for block in sparse]
