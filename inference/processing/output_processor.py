"""Turns the engine's output tokens into the events that the API's dialects send."""

from dataclasses import replace

from inference.core.failures import Failure, FailureKind
from inference.core.outputs import (
    ArgumentsDelta,
    ChoiceFinished,
    EngineOutput,
    Event,
    FinishReason,
    Logprob,
    OutputToken,
    ReasoningDelta,
    TextDelta,
    ToolCallFinished,
    ToolCallStarted,
)
from inference.core.request import Chat, EngineRequest, Request, ToolCall
from inference.processing.call_parser import CallArguments, CallStart
from inference.processing.detokenizer import Detokenizer, StopScanner, ends_inside_character
from inference.processing.reply_parser import ReplyParser, ReplyPart, ReplySection, initial_section
from inference.processing.tokenizer import Tokenizer


class OutputProcessor:
    """Detokenizes and parses one choice's tokens, and applies stop strings, echo and logprobs.

    It lives at the ingress and keeps the tokens so far, so that it can resume the choice on another
    pipeline after a failure.
    """

    def __init__(
        self, index: int, engine_request: EngineRequest, request: Request, tokenizer: Tokenizer
    ) -> None:
        """`index` numbers the choice among those of all the request's prompts."""
        self._index, self._engine_request, self._tokenizer = index, engine_request, tokenizer
        self._prompt = prompt = request.offered(request.prompts[index // request.n])
        self._parser: ReplyParser | None = None
        # A chat's reply starts a new text, while a completion continues its prompt's.
        continues_prompt = not isinstance(prompt, Chat) or prompt.continues
        self._detokenizer = Detokenizer(
            tokenizer.decode, engine_request.prompt if continues_prompt else ()
        )
        if isinstance(prompt, Chat):
            reply_format = tokenizer.reply_format
            tail = tokenizer.prompt_tail(engine_request.prompt)
            section = initial_section(tail, reply_format)
            if prompt.continues:
                section = ReplySection.CONTENT
            is_json = request.is_structured
            unmarked = () if is_json else _unconstrained_tools(request, prompt)
            self._parser = ReplyParser(
                reply_format, section, prompt.tools, is_json=is_json, unmarked=unmarked
            )
        self._stops = StopScanner(request.stop)
        self._one_call_only = not request.tool_choice.parallel
        self._wants_logprobs = request.logprobs is not None
        self._context_is_limit = engine_request.max_tokens < (request.max_tokens or 0)
        self._echo_pending = request.echo
        self._prompt_logprobs: list[OutputToken] = []
        self._logprobs: list[Logprob] = []  # Of tokens whose text is still held back.
        self._has_called = False
        self._reasoning_tokens = 0
        self.reply: list[int] = []  # The output tokens so far.
        self.finished = False

    def engine_request(self) -> EngineRequest:
        """The request that resumes after the last token fed, on any pipeline of the model."""
        scoring = self._engine_request.score_prompt and self._echo_pending
        self._prompt_logprobs.clear()  # The new pipeline scores the prompt from its start.
        return replace(self._engine_request, reply=tuple(self.reply), score_prompt=scoring)

    def feed(self, output: EngineOutput) -> list[Event]:
        """The events that `output` gives rise to. The choice's last is a ChoiceFinished."""
        self._prompt_logprobs += output.scores
        events: list[Event] = []
        if self._echo_pending and (output.tokens or output.finish):
            events.append(self._echo())
        for token in output.tokens:
            self._emit(self._process_token(token), events)
            if self._should_stop:
                break
        finish = FinishReason.STOP if self._should_stop else output.finish
        if finish:
            self._finish(finish, events)
        return events

    @property
    def _should_stop(self) -> bool:
        """Whether a stop string, or the only tool call allowed, has ended the reply."""
        return bool(self._stops.found) or (self._has_called and self._one_call_only)

    def _process_token(self, token: OutputToken) -> list[ReplyPart]:
        if token.error:
            message = f"The reply cannot be held to its schema: {token.error}. Simplify the schema."
            raise Failure(FailureKind.UNSUPPORTED_SCHEMA, message)
        self.reply.append(token.id)
        if token.id in self._engine_request.end_tokens:
            return []
        if self._parser and self._parser.is_reasoning:
            self._reasoning_tokens += 1
        elif self._wants_logprobs:
            self._logprobs.append(self._logprob(token))
        return self._parse(self._detokenizer.feed(token.id))

    def _parse(self, text: str) -> list[ReplyPart]:
        return self._parser.feed(text) if self._parser else [(ReplySection.CONTENT, text)]

    def _emit(self, parts: list[ReplyPart], events: list[Event]) -> None:
        """Appends the events for `parts`. Stop strings apply only to content."""
        for part in parts:
            if self._should_stop:
                return
            if isinstance(part, CallStart):
                self._emit_text(self._stops.flush(), events)
                events.append(ToolCallStarted(self._index, part.id, part.name))
            elif isinstance(part, CallArguments):
                self._emit_arguments(part.text, events)
            elif isinstance(part, ToolCall):
                self._has_called = True
                events.append(ToolCallFinished(self._index, part))
            elif part[0] is ReplySection.CONTENT:
                self._emit_text(self._stops.feed(part[1]), events)
            elif part[1]:
                events.append(ReasoningDelta(self._index, part[1]))

    def _emit_arguments(self, text: str, events: list[Event]) -> None:
        if events and isinstance(previous := events[-1], ArgumentsDelta):
            events.pop()
            text = previous.text + text
        events.append(ArgumentsDelta(self._index, text))

    def _emit_text(self, text: str, events: list[Event], *, last: bool = False) -> None:
        if text or (last and self._logprobs):
            delta = TextDelta(self._index, text, tuple(self._logprobs))
            self._logprobs.clear()
            # One output's text is merged into one event, so a slow client gets fewer of them.
            if events and isinstance(previous := events[-1], TextDelta):
                events.pop()
                delta = TextDelta(
                    self._index, previous.text + text, previous.logprobs + delta.logprobs
                )
            events.append(delta)

    def _finish(self, finish: FinishReason, events: list[Event]) -> None:
        truncated = finish is FinishReason.LENGTH
        # An unfinished character has three bytes at most.
        tail = b"".join(map(self._tokenizer.token_bytes, self.reply[-3:]))
        rest = self._detokenizer.flush(drop_partial=truncated and ends_inside_character(tail))
        self._emit(self._parse(rest), events)
        if self._parser:
            self._emit(self._parser.finish(truncated=truncated), events)
        self._emit_text(self._stops.flush(), events, last=True)
        if self._should_stop or finish is FinishReason.STOP:
            finish = FinishReason.CALLS if self._has_called else FinishReason.STOP
        self.finished = True
        is_full = finish is FinishReason.LENGTH and self._context_is_limit
        stop = self._stops.found
        events.append(ChoiceFinished(self._index, finish, stop, self._reasoning_tokens, is_full))

    def _echo(self) -> TextDelta:
        """The prompt as the first event, with its tokens' logprobs if they were asked for."""
        self._echo_pending = False
        tokens = self._engine_request.prompt
        text = self._prompt if isinstance(self._prompt, str) else self._tokenizer.decode(tokens)
        if not self._wants_logprobs:
            return TextDelta(self._index, text)
        first = Logprob(self._tokenizer.token_bytes(tokens[0]), None)
        return TextDelta(self._index, text, (first, *map(self._logprob, self._prompt_logprobs)))

    def _logprob(self, token: OutputToken) -> Logprob:
        token_bytes = self._tokenizer.token_bytes
        alternatives = tuple((token_bytes(other), logprob) for other, logprob in token.alternatives)
        return Logprob(token_bytes(token.id), token.logprob, alternatives)


def _unconstrained_tools(request: Request, chat: Chat) -> tuple[str, ...]:
    """The tools that may be called with any arguments. A grammar binds only a marked call."""
    allowed = request.tool_choice.names
    return tuple(t.name for t in chat.tools if not t.strict and (t.name in allowed or not allowed))
