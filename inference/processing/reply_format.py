"""How a model marks its reasoning and its tool calls."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from inference.core.request import Tool

# An mlx-lm or mlx-vlm parser: from a call's text and the tools' definitions to one call or a list.
ToolParser = Callable[[str, list[dict[str, Any]]], Any]

BARE_CALL = '{"name":'  # Llama 3's calls are JSON with nothing around it.
GRANITE_CALLS = "<|tool_call|>"  # A JSON list of calls follows it.
DEEPSEEK_SEPARATOR = "<\uff5ctool▁sep\uff5c>"


@dataclass(frozen=True)
class ReplyFormat:
    """One model's reasoning and tool-call markers, and the parser for its calls.

    The defaults are the format that a model without tool support is told to write.
    """

    think_start: str = "<think>"
    think_end: str = "</think>"
    thinks: bool = False  # Whether the model is a reasoning model.
    answer_start: str = ""  # Opens the content, after any reasoning.
    call_start: str = "<tool_call>"
    call_end: str = "</tool_call>"  # Empty where a call runs to the next, or to the reply's end.
    parse: ToolParser | None = None  # For calls that `call_parser` cannot stream.
    ignored_markers: tuple[str, ...] = ()  # Dropped from the reply.
    harmony: bool = False  # Whether it is gpt-oss's format, of messages on named channels.

    def as_harmony(self) -> "ReplyFormat":
        return replace(
            self,
            think_start="<|channel|>analysis<|message|>",
            think_end="<|end|><|start|>assistant",
            thinks=True,
            answer_start="<|channel|>final<|message|>",
            call_start="<|channel|>commentary to=",
            call_end="<|call|>",
            harmony=True,
        )

    def as_deepseek(self) -> "ReplyFormat":
        """With the tool calls of DeepSeek V3 and R1, which neither mlx-lm nor mlx-vlm parses."""
        start, end, *ignored_markers = map(
            _deepseek_marker, ("call▁begin", "call▁end", "calls▁begin", "calls▁end")
        )
        return replace(self, call_start=start, call_end=end, ignored_markers=tuple(ignored_markers))

    @property
    def call_ends(self) -> tuple[str, ...]:
        """Every marker that ends a call."""
        if self.harmony:
            return "<|end|>", self.call_end, "<|return|>"
        return (self.call_end,) if self.call_end else ()

    def around_arguments(self, name: str) -> tuple[str, str]:
        """The text between `call_start` and a call's JSON arguments, and the text after them."""
        if self.harmony:
            return f"functions.{name} <|constrain|>json<|message|>", self.call_end
        quoted = json.dumps(name, ensure_ascii=False)
        if self.call_start == BARE_CALL:
            return f' {quoted}, "parameters": ', "}"
        if self.call_start == GRANITE_CALLS:
            return f'[{{"name": {quoted}, "arguments": ', "}]"
        gap = "\n" if self.call_end else ""
        return f'{gap}{{"name": {quoted}, "arguments": ', f"}}{gap}{self.call_end}"

    def format_call(self, name: str, arguments: str) -> str:
        before, after = self.around_arguments(name)
        return self.call_start + before + arguments + after


def tool_definition(tool: Tool) -> dict[str, Any]:
    """`tool` in OpenAI's form, with the fields that templates and parsers take for granted."""
    parameters = {"type": "object", "properties": {}} | tool.parameters
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _deepseek_marker(name: str) -> str:
    return DEEPSEEK_SEPARATOR.replace("sep", name)
