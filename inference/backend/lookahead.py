"""Graphs of decode steps that have not arrived yet.

Building a step's graph takes about as long as running it, and a stage has time for that while
the others work. It bets that the same rows come back one position on, and builds on a copy of
their cache, so a lost bet costs nothing else. Copying an MLX array copies no data.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

from inference.backend.forward import Forward, Section
from inference.backend.parcels import Inlet, Outlet
from inference.backend.slots import Slots
from inference.step import Step, Work

_Sequences = tuple[int, ...]


@dataclass(frozen=True)
class Prebuilt:
    layout: bytes
    inlet: Inlet
    slots: Slots
    forward: Forward
    outlet: Outlet


class Lookahead:
    def __init__(self, section: Section) -> None:
        self._section = section
        self._built: dict[_Sequences, Prebuilt] = {}
        self._wanted: dict[_Sequences, tuple[bytes, Slots]] = {}
        self._last_layouts: dict[int, bytes] = {}  # By number of rows.
        self._model_is_lazy = True

    def claim(self, step: Step, layout: bytes) -> Prebuilt | None:
        """The graph of `step`, if there is one. Others of its sequences are now out of date."""
        sequences = tuple(row.sequence for row in step.rows)
        built = self._built.get(sequences)
        if built and built.layout == layout and step.work is Work.DECODE:
            return self._built.pop(sequences)
        self.discard(sequences)
        return None

    def expect_after(self, step: Step, layout: bytes, slots: Slots) -> None:
        if step.work is Work.DECODE and self._model_is_lazy:
            if self._last_layouts.get(len(step.rows)) == layout:
                self._wanted[tuple(row.sequence for row in step.rows)] = layout, slots
            self._last_layouts[len(step.rows)] = layout

    def build(self) -> None:
        while self._wanted:
            sequences, (layout, slots) = self._wanted.popitem()
            inlet, slots = Inlet(layout), copy.deepcopy(slots)
            forward = self._section.run(inlet.tokens, slots, inlet.result, eager=False)
            if inlet.was_read():  # This model evaluates mid-forward, and has just read zeros.
                forward.abandon()
                self._model_is_lazy = False
            else:
                outlet = Outlet(inlet.tokens, forward.result, self._section.unused)
                self._built[sequences] = Prebuilt(layout, inlet, slots, forward, outlet)

    def discard(self, sequences: Iterable[int]) -> None:
        gone = set(sequences)
        for key in [key for key in (*self._built, *self._wanted) if gone.intersection(key)]:
            self._wanted.pop(key, None)
            if built := self._built.pop(key, None):
                built.forward.abandon()

    def close(self) -> None:
        self.discard([sequence for key in self._built for sequence in key])
