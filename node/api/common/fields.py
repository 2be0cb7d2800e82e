"""Request fields that several dialects share, with their limits: sampling, tools and thinking."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from inference.core.failures import Failure, FailureKind
from inference.core.request import SamplingOptions, Tool, ToolChoice
from node.api.common.body import Body, Json, is_too_deep, replace_lone_surrogates

T = TypeVar("T")

MAX_MESSAGES = 16384
MAX_TOOLS = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20

ANY_OBJECT = {"type": "object"}  # The JSON schema for "JSON mode".

# Options of the template's renderer, which a client may not pass as template arguments.
# `chat_template` would replace the template with the client's own code.
_RENDERER_OPTIONS = frozenset(
    {"chat_template", "conversation", "messages", "tools", "tokenize", "add_generation_prompt"}
    | {"continue_final_message", "return_dict", "return_assistant_tokens_mask", "self"}
)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_arguments(value: Any) -> Json:
    """The arguments of an earlier tool call, as an object. Anything else goes under `input`."""
    decoded = value
    with suppress(ValueError, RecursionError):
        for _ in range(2):  # Some clients encode them twice.
            if isinstance(decoded, str):
                decoded = json.loads(decoded or "{}", strict=False)
    is_usable = isinstance(decoded, dict) and not is_too_deep(decoded)
    return replace_lone_surrogates(decoded) if is_usable else {"input": value}


def _check_template_arguments(arguments: Json) -> Json:
    if reserved := _RENDERER_OPTIONS.intersection(arguments):
        raise ValueError(f"{min(reserved)!r} cannot be set")
    return arguments


Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(_as_list),
]
Arguments = Annotated[Json, BeforeValidator(as_arguments)]
TemplateArguments = Annotated[Json, AfterValidator(_check_template_arguments)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


def _unlimited_as_none(limit: Any) -> Any:
    return None if limit == -1 else limit


# LM Studio's and llama.cpp's clients send -1 for no limit.
Limit = Annotated[Count | None, BeforeValidator(_unlimited_as_none)]
ThinkingBudget = Annotated[
    Limit, Field(validation_alias=AliasChoices("thinking_budget", "thinking_token_budget"))
]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class SamplingBody(Body):
    """The sampling options, which every body that generates accepts."""

    seed: int | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        default=None,
        ge=0.01,
        le=100,
        validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"),
    )
    repetition_window: int | None = Field(
        default=None,
        ge=-1,
        lt=2**31,
        validation_alias=AliasChoices("repeat_last_n", "repetition_context_size"),
    )
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None

    @property
    def sampling(self) -> SamplingOptions:
        """Only the options that the client set, so that the model's defaults fill in the others."""
        options = self.model_dump(include=set(SamplingOptions.__annotations__), exclude_none=True)
        if self.top_k == -1:  # vLLM's way to disable top-k.
            options["top_k"] = 0
        return cast(SamplingOptions, options)


class Function(Body):
    """A function that the model may call."""

    name: Name
    description: str = ""
    parameters: Json = Field(
        default={}, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool = False

    @property
    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class Thinking(Body):
    """Turns reasoning on or off, as Anthropic's, DeepSeek's and Z.ai's clients do."""

    type: str | None = None
    budget_tokens: Limit = None

    @model_validator(mode="before")
    @classmethod
    def _from_boolean(cls, given: Any) -> Any:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    @property
    def enabled(self) -> bool | None:
        return None if self.type is None else self.type != "disabled"


def thinking_arguments(enabled: bool | None = None, effort: str | None = None) -> Json:
    """The chat template's arguments for reasoning. What the client left unset is omitted."""
    if enabled is None and effort:
        enabled = effort != "none"
    switch = {} if enabled is None else {"enable_thinking": enabled}
    return switch | ({"reasoning_effort": effort} if effort and effort != "none" else {})


def first_set(*values: T | None) -> T | None:
    """The first that is not None, of several fields that mean the same."""
    return next((value for value in values if value is not None), None)


def validate_tool_choice(choice: ToolChoice, tools: Sequence[Tool]) -> ToolChoice:
    """Return `choice`, or raise a 400 if `tools` cannot satisfy it."""
    if unknown := set(choice.names).difference(tool.name for tool in tools):
        message = f"tool_choice: {min(unknown)[:100]!r} is not among the tools."
        raise Failure(FailureKind.INVALID, message, "tool_choice")
    if choice.mode == "required" and not tools:
        raise Failure(
            FailureKind.INVALID, "tool_choice: a call needs tools to choose from.", "tool_choice"
        )
    return choice
