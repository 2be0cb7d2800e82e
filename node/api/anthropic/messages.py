"""The replies of /v1/messages, and Anthropic's errors."""

import secrets
from collections.abc import Iterable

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
from inference.processing.input_processor import ContextOverflow
from node.api.anthropic.body import MessagesBody
from node.api.common.body import Json
from node.api.common.exchange import Exchange, sse_event

SIGNATURE = "unsigned"  # Clients drop a thinking block that has no signature. It is never checked.

_STOP_REASONS = {
    FinishReason.STOP: "end_turn",
    FinishReason.LENGTH: "max_tokens",
    FinishReason.CALLS: "tool_use",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
    507: "api_error",
}


def error_body(failure: Failure) -> Json:
    message = failure.message
    if isinstance(failure, ContextOverflow):  # Claude Code compacts its history on this wording.
        message = f"prompt is too long: {failure.tokens} tokens > {failure.context - 1} maximum"
    elif failure.kind is FailureKind.CONTEXT_LENGTH_EXCEEDED:
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(failure.kind.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class Messages(Exchange):
    """One exchange on /v1/messages.

    The reply is a list of content blocks, of which only the last may be open. Making an event's
    frames also updates that list, so a reply that is not streamed makes them and drops them.
    """

    def __init__(self, data: Json) -> None:
        body = MessagesBody.parse(data)
        super().__init__(body.request(), body.stream)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._only_caches = body.max_tokens == 0
        self._blocks: list[Json] = []
        self._open_kind: str | None = None  # The type of the block being written.
        self._unfinished_calls = 0
        self._written: list[str] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._output_tokens = self._cached_tokens = 0

    def full_reply(self, events: Iterable[Event]) -> Json:
        for event in events:
            self.frames(event)
        return self._snapshot()

    def opening(self) -> str:
        return sse_event("message_start", message=self._snapshot())

    def keep_alive(self) -> str:
        return sse_event("ping")

    def frames(self, event: Event) -> str:
        match event:
            case Usage():
                self._output_tokens = 0 if self._only_caches else event.completion_tokens
                self._cached_tokens = event.cached_tokens
                delta = sse_event("message_delta", delta=self._ending, usage=self._usage())
                return delta + sse_event("message_stop")
            case _ if self._only_caches:
                self._ending["stop_reason"] = "max_tokens"
                return ""
            case TextDelta():
                return self._write("text", event.text)
            case ReasoningDelta():
                return self._write("thinking", event.text)
            case ToolCallStarted(_, call_id, name):
                block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                frames, self._open_kind = self._close() + self._start(block), "tool_use"
                self._unfinished_calls += 1
                return frames
            case ArgumentsDelta():
                return self._delta("input_json", partial_json=event.text)
            case ToolCallFinished(_, call):
                self._blocks[-1]["input"] = call.arguments
                self._unfinished_calls -= 1
                return self._close()
            case ChoiceFinished(_, finish, stop):
                # The SDKs complete half a call's JSON, and their tool runners act on "tool_use".
                if finish is FinishReason.CALLS and self._unfinished_calls:
                    finish = FinishReason.STOP
                reason = "stop_sequence" if stop and finish is FinishReason.STOP else None
                if event.filled_context:
                    reason = "model_context_window_exceeded"
                self._ending = {
                    "stop_reason": reason or _STOP_REASONS[finish],
                    "stop_sequence": stop if reason == "stop_sequence" else None,
                }
                return ("" if self._blocks else self._write("text", "")) + self._close()

    def failure_frames(self, failure: Failure) -> str:
        return sse_event("error", error=error_body(failure)["error"])

    def _write(self, kind: str, text: str) -> str:
        """Append `text` to the open block of `kind`, first opening one if need be."""
        frames = ""
        if self._open_kind != kind:
            signature = {"signature": ""} if kind == "thinking" else {}
            frames = self._close() + self._start({"type": kind, kind: "", **signature})
            self._open_kind, self._written = kind, []
        self._written.append(text)
        return frames + self._delta(kind, **{kind: text})

    def _close(self) -> str:
        """Finish the open block, if there is one."""
        kind, self._open_kind = self._open_kind, None
        if not kind:
            return ""
        if kind == "tool_use":
            return self._stop()
        self._blocks[-1][kind] = "".join(self._written)
        if kind == "text":
            return self._stop()
        self._blocks[-1]["signature"] = SIGNATURE
        return self._delta("signature", signature=SIGNATURE) + self._stop()

    def _start(self, block: Json) -> str:
        self._blocks.append(block)
        return sse_event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _delta(self, kind: str, /, **fields: str) -> str:
        delta = {"type": f"{kind}_delta", **fields}
        return sse_event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _stop(self) -> str:
        return sse_event("content_block_stop", index=len(self._blocks) - 1)

    def _usage(self) -> Json:
        """The token counts. Clients add up the three kinds of input, so these do not overlap."""
        return {
            "input_tokens": self.prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
        }

    def _snapshot(self) -> Json:
        """The message object as it stands."""
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": self._blocks, **self._ending, "usage": self._usage()}
