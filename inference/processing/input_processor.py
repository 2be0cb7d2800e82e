"""Turns a request into one EngineRequest for each choice, and rejects what the model cannot take.

An EngineRequest also carries two hints that need the chat's structure: where the prefix cache
should take snapshots, and which spans sparse prefill may drop tokens from.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from inference.core.failures import Failure, FailureKind
from inference.core.request import (
    Chat,
    EngineRequest,
    Infill,
    Message,
    PlacedMedia,
    Prompt,
    Request,
    SamplingParams,
    Span,
    ThinkingBudget,
    Tokens,
    searchable,
)
from inference.processing.grammar import GrammarBuilder, needs_grammar
from inference.processing.history import cut_points, without_history, without_unreadable_media
from inference.processing.infill import infill_end_tokens, infill_text
from inference.processing.model_card import ModelCard
from inference.processing.multimodal import check_modalities
from inference.processing.reply_format import ReplyFormat
from inference.processing.reply_parser import ReplySection, initial_section
from inference.processing.tokenizer import Tokenizer

SHORT_TEXT_CHARACTERS = 2**16  # Up to this, a text is tokenized whole, whatever the context.
COUNT_CHUNK_CHARACTERS = 2**13  # A very long text is counted in chunks of this size.
MAX_TOKENIZED = 2**20  # Tokens. The tokenizer takes 300 bytes for each while it works.
REPLY_SHARE = 8  # Old turns are dropped to leave the reply up to an eighth of the context.
EDGE_TOKENS = 2  # At each end of a message, which a template may trim or merge with its own text.

_QUESTION, _ANSWER = Message("user", "probe-question"), Message("assistant", "probe-answer")


class ContextOverflow(Failure):
    """A prompt is longer than the context.

    The message is worded as OpenAI's is, since agents compact their history when they read that.
    """

    def __init__(self, tokens: int, context: int, param: str) -> None:
        message = (
            f"This model's maximum context length is {context} tokens. However, your {param} "
            f"resulted in {tokens} tokens. Please reduce the length of the {param}."
        )
        super().__init__(FailureKind.CONTEXT_LENGTH_EXCEEDED, message, param)
        self.tokens, self.context = tokens, context


@dataclass(frozen=True)
class InputProcessor:
    """Validates and tokenizes requests for one model, at the ingress. It needs no weights."""

    card: ModelCard
    tokenizer: Tokenizer

    def engine_requests(
        self, request: Request, seed: int, *, uses_sparse_prefill: bool = False
    ) -> list[EngineRequest]:
        """One EngineRequest for each of the `n` choices of each prompt, in that order."""
        sampling = SamplingParams(**(self.card.sampling | request.sampling))
        self.check_ids(sampling.logit_bias, "logit_bias")
        self.check_ids(request.stop_tokens, "stop_token_ids")
        context = min(self.card.context, request.context or self.card.context)
        limit = self.card.max_tokens if request.max_tokens is None else request.max_tokens
        limit = (request.history_limit or context) if limit is None else limit
        engine_requests: list[EngineRequest] = []
        for given in map(request.offered, request.prompts):
            prompt = self._with_history_that_fits(given, request, context, limit)
            tokens, media = self._encode_and_validate(prompt, request, context)
            max_tokens = min(limit, context - len(tokens))
            end_tokens = self._end_tokens_for(request, prompt)
            spans = (
                find_droppable_spans(prompt, tokens, self.tokenizer) if uses_sparse_prefill else ()
            )
            engine_request = EngineRequest(
                tokens,
                max_tokens=max_tokens,
                sampling=sampling,
                seed=seed,
                is_seeded=request.seed is not None,
                end_tokens=end_tokens,
                alternatives=request.logprobs or 0,
                score_prompt=request.echo and request.logprobs is not None,
                grammar=self._grammar(request, prompt, tokens, end_tokens),
                thinking_budget=_thinking_budget(request, prompt, max_tokens),
                min_tokens=min(request.min_tokens, max_tokens),
                media=media,
                snapshot_points=self._snapshot_points(request, prompt, tokens),
                droppable_spans=spans,
                tenant=request.tenant,
                adapter=request.adapter,
            )
            engine_requests += (
                replace(engine_request, choice=choice) for choice in range(request.n)
            )
        return engine_requests

    def encode(
        self,
        prompt: str | Chat,
        arguments: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool = True,
        tenant: str = "",
    ) -> Tokens:
        """The prompt's tokens, whether or not they fit the context. `arguments` are a chat's."""
        try:
            if isinstance(prompt, Chat):
                return self._encode(prompt, arguments or {}, MAX_TOKENIZED, tenant)[0]
            self._reject_oversized(prompt, MAX_TOKENIZED, "prompt")
        except ContextOverflow as overflow:
            message = f"That is about {overflow.tokens} tokens. Send {MAX_TOKENIZED} at most."
            raise Failure(FailureKind.TOO_LARGE, message, overflow.param) from overflow
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def count(self, chat: Chat, arguments: Mapping[str, Any], tenant: str = "") -> int:
        """The chat's length in tokens. Far past the context length, it is an estimate."""
        try:
            return len(self._encode(chat, arguments, 2 * self.card.context, tenant)[0])
        except ContextOverflow as overflow:
            return overflow.tokens

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        """Raises a Failure that names the field `param` if a token is outside the vocabulary."""
        size = self.card.vocabulary or self.tokenizer.size
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            message = f"{param}: {bad} is not a token of this model, whose ids are 0 to {size - 1}."
            raise Failure(FailureKind.INVALID, message, param)

    @property
    def _end_tokens(self) -> Tokens:
        others = filter(self.tokenizer.is_end_token, self.card.other_end_tokens)
        return tuple(sorted({*self.card.end_tokens, *self.tokenizer.end_tokens, *others}))

    def _end_tokens_for(self, request: Request, prompt: Prompt) -> Tokens:
        others = infill_end_tokens(self.tokenizer.added) if isinstance(prompt, Infill) else ()
        return tuple(sorted({*self._end_tokens, *others, *request.stop_tokens}))

    def _with_history_that_fits(
        self, prompt: Prompt, request: Request, context: int, max_tokens: int
    ) -> Prompt:
        """`prompt` without as many of its oldest turns as must go, if the request allows that."""
        if not (request.drops_history and isinstance(prompt, Chat)):
            return prompt
        chat, cuts = prompt, cut_points(prompt)
        room = context - max(1, min(max_tokens, context // REPLY_SHARE))
        room = min(room, request.history_limit or room)

        def fits(cut: int) -> bool:
            shorter = without_history(chat, cut)
            return self.count(shorter, request.template_arguments, request.tenant) <= room

        if len(cuts) < 2 or fits(0):
            return chat
        return without_history(chat, cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)])

    def _encode_and_validate(
        self, prompt: Prompt, request: Request, context: int
    ) -> tuple[Tokens, tuple[PlacedMedia, ...]]:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        tokens, media = self._encode(prompt, request.template_arguments, context, request.tenant)
        if not tokens:
            raise Failure(FailureKind.INVALID, f"{param}: must have at least one token.", param)
        if len(tokens) >= context:
            raise ContextOverflow(len(tokens), context, param)
        self.check_ids(tokens, param)
        return tokens, media

    def _encode(
        self, prompt: Prompt, arguments: Mapping[str, Any], context: int, tenant: str
    ) -> tuple[Tokens, tuple[PlacedMedia, ...]]:
        if isinstance(prompt, tuple):
            return prompt, ()
        if isinstance(prompt, Infill):
            prompt = infill_text(prompt, self.tokenizer.added)
        if isinstance(prompt, str):
            self._reject_oversized(prompt, context, "prompt")
            return self.tokenizer.encode(prompt), ()
        mm_processor = self.tokenizer.mm_processor
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        sent = [file for message in prompt.messages for file in message.media]
        unreadable = mm_processor.unreadable(sent, tenant) if mm_processor else set(sent)
        prompt = replace(
            prompt, messages=tuple(without_unreadable_media(prompt.messages, unreadable))
        )
        check_modalities(mm_processor, [f for message in prompt.messages for f in message.media])
        text, media = self.tokenizer.render(prompt, arguments)
        self._reject_oversized(text, context, "messages")
        if mm_processor and media:
            return mm_processor.encode(text, media, encode, tenant)
        return encode(text), ()

    def _snapshot_points(self, request: Request, prompt: Prompt, tokens: Tokens) -> tuple[int, ...]:
        if not isinstance(prompt, Chat):
            return ()
        return find_snapshot_points(prompt, len(tokens), self.tokenizer, request.template_arguments)

    def _reject_oversized(self, text: str, context: int, param: str) -> None:
        """Rejects a text far longer than the context, tokenizing little more than fits in it."""
        if len(text) <= max(SHORT_TEXT_CHARACTERS, min(6 * context, MAX_TOKENIZED)):
            return
        tokens, step = 0, COUNT_CHUNK_CHARACTERS
        for end in range(step, len(text), step):
            tokens += len(self.tokenizer.encode(text[end - step : end]))
            if tokens > 1.1 * context:  # Each chunk boundary may add a token or two.
                raise ContextOverflow(tokens * len(text) // end, context, param)

    def _grammar(
        self, request: Request, prompt: Prompt, tokens: Tokens, end_tokens: Tokens
    ) -> str | None:
        is_chat = isinstance(prompt, Chat)
        tools = prompt.tools if isinstance(prompt, Chat) else ()
        if not needs_grammar(request, tools):
            return None
        if request.stop_tokens:  # llguidance would need a tokenizer of its own for each set.
            message = "stop_token_ids: cannot be used with a schema or a constrained tool call."
            raise Failure(FailureKind.INVALID, message, "stop_token_ids")
        reply_format = self.tokenizer.reply_format if is_chat else ReplyFormat()
        prompt_tail = self.tokenizer.prompt_tail(tokens) if is_chat else ""
        closed = not reply_format.harmony and prompt_tail.rstrip().endswith(reply_format.think_end)
        ll_tokenizer = self.tokenizer.llguidance_tokenizer(end_tokens, self.card.vocabulary or 0)
        return GrammarBuilder(self.tokenizer, reply_format, ll_tokenizer).build(
            request,
            tools,
            in_reasoning=initial_section(prompt_tail, reply_format) is ReplySection.REASONING,
            may_reason=reply_format.thinks and not closed,
        )


def _thinking_budget(request: Request, prompt: Prompt, max_tokens: int) -> ThinkingBudget | None:
    """The request's budget, if reasoning could spend it and leave room for an answer."""
    tokens = request.thinking_budget
    if tokens is None or tokens + 1 >= max_tokens or not isinstance(prompt, Chat):
        return None
    return None if prompt.continues else ThinkingBudget(tokens, may_call_tools=bool(prompt.tools))


def find_snapshot_points(
    chat: Chat, length: int, tokenizer: Tokenizer, arguments: Mapping[str, Any]
) -> tuple[int, ...]:
    """The token positions at which later prompts are likely to diverge from this chat.

    A cache that cannot be trimmed is reusable only from a snapshot at such a position. They are the
    end of the system prompt, and the end of the text that a further turn would not rewrite. Each is
    one token early, since the last token may merge with what follows. `length` is the chat's length
    in tokens.
    """

    def render(*messages: Message) -> str:
        return tokenizer.render(replace(chat, messages=messages, continues=False), arguments)[0]

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    system = list(takewhile(lambda message: message.role == "system", chat.messages))
    users = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    last_turn = chat.messages[users[-1] if users else 0 :]
    try:
        preamble = render(*system, _QUESTION).partition(_QUESTION.content)[0]
        now, later = render(*last_turn), render(*last_turn, _ANSWER, _QUESTION)
    except Failure:
        return ()
    rewritten = now[len(commonprefix([now, later])) :]  # noqa: RUF071 (text, not paths)
    return count(preamble) - 1, length - count(rewritten) - 1


def find_droppable_spans(prompt: Prompt, tokens: Tokens, tokenizer: Tokenizer) -> tuple[Span, ...]:
    """The spans of `tokens` from which sparse prefill may drop tokens.

    In a chat they are the messages' contents, never the system prompt, the tools or the role
    markers. A message that the template has rewritten is not found, and so is prefilled whole.
    """
    if not isinstance(prompt, Chat):
        return ((0, len(tokens)),)
    text, end, spans = searchable(tokens), len(tokens), []
    for message in reversed(prompt.messages):
        inside = tokenizer.encode(message.content, add_special_tokens=False)[
            EDGE_TOKENS:-EDGE_TOKENS
        ]
        if inside and message.role != "system":
            start = text.rfind(searchable(inside), 0, end)
            if start >= 0:
                spans.append((start, start + len(inside)))
                end = start
    return tuple(reversed(spans))
