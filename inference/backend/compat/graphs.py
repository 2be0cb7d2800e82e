"""Predicts the memory that evaluating a lazy graph takes, from its operations and their shapes.

It relies on the events that `mx.export_function` gives to a callback, on the names of MLX's
primitives, and on which of those share or reuse a buffer.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from unittest.mock import patch

import mlx.core as mx

# MLX queues operations ahead of the device, and frees a buffer only once its last reader has run.
QUEUED_ON_CPU, QUEUED_ON_GPU = 55, 1100

# These share their input's buffer. Reshaping a strided view, however, takes a copy.
_STRIDING = frozenset({"AsStrided", "Broadcast", "BroadcastAxes", "Slice", "Split", "Transpose"})
_ALIASING = frozenset({"Copy", "Depends", "ExpandDims", "Squeeze", "StopGradient", "View"})
_RESHAPING = frozenset({"Contiguous", "Flatten", "Reshape", "Unflatten"})
# These copy a broadcast input. In MLA's prefill, that is the whole cache once for each head.
_COPYING_ON_CUDA = frozenset({"QuantizedMatmul"})
# These copy an input that is strided, unless only its last two axes are swapped.
_MATMULS = frozenset({"AddMM", "Matmul"})
# These write over an input of their own size that nothing else reads.
_IN_PLACE = frozenset(
    {"Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum", "LogAddExp", "Select"}
    | {"Abs", "Negative", "Square", "Sqrt", "Exp", "Log", "Log1p", "Erf", "Sigmoid", "Tanh"}
    | {"Sin", "Cos", "AsType", "BitwiseBinary", "LogicalAnd", "LogicalOr", "LogicalNot"}
    | {"Softmax", "RMSNorm", "LayerNorm", "RoPE", "SliceUpdate", "Scatter", "ScatterAxis"}
)

# Nothing may be evaluated while a graph is traced. MLX cannot export the last three functions, so
# others with results of the same size replace them.
_TRACING_PATCHES: dict[str, Any] = {
    "eval": lambda *_: None,
    "async_eval": lambda *_: None,
    "contiguous": lambda array, *_, **__: mx.maximum(array, array),
    "to_fp8": lambda array: array.astype(mx.uint8),
    "from_fp8": lambda array, dtype=mx.bfloat16: array.astype(dtype),
}


@dataclass(frozen=True)
class _Operation:
    """One MLX primitive in a graph. Arrays go by the names that the export gives them."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, int], ...]  # Each array's name and bytes.
    workspace: int = 0  # Bytes that its kernel allocates besides.


@dataclass(eq=False)
class _Buffer:
    """An allocation of `size` bytes, which one or more arrays share."""

    size: int
    first: int  # The index of the operation that allocates the buffer.
    last: int  # The index of the last operation that uses it.


class Graph:
    """The operations that `build(*inputs)` would run on the default device. Nothing is evaluated.

    `build` returns groups of arrays, and the methods refer to a group by its index. Tracing raises
    if `build` reads the value of anything that depends on `inputs`.
    """

    def __init__(self, build: Callable[..., Sequence[Sequence[mx.array]]], *inputs: mx.array):
        self._operations: list[_Operation] = []
        self._groups: list[list[str]] = []
        counts: list[int] = []

        def flattened(*arrays: mx.array) -> list[mx.array]:
            groups = build(*arrays)
            counts.extend(map(len, groups))
            return [array for group in groups for array in group]

        def record(event: dict[str, Any]) -> None:
            if event["type"] == "outputs":
                names = iter(event["outputs"])
                self._groups = [[next(names)[0] for _ in range(count)] for count in counts]
            elif event["type"] == "primitive":
                input_names = tuple(name for name, *_ in event["inputs"])
                outputs = tuple((name, math.prod(s) * t.size) for name, s, t in event["outputs"])
                operation = _Operation(event["name"], input_names, outputs, _workspace(event))
                self._operations.append(operation)

        with patch.multiple(mx, **_TRACING_PATCHES), uncompiled():
            mx.export_function(record, flattened, *inputs)
        self._producers = {
            name: index for index, op in enumerate(self._operations) for name, _ in op.outputs
        }

    def size(self, group: int) -> int:
        """The bytes of a group's computed arrays."""
        sizes = dict(output for operation in self._operations for output in operation.outputs)
        return sum(sizes.get(name, 0) for name in self._groups[group])

    def count(self, given: int, groups: Iterable[int]) -> int:
        """How many operations compute `groups` once the group `given` is in memory."""
        return sum(map(len, self._schedule(given, groups)))

    def peak(
        self, given: int, groups: Sequence[int], *, keeps: int, with_kernel_copies: bool = False
    ) -> int:
        """The most bytes in use beyond `given`, while `groups` are evaluated one after another.

        The first `keeps` groups replace parts of `given`, so each stops counting once it is done.
        `with_kernel_copies` adds what matmuls and convolutions copy, where no margin can cover it.
        """
        rounds = self._schedule(given, groups)
        operations = [operation for each in rounds for operation in each]
        is_cuda = mx.cuda.is_available() and mx.default_device() == mx.gpu
        copying = _COPYING_ON_CUDA if is_cuda else frozenset()
        copying |= _MATMULS | {"Convolution"} if with_kernel_copies else frozenset()
        buffers = _buffers(operations, self._groups[given], copying)
        ends = list(accumulate(map(len, rounds)))
        round_end = [end for end, each in zip(ends, rounds, strict=True) for _ in each]
        queued = QUEUED_ON_CPU if mx.default_device() == mx.cpu else QUEUED_ON_GPU
        freed_at = {b: min(b.last + queued, round_end[b.last]) for b in buffers.values() if b.size}
        for index, (group, end) in enumerate(zip(groups, ends, strict=True)):
            for buffer in filter(freed_at.__contains__, map(buffers.get, self._groups[group])):
                assert buffer
                freed_at[buffer] = max(buffer.first + 1, end if index < keeps else ends[-1])
        changes = [0] * (len(operations) + 1)
        for buffer, at in freed_at.items():
            changes[buffer.first] += buffer.size
            changes[at] -= buffer.size
        return max(accumulate(changes))

    def _schedule(self, given: int, groups: Iterable[int]) -> list[list[_Operation]]:
        """For each group in turn, the operations that it is the first to need."""
        done = {self._producers.get(name) for name in self._groups[given]} | {None}
        rounds = []
        for group in groups:
            needed, pending = [], list(self._groups[group])
            while pending:
                if (index := self._producers.get(pending.pop())) not in done:
                    assert index is not None
                    done.add(index)
                    needed.append(index)
                    pending += self._operations[index].inputs
            rounds.append([self._operations[index] for index in sorted(needed)])
        return rounds


@contextmanager
def uncompiled() -> Iterator[None]:
    """Turns `mx.compile` off. MLX cannot export fused kernels, and each takes seconds to build."""
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()


def evaluate_unless_traced(arrays: Sequence[mx.array]) -> bool:
    """Evaluates `arrays`, or returns False if they belong to a function that is being compiled."""
    try:
        mx.eval(arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


def _workspace(event: dict[str, Any]) -> int:
    """A convolution may pad its input, unfold it into one row for each output position, and
    multiply those by its weight, all in float32. Shapes are channels last."""
    if event["name"] != "Convolution":
        return 0
    (_, source, _), (_, weight, _) = event["inputs"]
    ((_, result, _),) = event["outputs"]
    unfolded = math.prod(result[:-1]) * math.prod(weight[1:-1]) * source[-1]
    return int(mx.float32.size * (unfolded + sum(map(math.prod, (source, weight, result)))))


def _buffers(
    operations: Sequence[_Operation], replaceable: Iterable[str], copying: Container[str]
) -> dict[str, _Buffer]:
    """Maps each array's name to its buffer. Buffers that exist beforehand count as empty.

    `replaceable` names the existing arrays that an operation may overwrite in place. `copying`
    names the operations that copy a strided input, and whose workspace counts.
    """
    readers = Counter(name for operation in operations for name in set(operation.inputs))
    buffers = {name: _Buffer(0, 0, 0) for name in replaceable}
    sizes: dict[str, int] = {}
    strided, shared = set[str](), set[str]()
    for index, operation in enumerate(operations):
        for buffer in filter(None, map(buffers.get, operation.inputs)):
            buffer.last = index
        source = operation.inputs[0] if operation.inputs else ""
        if operation.name in copying:
            copied = sizes[source] if source in strided else 0
            buffers[f"copy {index}"] = _Buffer(copied + operation.workspace, index, index)
        reshapes = operation.name in _RESHAPING and source not in strided
        is_view = reshapes or operation.name in _STRIDING | _ALIASING
        for name, size in operation.outputs:
            sizes[name] = size
            if is_view:
                buffers[name] = buffers.get(source) or _Buffer(0, index, index)
                if operation.name in _STRIDING or source in strided:
                    strided.add(name)
                is_resized = size != sizes.get(source)
                if is_resized or readers[source] > 1 or source in shared or source not in buffers:
                    shared.add(name)
                continue
            donors = (
                buffers[each]
                for each in operation.inputs
                if each in buffers and readers[each] == 1 and each not in shared
                if sizes.get(each, size) == size
            )
            donor = next(donors, None) if operation.name in _IN_PLACE else None
            buffers[name] = donor or _Buffer(size, index, index)
    return buffers
