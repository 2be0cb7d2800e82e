"""What travels round the ring."""

from dataclasses import dataclass
from enum import StrEnum

from inference.operations import Operation
from inference.request import Tokens


class Work(StrEnum):
    PREFILL = "prefill"  # Fills caches; no hidden state returns to the head.
    SCORE = "score"  # A prefill whose logprobs are wanted.
    DECODE = "decode"  # One token of each row, from which the next is sampled.
    VERIFY = "verify"  # One row that may end in guesses. A token is sampled after each.


@dataclass(frozen=True)
class Row:
    sequence: int
    start: int  # Absolute position. Each stage checks it against its cache.
    # Empty for "the token last sampled", which is still on the device.
    tokens: Tokens = ()
    known: int = 0  # The sequence's length so far. Tokens at later positions are guesses.


@dataclass(frozen=True)
class Step:
    id: int
    work: Work
    rows: tuple[Row, ...]
    free: tuple[int, ...] = ()  # Sequences whose caches go before the rows run.
    operations: tuple[Operation, ...] = ()  # Before that.


@dataclass(frozen=True)
class Timing:
    """Seconds that a step spent on one stage."""

    wait: float
    compute: float


@dataclass(frozen=True)
class Packet:
    step: Step
    hidden: bytes = b""
    error: str | None = None  # Set by the stage that failed; later ones only pass it on.
    timings: tuple[Timing, ...] = ()  # Of the stages after the head, so far.
