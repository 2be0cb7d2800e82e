"""Tokens and a layer's result as raw bytes, in the model's own dtype."""

import io
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import msgpack
import numpy as np

from inference.backend.values import Arrays, placeholder, put_together, take_apart

_DTYPES = {str(dtype): dtype for dtype in vars(mx).values() if isinstance(dtype, mx.Dtype)}


class Parcel(NamedTuple):
    layout: bytes  # Structure, shapes and dtypes: the same from one decode step to the next.
    contents: list[bytes]

    @classmethod
    def of_tokens(cls, tokens: Sequence[Sequence[int]]) -> "Parcel":
        array = np.array(tokens, np.int32)
        layout = msgpack.packb([None, [("tokens", str(mx.int32), array.shape, True)]])
        return cls(layout, [array.tobytes()])

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Parcel":
        return cls(*msgpack.unpackb(packed))


class Outlet:
    """A parcel in the making. `buffers` is what must be computed."""

    def __init__(self, tokens: mx.array, result: Any, unused: Collection[str]) -> None:
        arrays: Arrays = {"tokens": tokens}
        data = take_apart(result, arrays)
        sent = {path: a for path, a in arrays.items() if path not in unused and a.size}
        listed = [(path, str(a.dtype), a.shape, path in sent) for path, a in arrays.items()]
        self._layout = msgpack.packb([data, listed])
        # As bytes, since NumPy has no bfloat16.
        self.buffers = [array.reshape(-1).view(mx.uint8) for array in sent.values()]

    def to_bytes(self) -> bytes:
        contents = [np.asarray(buffer).tobytes() for buffer in self.buffers]
        packed: bytes = msgpack.packb(Parcel(self._layout, contents))
        return packed


class Inlet:
    """A parcel's arrays, on which a graph can be built before their contents arrive."""

    def __init__(self, layout: bytes) -> None:
        data, listed = msgpack.unpackb(layout)
        self._buffers: list[mx.array] = []
        self._views: list[mx.array] = []
        arrays: Arrays = {}
        for path, name, shape, is_sent in listed:
            dtype = _DTYPES[name]
            if is_sent:
                self._buffers.append(mx.array(np.zeros(math.prod(shape) * dtype.size, np.uint8)))
                self._views.append(self._buffers[-1].view(dtype))
                arrays[path] = self._views[-1].reshape(shape)
            else:
                arrays[path] = placeholder(shape, dtype)
        self.tokens, self.result = arrays["tokens"], put_together(data, arrays)

    def fill(self, parcel: Parcel) -> "Inlet":
        for buffer, content in zip(self._buffers, parcel.contents, strict=True):
            # MLX documents that such a view shares the array's memory.
            np.array(buffer, copy=False)[:] = np.frombuffer(content, np.uint8)
        return self

    def was_read(self) -> bool:
        """Whether anything built on these arrays has been evaluated."""
        return not all(map(_is_lazy, self._views))


def _is_lazy(array: mx.array) -> bool:
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" in graph.getvalue()
