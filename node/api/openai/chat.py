"""Chat completions: the body of /v1/chat/completions, and its replies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator, model_validator

from inference.core.failures import Failure, FailureKind
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    Event,
    FinishReason,
    Logprob,
    ToolCallEvent,
    ToolCallFinished,
    ToolCallStarted,
)
from inference.core.request import Chat, Message, Tool, ToolCall, ToolChoice
from node.api.common.body import Body, Json, refused
from node.api.common.content import Content, Image, message_of, refuse_unreadable, result_of
from node.api.common.custom_tools import InputDecoder, custom_tool
from node.api.common.exchange import ChoiceOutput, logprob_entries
from node.api.common.fields import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Arguments,
    Function,
    Name,
    TemplateArguments,
    Thinking,
    ThinkingBudget,
    TopLogprobs,
    first_set,
    thinking_arguments,
    validate_tool_choice,
)
from node.api.openai.completion_base import (
    Completion,
    GenerationBody,
)
from node.api.openai.output_options import AUTO, Choice, Effort, unnested


class PastCall(Body):
    """A tool call that the assistant made earlier in the conversation."""

    id: str | int = ""
    name: str = "unnamed"
    arguments: Arguments = Field(default={}, validation_alias=AliasChoices("arguments", "input"))
    _lift = unnested("function", "custom")


class ChatMessage(Body):
    """One message of a conversation, for chat completions or for Ollama's chat."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ()
    images: list[Image] = Field(default=[])
    reasoning: Content = Field(
        (), validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[PastCall] = Field(default=[])
    function_call: PastCall | None = None
    tool_call_id: str | int = ""
    name: str = Field(default="", validation_alias=AliasChoices("name", "tool_name"))
    refusal: str = ""
    audio: Annotated[Any, refused("no spoken reply is kept; send its transcript")] = None

    @model_validator(mode="before")
    @classmethod
    def _parse_tool_result(cls, data: Any) -> Any:
        match data:
            case {"role": "tool" | "function", "content": output} if output is not None:
                return data | {"content": list(result_of(output))}
        return data

    def message(self, index: int) -> Message:
        """As a `Message`. `index`, its place in the chat, names the calls that have no id."""
        past = [*self.tool_calls, self.function_call] if self.role == "assistant" else []
        calls = (
            ToolCall(str(call.id or f"call_{index}_{number}"), call.name, call.arguments)
            for number, call in enumerate(filter(None, past))
        )
        return message_of(
            self.role,
            [*self.images, *self.content, self.refusal],
            reasoning="\n".join(part for part in self.reasoning if isinstance(part, str)),
            calls=tuple(calls),
            call_id=str(self.tool_call_id),
            name=self.name,
        )


class CustomTool(Body):
    """A tool that takes free text."""

    name: Name
    description: str = ""
    format: Json = Field(default={})


class ChatTool(Body):
    """A tool that the model may call: a function, or a custom tool."""

    function: Function | None = None
    custom: CustomTool | None = None

    @property
    def tool(self) -> Tool | None:
        if custom := self.custom:
            return custom_tool(custom.name, custom.description, custom.format)
        return self.function.tool if self.function else None


def chat_of(messages: Sequence[ChatMessage], tools: Sequence[ChatTool] = ()) -> Chat:
    refuse_unreadable("messages", [(m.role, (*m.images, *m.content)) for m in messages])
    offered = tuple(filter(None, (each.tool for each in tools)))
    return Chat(tuple(message.message(index) for index, message in enumerate(messages)), offered)


class TemplateBody(Body):
    """The fields that decide a chat's prompt, apart from its messages."""

    tools: list[ChatTool] = Field(default=[], max_length=MAX_TOOLS)
    functions: list[Function] = Field(default=[], max_length=MAX_TOOLS)  # The older form of tools.
    reasoning_effort: str | None = None
    reasoning: Effort = Effort()
    enable_thinking: bool | None = None
    thinking: Thinking = Thinking()
    chat_template_kwargs: TemplateArguments = Field(default={})
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    documents: list[Json] = Field(default=[])
    chat_template: Annotated[Any, refused("only the model's own template is used")] = None

    def chat(self, messages: Sequence[ChatMessage]) -> Chat:
        chat = chat_of(messages, [*self.tools, *(ChatTool(function=f) for f in self.functions)])
        if not self.continue_final_message:
            return replace(chat, opens_reply=self.add_generation_prompt)
        *earlier, last = chat.messages
        if not earlier or last.role != "assistant" or last.calls:
            message = "continue_final_message: the chat must end with the assistant's text."
            raise Failure(FailureKind.INVALID, message, "continue_final_message")
        return replace(chat, continues=True)

    @property
    def template_arguments(self) -> Json:
        switch = first_set(self.enable_thinking, self.thinking.enabled, self.reasoning.enabled)
        arguments = thinking_arguments(switch, self.reasoning_effort or self.reasoning.effort)
        documents = {"documents": self.documents} if self.documents else {}
        return arguments | documents | self.chat_template_kwargs


class ChatBody(GenerationBody, TemplateBody):
    """A request for a chat completion."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Choice = Field(
        default=AUTO, validation_alias=AliasChoices("tool_choice", "function_call")
    )
    parallel_tool_calls: bool = True
    thinking_budget: ThinkingBudget = None
    audio: Annotated[Any, refused("a chat's reply is text; use /v1/audio/speech")] = None
    modalities: Annotated[Any, refused("a chat's reply is text", ["text"])] = None
    moderation: Annotated[Any, refused("there is no moderation model")] = None
    web_search_options: Annotated[Any, refused("this server does not search the web")] = None
    echo: Annotated[Any, refused("it is for /v1/completions")] = None

    @field_validator("max_tokens", "max_completion_tokens")
    @classmethod
    def _is_not_zero(cls, limit: int | None) -> int | None:
        if limit == 0:
            raise ValueError("must be at least 1, or -1 for no limit")
        return limit

    @property
    def uses_functions(self) -> bool:
        """Whether the client speaks the older API, in which a reply has one `function_call`."""
        return bool(self.functions and not self.tools)

    @property
    def choice(self) -> ToolChoice:
        return self.tool_choice.choice(
            parallel=self.parallel_tool_calls and not self.uses_functions
        )


@dataclass
class _Call:
    """A tool call in a reply, as far as it has been written. A custom tool's has a `decoder`."""

    id: str
    name: str
    decoder: InputDecoder | None
    written: list[str] = field(default_factory=list)
    is_whole: bool = False

    def write(self, text: str) -> Json | None:
        """Append `text`, and return the delta for it."""
        self.written.append(text)
        kind, key = self._keys
        return {kind: {key: text}} if text else None

    def as_json(self) -> Json:
        kind, key = self._keys
        return {"id": self.id, "type": kind, kind: {"name": self.name, key: "".join(self.written)}}

    @property
    def _keys(self) -> tuple[str, str]:
        return ("custom", "input") if self.decoder else ("function", "arguments")


class ChatCompletion(Completion):
    """One exchange on /v1/chat/completions."""

    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, data: Json) -> None:
        body = ChatBody.parse(data)
        logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        chat, self._uses_functions = body.chat(body.messages), body.uses_functions
        budgets = (body.thinking_budget, body.thinking.budget_tokens, body.reasoning.max_tokens)
        request = replace(
            body.request([chat], logprobs),
            tool_choice=validate_tool_choice(body.choice, chat.tools),
            template_arguments=body.template_arguments,
            thinking_budget=first_set(*budgets),
        )
        super().__init__(request, body)
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._calls: defaultdict[int, list[_Call]] = defaultdict(list)  # By choice.

    def full_reply(self, events: Iterable[Event]) -> Json:
        events = list(events)
        for event in events:
            if isinstance(event, ToolCallEvent):
                self._call_delta(event)
        return super().full_reply(events)

    def frames(self, event: Event) -> str:
        # Half of a custom tool's free text does not show the break, as half of JSON does.
        if isinstance(event, ChoiceFinished) and any(
            call.decoder and not call.is_whole for call in self._calls[event.choice]
        ):
            event = replace(event, finish=FinishReason.LENGTH)
        if not isinstance(event, ToolCallEvent):
            return super().frames(event)
        if not (call := self._call_delta(event)):
            return ""
        delta: Json = {"tool_calls": [{"index": len(self._calls[event.choice]) - 1, **call}]}
        if self._uses_functions:
            delta = {"function_call": call["function"]}
        choice = {"index": event.choice, "delta": delta, "logprobs": None, "finish_reason": None}
        return self.chunk([choice])

    def _call_delta(self, event: ToolCallEvent) -> Json | None:
        """Record `event`, and return what it adds to its call, if anything."""
        calls = self._calls[event.choice]
        match event:
            case ToolCallStarted(_, call_id, name):
                decoder = InputDecoder() if name in self._custom_tools else None
                calls.append(_Call(call_id, name, decoder))
                return calls[-1].as_json()
            case ArgumentsDelta(_, text):
                decoder = calls[-1].decoder
                return calls[-1].write(decoder.feed(text) if decoder else text)
            case ToolCallFinished(_, call):
                decoder, calls[-1].is_whole = calls[-1].decoder, True
                return calls[-1].write(decoder.finish(call) if decoder else "")

    def finish_reason(self, finish: FinishReason | None) -> str | None:
        return "function_call" if finish is FinishReason.CALLS and self._uses_functions else finish

    def opening(self) -> str:
        opened = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return "".join(self.chunk([{"index": i, **opened}]) for i in range(self.request.n))

    def content(self, choice: int, output: ChoiceOutput, *, streamed: bool) -> Json:
        calls = [] if streamed else [call.as_json() for call in self._calls[choice]]
        fields = {
            "content": output.text,
            "reasoning_content": output.reasoning,
            "tool_calls": [] if self._uses_functions else calls,
            "function_call": calls[0]["function"] if calls and self._uses_functions else None,
        }
        given = {name: value for name, value in fields.items() if value}
        if streamed:
            return {"delta": given}
        return {"message": {"role": "assistant", "content": None if calls else ""} | given}

    def logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json:
        return {"content": logprob_entries(entries)}
