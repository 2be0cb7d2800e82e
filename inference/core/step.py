"""What travels round the ring: a step's rows, the cache operations before them, and its tensors.

The head decides all of it, and the other stages mirror it. A sequence is named by its id.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from inference.core.request import Tokens


@dataclass(frozen=True)
class Block:
    """Positions [start, stop) of a cached prefix.

    It holds their plain KV. A prefix's last block, its tip, also holds a snapshot of all other
    state.
    """

    id: str  # A hash of the model and of every token up to `stop`.
    start: int
    stop: int
    is_tip: bool

    def __post_init__(self) -> None:
        if not re.fullmatch(
            r"[0-9a-f-]{1,100}", self.id
        ):  # It comes from a peer, and names a folder.
            raise ValueError("a block's id is made of hashes")


@dataclass(frozen=True)
class SaveBlocks:
    """Copy the blocks that the stage lacks out of a sequence's cache, into the prefix cache."""

    sequence: int
    blocks: tuple[Block, ...]
    num_in_memory: int  # How many leading blocks stay in memory. The rest go only to disk.


@dataclass(frozen=True)
class LoadBlocks:
    """Begin a sequence's cache with the first `length` positions of `blocks`."""

    sequence: int
    blocks: tuple[Block, ...]
    length: int
    # The tips of shorter prefixes that were fetched too, and stay for a SaveBlocks that follows.
    kept_tips: tuple[str, ...] = ()


@dataclass(frozen=True)
class EvictBlocks:
    """Free blocks of the prefix cache."""

    ids: tuple[str, ...]
    offload: bool  # Whether those not yet on disk are written first.


@dataclass(frozen=True)
class Rewind:
    """Take back the positions of a sequence from `length` on, which held rejected draft tokens."""

    sequence: int
    length: int


CacheOp = SaveBlocks | LoadBlocks | EvictBlocks | Rewind


class StepKind(StrEnum):
    """What a step computes, and so what the last stage returns to the head."""

    PREFILL = "prefill"  # Fills caches. Only what a draft head needs returns to the head.
    SCORE = "score"  # A prefill whose logprobs are wanted.
    DECODE = "decode"  # One token of each row, from which the next is sampled.
    VERIFY = "verify"  # Rows of equal width that may end in draft tokens, each sampled after.


@dataclass(frozen=True)
class Row:
    """One sequence's input to a step."""

    sequence: int
    start: int  # Absolute position. Each stage checks it against its cache.
    # Empty for "the token last sampled", which is still on the device.
    tokens: Tokens = ()
    num_committed: int = 0  # The sequence's length so far. Tokens beyond it are drafts.


def width_of(rows: Sequence[Row]) -> int:
    """The tokens in each row of a step's input. Shorter rows are padded on the right."""
    return max(1, *(len(row.tokens) for row in rows))


def pad_right(rows: Sequence[Sequence[int]]) -> list[Tokens]:
    """Rows of equal width. Padding repeats a row's last token, and is masked or dropped."""
    width = max(map(len, rows))
    return [(*row, *tuple(row[-1:]) * (width - len(row))) for row in rows]


def is_batched_prefill(rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and width_of(rows) > 1


@dataclass(frozen=True)
class Step:
    """One forward pass through every stage. Each does `operations`, then `free`, then `rows`."""

    id: int
    kind: StepKind
    rows: tuple[Row, ...]
    free: tuple[int, ...] = ()  # Sequences whose caches are to be freed.
    operations: tuple[CacheOp, ...] = ()


@dataclass(frozen=True)
class Timing:
    """Seconds that a step spent on one stage."""

    wait: float
    compute: float


@dataclass(frozen=True)
class Packet:
    """A step on its way from one stage to the next."""

    step: Step
    hidden: bytes = b""  # The IntermediateTensors of the stage before.
    error: str | None = None  # Set by the stage that failed; later ones only pass it on.
    timings: tuple[Timing, ...] = ()  # One for each stage after the head that has run it.
    failed_stage: int = 0  # The index of the stage that set `error`.
