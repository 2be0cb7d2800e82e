"""What a node tells the others about its model files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Inventory:
    models: tuple[str, ...] = ()  # Whose weights it has.
