"""The body of /v1/messages, and its translation into a `Request`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from inference.core.request import Chat, Message, Request, Schema, Tool, ToolCall, ToolChoice
from node.api.common.body import Body, Json, refused
from node.api.common.content import Content, Part, Result, message_of, refuse_unreadable
from node.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Function,
    SamplingBody,
    Stops,
    TemplateArguments,
    Thinking,
    first_set,
    thinking_arguments,
    validate_tool_choice,
)

# Tools that the client runs, but whose schemas only Claude knows. Other typed tools run on
# Anthropic's servers, and are left out.
_CLAUDES_OWN_TOOLS = ("bash_", "text_editor_", "computer_", "browser_", "memory_")


class Block(Body):
    """One content block: text, an image, thinking, a tool use or a tool result."""

    type: str = "text"
    parts: Content = Field(default=(), description="Any other block, read as text or an image.")
    thinking: str = ""
    id: str = ""
    name: str = "unnamed"
    input: Arguments = Field(default={})
    tool_use_id: str = ""
    content: Result = ()
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, block: Any) -> Any:
        structured = ("thinking", "redacted_thinking", "tool_use", "tool_result")
        return (
            block
            if isinstance(block, dict) and block.get("type") in structured
            else {"parts": [block]}
        )


def _as_blocks(content: Any) -> Any:
    return [content] if isinstance(content, str) else content


class OutputFormat(Body):
    """A JSON schema that the reply must follow."""

    schema_: Schema = Field(alias="schema")


class OutputConfig(Body):
    """The reasoning effort, and the format of the reply."""

    effort: str | None = None
    format: OutputFormat | None = None


class Turn(Body):
    """One message of the conversation."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block])
    ] = Field(default=[])
    # These two are for a system message.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()

    @property
    def role_and_parts(self) -> tuple[str, list[Part]]:
        """Claude Code puts a file that a tool has read beside the result, so that is the tool's."""
        has_result = any(block.type == "tool_result" for block in self.content)
        parts = [part for block in self.content for part in block.parts]
        return "tool" if has_result else self.role, parts

    def messages(self) -> Iterator[Message]:
        """A tool message for each tool result, and then one message for the other blocks."""
        results = [block for block in self.content if block.type == "tool_result"]
        for block in results:
            parts = ("Error:", *block.content) if block.is_error else block.content
            yield message_of("tool", parts, call_id=block.tool_use_id)
        content = [part for block in self.content for part in block.parts]
        if self.role == "assistant":
            calls = (ToolCall(b.id, b.name, b.input) for b in self.content if b.type == "tool_use")
            reasoning = "\n".join(block.thinking for block in self.content if block.thinking)
            yield message_of(self.role, content, reasoning=reasoning, calls=tuple(calls))
        elif content or not (results or self.role == "system"):
            yield message_of(self.role, content)


class OfferedTool(Function):
    """A tool that the model may call. Only those of type `custom` are used."""

    type: str = "custom"
    name: str = Field(default="", max_length=256)
    input_examples: list[Json] = Field(default=[])

    @field_validator("type")
    @classmethod
    def _is_supported(cls, kind: str) -> str:
        if kind.startswith(_CLAUDES_OWN_TOOLS):
            raise ValueError(f"only Claude knows {kind[:40]!r}; give the tool an input_schema")
        return kind

    @property
    def tool(self) -> Tool:
        examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples]
        return replace(super().tool, description="\n".join([self.description, *examples]))


class Choice(Body):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", (self.name,), parallel=False)
        mode = "required" if self.type == "any" else self.type
        return ToolChoice(mode, parallel=not self.disable_parallel_tool_use)


class Edit(Body):
    """A way to shorten the conversation. One that clears old blocks is skipped: they are kept."""

    type: str = ""

    @field_validator("type")
    @classmethod
    def _is_supported(cls, kind: str) -> str:
        if kind.startswith("compact"):
            raise ValueError("nothing is compacted here; summarize the history in the client")
        return kind


class ContextManagement(Body):
    """Ways to shorten the conversation."""

    edits: list[Edit] = Field(default=[])


class ServerState(Body):
    """A thread or a reply that Anthropic's servers would keep for a later request."""

    previous_message_id: Annotated[Any, refused("no thread is kept; send the history")] = None
    token: Annotated[Any, refused("no reply is kept; send the request again")] = None


class MessagesBody(SamplingBody):
    """A request for a message."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Content = ()
    max_tokens: int | None = Field(default=None, ge=0, description="0 only caches the prompt.")
    stop_sequences: Stops = Field(default=[])
    stream: bool = False
    tools: list[OfferedTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: TemplateArguments = Field(default={})
    context_management: ContextManagement = ContextManagement()
    thread: ServerState = ServerState()
    resumption: ServerState = ServerState()
    container: Annotated[Any, refused("this server runs no code")] = None
    mcp_servers: Annotated[Any, refused("connect to them in the client, and send tools")] = None
    compaction: Annotated[Any, refused("summarize the history in the client")] = None

    def chat(self) -> Chat:
        """The conversation. If it ends with the assistant's text, the reply continues that text."""
        system = message_of("system", self.system)
        refuse_unreadable("messages", [turn.role_and_parts for turn in self.messages])
        last_user = max((i for i, t in enumerate(self.messages) if t.role == "user"), default=0)
        shown = (t for i, t in enumerate(self.messages) if t.clear_at == "never" or i >= last_user)
        messages = [message for turn in shown for message in turn.messages()] or [
            Message("user", "")
        ]
        last = messages[-1]
        is_prefilled = len(messages) > 1 and last.role == "assistant" and not last.calls
        tools = tuple(tool.tool for tool in self.tools if tool.type == "custom" and tool.name)
        if system.content:
            messages.insert(0, system)
        return Chat(tuple(messages), tools, continues=is_prefilled)

    def request(self) -> Request:
        chat, output_format = self.chat(), self.output_config.format or self.output_format
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        effort = first_set(*efforts, self.output_config.effort)
        return Request(
            self.model,
            (chat,),
            max_tokens=1 if self.max_tokens == 0 else self.max_tokens,  # So the prompt is read.
            thinking_budget=self.thinking.budget_tokens,
            sampling=self.sampling,
            seed=self.seed,
            stop=tuple(self.stop_sequences),
            template_arguments=thinking_arguments(self.thinking.enabled, effort)
            | self.chat_template_kwargs,
            tool_choice=validate_tool_choice(self.tool_choice.choice, chat.tools),
            schema=output_format.schema_ if output_format else None,
        )
