"""What comes back: tokens from the head, and the text events that the ingress makes of them."""

from dataclasses import dataclass
from enum import StrEnum


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Progress:
    """The head's news of one sequence."""

    scores: tuple[Token, ...] = ()  # Of the prompt, from its second token on.
    tokens: tuple[Token, ...] = ()
    finish: Finish | None = None


@dataclass(frozen=True)
class Logprob:
    piece: bytes  # A token may be part of a character.
    logprob: float | None  # None for a prompt's first token.
    alternatives: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True)
class Text:
    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Finished:
    choice: int
    finish: Finish
    stop_string: str | None = None


@dataclass(frozen=True)
class Usage:
    """The last event of a reply."""

    prompt_tokens: int
    completion_tokens: int
    first_token_seconds: float
    decode_seconds: float
    tokens_per_second: float


Event = Text | Finished | Usage
