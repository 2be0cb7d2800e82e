"""Tensor parallelism: each rank of a group holds a slice of every layer."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["pipeline", "tensor"]


@dataclass(frozen=True)
class Group:
    """How the ranks reach each other. Each field is by rank."""

    hosts: tuple[str, ...]  # The one address at which it listens.
    devices: tuple[tuple[str | None, ...], ...] = ()  # Its RDMA device to each rank, for JACCL.

    @property
    def backend(self) -> Literal["ring", "jaccl"]:
        return "jaccl" if self.devices else "ring"
