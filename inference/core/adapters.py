"""How requests name a LoRA adapter, and what a node asks of a stage that holds adapters."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class AdapterRevision:
    """One exact set of an adapter's files. Training it again makes another."""

    model: str  # The adapter's own id.
    fingerprint: str

    @cached_property
    def key(self) -> str:
        """Names it on the stages, and in the keys of the prefix cache."""
        return hashlib.sha256(json.dumps([self.model, self.fingerprint]).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class AdapterNeeds:
    """One stage's part of an adapter."""

    size: int  # Bytes in memory.
    tensors: tuple[str, ...]  # Their names in the adapter's file.


class AdapterHolder(Protocol):
    """The adapters of one stage. Every method runs on the executor thread."""

    def needs(self, folder: Path) -> AdapterNeeds:
        """The part of the adapter in `folder` that this stage would load. It reads only headers."""

    def load(self, key: str, folder: Path) -> None:
        """Reads that part, for the steps of requests whose adapter has `key`."""

    def unload(self, key: str) -> None: ...
