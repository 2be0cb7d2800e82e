"""What the engine and the stage loop ask of a loaded shard.

Every method runs on the executor thread, and only plain data leaves it.
"""

from collections.abc import Sequence
from typing import Protocol

from inference.events import Token
from inference.request import Journal
from inference.step import Packet, Step


class LoadedShard(Protocol):
    @property
    def vocabulary(self) -> int: ...

    @property
    def batches(self) -> bool:
        """Whether several sequences may decode in one step."""

    @property
    def sequences(self) -> int:
        """How many sequences have a cache here."""

    def forward(self, packet: Packet) -> Packet:
        """Run a step on a stage other than the head."""

    def begin(self, step: Step, journals: Sequence[Journal]) -> None:
        """On the head, set the device to work on the first layers, without waiting for it."""

    def emit(self, step: Step) -> Packet:
        """Wait for what `begin` started, and return it for the next stage."""

    def finish(self, packet: Packet) -> None:
        """Set the device to work on the output head and sampling, without waiting for it."""

    def read(self, step: Step) -> list[list[Token]]:
        """Wait for what `finish` started: each row's tokens. Raises if any part failed."""

    def close(self) -> None: ...
