"""What a client asks for, in no dialect's terms, and what the ingress sends the head for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses typing's.

from inference.core.adapters import AdapterRevision

# In some models an image's tokens attend to each other both ways, so they must share a step.
# Those models' images all have fewer tokens than this. A longer image may be cut into chunks.
MAX_UNSPLIT_TOKENS = 2048

Tokens = tuple[int, ...]
Span = tuple[int, int]  # A start and a stop.
Schema = dict[str, Any]

Modality = Literal["image", "video", "audio"]

MEDIA_MARK = "\ufdd0"  # A noncharacter: Unicode keeps these for a program's own use.
# What a model reads in place of a file that it cannot be given.
UNREAD_NOTES: dict[Modality, str] = {
    "image": "[An image, which this model cannot see.]",
    "video": "[A video, which this model cannot see.]",
    "audio": "[Audio, which this model cannot hear.]",
}


@dataclass(frozen=True)
class MediaFile:
    """An image, video or audio file, not yet decoded."""

    modality: Modality
    data: bytes


@dataclass(frozen=True)
class PlacedMedia:
    """A media file, and the prompt's tokens [start, stop) that stand for it."""

    file: MediaFile
    digest: str
    start: int
    stop: int
    cuts: tuple[int, ...] = ()  # Where a step may end inside it, from `start`: between frames.


@dataclass(frozen=True)
class EncoderMemory:
    """The bytes that a prompt's media take on the head."""

    scratch: int = 0  # While an encoder runs.
    cache: int = 0  # The whole encoder cache once these are in it. It stays while the model does.
    held: int = 0  # The largest output that spans steps. Its prefill keeps it, evicted or not.


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. With `strict`, a grammar enforces `parameters`."""

    name: str
    description: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool, by the model or in a conversation's history."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolChoice:
    """Whether the model may or must call tools, which, and whether several in one reply."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()  # The tools that may be called, if not all.
    parallel: bool = True


@dataclass(frozen=True)
class Message:
    """One turn of a chat."""

    role: str
    content: str  # With one MEDIA_MARK where each of `media` stands.
    media: tuple[MediaFile, ...] = ()
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # In a tool's message: the id of the call that it answers.
    name: str = ""  # Of the speaker, or of the tool whose result this is.


@dataclass(frozen=True)
class Chat:
    """A conversation for the model's chat template, with the tools on offer."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    continues: bool = False  # The last message is the start of the reply.
    opens_reply: bool = True  # Whether the template ends by opening the assistant's turn.


@dataclass(frozen=True)
class Infill:
    """The text before and after a gap, which the reply is to fill."""

    prefix: str
    suffix: str


Prompt = Chat | Infill | str | Tokens


class SamplingOptions(TypedDict, total=False):
    """The fields of SamplingParams that a request, a setting or a model's config gives."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    repetition_window: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are sampled, with every default filled in. See backend.sampling.sampler."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    repetition_window: int = -1  # How many of the last tokens that penalty counts. -1 is all.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """A client's request, as every dialect parses it. Its prompts may still be text."""

    model: str | None
    prompts: tuple[Prompt, ...]
    n: int = 1  # Choices for each prompt.
    max_tokens: int | None = None
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # How many alternatives to report; None reports no logprobs.
    echo: bool = False
    context: int | None = None  # A cap on the model's context, in tokens.
    template_arguments: dict[str, Any] = field(default_factory=dict)
    tool_choice: ToolChoice = ToolChoice()
    schema: Schema | None = None  # The JSON schema that the reply must fit.
    is_strict: bool = True  # If not, whatever of `schema` cannot be enforced is skipped.
    pattern: str | None = None  # A regular expression that the reply must match.
    thinking_budget: int | None = None  # The most tokens of reasoning.
    min_tokens: int = 0  # No end token is sampled before the reply has this many.
    stop_tokens: Tokens = ()  # These end the reply too.
    drops_history: bool = False  # Whether a chat's oldest turns give way when it is too long.
    history_limit: int | None = None  # Tokens. They then give way at this length already.
    tenant: str = ""  # See EngineRequest.
    adapter: AdapterRevision | None = None  # Set by the ingress. `model` is then its base.

    @property
    def is_structured(self) -> bool:
        return self.schema is not None or self.pattern is not None

    def offered(self, prompt: Prompt) -> Prompt:
        """`prompt` with the tools that the model is shown: all of them, or none.

        When only some may be called, a grammar enforces that, so the prompt stays in the prefix
        cache.
        """
        if isinstance(prompt, Chat) and self.tool_choice.mode == "none":
            return replace(prompt, tools=())
        return prompt


@dataclass(frozen=True)
class ThinkingBudget:
    """The tokens of reasoning after which the head closes it."""

    tokens: int
    may_call_tools: bool = False


@dataclass(frozen=True)
class EngineRequest:
    """One choice of a Request, in tokens: all that a head needs to generate it.

    Failover sends the same request to a new head, with the tokens so far in `reply`. Sampling is
    keyed by `seed`, `choice` and position, so the reply goes on as it would have.
    """

    prompt: Tokens
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    is_seeded: bool = False  # Whether the client chose `seed`, and so expects the reply to repeat.
    choice: int = 0
    end_tokens: Tokens = ()
    alternatives: int = 0  # Top logprobs to report with each token.
    score_prompt: bool = False  # Whether to report the logprobs of the prompt too.
    reply: Tokens = ()
    grammar: str | None = None  # In llguidance's Lark, for the whole reply.
    thinking_budget: ThinkingBudget | None = None
    min_tokens: int = 0
    media: tuple[PlacedMedia, ...] = ()
    # Positions up to which later prompts are likely to be the same, for the prefix cache.
    snapshot_points: tuple[int, ...] = ()
    droppable_spans: tuple[Span, ...] = ()  # What sparse prefill may drop from the prompt.
    reports_progress: bool = False  # Whether its prefill's start and each chunk give an output.
    # The id of the client's named key, or empty. Tenants take turns, and share nothing cached.
    tenant: str = ""
    adapter: AdapterRevision | None = None  # The rows of one step all have the same.

    @property
    def cache_salt(self) -> str:
        """What two requests must have in common, besides tokens, to share a cached prefix."""
        return f"{self.tenant}\n{self.adapter.key}" if self.adapter else self.tenant


def longest_unsplit_span(media: Iterable[PlacedMedia]) -> int:
    """The most tokens by which a prefill chunk may grow so as not to cut an unsplit span."""
    return max(map(len, _unsplit_spans(media)), default=0)


def chunk_end(media: Iterable[PlacedMedia], end: int) -> int:
    """Where a chunk that would end at `end` must end: there, or after the span that it cuts."""
    return span.stop if (span := _cut_by(media, end)) else end


def chunk_start(media: Iterable[PlacedMedia], start: int) -> int:
    """Where a chunk that would begin at `start` must begin: there, or before the span it cuts."""
    return span.start if (span := _cut_by(media, start)) else start


def _cut_by(media: Iterable[PlacedMedia], position: int) -> range | None:
    return next((span for span in _unsplit_spans(media) if position in span[1:]), None)


def _unsplit_spans(media: Iterable[PlacedMedia]) -> Iterator[range]:
    """The runs of tokens that must share a step: an image, a sound or a video's frame."""
    for item in media:
        for start, stop in pairwise((0, *item.cuts, item.stop - item.start)):
            if stop - start <= MAX_UNSPLIT_TOKENS:
                yield range(item.start + start, item.start + stop)


def searchable(tokens: Iterable[int]) -> str:
    """Tokens as a string with one character for each, so that a search among them runs in C."""
    return "".join(map(chr, tokens))
