"""Serializes what passes between stages: a step's tokens, its side inputs and a layer's result.

Side inputs are the forward's keyword arguments, such as image embeddings, and taps. Arrays cross as
raw bytes in their own dtype.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import msgpack
import numpy as np

from inference.backend.base.arrays import (
    DTYPES,
    Arrays,
    as_numpy,
    flatten_value,
    placeholder,
    unflatten_value,
)
from inference.backend.compat.graph_edges import is_lazy

_SIDE_PREFIX = "side:"
_LENGTH_BYTES = 4


class IntermediateTensors(NamedTuple):
    """One stage's output on the wire. `content` is the bytes of its arrays, end to end."""

    layout: bytes  # Structure, shapes and dtypes: the same from one decode step to the next.
    content: memoryview

    @classmethod
    def from_bytes(cls, message: bytes) -> "IntermediateTensors":
        """Reads what `LazyOutputs.to_bytes` wrote, without copying the content."""
        end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little")
        return cls(message[_LENGTH_BYTES:end], memoryview(message)[end:])


class LazyOutputs:
    """A stage's output before it is computed. Evaluate `buffer`, then call `to_bytes`.

    `sends` tells from its path whether an array of `result` is needed. Of the others only the shape
    and dtype are sent.
    """

    def __init__(
        self, tokens: mx.array, result: Any, sends: Callable[[str], bool], side_inputs: Arrays
    ) -> None:
        inputs = {"tokens": tokens} | {
            _SIDE_PREFIX + name: array for name, array in side_inputs.items()
        }
        arrays = dict(inputs)
        data = flatten_value(result, arrays)
        sent = {path: a for path, a in arrays.items() if a.size and (path in inputs or sends(path))}
        specs = [(path, str(a.dtype), a.shape, path in sent) for path, a in arrays.items()]
        self._layout = msgpack.packb([data, specs])
        # Bytes, since NumPy has no bfloat16; in one piece, since each read costs a transfer.
        self.buffer = mx.concatenate([array.reshape(-1).view(mx.uint8) for array in sent.values()])

    def to_bytes(self) -> bytes:
        """The layout's length, the layout and the content. The content is copied once."""
        length = len(self._layout).to_bytes(_LENGTH_BYTES, "little")
        return b"".join((length, self._layout, np.ascontiguousarray(as_numpy(self.buffer)).data))


class InputPlaceholders:
    """A stage's input arrays, on which a graph can be built before their content arrives."""

    def __init__(self, layout: bytes) -> None:
        data, specs = msgpack.unpackb(layout)
        self._buffers: list[memoryview] = []
        self._views: list[mx.array] = []
        arrays: Arrays = {}
        for path, name, shape, is_sent in specs:
            dtype = DTYPES[name]
            if is_sent:
                buffer = mx.array(np.zeros(math.prod(shape) * dtype.size, np.uint8))
                # MLX documents that such a view shares the array's memory.
                self._buffers.append(np.array(buffer, copy=False).data)
                self._views.append(buffer.view(dtype))
                arrays[path] = self._views[-1].reshape(shape)
            else:
                arrays[path] = placeholder(shape, dtype)
        self.tokens, self.result = arrays["tokens"], unflatten_value(data, arrays)
        self.side_inputs = {
            p.removeprefix(_SIDE_PREFIX): a for p, a in arrays.items() if p.startswith(_SIDE_PREFIX)
        }

    def fill(self, intermediates: IntermediateTensors) -> "InputPlaceholders":
        """Writes the content into the arrays in place, under any graph already built on them."""
        content = intermediates.content
        for buffer in self._buffers:
            buffer[:], content = content[: len(buffer)], content[len(buffer) :]
        if content:
            raise ValueError("the intermediate tensors are longer than their layout")
        return self

    def was_read(self) -> bool:
        """Whether anything built on these arrays has been evaluated."""
        return not all(map(is_lazy, self._views))
