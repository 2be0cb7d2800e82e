"""What the engine of a diffusion language model asks of the loaded model."""

import threading
from dataclasses import dataclass, field
from typing import Protocol

from inference.core.request import EngineRequest, Tokens

PREFILL_CHUNK = 256  # Tokens.


class Cancelled(Exception):
    """A block was abandoned, since its job was cancelled."""


@dataclass(frozen=True)
class BlockJob:
    """Asks for a sequence's next block. Any thread may set `is_cancelled`, to end it early."""

    sequence: int
    request: EngineRequest
    is_cancelled: threading.Event = field(default_factory=threading.Event)


class DiffusionModel(Protocol):
    """A loaded diffusion model. Every method runs on the executor thread."""

    def next_block(self, job: BlockJob) -> Tokens:
        """The next tokens of the reply, which always begins at its start. Empty once it is over."""

    def free(self, sequence: int) -> None:
        """Drop the sequence's caches."""

    def close(self) -> None: ...
