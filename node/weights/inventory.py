"""What a node tells the others about its model files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Transfer:
    """Weights on their way to a node. Sizes are bytes."""

    model: str
    done: int
    total: int
    seconds_left: float | None


@dataclass(frozen=True)
class Inventory:
    models: tuple[str, ...] = ()  # Whose weights it has.
    transfers: tuple[Transfer, ...] = ()
