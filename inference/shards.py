"""What the engine and the stage loop ask of a loaded shard.

Every method runs on the executor thread, and only plain data leaves it.
"""

from collections.abc import Sequence
from typing import Protocol

from inference.events import Token
from inference.failure import Failure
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

    def begin(self, step: Step, journals: Sequence[Journal]) -> Packet:
        """Run a step's first layers on the head.

        A whole model's decode step is only set going, so that the next can be queued behind it.
        """

    def finish(self, packet: Packet) -> None:
        """Set the output head and sampling going. The rows' next step may begin at once."""

    def read(self, step: Step) -> list[list[Token]] | Failure:
        """Wait for a finished step: each row's tokens, or what went wrong on any stage."""

    def look_ahead(self) -> None:
        """Use the wait for the ring to build the graphs of the likely next steps."""

    def close(self) -> None: ...
