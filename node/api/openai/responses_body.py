"""The body of /v1/responses, and the translation of its items and tools into a chat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from inference.core.request import Message, Tool, ToolCall
from node.api.common.body import Body, Json, refused
from node.api.common.content import Content, Part, Result, message_of, unreadable
from node.api.common.custom_tools import custom_tool
from node.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Function,
    SamplingBody,
    TemplateArguments,
    ThinkingBudget,
    TopLogprobs,
)
from node.api.openai.output_options import AUTO, Choice, Effort, Format

# A request that offers one of these relies on it. OpenAI's other tools are left out instead, since
# Codex offers them unasked: web search, above all.
_REFUSED_TOOLS = frozenset(
    {"file_search", "code_interpreter", "mcp", "computer", "computer_use_preview", "video_read"}
    | {"shell", "apply_patch", "programmatic_tool_calling"}
)
_TOOL_LISTS = ("additional_tools", "tool_search_output")  # Items that offer further tools.


class ResponseTool(Function):
    """A function, a custom tool that takes free text, or a namespace of further tools."""

    type: str = "function"
    name: str = Field(default="", max_length=256)
    format: Json = Field(default={})
    tools: list["ResponseTool"] = Field(default=[], max_length=MAX_TOOLS)

    @field_validator("type")
    @classmethod
    def _is_supported(cls, kind: str) -> str:
        if kind in _REFUSED_TOOLS:
            raise ValueError(f"{kind!r} is not supported; describe the tool as a function")
        return kind


class TextOptions(Body):
    """Options for the text of a response."""

    format: Format = Format()


class Item(Body):
    """One item of a conversation: a message, reasoning, a tool call, its output, or a reference."""

    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Content = ()
    summary: Content = ()
    call_id: str = ""
    namespace: str = ""
    name: str = "unnamed"
    arguments: Arguments = Field(default={})
    input: Any = None
    output: Result = ()
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    current_time: str | float = ""
    # What a `configuration_update` changes.
    reasoning: Effort | None = None
    text: TextOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_supported(cls, item: Any) -> Any:
        match item:
            case {"type": "compaction" | "compaction_trigger" as kind}:
                raise ValueError(f"{kind!r} is not supported; send the conversation itself")
            case {"type": "configuration_update", "tools": dict()}:
                raise ValueError("a configuration_update cannot change tools; change `tools`")
            case {"type": "configuration_update"}:
                return item
            case dict():  # Other items use these names for other things.
                unused = ("reasoning", "text", *("tools",) * (item.get("type") not in _TOOL_LISTS))
                return {key: value for key, value in item.items() if key not in unused}
        return item

    @property
    def role_and_parts(self) -> tuple[str, Sequence[Part]]:
        is_reply = self.type in ("function_call", "custom_tool_call", "reasoning")
        return (self.role if self.type == "message" else "assistant" * is_reply), self.content


def as_items(given: Any) -> Any:
    """A request's `input` as a list of items: a string stands for one user message."""
    return [{"content": given}] if isinstance(given, str) else given


class CacheOptions(Body):
    """Options for the prompt cache, which needs none here."""

    prewarm: Annotated[Any, refused("ask for one token, which fills the cache too")] = None


class ResponseBody(SamplingBody):
    """A request for a response."""

    model: str | None = None
    input: Annotated[
        list[Item],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(as_items, json_schema_input_type=str | list[Item]),
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[ResponseTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Choice = AUTO
    parallel_tool_calls: bool = True
    reasoning: Effort = Effort()
    text: TextOptions = TextOptions()
    metadata: Json = Field(default={})
    chat_template_kwargs: TemplateArguments = Field(default={})
    thinking_budget: ThinkingBudget = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field(default=[])
    top_logprobs: TopLogprobs = 0
    prompt_cache_options: CacheOptions = CacheOptions()
    conversation: Annotated[Any, refused("use previous_response_id, or send the history")] = None
    prompt: Annotated[Any, refused("there are no stored prompts; send instructions")] = None
    background: Annotated[Any, refused("a response runs only while its request is open")] = None
    context_management: Annotated[Any, refused("nothing is compacted; use truncation")] = None
    moderation: Annotated[Any, refused("there is no moderation model")] = None

    @property
    def logprobs(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None


class _ItemHead(Body):
    type: str = "message"
    id: str = ""


class References(Body):
    """The fields of a request that name what is stored, which must be fetched before the rest."""

    previous_response_id: str | None = None
    input: Annotated[list[_ItemHead], Field(max_length=MAX_MESSAGES), BeforeValidator(as_items)]

    @property
    def item_ids(self) -> list[str]:
        return list(dict.fromkeys(i.id for i in self.input if i.type == "item_reference"))


@dataclass(frozen=True)
class FlatTool:
    """A tool as the model sees it, with the name and namespace that the client gave it."""

    tool: Tool
    name: str
    namespace: str
    is_custom: bool


def flatten_tools(tools: Sequence[ResponseTool], namespace: str = "") -> Iterator[FlatTool]:
    """The tools, out of their namespaces. Those hosted by OpenAI, like web search, are skipped."""
    for given in tools:
        tool = replace(given.tool, name=_flat_name(namespace, given.name))
        if given.type == "namespace":
            members = list(given.tools)
            if members and given.description:  # The model is shown no namespace, only its tools.
                described = f"{given.description}\n{members[0].description}"
                members[0] = members[0].model_copy(update={"description": described})
            yield from flatten_tools(members, given.name)
        elif given.type == "function" and given.name:
            yield FlatTool(tool, given.name, namespace, is_custom=False)
        elif given.type == "custom" and given.name:
            tool = custom_tool(tool.name, tool.description, given.format)
            yield FlatTool(tool, given.name, namespace, is_custom=True)


def messages_of(items: Sequence[Item]) -> list[Message]:
    """The items as messages, with one for each assistant turn."""
    messages: list[Message] = []
    for message in filter(None, map(_message, items)):
        if messages and messages[-1].role == message.role == "assistant":
            last = messages.pop()
            message = Message(
                "assistant",
                "\n".join(filter(None, [last.content, message.content])),
                last.media + message.media,
                "\n".join(filter(None, [last.reasoning, message.reasoning])),
                last.calls + message.calls,
            )
        messages.append(message)
    return messages


def _message(item: Item) -> Message | None:
    match item.type:
        case "message":
            return message_of(item.role, item.content)
        case "reasoning":
            thought = message_of("assistant", item.content or item.summary).content
            return Message("assistant", "", reasoning=thought) if thought else None
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.input is None else {"input": item.input}
            call = ToolCall(item.call_id, _flat_name(item.namespace, item.name), arguments)
            return Message("assistant", "", calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return message_of("tool", item.output, call_id=item.call_id)
        case "current_time_reminder":
            return message_of("system", [f"The time is {item.current_time}."])
        case "configuration_update" | "additional_tools" | "tool_search_output":
            return None
    return message_of("user", [unreadable(item.type)])


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
