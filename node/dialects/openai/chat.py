"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from inference.events import Logprob
from inference.request import Chat
from node.dialects.base import Body, Json
from node.dialects.content import Content, message_of
from node.dialects.openai.common import Alternatives, Completion, GenerationBody, finite, spelled


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ()


def chat_of(messages: Sequence[ChatMessage]) -> Chat:
    return Chat(tuple(message_of(message.role, message.content) for message in messages))


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0


class ChatCompletion(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, data: Json) -> None:
        body = ChatBody.parse(data)
        logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        super().__init__(body.request([chat_of(body.messages)], logprobs), body)

    def opening(self) -> str:
        opened = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return "".join(self.chunk([{"index": i, **opened}]) for i in range(self.request.n))

    def content(self, text: str, *, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": text} if text else {}}
        return {"message": {"role": "assistant", "content": text}}

    def logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json:
        return {
            "content": [
                _scored(entry.piece, entry.logprob)
                | {"top_logprobs": [_scored(*other) for other in entry.alternatives]}
                for entry in entries
            ]
        }


def _scored(piece: bytes, logprob: float | None) -> Json:
    return {"token": spelled(piece), "logprob": finite(logprob), "bytes": list(piece)}
