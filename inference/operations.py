"""What a step has every stage do to its caches, in order, before its rows run."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Block:
    """Positions [start, stop) of a kept prefix: their plain KV, and in a tip all other state."""

    id: str  # Names the model and every token up to `stop`.
    start: int
    stop: int
    is_tip: bool

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f-]{1,100}", self.id):  # It names a folder.
            raise ValueError("a block's id is made of hashes")


@dataclass(frozen=True)
class Keep:
    """Copy the blocks of a prefix that the stage lacks out of a sequence's cache."""

    sequence: int
    blocks: tuple[Block, ...]
    staying: int  # How many there is memory for. The rest go to disk alone.


@dataclass(frozen=True)
class Fork:
    """Begin a sequence's cache with the first `length` positions of `blocks`."""

    sequence: int
    blocks: tuple[Block, ...]
    length: int


@dataclass(frozen=True)
class Drop:
    ids: tuple[str, ...]
    spill: bool  # Whether those not yet on disk are written first.


@dataclass(frozen=True)
class Rewind:
    """Take back the positions of a sequence from `length` on, which held wrong guesses."""

    sequence: int
    length: int


Operation = Keep | Fork | Drop | Rewind
