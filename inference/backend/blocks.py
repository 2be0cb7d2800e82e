"""Cuts blocks out of a sequence's cache, and joins them into another's."""

import copy
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from inference.backend.slots import Place, Slots, leaves
from inference.backend.values import DTYPES, Arrays, put_together, take_apart
from inference.operations import Block
from inference.prefixes.disk import Piece


class Cutting(NamedTuple):
    """A Piece on the device: for each part of its slot, the fields to restore."""

    data: Any
    arrays: Arrays

    @classmethod
    def of(cls, piece: Piece) -> "Cutting":
        data, listed = json.loads(piece.layout)
        arrays = {}
        for path, dtype, shape in listed:
            if path in piece.arrays:
                arrays[path] = mx.array(piece.arrays[path]).view(DTYPES[dtype]).reshape(shape)
            else:
                arrays[path] = mx.zeros(shape, DTYPES[dtype])
        return cls(data, arrays)

    def to_piece(self) -> Piece:
        listed = [(path, str(a.dtype), a.shape) for path, a in self.arrays.items()]
        views = {path: a.reshape(-1).view(mx.uint8) for path, a in self.arrays.items() if a.size}
        mx.eval(views)
        return Piece(json.dumps([self.data, listed]), {p: np.array(v) for p, v in views.items()})

    def parts(self) -> list[dict[str, Any]]:
        # Copies, since a cache changes its arrays in place. They share the data until then.
        parts: list[dict[str, Any]] = put_together(self.data, copy.deepcopy(self.arrays))
        return parts


@dataclass(frozen=True)
class Knife:
    """For the slots that one stage fills."""

    filled: Collection[int]
    plain: Collection[Place]
    trims: bool
    first: int = 0  # The number of slot 0's piece. Ranks fill the same slots, so theirs differ.

    def slots_in(self, block: Block) -> list[int]:
        plain = {slot for slot, _ in self.plain if slot in self.filled}
        slots = self.filled if block.is_tip and not self.trims else plain
        return sorted(self.first + slot for slot in slots)

    def cut(self, slots: Slots, block: Block) -> dict[int, Cutting]:
        cuttings = {}
        for number in self.slots_in(block):
            slot = number - self.first
            parts = enumerate(leaves(slots[slot]))
            fields = [self._fields((slot, index), part, block) for index, part in parts]
            arrays: Arrays = {}
            data = take_apart(fields, arrays)
            # A slice would keep its whole array alive.
            cuttings[number] = Cutting(data, {at: mx.contiguous(a) for at, a in arrays.items()})
        mx.eval([cutting.arrays for cutting in cuttings.values()])
        return cuttings

    def join(self, slots: Slots, slot: int, cuttings: Iterable[Cutting], length: int) -> None:
        """Fill a new cache's slot, and wait for it, so that the cuttings may go."""
        rows = [cutting.parts() for cutting in cuttings]
        for index, part in enumerate(leaves(slots[slot])):
            if (slot, index) in self.plain:
                part.keys, part.values = (
                    mx.concatenate([row[index][name] for row in rows], axis=2)[:, :, :length]
                    for name in ("keys", "values")
                )
                part.offset = length
                mx.eval(part.keys, part.values)
            elif rows:
                vars(part).update(rows[-1][index])

    def _fields(self, place: Place, part: Any, block: Block) -> dict[str, Any]:
        if place in self.plain:
            span = slice(block.start, block.stop)
            return {"keys": part.keys[:, :, span], "values": part.values[:, :, span]}
        return _snapshot(part) if block.is_tip and not self.trims else {}


def _snapshot(part: Any) -> dict[str, Any]:
    fields = dict(vars(part))
    rotates = type(part).__name__ == "RotatingKVCache" and not part.empty()
    # After a prefill it holds the whole chunk too, which its next step would drop in this way.
    if rotates and (excess := part.keys.shape[2] - part.max_size) > 0:
        keys, values = part._trim(excess, part.keys), part._trim(excess, part.values)
        fields |= {"keys": keys, "values": values, "_idx": part.max_size}
    return fields
