"""Work for embedding, reranking and speech models, which run whole on one node.

Each job is short, so that other models' steps can run between two of them.
"""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from inference.core.request import Tokens


@dataclass(frozen=True)
class Sound:
    """Decoded audio, with its sample rate in Hz."""

    samples: bytes  # Mono float32.
    rate: int


@dataclass(frozen=True)
class Embed:
    """Make a vector for each input, cut to `dimensions` if that is given."""

    inputs: tuple[str | Tokens, ...]
    dimensions: int | None = None
    kind: Literal["embedding"] = "embedding"


@dataclass(frozen=True)
class Rerank:
    """Score each document's relevance to `query`."""

    query: str
    documents: tuple[str, ...]
    instruction: str | None = None
    kind: Literal["rerank"] = "rerank"


@dataclass(frozen=True)
class Transcribe:
    """Turn speech into text: into English, with `translate`."""

    sound: Sound
    translate: bool = False
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    kind: Literal["transcription"] = "transcription"


@dataclass(frozen=True)
class Speak:
    """Turn text into speech."""

    text: str
    voice: str | None = None
    speed: float = 1.0
    instructions: str | None = None
    kind: Literal["speech"] = "speech"


@dataclass(frozen=True)
class ProcessAudio:
    """Turn speech into speech, as a denoiser does."""

    sound: Sound
    kind: Literal["audio"] = "audio"


@dataclass(frozen=True)
class Converse:
    """Reply to speech, with speech and its text."""

    sound: Sound
    instructions: str | None = None
    kind: Literal["dialogue"] = "dialogue"


# A job's `kind` is the ModelKind that can do it.
Job = Embed | Rerank | Transcribe | Speak | ProcessAudio | Converse


@dataclass(frozen=True)
class Segment:
    """A timed part of a transcript."""

    start: float  # Seconds.
    end: float
    text: str


@dataclass(frozen=True)
class JobResult:
    """The result of any job. Each kind of job fills only its own fields."""

    rows: tuple[bytes, ...] = ()  # For each input, its embedding or its logit, as float32.
    tokens: int = 0
    cut: dict[int, int] = field(default_factory=dict)  # Tokens kept of each truncated input.
    segments: tuple[Segment, ...] = ()
    language: str | None = None
    sound: Sound | None = None
    text: str = ""  # Of a spoken reply.
    seconds: float = 0.0  # Spent computing, without any wait.


class TaskModel(Protocol):
    """A loaded model that runs jobs. Both methods run on the executor thread."""

    def work(self, job: Job) -> JobResult: ...

    def close(self) -> None: ...
