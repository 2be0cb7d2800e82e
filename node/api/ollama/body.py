"""The bodies of Ollama's routes, and their translation into a `Request`."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, PlainValidator

from inference.core.failures import Failure, FailureKind
from inference.core.jobs import JobResult
from inference.core.request import Chat, Infill, Prompt, Request, Schema, Tokens
from node.api.common.body import Body, Json, refused
from node.api.common.content import Image, Unreadable, message_of
from node.api.common.fields import (
    ANY_OBJECT,
    MAX_MESSAGES,
    MAX_TOOLS,
    Count,
    SamplingBody,
    Stops,
    ThinkingBudget,
    TopLogprobs,
    first_set,
    thinking_arguments,
)
from node.api.openai.chat import ChatMessage, ChatTool, chat_of
from node.api.openai.retrieval import Embeddings, floats

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NO_SAMPLER = "this way of sampling is not supported; use top_p, top_k or min_p"
_NO_IMAGES = "this server does not generate images"
_PLAIN_TEMPLATE = re.compile(r"\{\{-? ?\.Prompt ?-?\}\}")  # Editors send it to mean `raw`.
_DURATION_PART = r"(\d+(?:\.\d+)?)(ns|us|µs|ms|s|m|h|$)"


def _seconds(duration: Any) -> float:
    """Seconds, from a number or a Go duration such as "1h30m". A negative one is infinite."""
    text = str(duration).strip()
    if len(text) > 40 or not re.fullmatch(f"-?(?:{_DURATION_PART})+", text):
        raise ValueError("must be seconds, or a duration such as '5m' or '1h30m'")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))
    return math.inf if text.startswith("-") and seconds else seconds


KeepAlive = Annotated[float, PlainValidator(_seconds, json_schema_input_type=str | float)]


class Options(SamplingBody):
    """Sampling options and limits, under Ollama's names."""

    num_predict: int = -1  # Below 1, no limit.
    num_ctx: Count = Field(default=0, description="The oldest turns past this are dropped.")
    stop: Stops = Field(default=[])
    thinking_budget: ThinkingBudget = None
    mirostat: Annotated[Any, refused(_NO_SAMPLER)] = None
    typical_p: Annotated[Any, refused(_NO_SAMPLER, 1)] = None
    tfs_z: Annotated[Any, refused(_NO_SAMPLER, 1)] = None


class ModelBody(Body):
    """The model that a request is about."""

    model: str | None = Field(default=None, validation_alias=AliasChoices("model", "name"))
    stream: bool = True


class CopyBody(Body):
    """A model, and another name to give it."""

    source: str = Field(min_length=1)
    destination: str = Field(min_length=1, max_length=200)


class GenerationBody(ModelBody):
    """The fields that /api/chat and /api/generate have in common."""

    options: Options = Options()
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    thinking_budget: ThinkingBudget = None
    keep_alive: KeepAlive | None = None
    truncate: bool = Field(default=True, description="If false, a chat too long gets a 400.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    def request(self, prompt: Prompt | None) -> Request:
        options, think = self.options, self.think
        schema = ANY_OBJECT if self.format == "json" else self.format
        return Request(
            self.model,
            () if prompt is None else (prompt,),
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            sampling=options.sampling,
            seed=None if options.seed == -1 else options.seed,
            stop=tuple(options.stop),
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            drops_history=self.truncate,
            history_limit=options.num_ctx or None,
            thinking_budget=first_set(self.thinking_budget, options.thinking_budget),
            is_strict=False,
            template_arguments=thinking_arguments(effort=think)
            if isinstance(think, str)
            else thinking_arguments(think),
            schema=schema if isinstance(schema, dict) else None,
        )


class OllamaChatBody(GenerationBody):
    """A conversation to reply to. With no messages, the model is only loaded or unloaded."""

    messages: list[ChatMessage] = Field(default=[], max_length=MAX_MESSAGES)
    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOLS)

    def to_prompt(self) -> Prompt | None:
        """The chat, if any. If it ends with the assistant's text, the reply continues that text."""
        if not self.messages:
            return None
        chat = chat_of(self.messages, self.tools)
        *earlier, last = chat.messages
        is_prefilled = bool(earlier) and last.role == "assistant" and not last.calls
        return Chat(chat.messages, chat.tools, continues=is_prefilled)


class GenerateBody(GenerationBody):
    """A prompt to reply to. With none, the model is only loaded or unloaded."""

    prompt: str = ""
    system: str = ""
    images: list[Image] = Field(default=[])
    raw: bool = False
    suffix: str = ""
    template: str = Field(default="", description="Only `{{ .Prompt }}`, which is as `raw`.")
    context: Annotated[Any, refused("use /api/chat, and send the earlier messages")] = None
    width: Annotated[Any, refused(_NO_IMAGES)] = None
    height: Annotated[Any, refused(_NO_IMAGES)] = None
    steps: Annotated[Any, refused(_NO_IMAGES)] = None

    def to_prompt(self) -> Prompt | None:
        """The prompt, if any: a gap to fill, plain text, or else a chat of one turn."""
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template.strip()):
            message = "template: Go templates are not supported. Write the prompt, and set raw."
            raise Failure(FailureKind.INVALID, message, "template")
        is_plain = self.raw or self.template or self.suffix
        if is_plain and self.images:
            message = "images: a prompt with raw, a template or a suffix cannot have any."
            raise Failure(FailureKind.INVALID, message, "images")
        if bad := next((image for image in self.images if isinstance(image, Unreadable)), None):
            raise Failure(FailureKind.INVALID, f"images: {bad.reason}.", "images")
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if is_plain or not (self.prompt or self.images):
            return self.prompt or None
        system = [message_of("system", [self.system])] if self.system else []
        return Chat((*system, message_of("user", [*self.images, self.prompt])))


class OllamaEmbed(Embeddings):
    """Texts to embed."""

    input: tuple[str | Tokens, ...] = ()
    truncate: bool = True
    keep_alive: KeepAlive | None = None

    def answer(self, model: str, result: JobResult) -> Json:
        vectors = [floats(row) for row in result.rows]
        return {"model": model, "embeddings": vectors, "prompt_eval_count": result.tokens}


class OllamaEmbedding(OllamaEmbed):
    """One prompt to embed."""

    input: tuple[str | Tokens, ...] = Field(alias="prompt", min_length=1, max_length=1)

    def answer(self, model: str, result: JobResult) -> Json:
        return {"embedding": floats(result.rows[0])}
