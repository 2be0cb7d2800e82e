"""The replies of /v1/responses."""

import itertools
import json
import time
from collections.abc import Iterable, Mapping, Sequence

from inference.core.failures import Failure, FailureKind
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    Event,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
    Usage,
)
from inference.core.request import Chat, Request, ToolCall
from node.api.common.body import Json
from node.api.common.content import message_of, refuse_unreadable
from node.api.common.custom_tools import InputDecoder
from node.api.common.exchange import Exchange, logprob_entries, sse_event
from node.api.common.fields import MAX_TOOLS, first_set, thinking_arguments, validate_tool_choice
from node.api.openai.response_store import ResponseStore
from node.api.openai.responses_body import Item, ResponseBody, as_items, flatten_tools, messages_of

# The fields of the request that a response repeats.
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
_ECHOED |= {"previous_response_id", "store", "temperature", "top_p", "truncation"}
# The types of call item, and the field of each that holds what the model wrote.
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_OVERFLOW = FailureKind.CONTEXT_LENGTH_EXCEEDED


class Responses(Exchange):
    """One exchange on /v1/responses.

    The reply is a list of output items, of which only the last may be open. Making an event's
    frames also updates that list, so a reply that is not streamed makes them and drops them.
    `agent` is the text by which the client names itself in its headers. `history` is the
    conversation of the previous response, and `referenced` has the items that the input names by
    id, both as JSON text. Only `tenant` can read the stored response.
    """

    def __init__(
        self,
        data: Json,
        store: ResponseStore,
        agent: str = "",
        history: Sequence[str] = (),
        referenced: Mapping[str, str] | None = None,
        tenant: str = "",
    ) -> None:
        self._tenant = tenant
        body, referenced = ResponseBody.parse(data), referenced or {}
        self._store, self._should_store, self._agent = store, body.store, agent
        self._input = [Item.parse(json.loads(text)) for text in history]
        self._input_json = list(history)
        for item, given in zip(body.input, as_items(data["input"]), strict=True):
            stored = referenced[item.id] if item.type == "item_reference" else None
            self._input.append(Item.parse(json.loads(stored)) if stored else item)
            if body.store:
                self._input_json.append(stored or json.dumps(given))
        sent = self._input[len(history) :]
        refuse_unreadable("input", [item.role_and_parts for item in sent])
        tools = [*body.tools, *(tool for item in self._input for tool in item.tools)]
        self._tools = {flat.tool.name: flat for flat in flatten_tools(tools)}
        if len(self._tools) > MAX_TOOLS:
            raise Failure(FailureKind.INVALID, f"tools: there may be {MAX_TOOLS} in all.", "tools")
        super().__init__(self._request(body), body.stream)
        self._fields = body.model_dump(include=_ECHOED) | {
            "id": store.new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": data.get("tools") or [],
            "tool_choice": data.get("tool_choice") or "auto",
            "text": data.get("text") or {"format": {"type": "text"}},
        }
        self._output: list[Json] = []
        self._open_item: Json | None = None  # The item being written.
        self._decoder: InputDecoder | None = None  # For the open call, if it is of a custom tool.
        self._written: list[str] = []
        self._logprobs: list[Json] = []  # Of the open message.
        self._sequence_numbers = itertools.count()
        self._finished = ChoiceFinished(0, FinishReason.STOP)

    def _request(self, body: ResponseBody) -> Request:
        messages = messages_of(self._input)
        if body.instructions:
            messages.insert(0, message_of("system", [body.instructions]))
        if not messages:
            raise Failure(FailureKind.INVALID, "input: at least one message is needed.", "input")
        chat = Chat(tuple(messages), tuple(flat.tool for flat in self._tools.values()))
        choice = body.tool_choice.choice(parallel=body.parallel_tool_calls)
        reasoning = first_set(*(item.reasoning for item in self._input[::-1])) or body.reasoning
        text = first_set(*(item.text for item in self._input[::-1])) or body.text
        return Request(
            body.model,
            (chat,),
            max_tokens=body.max_output_tokens,
            sampling=body.sampling,
            seed=body.seed,
            template_arguments=thinking_arguments(reasoning.enabled, reasoning.effort)
            | body.chat_template_kwargs,
            tool_choice=validate_tool_choice(choice, chat.tools),
            schema=text.format.output_schema,
            is_strict=text.format.strict,
            logprobs=body.logprobs,
            thinking_budget=first_set(body.thinking_budget, reasoning.max_tokens),
            drops_history=body.truncation == "auto",
        )

    def full_reply(self, events: Iterable[Event]) -> Json:
        for event in events:
            self.frames(event)
        return self._snapshot()

    def streams_failure(self, failure: Failure) -> bool:
        # Codex compacts its history only if a context overflow ends a stream, as at OpenAI.
        return failure.kind is _OVERFLOW and "codex" in self._agent.lower()

    def opening(self) -> str:
        return self._frame("created", response=self._snapshot()) + self.keep_alive()

    def keep_alive(self) -> str:
        # openai-node replaces its copy of the response with this one, and adds later deltas to it.
        response = self._snapshot()
        if item := self._open_item:
            field = _CALL_FIELDS.get(item["type"])
            so_far = {field: "".join(self._written)} if field else {"content": [self._part()]}
            response["output"] = [*self._output[:-1], item | so_far]
        return self._frame("in_progress", response=response)

    def frames(self, event: Event) -> str:
        match event:
            case TextDelta(_, text, logprobs):
                is_open = self._open_item and self._open_item["type"] == "message"
                entries = logprob_entries(logprobs)
                return self._write("message", text, entries) if text or is_open else ""
            case ReasoningDelta():
                return self._write("reasoning", event.text)
            case ToolCallStarted():
                return self._close() + self._start_call(event)
            case ArgumentsDelta(_, text):
                return self._write_call(self._decoder.feed(text) if self._decoder else text)
            case ToolCallFinished():
                return self._finish_call(event.call)
            case ChoiceFinished():
                self._finished = event
                empty = "" if self._output else self._write("message", "")
                return empty + self._close(self._status)
            case Usage():
                return self._end(event)

    def failure_frames(self, failure: Failure) -> str:
        is_overflow = failure.kind is _OVERFLOW
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
        code = failure.code if is_overflow else codes.get(failure.kind.status, "server_error")
        self._fields |= {"status": "failed", "error": {"code": code, "message": failure.message}}
        return self._close("incomplete") + self._frame("failed", response=self._snapshot())

    @property
    def _status(self) -> str:
        return "incomplete" if self._finished.finish is FinishReason.LENGTH else "completed"

    def _write(self, kind: str, text: str, logprobs: Sequence[Json] = ()) -> str:
        """Append `text` to the open item of `kind`, first opening one if need be."""
        frames = ""
        if not self._open_item or self._open_item["type"] != kind:
            extra: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            prefix = "msg" if kind == "message" else "rs"
            item = {"id": self._store.new_id(prefix), "type": kind, **extra, "content": []}
            frames = self._close() + self._add(item)
            self._open_item, self._written, self._logprobs = item, [], []
            frames += self._part_frame("content_part.added", part=self._part())
        self._written.append(text)
        self._logprobs += logprobs
        return frames + (self._text_frame("delta", logprobs, delta=text) if text else "")

    def _close(self, status: str = "completed") -> str:
        """Finish the open item, if there is one."""
        if not self._open_item:
            return ""
        if (kind := self._open_item["type"]) in _CALL_FIELDS:  # The call broke off.
            self._open_item |= {_CALL_FIELDS[kind]: "".join(self._written), "status": "incomplete"}
            self._open_item = None
            # Codex runs any call that is done, and half of a free text does not show the break.
            return "" if self._decoder else self._done()
        part = self._part()
        frames = self._text_frame("done", self._logprobs, text=part["text"])
        frames += self._part_frame("content_part.done", part=part)
        self._open_item = None
        return frames + self._done(content=[part], status=status)

    def _part(self) -> Json:
        """The content part of the last item, with the text written so far."""
        text = "".join(self._written)
        if self._output[-1]["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}

    def _start_call(self, call: ToolCallStarted) -> str:
        """Open a tool call, under the name and namespace that the client gave the tool."""
        flat = self._tools.get(call.name)
        self._decoder = InputDecoder() if flat and flat.is_custom else None
        kind = "custom_tool_call" if self._decoder else "function_call"
        item = {
            "id": self._store.new_id("fc"),
            "type": kind,
            "call_id": call.id,
            "name": flat.name if flat else call.name,
            _CALL_FIELDS[kind]: "",
        }
        if flat and flat.namespace:
            item["namespace"] = flat.namespace
        self._open_item, self._written = item, []
        return self._add(item)

    def _write_call(self, text: str) -> str:
        self._written.append(text)
        return self._call_frame("delta", delta=text) if text else ""

    def _finish_call(self, call: ToolCall) -> str:
        frames = self._write_call(self._decoder.finish(call) if self._decoder else "")
        item, self._open_item = self._output[-1], None
        written = {_CALL_FIELDS[item["type"]]: "".join(self._written)}
        frames += self._call_frame("done", name=item["name"], **written)
        return frames + self._done(status="completed", **written)

    def _end(self, usage: Usage) -> str:
        """Complete the response, and store it unless the client declined."""
        self._fields["status"] = self._status
        if self._status == "incomplete":
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        self._fields["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._finished.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._should_store:
            self._fields["store"] = self._store.put(
                self._snapshot(), self._input_json, self._tenant
            )
        return self._frame(self._status, response=self._snapshot())

    def _snapshot(self) -> Json:
        """The response object as it stands."""
        return self._fields | {"model": self.model, "output": self._output}

    def _add(self, item: Json) -> str:
        item["status"] = "in_progress"
        self._output.append(item)
        return self._frame("output_item.added", output_index=len(self._output) - 1, item=item)

    def _done(self, **fields: object) -> str:
        self._output[-1] |= fields
        index = len(self._output) - 1
        return self._frame("output_item.done", output_index=index, item=self._output[index])

    def _text_frame(self, stage: str, logprobs: Sequence[Json], **fields: object) -> str:
        if self._output[-1]["type"] == "reasoning":
            return self._part_frame(f"reasoning_text.{stage}", **fields)
        return self._part_frame(f"output_text.{stage}", logprobs=logprobs, **fields)

    def _call_frame(self, stage: str, **fields: object) -> str:
        kind = self._output[-1]["type"]
        return self._item_frame(f"{kind}_{_CALL_FIELDS[kind]}.{stage}", **fields)

    def _part_frame(self, kind: str, /, **fields: object) -> str:
        return self._item_frame(kind, content_index=0, **fields)

    def _item_frame(self, kind: str, /, **fields: object) -> str:
        index = len(self._output) - 1
        return self._frame(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _frame(self, kind: str, /, **fields: object) -> str:
        return sse_event(f"response.{kind}", sequence_number=next(self._sequence_numbers), **fields)
