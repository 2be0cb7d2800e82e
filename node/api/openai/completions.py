"""Text completions: the body of /v1/completions, and its replies."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from inference.core.failures import Failure, FailureKind
from inference.core.outputs import Logprob
from inference.core.request import Infill, Prompt, Tokens
from node.api.common.body import Json
from node.api.common.exchange import ChoiceOutput, clamp_logprob, token_text
from node.api.common.fields import TopLogprobs
from node.api.openai.completion_base import (
    Completion,
    GenerationBody,
)

DEFAULT_MAX_TOKENS = 16  # As at OpenAI.
MAX_SEQUENCES = 1024


def _prompts(value: Any) -> list[str | Tokens]:
    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompts = [value] if isinstance(value, str) or is_ids(value) else value
    if not (isinstance(prompts, list) and all(isinstance(p, str) or is_ids(p) for p in prompts)):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]


class TextBody(GenerationBody):
    """A request to continue one or more prompts, each a string or a list of token ids."""

    prompt: Annotated[
        list[str | Tokens], PlainValidator(_prompts, json_schema_input_type=str | list)
    ]
    suffix: str = Field(default="", description="The text after the completion.")
    logprobs: TopLogprobs | None = None
    echo: bool = False  # With logprobs and a max_tokens of 0, it scores a text.

    def prompts(self) -> Sequence[Prompt]:
        if not self.suffix:
            return self.prompt
        texts = [prompt for prompt in self.prompt if isinstance(prompt, str)]
        if self.echo or len(texts) < len(self.prompt):
            message = "suffix: cannot be used with echo, or with a prompt of token ids."
            raise Failure(FailureKind.INVALID, message, "suffix")
        return [Infill(text, self.suffix) for text in texts]


class TextCompletion(Completion):
    """One exchange on /v1/completions."""

    id_prefix, reply_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, data: Json) -> None:
        body = TextBody.parse(data)
        if len(body.prompt) * body.n > MAX_SEQUENCES:
            message = f"prompt: prompts times n may be {MAX_SEQUENCES} at most."
            raise Failure(FailureKind.INVALID, message, "prompt")
        logprobs = None if data.get("logprobs") is False else body.logprobs
        request = body.request(
            body.prompts(), logprobs, echo=body.echo, default_max_tokens=DEFAULT_MAX_TOKENS
        )
        super().__init__(request, body)
        self._offsets: Counter[int] = Counter()

    def content(self, choice: int, output: ChoiceOutput, *, streamed: bool) -> Json:
        return {"text": output.text}

    def logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[choice])
            # Characters that begin in this piece: every byte but UTF-8's continuations.
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in entry.piece)
        return {
            "tokens": [token_text(entry.piece) for entry in entries],
            "token_logprobs": [clamp_logprob(entry.logprob) for entry in entries],
            "top_logprobs": [_top_logprobs(entry) for entry in entries],
            "text_offset": offsets,
        }


def _top_logprobs(entry: Logprob) -> Json | None:
    if entry.logprob is None:
        return None
    pairs = (*entry.alternatives, (entry.piece, entry.logprob))
    return {token_text(piece): clamp_logprob(logprob) for piece, logprob in pairs}
