"""What chat and text completions share: fields, chunks and usage. Also OpenAI's errors."""

import json
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar

from pydantic import Field

from inference.core.failures import Failure
from inference.core.outputs import ChoiceFinished, Event, FinishReason, Logprob, Usage
from inference.core.request import Prompt, Request
from node.api.common.body import Body, Json
from node.api.common.exchange import ChoiceOutput, Exchange
from node.api.common.fields import Stops, first_set
from node.api.common.progress import status_fields
from node.api.openai.output_options import Format
from node.api.openai.vllm_fields import VllmBody

MAX_CHOICES = 128
_DONE = "data: [DONE]\n\n"


class StreamOptions(Body):
    """Whether a stream ends with a chunk that holds the usage."""

    include_usage: bool = False


class GenerationBody(VllmBody):
    """The fields that chat and text completions have in common."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(default=None, ge=-1, description="-1 sets no limit.")
    max_completion_tokens: int | None = Field(default=None, ge=-1)
    stop: Stops = Field(default=[])
    response_format: Format = Format()

    def request(
        self,
        prompts: Sequence[Prompt],
        logprobs: int | None,
        *,
        echo: bool = False,
        default_max_tokens: int | None = None,
    ) -> Request:
        limit = first_set(self.max_completion_tokens, self.max_tokens, default_max_tokens)
        request = Request(
            self.model,
            tuple(prompts),
            n=self.n,
            max_tokens=None if limit == -1 else limit,
            sampling=self.sampling,
            seed=self.seed,
            stop=tuple(self.stop),
            logprobs=logprobs,
            echo=echo,
            schema=self.response_format.output_schema,
            is_strict=self.response_format.strict or self.response_format.type == "text",
        )
        return self.extended(request)


def error_body(failure: Failure) -> Json:
    status = failure.kind.status
    kind = "server_error" if status >= 500 else "invalid_request_error"
    special = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = special.get(status, kind)
    error = {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}
    return {"error": error}


def sse_data(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class Completion(Exchange):
    """An exchange whose reply is a list of choices. A subclass formats a choice's content."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, body: GenerationBody) -> None:
        super().__init__(request, body.stream)
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self.keep_seconds, self.wants_progress = body.ttl, body.return_progress
        self._include_usage = body.stream_options.include_usage
        self._finished: dict[int, ChoiceFinished] = {}

    @abstractmethod
    def content(self, choice: int, output: ChoiceOutput, *, streamed: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json:
        """The `logprobs` field of a choice."""

    def finish_reason(self, finish: FinishReason | None) -> str | None:
        return finish

    def full_reply(self, events: Iterable[Event]) -> Json:
        outputs: dict[int, ChoiceOutput] = defaultdict(ChoiceOutput)
        choices: dict[int, Json] = {}
        totals: Json = {}
        for event in events:
            match event:
                case Usage():
                    totals = _usage_fields(event, self._finished.values())
                case ChoiceFinished(index, finish):
                    self._finished[index] = event
                    choices[index] = self._choice(index, outputs[index], finish, streamed=False)
                case _:
                    outputs[event.choice].add(event)
        return self._envelope(self.reply_object, [choices[i] for i in sorted(choices)]) | totals

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        count = len(self.request.prompts) * self.request.n
        running = [index for index in range(count) if index not in self._finished]
        return self.chunk(
            [self._choice(i, ChoiceOutput(), None, streamed=True) for i in running[:1]],
            status_fields(self.status()) if self.wants_progress else None,
        )

    def frames(self, event: Event) -> str:
        if isinstance(event, Usage):
            usage = _usage_fields(event, self._finished.values())
            return (self.chunk([], usage) if self._include_usage else "") + _DONE
        finish = None
        if isinstance(event, ChoiceFinished):
            self._finished[event.choice], finish = event, event.finish
        return self.chunk(
            [self._choice(event.choice, ChoiceOutput().add(event), finish, streamed=True)]
        )

    def failure_frames(self, failure: Failure) -> str:
        return sse_data(error_body(failure)) + _DONE

    def chunk(self, choices: list[Json], extra: Json | None = None) -> str:
        """One frame of the stream."""
        usage = {"usage": None} if self._include_usage else {}
        return sse_data(self._envelope(self.chunk_object, choices) | usage | (extra or {}))

    def _choice(
        self, index: int, output: ChoiceOutput, finish: FinishReason | None, *, streamed: bool
    ) -> Json:
        has_logprobs = bool(output.logprobs) or (self.request.logprobs is not None and not streamed)
        return {
            "index": index,
            **self.content(index, output, streamed=streamed),
            "logprobs": self.logprobs(index, output.logprobs) if has_logprobs else None,
            "finish_reason": self.finish_reason(finish),
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices}


def _usage_fields(usage: Usage, finished: Iterable[ChoiceFinished]) -> Json:
    """OpenAI's `usage`, and ringlet's own `timings`."""
    reasoning_tokens = sum(each.reasoning_tokens for each in finished)
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        },
        "timings": {
            "first_token_ms": round(usage.first_token_seconds * 1000, 1),
            "decode_ms": round(usage.decode_seconds * 1000, 1),
            "tokens_per_second": round(usage.tokens_per_second, 2),
        },
    }
