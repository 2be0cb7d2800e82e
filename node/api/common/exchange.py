"""The interface between a dialect and the generation handler."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from inference.core.failures import Failure
from inference.core.outputs import (
    ArgumentsDelta,
    Event,
    Logprob,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from inference.core.request import Request, ToolCall
from node.api.common.body import Json
from node.cluster.requests import RequestStatus

MIN_LOGPROB = -9999.0  # JSON has no infinity.


@dataclass
class ChoiceOutput:
    """The text, reasoning, whole tool calls and logprobs accumulated from one choice's events."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    def add(self, event: Event) -> "ChoiceOutput":
        match event:
            case TextDelta():
                self.text += event.text
                self.logprobs += event.logprobs
            case ReasoningDelta():
                self.reasoning += event.text
            case ToolCallFinished():
                self.calls.append(event.call)
        return self


def without_broken_calls(events: Iterable[Event]) -> Iterator[Event]:
    """`events` without the calls that broke off, which a reply that is not streamed leaves out."""
    open_calls: dict[int, list[Event]] = {}  # The events so far, by choice.
    for event in events:
        match event:
            case ToolCallStarted(choice):
                open_calls[choice] = [event]
            case ArgumentsDelta(choice):
                open_calls[choice].append(event)
            case ToolCallFinished(choice):
                yield from (*open_calls.pop(choice), event)
            case _:
                yield event


def logprob_entries(entries: Iterable[Logprob]) -> list[Json]:
    """Logprobs in the shape of OpenAI's chat, which Responses and Ollama share."""

    def entry(piece: bytes, logprob: float | None) -> Json:
        return {"token": token_text(piece), "logprob": clamp_logprob(logprob), "bytes": list(piece)}

    return [
        entry(each.piece, each.logprob) | {"top_logprobs": [entry(*a) for a in each.alternatives]}
        for each in entries
    ]


def token_text(piece: bytes) -> str:
    """A token's bytes as text. Bytes that are not whole UTF-8 characters are escaped."""
    return piece.decode(errors="backslashreplace")


def clamp_logprob(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, MIN_LOGPROB)


def sse_event(kind: str, /, **fields: object) -> str:
    """A named server-sent event, whose JSON repeats the name as its `type`."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


class Exchange(ABC):
    """One request in one dialect, and the state of the reply to it.

    A subclass parses the client's JSON into `request`, and translates the events that come back:
    into one object with `full_reply`, or into a stream with the methods of `StreamWriter`. Each
    choice ends with a `ChoiceFinished`, and the last event is the `Usage`.
    """

    stream_type = "text/event-stream"

    def __init__(self, request: Request, is_streamed: bool) -> None:
        self.request, self.is_streamed = request, is_streamed
        # The handler sets these two once the model is resolved and the prompt is tokenized. A
        # stream opens before that only if it takes long, as during a download.
        self.model, self.prompt_tokens = request.model or "", 0
        self.keep_seconds: float | None = None  # Idle seconds until the model is to be unloaded.
        self.wants_progress = False  # Whether its keep-alives are frequent, and give its status.
        self.status: Callable[[], RequestStatus | None] = lambda: None  # The handler sets it.

    @abstractmethod
    def full_reply(self, events: Iterable[Event]) -> Json:
        """The body of a reply that is not streamed, from its events. Every call is whole."""

    @abstractmethod
    def opening(self) -> str:
        """The frames that begin a stream."""

    @abstractmethod
    def frames(self, event: Event) -> str:
        """The frames for one event, which may be none."""

    @abstractmethod
    def keep_alive(self) -> str:
        """A frame with no content. It is a real event, since some clients' timers skip comments."""

    def streams_failure(self, failure: Failure) -> bool:
        """Whether to report an early `failure` in a stream, rather than by an HTTP status."""
        return False

    @abstractmethod
    def failure_frames(self, failure: Failure) -> str:
        """The frames that end a stream with an error."""
