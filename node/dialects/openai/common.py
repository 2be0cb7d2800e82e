"""What chat and text completions share."""

import json
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field

from inference.events import Event, Finish, Finished, Logprob, Text, Usage
from inference.failure import Failure
from inference.request import Prompt, Request, SamplingOptions
from node.dialects.base import STATUS, Body, Exchange, Json

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_ALTERNATIVES = 20
LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS),
    BeforeValidator(listed),
]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: Stops = Field(default_factory=list)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None

    def request(
        self,
        prompts: Sequence[Prompt],
        logprobs: int | None,
        *,
        echo: bool = False,
        default_max_tokens: int | None = None,
    ) -> Request:
        sampling = self.model_dump(include=set(SamplingOptions.__annotations__), exclude_none=True)
        if self.top_k == -1:  # vLLM's way to turn it off.
            sampling["top_k"] = 0
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens)
        return Request(
            self.model,
            tuple(prompts),
            n=self.n,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            sampling=cast(SamplingOptions, sampling),
            seed=self.seed,
            stop=tuple(self.stop),
            logprobs=logprobs,
            echo=echo,
        )


def error_body(failure: Failure) -> Json:
    status = STATUS[failure.kind]
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = {401: "authentication_error", 403: "permission_error"}.get(status, kind)
    error = {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}
    return {"error": error}


def data_frame(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def spelled(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LEAST_LOGPROB)


class Completion(Exchange):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: Request, body: GenerationBody) -> None:
        super().__init__(request, body.stream)
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self._include_usage = body.stream_options.include_usage

    @abstractmethod
    def content(self, text: str, *, streamed: bool) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json: ...

    def whole(self, events: Iterable[Event]) -> Json:
        texts: dict[int, list[Text]] = defaultdict(list)
        choices: dict[int, Json] = {}
        totals: Json = {}
        for event in events:
            match event:
                case Text():
                    texts[event.choice].append(event)
                case Finished(index, finish):
                    text = "".join(part.text for part in texts[index])
                    entries = tuple(entry for part in texts[index] for entry in part.logprobs)
                    choices[index] = self._choice(Text(index, text, entries), finish, False)
                case Usage():
                    totals = _totals(event)
        return self._envelope(self.whole_object, [choices[i] for i in sorted(choices)]) | totals

    def opening(self) -> str:
        return ""

    def frames(self, event: Event) -> str:
        match event:
            case Text():
                return self.chunk([self._choice(event, None, True)])
            case Finished(index, finish):
                return self.chunk([self._choice(Text(index, ""), finish, True)])
            case Usage():
                usage = self.chunk([], _totals(event)) if self._include_usage else ""
                return usage + "data: [DONE]\n\n"

    def failure_frames(self, failure: Failure) -> str:
        return data_frame(error_body(failure)) + "data: [DONE]\n\n"

    def chunk(self, choices: list[Json], extra: Json | None = None) -> str:
        usage = {"usage": None} if self._include_usage else {}
        return data_frame(self._envelope(self.chunk_object, choices) | usage | (extra or {}))

    def _choice(self, text: Text, finish: Finish | None, streamed: bool) -> Json:
        scored = bool(text.logprobs) or (self.request.logprobs is not None and not streamed)
        return {
            "index": text.choice,
            **self.content(text.text, streamed=streamed),
            "logprobs": self.logprobs(text.choice, text.logprobs) if scored else None,
            "finish_reason": finish,
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model}
        return head | {"choices": choices}


def _totals(usage: Usage) -> Json:
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "timings": {
            "first_token_ms": round(usage.first_token_seconds * 1000, 1),
            "decode_ms": round(usage.decode_seconds * 1000, 1),
            "tokens_per_second": round(usage.tokens_per_second, 2),
        },
    }
