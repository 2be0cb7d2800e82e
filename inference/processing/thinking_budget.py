"""Ends a reply's reasoning once it has used its budget of tokens, so that the answer follows."""

from inference.core.request import EngineRequest, Tokens, Tool
from inference.processing.detokenizer import Detokenizer, ends_inside_character
from inference.processing.reply_parser import ReplyParser, ReplySection, initial_section
from inference.processing.tokenizer import Tokenizer

GRACE_TOKENS = 4  # By which reasoning may exceed its budget, to finish a character or a marker.


class ReasoningLimiter:
    """Follows one sequence's tokens at the head, and says which token must or must not come next.

    That depends on nothing but the tokens so far, so a replay and draft tokens leave it the same.
    """

    def __init__(self, request: EngineRequest, tokenizer: Tokenizer) -> None:
        assert request.thinking_budget is not None
        self._budget, self._tokenizer = request.thinking_budget, tokenizer
        self._format = reply_format = tokenizer.reply_format
        section = initial_section(tokenizer.prompt_tail(request.prompt), reply_format)
        # Given no tool, the parser takes a call on one of gpt-oss's channels for reasoning.
        calls_on_channel = reply_format.harmony and self._budget.may_call_tools
        tools = [Tool("any", "", {})] if calls_on_channel else []
        self._parser = ReplyParser(reply_format, section, tools)
        self._detokenizer = Detokenizer(tokenizer.decode)
        self._last_tokens: Tokens = ()
        self._used = 0
        self._closing: Tokens = ()  # The tokens that are still to be forced.
        self._has_closed = False
        self._close_if_due()
        for token in request.reply:
            self.consume(token)

    @property
    def is_active(self) -> bool:
        """False once the reply cannot return to reasoning, after which no token need be read."""
        is_answering = self._parser.section is ReplySection.CONTENT and not self._format.harmony
        return bool(self._closing) or not is_answering

    @property
    def forced(self) -> int | None:
        return self._closing[0] if self._closing else None

    @property
    def banned(self) -> int | None:
        """The token that would open reasoning again, once the budget is spent."""
        is_spent = self._used >= self._budget.tokens
        may_open = is_spent and self._parser.section is ReplySection.OPENING
        return self._tokenizer.added.get(self._format.think_start) if may_open else None

    def consume(self, token: int) -> None:
        self._used += self._parser.is_reasoning
        self._parser.feed(self._detokenizer.feed(token))
        self._last_tokens = (*self._last_tokens[-2:], token)
        if token == self.forced:
            self._closing, self._has_closed = self._closing[1:], True
        else:  # A grammar may have overruled the forced token.
            self._closing = ()
        if not self._closing:
            self._close_if_due()

    def _close_if_due(self) -> None:
        over = self._used - self._budget.tokens
        if over < 0 or not self._parser.is_reasoning:
            return
        tail = b"".join(map(self._tokenizer.token_bytes, self._last_tokens))
        if over < GRACE_TOKENS and (self._parser.is_inside_marker or ends_inside_character(tail)):
            return
        # gpt-oss chooses a channel next. If it may call a tool, it gets one chance to choose well.
        must_answer = self._has_closed or not self._budget.may_call_tools
        text = self._format.think_end + (self._format.answer_start if must_answer else "")
        self._closing = self._tokenizer.encode_continuation(text)
