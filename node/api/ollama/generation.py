"""The replies of /api/chat and /api/generate, and Ollama's errors."""

import itertools
import json
import time
from abc import abstractmethod
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import ClassVar

from inference.core.failures import Failure
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    Event,
    FinishReason,
    ToolCallStarted,
    Usage,
)
from inference.core.request import ToolCall
from node.api.common.body import Json
from node.api.common.exchange import ChoiceOutput, Exchange, logprob_entries
from node.api.ollama.body import GenerateBody, OllamaChatBody

NDJSON = "application/x-ndjson"


def error_body(failure: Failure) -> Json:
    return {"error": failure.message}


def json_line(data: Json) -> str:
    return json.dumps(data) + "\n"


class Generation(Exchange):
    """An exchange that streams one JSON object a line. Its request may have no prompt."""

    stream_type = NDJSON
    body_type: ClassVar[type[OllamaChatBody | GenerateBody]]

    def __init__(self, data: Json) -> None:
        body = self.body_type.parse(data)
        super().__init__(body.request(body.to_prompt()), body.stream)
        self.keep_seconds = body.keep_alive
        self._started, self._reason = time.perf_counter(), "stop"

    @abstractmethod
    def content(self, output: ChoiceOutput) -> Json:
        """The fields of an object that hold the output."""

    def full_reply(self, events: Iterable[Event]) -> Json:
        output = ChoiceOutput()
        for event in events:
            output.add(event)
            self._record_finish(event)
        assert isinstance(event, Usage)
        return self.final_object(self._reason, output) | self._counts(event)

    def final_object(self, reason: str, output: ChoiceOutput | None = None) -> Json:
        """The object that ends a reply, without its counts."""
        return self._object(output or ChoiceOutput()) | {"done": True, "done_reason": reason}

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return self._line(ChoiceOutput())

    def frames(self, event: Event) -> str:
        self._record_finish(event)
        if isinstance(event, Usage):
            return json_line(self.final_object(self._reason) | self._counts(event))
        if isinstance(event, ChoiceFinished | ToolCallStarted | ArgumentsDelta):
            return ""  # Ollama's arguments are an object, so a call is sent when it is whole.
        return self._line(ChoiceOutput().add(event))

    def failure_frames(self, failure: Failure) -> str:
        return json_line(error_body(failure))

    def _line(self, output: ChoiceOutput) -> str:
        return json_line(self._object(output))

    def _record_finish(self, event: Event) -> None:
        if isinstance(event, ChoiceFinished) and event.finish is FinishReason.LENGTH:
            self._reason = "length"

    def _object(self, output: ChoiceOutput) -> Json:
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        logprobs = {"logprobs": logprob_entries(output.logprobs)} if output.logprobs else {}
        head = {"model": self.model, "created_at": now}
        return head | self.content(output) | logprobs | {"done": False}

    def _counts(self, usage: Usage) -> Json:
        total = time.perf_counter() - self._started
        seconds = {
            "total_duration": total,
            "load_duration": total - usage.first_token_seconds - usage.decode_seconds,
            "prompt_eval_duration": usage.first_token_seconds,
            "eval_duration": usage.decode_seconds,
        }
        # In nanoseconds, and never zero, since clients divide by them.
        durations = {name: max(1, round(value * 1e9)) for name, value in seconds.items()}
        return durations | {
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "eval_count": usage.completion_tokens,
        }


class OllamaChat(Generation):
    """One exchange on /api/chat."""

    body_type = OllamaChatBody

    def __init__(self, data: Json) -> None:
        super().__init__(data)
        self._call_indices = itertools.count()

    def content(self, output: ChoiceOutput) -> Json:
        calls = [self._call(call) for call in output.calls]
        extras = {"thinking": output.reasoning, "tool_calls": calls}
        given = {name: value for name, value in extras.items() if value}
        return {"message": {"role": "assistant", "content": output.text, **given}}

    def _call(self, call: ToolCall) -> Json:
        # Open WebUI takes a missing index for 0, and joins the calls that share an index.
        index = next(self._call_indices)
        function = {"index": index, "name": call.name, "arguments": call.arguments}
        return {"id": call.id, "function": function}


class OllamaGenerate(Generation):
    """One exchange on /api/generate."""

    body_type = GenerateBody

    def content(self, output: ChoiceOutput) -> Json:
        return {"response": output.text} | (
            {"thinking": output.reasoning} if output.reasoning else {}
        )
