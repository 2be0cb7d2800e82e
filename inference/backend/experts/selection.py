"""Which bytes of a checkpoint make a part of a weight, and how they are put together.

A model's sanitize() stacks, splits and transposes tensors as it likes. A part of the result is
followed back through those operations to ranges of the files. Data stays raw, as unsigned integers
of its own width, until MLX gets it.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from inference.backend.compat.weight_graphs import STORED, WeightNode

Box = tuple[range, ...]  # The positions wanted on each axis.


class Span(NamedTuple):
    """A range of bytes in a file."""

    file: Path
    offset: int
    size: int


SpanData = Mapping[Span, memoryview]


class NotStored(Exception):
    """A weight's values are computed, as by dequantizing, and not just moved or cast."""


@dataclass(frozen=True)
class Selection:
    """A part of a weight: the spans to read, and how to make the array from their bytes."""

    spans: tuple[Span, ...]
    assemble: Callable[[SpanData], np.ndarray]
    dtypes: tuple[mx.Dtype, ...]  # That of the bytes, and then each that they are cast to.

    def then(self, step: Callable[[np.ndarray], np.ndarray]) -> "Selection":
        return Selection(self.spans, lambda data: step(self.assemble(data)), self.dtypes)

    def to_array(self, data: SpanData) -> mx.array:
        """The part itself. It shares no memory with `data`."""
        array = mx.array(np.ascontiguousarray(self.assemble(data))).view(self.dtypes[0])
        for dtype in self.dtypes[1:]:
            array = array.astype(dtype)
        return array

    @property
    def can_copy(self) -> bool:
        """Whether `copy_into` can do its casts."""
        return len(self.dtypes) == 1 or self.dtypes == (mx.bfloat16, mx.float32)

    def copy_into(self, target: np.ndarray, data: SpanData) -> None:
        """Writes the bits of `to_array` into unsigned integers, in one pass."""
        if len(self.dtypes) == 1:
            np.copyto(target, self.assemble(data))
        else:  # A bfloat16 is the upper half of a float32.
            np.left_shift(self.assemble(data), 16, out=target, dtype=np.uint32)


class Selector:
    """Selects parts of one checkpoint's weights. It reads each file's header once."""

    def __init__(self) -> None:
        self._offsets = cache(_tensor_offsets)

    def read_headers(self, files: Iterable[Path]) -> None:
        """Reads them now, since a file's path may later lead to another file, or to none."""
        for file in files:
            self._offsets(file)

    def expert(self, weight: WeightNode, expert: int) -> Selection:
        """`weight[expert : expert + 1]`. Raises NotStored."""
        return self._select(weight, (range(expert, expert + 1), *map(range, weight.shape[1:])))

    def _select(self, node: WeightNode, box: Box) -> Selection:
        if node.operation == STORED:
            return self._stored(node, box)
        match node.operation, node.arguments, node.inputs:
            case "Concatenate", [axis], inputs:
                return self._concatenated(inputs, axis, box)
            case "AsType", _, [source]:
                inner = self._select(source, box)
                return replace(inner, dtypes=(*inner.dtypes, node.dtype))
            case "Slice", [starts, _, steps], [source] if min(steps) > 0:
                return self._select(source, tuple(map(_mapped, box, starts, steps)))
            case "Split", [cuts, axis], [source]:
                shifted = _mapped(box[axis], (0, *cuts)[node.output], 1)
                return self._select(source, _with_axis(box, axis, shifted))
            case "Transpose", [axes], [source]:
                inner = self._select(source, tuple(box[axes.index(a)] for a in range(len(box))))
                return inner.then(partial(np.transpose, axes=axes))
            case "ExpandDims", [axes], [source]:
                kept = tuple(wanted for axis, wanted in enumerate(box) if axis not in axes)
                return self._select(source, kept).then(lambda a: a.reshape(_shape_of(box)))
            case (("Reshape" | "Flatten" | "Unflatten" | "Squeeze" | "View"), _, [source]):
                return self._reinterpreted(node, source, box)
        raise NotStored(node.operation)

    def _stored(self, node: WeightNode, box: Box) -> Selection:
        """One span, which is cut along the first axis of which several positions are wanted."""
        file, name = node.arguments
        axis = next((axis for axis, wanted in enumerate(box) if len(wanted) > 1), len(box) - 1)
        # Interleaved parts get the same span, so that it is read once for both.
        rows = box[axis] if box[axis].step == 1 else range(node.shape[axis])
        corner = (*(wanted[0] for wanted in box[:axis]), rows[0])
        first = sum(at * math.prod(node.shape[i + 1 :]) for i, at in enumerate(corner))
        shape, width = (*[1] * axis, len(rows), *node.shape[axis + 1 :]), node.dtype.size
        span = Span(file, self._offsets(file)[name] + first * width, math.prod(shape) * width)
        crop = _slices((*[range(1)] * axis, _mapped(box[axis], -rows[0], 1), *box[axis + 1 :]))

        def assemble(data: SpanData) -> np.ndarray:
            return np.frombuffer(data[span], f"u{width}").reshape(shape)[crop]

        return Selection((span,), assemble, (node.dtype,))

    def _concatenated(self, inputs: tuple[WeightNode, ...], axis: int, box: Box) -> Selection:
        parts, start, wanted = [], 0, box[axis]
        for source in inputs:
            stop = start + source.shape[axis]
            if stop > wanted.start:
                inside = wanted[_count_below(wanted, start) : _count_below(wanted, stop)]
                if inside:
                    own = _with_axis(box, axis, _mapped(inside, -start, 1))
                    parts.append(self._select(source, own))
                if stop > wanted[-1]:
                    break
            start = stop
        if len(parts) == 1:
            return parts[0]
        if any(part.dtypes != parts[0].dtypes for part in parts):
            raise NotStored("a concatenation of unlike types")
        return Selection(
            tuple(span for part in parts for span in part.spans),
            lambda data: np.concatenate([part.assemble(data) for part in parts], axis),
            parts[0].dtypes,
        )

    def _reinterpreted(self, node: WeightNode, source: WeightNode, box: Box) -> Selection:
        """The same bytes in another shape or type. It takes whole rows of the source."""
        row, source_row = (math.prod(n.shape[1:]) * n.dtype.size for n in (node, source))
        start, stop = box[0][0] * row, (box[0][-1] + 1) * row
        rows = range(start // source_row, math.ceil(stop / source_row))
        inner = self._select(source, (rows, *map(range, source.shape[1:])))
        is_view = node.dtype != source.dtype
        if is_view and len(inner.dtypes) > 1:
            raise NotStored("a view of a cast")
        dtypes = (node.dtype,) if is_view else inner.dtypes
        skipped, count = ((n // node.dtype.size) for n in (start % source_row, stop - start))
        crop = _slices((_mapped(box[0], -box[0][0], 1), *box[1:]))

        def reshape(array: np.ndarray) -> np.ndarray:
            flat = array.ravel().view(f"u{dtypes[0].size}")
            return flat[skipped : skipped + count].reshape(-1, *node.shape[1:])[crop]

        return replace(inner.then(reshape), dtypes=dtypes)


def _mapped(wanted: range, start: int, step: int) -> range:
    """The positions `start + step * i` for each `i` of `wanted`."""
    return range(start + step * wanted[0], start + step * wanted[-1] + 1, step * wanted.step)


def _count_below(wanted: range, limit: int) -> int:
    return len(range(wanted.start, limit, wanted.step))


def _with_axis(box: Box, axis: int, wanted: range) -> Box:
    return (*box[:axis], wanted, *box[axis + 1 :])


def _shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(wanted.start, wanted.stop, wanted.step) for wanted in box)


def _tensor_offsets(file: Path) -> dict[str, int]:
    """Where each tensor of a safetensors file begins."""
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(size))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}
