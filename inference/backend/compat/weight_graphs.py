"""The operations by which a model's sanitize() makes a weight from its checkpoint's tensors.

`mx.export_function` tells a callback each primitive with its arguments, but refuses a Load. So the
model is built on markers instead: lazy arrays that carry a tensor's number in an Arange.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from inference.backend.compat.graph_edges import is_lazy
from inference.core.time_sharing import job_context

STORED = "Stored"  # The operation of a checkpoint's tensor. Its arguments are its file and name.
_FIRST_MARKER = 2**30  # Beyond any range that a model makes for itself.


@dataclass(frozen=True, eq=False)
class WeightNode:
    """An array in a weight's graph, and the MLX primitive that makes it."""

    operation: str
    arguments: Sequence[Any]
    inputs: tuple["WeightNode", ...]
    shape: tuple[int, ...]
    dtype: mx.Dtype
    output: int = 0  # Which of the primitive's results it is.


class MarkedTensors:
    """The tensors of a checkpoint for which a model was given markers."""

    def __init__(self) -> None:
        self._tensors: list[WeightNode] = []
        self._markers: list[mx.array] = []

    @property
    def were_read(self) -> bool:
        """Whether the model's code evaluated a marker, and so may have taken another path."""
        return not all(map(is_lazy, self._markers))

    def mark(self, file: Path, name: str, tensor: mx.array) -> mx.array:
        number = _FIRST_MARKER + len(self._tensors)
        marker = mx.broadcast_to(mx.arange(number, number + 1).astype(tensor.dtype), tensor.shape)
        self._tensors.append(WeightNode(STORED, (file, name), (), tensor.shape, tensor.dtype))
        self._markers.append(copy(marker))  # Since `x += y` rebinds the original.
        return marker

    def graph_of(self, weight: mx.array) -> WeightNode | None:
        """How `weight` is made. None if MLX cannot tell, or it is a constant."""
        events: list[dict[str, Any]] = []
        try:
            mx.export_function(events.append, lambda _: weight, mx.array(0))
        except (RuntimeError, ValueError):
            return None
        nodes: dict[str, WeightNode] = {}
        for event in (each for each in events if each["type"] == "primitive"):
            inputs = tuple(
                nodes.get(name) or WeightNode("Constant", (), (), shape, dtype)
                for name, shape, dtype in event["inputs"]
            )
            for index, (name, shape, dtype) in enumerate(event["outputs"]):
                node = WeightNode(event["name"], event["arguments"], inputs, shape, dtype, index)
                nodes[name] = self._tensor_marked_by(node) or node
        (result,) = (event["outputs"][0][0] for event in events if event["type"] == "outputs")
        return nodes.get(result)

    def _tensor_marked_by(self, node: WeightNode) -> WeightNode | None:
        if node.operation != "Broadcast":
            return None
        (source,) = node.inputs
        source = source.inputs[0] if source.operation == "AsType" else source
        if source.operation != "Arange" or source.arguments[0] < _FIRST_MARKER:
            return None
        return self._tensors[int(source.arguments[0]) - _FIRST_MARKER]


@contextmanager
def marking_loads() -> Iterator[MarkedTensors]:
    """Makes `mx.load` give a marker for each tensor of two or more axes."""
    marked, load = MarkedTensors(), mx.load

    def load_marked(file: Any, *args: Any, **options: Any) -> Any:
        arrays = load(file, *args, **options)
        if not isinstance(arrays, dict):
            return arrays
        path = Path(file).resolve()  # The loader may have been given a temporary link.
        return {n: marked.mark(path, n, a) if a.ndim > 1 else a for n, a in arrays.items()}

    # MLX cannot export a Contiguous, which changes no value.
    patches: dict[str, Any] = {"load": load_marked, "contiguous": lambda array, *_, **__: array}
    with job_context(lambda: patch.multiple(mx, **patches)):
        yield marked
