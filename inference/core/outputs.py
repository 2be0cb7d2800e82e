"""What comes back: tokens from the head, and the text events that the ingress makes of them."""

from dataclasses import dataclass
from enum import StrEnum

from inference.core.request import ToolCall


class FinishReason(StrEnum):
    """Why a choice ended. The values are OpenAI's."""

    STOP = "stop"
    LENGTH = "length"
    CALLS = "tool_calls"


@dataclass(frozen=True)
class OutputToken:
    """A token with its logprob, and the likeliest alternatives as (id, logprob)."""

    id: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...] = ()
    error: str | None = None  # The grammar has failed, and this token only ends the sequence.


@dataclass(frozen=True)
class PrefillProgress:
    """How many of a sequence's tokens have been through every stage."""

    total: int
    cached: int
    computed: int  # The cached ones included.
    share_of_work: float  # The fraction of its prefill that is done. A later token costs more.


@dataclass(frozen=True)
class EngineOutput:
    """What is new for one sequence since its last output. The head streams these to the ingress."""

    scores: tuple[OutputToken, ...] = ()  # The prompt's logprobs, from its second token on.
    tokens: tuple[OutputToken, ...] = ()
    finish: FinishReason | None = None
    cached: int = 0  # Tokens that came from the prefix cache.
    prefill: PrefillProgress | None = None  # Only if the request has `reports_progress`.


@dataclass(frozen=True)
class Logprob:
    """An OutputToken as clients see it, with bytes in place of ids."""

    piece: bytes  # A token may be part of a character.
    logprob: float | None  # None for a prompt's first token.
    alternatives: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True)
class TextDelta:
    """The next part of a choice's answer."""

    choice: int
    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class ReasoningDelta:
    """The next part of a choice's reasoning."""

    choice: int
    text: str


@dataclass(frozen=True)
class ToolCallStarted:
    """A choice has begun a tool call. Unless a ToolCallFinished ends it, the call broke off."""

    choice: int
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next part of that call's arguments. They are valid JSON only once the call is whole."""

    choice: int
    text: str


@dataclass(frozen=True)
class ToolCallFinished:
    """The whole call, after all of its ArgumentsDeltas."""

    choice: int
    call: ToolCall


@dataclass(frozen=True)
class ChoiceFinished:
    """The last event of one choice."""

    choice: int
    finish: FinishReason
    stop_string: str | None = None
    reasoning_tokens: int = 0
    filled_context: bool = False  # The context ended it, before the request's own limit.


@dataclass(frozen=True)
class Usage:
    """The token counts and timings of all choices together. It is a reply's last event."""

    prompt_tokens: int
    completion_tokens: int
    first_token_seconds: float
    decode_seconds: float
    tokens_per_second: float
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.


ToolCallEvent = ToolCallStarted | ArgumentsDelta | ToolCallFinished
Event = TextDelta | ReasoningDelta | ToolCallEvent | ChoiceFinished | Usage
