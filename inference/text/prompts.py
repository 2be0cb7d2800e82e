"""From a request to one journal for each choice, refusing what the model cannot take."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from inference.failure import Failure, Kind
from inference.request import Chat, Journal, Prompt, Request, Sampling, Tokens
from inference.text.card import ModelCard
from inference.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextModel:
    """All that the ingress needs of a model: none of its weights."""

    card: ModelCard
    tokenizer: Tokenizer

    def journals(self, request: Request, seed: int) -> list[Journal]:
        sampling = Sampling(**(self.card.sampling | request.sampling))
        self.check_ids(sampling.logit_bias, "logit_bias")
        context = min(self.card.context, request.context or self.card.context)
        prompts = [self._fitting(prompt, request, context) for prompt in request.prompts]
        wanted = self.card.max_tokens if request.max_tokens is None else request.max_tokens
        longest = context if wanted is None else wanted
        return [
            Journal(
                prompt,
                max_tokens=min(longest, context - len(prompt)),
                sampling=sampling,
                seed=seed,
                choice=choice,
                end_tokens=tuple({*self.card.end_tokens, *self.tokenizer.end_tokens}),
                alternatives=request.logprobs or 0,
                score_prompt=request.echo and request.logprobs is not None,
            )
            for prompt in prompts
            for choice in range(request.n)
        ]

    def encode(self, prompt: Prompt, arguments: Mapping[str, Any] | None = None) -> Tokens:
        if isinstance(prompt, Chat):
            if any(message.images for message in prompt.messages):
                raise Failure(Kind.INVALID, "messages: this model reads no images.", "messages")
            return self.tokenizer.encode_chat(prompt, arguments or {})
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        size = self.card.vocabulary or self.tokenizer.size
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            message = f"{param}: {bad} is not a token of this model, whose ids are 0 to {size - 1}."
            raise Failure(Kind.INVALID, message, param)

    def _fitting(self, prompt: Prompt, request: Request, context: int) -> Tokens:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        tokens = self.encode(prompt, request.template_arguments)
        if not tokens:
            raise Failure(Kind.INVALID, f"{param}: must have at least one token.", param)
        if len(tokens) >= context:
            message = (
                f"This model's maximum context length is {context} tokens, reply "
                f"included. The {param} came to {len(tokens)} tokens; send fewer."
            )
            raise Failure(Kind.INVALID, message, param, "context_length_exceeded")
        self.check_ids(tokens, param)
        return tokens
