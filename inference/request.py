"""What a client asks for, in no dialect's terms, and the journal that the head works from."""

from dataclasses import dataclass, field
from typing import TypedDict

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]


Prompt = Chat | str | Tokens


class SamplingOptions(TypedDict, total=False):
    """The fields of Sampling that a request or a model's generation config sets."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    model: str | None
    prompts: tuple[Prompt, ...]
    n: int = 1  # Choices for each prompt.
    max_tokens: int | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # How many alternatives to report; None reports no logprobs.
    echo: bool = False


@dataclass(frozen=True)
class Journal:
    """All that a pipeline needs to produce one choice, or to go on with it after `reply`."""

    prompt: Tokens
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    choice: int = 0
    end_tokens: Tokens = ()
    alternatives: int = 0
    score_prompt: bool = False
    reply: Tokens = ()
