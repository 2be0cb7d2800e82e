"""Renders any conversation through a model's chat template.

Templates reject messages that they do not expect, or drop them silently. So each template is probed
with small conversations, and `history` rewrites whatever it does not support.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from inference.core.failures import Failure, FailureKind
from inference.core.request import MEDIA_MARK, Chat, MediaFile, Message, Modality, Tool, ToolCall
from inference.processing import history
from inference.processing.escaping import restore_separators
from inference.processing.history import Messages
from inference.processing.multimodal import Mark
from inference.processing.reply_format import ReplyFormat, tool_definition

_TOOL = Tool("probe_tool", "probe-purpose", {"properties": {"key": {"type": "string"}}})
_SYSTEM, _USER = Message("system", "probe-system"), Message("user", "probe-user")
_DOCUMENT = "probe-document"
_NEAREST_EFFORT = {"minimal": "low", "medium": "high", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class _ToolCallStyle:
    """How a template expects the tool calls of earlier turns to be passed."""

    text_arguments: bool = False  # Arguments as a JSON string rather than a dict.
    short_ids: bool = False  # Call ids of nine characters.


class ChatTemplate:
    """A model's chat template, with the features that probing has shown it to support."""

    def __init__(
        self,
        apply: Callable[..., str],
        reply_format: ReplyFormat,
        *,
        needs_parts: bool,
        marks: Mapping[Modality, Mark],
    ) -> None:
        """`apply` is the tokenizer's `apply_chat_template`.

        `needs_parts` says that content must be a list of typed parts rather than a string.
        `marks` has each modality that the model takes.
        """
        self._apply, self._reply_format, self._needs_parts = apply, reply_format, needs_parts
        self._marks = marks
        if _USER.content not in self._probe([_USER]):  # It may read only a list of parts.
            self._needs_parts = True
            self._needs_parts = needs_parts or _USER.content in self._probe([_USER])

    def render(self, chat: Chat, arguments: Mapping[str, Any]) -> tuple[str, list[MediaFile]]:
        """The prompt's text, and its media in order. `arguments` are the template's variables."""
        if documents := arguments.get("documents"):
            probing = {**arguments, "documents": _as_probe(documents)}
            if _DOCUMENT not in self._render_chat(chat, probing)[0]:
                message = "documents: this model's chat template omits them. Put them in a message."
                raise Failure(FailureKind.INVALID, message, "documents")
        return self._render_chat(chat, arguments)

    def _render_chat(self, chat: Chat, arguments: Mapping[str, Any]) -> tuple[str, list[MediaFile]]:
        arguments = self._with_supported_effort(arguments)
        arguments = {**arguments, "add_generation_prompt": chat.opens_reply}
        # Tool calls, and then tool definitions too, fall back to plain text.
        attempts = [
            (self._tool_call_style, self._supports_tools),
            (None, self._supports_tools),
            (None, False),
        ]
        for style, native_tools in dict.fromkeys(attempts):
            tools = chat.tools if native_tools else ()
            messages = self._adapt_messages(chat, style, native_tools)
            for turns in [messages] if style else [messages, history.alternating(messages)]:
                try:
                    text = self._render(turns, tools, style or _ToolCallStyle(), arguments)
                except Exception as error:  # noqa: BLE001 (a template is a program, and may raise anything)
                    reason = str(error)[:300]
                else:
                    media = [file for turn in turns for file in turn.media]
                    return restore_separators(text), media
        message = f"The model's chat template refuses these messages: {reason}"
        raise Failure(FailureKind.INVALID, message, "messages")

    def _with_supported_effort(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """`arguments` with a `reasoning_effort` that the template accepts, or with none.

        Agents always name an effort, and some templates reject all but two or three values.
        """
        if not isinstance(effort := arguments.get("reasoning_effort"), str):
            return arguments
        for each in (effort, _NEAREST_EFFORT.get(effort, effort)):
            if self._probe([_USER], arguments=(tried := {**arguments, "reasoning_effort": each})):
                return tried
        return {name: value for name, value in arguments.items() if name != "reasoning_effort"}

    def _adapt_messages(
        self, chat: Chat, style: _ToolCallStyle | None, native_tools: bool
    ) -> list[Message]:
        """The chat's messages in a form that the template supports.

        Without a `style`, tool calls and their results become plain text. Without `native_tools`,
        the tools are described in a system message.
        """
        messages = list(history.results_in_call_order(chat.messages))
        if any(message.name for message in messages) and not self._supports_names:
            messages = history.names_as_text(messages)
        if chat.tools and not native_tools:
            first = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
            messages.insert(first, history.tools_as_text(chat.tools, self._reply_format))
        if not style:
            messages = list(history.calls_as_text(messages, self._reply_format))
        elif not self._supports_parallel_calls:
            messages = history.one_call_per_turn(messages)
        if any(message.media for message in messages):
            roles = ("user", "tool") if self._supports_media_in_tool_results else ("user",)
            messages = history.media_only_from(roles, messages)
        if self._reply_format.harmony:
            messages = history.preambles_as_reasoning(messages)
        messages = history.merge_leading_system(
            messages, allow_late_system=self._supports_late_system
        )
        return messages if self._supports_system else history.system_as_user(messages)

    def _render(
        self,
        messages: Messages,
        tools: Sequence[Tool],
        style: _ToolCallStyle,
        arguments: Mapping[str, Any],
    ) -> str:
        format_id = history.short_id if style.short_ids else str
        names: dict[str, str] = {}
        turns = []
        for message in messages:
            turn: dict[str, Any] = {"role": message.role, "content": self._content(message)}
            if message.name:
                turn["name"] = message.name
            if message.reasoning:
                turn["reasoning_content"] = turn["thinking"] = message.reasoning
            for call in message.calls:
                names[call.id] = call.name
                text = json.dumps(call.arguments, ensure_ascii=False)
                call_arguments = text if style.text_arguments else call.arguments
                function = {"name": call.name, "arguments": call_arguments}
                entry = {"id": format_id(call.id), "type": "function", "function": function}
                turn.setdefault("tool_calls", []).append(entry)
            if message.role == "tool":
                turn |= {"tool_call_id": format_id(message.call_id), "name": names[message.call_id]}
            turns.append(turn)
        tool_arguments = {"tools": list(map(tool_definition, tools))} if tools else {}
        options = {"add_generation_prompt": True, **arguments, **tool_arguments, "tokenize": False}
        return self._apply(turns, **options)

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        """A message's content as a string, or as a list of text and media parts."""
        if not (message.media or self._needs_parts):
            return message.content
        first, *texts = message.content.split(MEDIA_MARK, len(message.media))
        parts = [{"type": "text", "text": first}] * bool(first)
        for file, text in zip(message.media, texts, strict=True):
            parts.append({"type": self._marks[file.modality].part_type})
            parts += [{"type": "text", "text": text}] * bool(text)
        return parts or [{"type": "text", "text": ""}]

    def _probe(
        self,
        messages: Messages,
        tools: Sequence[Tool] = (),
        style: _ToolCallStyle | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """The rendered text, or "" if the template raises."""
        try:
            return self._render(messages, tools, style or _ToolCallStyle(), arguments or {})
        except Exception:  # noqa: BLE001 (raising is how a template rejects a probe)
            return ""

    @cached_property
    def _supports_system(self) -> bool:
        return _SYSTEM.content in self._probe([_SYSTEM, _USER])

    @cached_property
    def _supports_names(self) -> bool:
        return "probe-name" in self._probe([replace(_USER, name="probe-name")])

    @cached_property
    def _supports_late_system(self) -> bool:
        """Whether a system message in mid-conversation is rendered in its place."""
        late = [Message("assistant", "probe-reply"), Message("system", "probe-late"), _USER]
        before, _, after = self._probe([_SYSTEM, _USER, *late]).partition("probe-reply")
        return _SYSTEM.content in before and "probe-late" in after

    @cached_property
    def _supports_tools(self) -> bool:
        return _TOOL.name in self._probe([_USER], [_TOOL])

    @cached_property
    def _tool_call_style(self) -> _ToolCallStyle | None:
        """The first style in which the template renders a tool call, or None if it never does."""
        styles = (_ToolCallStyle(text, short) for text in (False, True) for short in (False, True))
        return next((style for style in styles if self._renders_calls(1, style)), None)

    @cached_property
    def _supports_parallel_calls(self) -> bool:
        return self._renders_calls(2, self._tool_call_style)

    @cached_property
    def _supports_media_in_tool_results(self) -> bool:
        calling = Message("assistant", "", calls=(ToolCall("probe_id", _TOOL.name, {}),))
        media = tuple(MediaFile(modality, b"") for modality in self._marks)
        result = Message("tool", MEDIA_MARK * len(media), media, call_id="probe_id")
        text = self._probe([_USER, calling, result], [_TOOL], self._tool_call_style)
        return all(mark.text in text for mark in self._marks.values())

    def _renders_calls(self, count: int, style: _ToolCallStyle | None) -> bool:
        """Whether `count` calls in one turn, and their results, all reach the prompt."""
        calls = [ToolCall(f"probe_id_{i}", _TOOL.name, {"key": f"value-{i}"}) for i in range(count)]
        results = [Message("tool", f"result-{call.id}", call_id=call.id) for call in calls]
        calling = replace(_USER, role="assistant", content="", calls=tuple(calls))
        text = self._probe([_USER, calling, *results], [_TOOL], style)
        expected = [call.arguments["key"] for call in calls] + [each.content for each in results]
        # A template that expects a JSON string prints a dict in Python's syntax, which is wrong.
        return all(each in text for each in expected) and str(calls[0].arguments) not in text


def _as_probe(documents: Any) -> Any:
    """`documents` with each string replaced by one that can be found in a prompt."""
    if isinstance(documents, dict):
        return {key: _as_probe(value) for key, value in documents.items()}
    if isinstance(documents, list | tuple):
        return [_as_probe(each) for each in documents]
    return _DOCUMENT if isinstance(documents, str) else documents
