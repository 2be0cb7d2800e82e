"""The streaming parser that splits a reply into reasoning, content and tool calls."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from inference.core.request import Tool, ToolCall
from inference.processing.call_parser import (
    UNMARKED_ANYWHERE,
    UNMARKED_AT_START,
    CallArguments,
    CallParser,
    CallPart,
    CallStart,
    begins_call,
    follows_marker_as_call,
)
from inference.processing.detokenizer import partial_match_start
from inference.processing.reply_format import BARE_CALL, ReplyFormat


class ReplySection(Enum):
    """The parser's state: the part of a reply that the next text belongs to."""

    OPENING = auto()  # Only whitespace since the start, or since reasoning or a call ended.
    REASONING = auto()
    CALL_IN_REASONING = auto()  # It counts as a call only if the reasoning is never closed.
    CONTENT = auto()
    CALL = auto()
    HEADER = auto()  # The header of a harmony message, which names its channel.


ReplyPart = tuple[ReplySection, str] | CallStart | CallArguments | ToolCall
_Transitions = dict[ReplySection, dict[str, ReplySection]]


def initial_section(prompt: str, reply_format: ReplyFormat) -> ReplySection:
    """The section in which a reply begins, given the end of its prompt."""
    if prompt.rstrip().endswith(reply_format.think_start):
        return ReplySection.REASONING
    return ReplySection.HEADER if reply_format.harmony else ReplySection.OPENING


class ReplyParser:
    """A state machine that splits a chat reply into reasoning, content and tool calls.

    The result is the same wherever the chunks break. Whitespace next to a marker is dropped with
    the marker.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        section: ReplySection,
        tools: Sequence[Tool] = (),
        *,
        is_json: bool = False,
        unmarked: Sequence[str] = (),
    ) -> None:
        """With `is_json`, the content is structured output, in which markers are only text.

        `unmarked` names the tools whose calls count even without the model's start marker.
        """
        self._reply_format, self.section, self._tools = reply_format, section, tools
        self._unmarked = unmarked
        # Markers that begin a call only if one of the named tools follows, and are part of it.
        self._guesses: dict[str, Sequence[str]] = {}
        if unmarked and not reply_format.harmony:
            self._guesses = dict.fromkeys((*UNMARKED_ANYWHERE, *UNMARKED_AT_START), unmarked)
            self._guesses.pop(reply_format.call_start, None)
        if tools and reply_format.call_start == BARE_CALL:  # Any JSON can begin so.
            self._guesses[BARE_CALL] = [tool.name for tool in tools]
        self._transitions = (
            _harmony_transitions(reply_format)
            if reply_format.harmony
            else _transitions(reply_format, bool(tools), is_json, list(self._guesses))
        )
        self._pending = ""  # Held back, since it may be the start of a marker.
        self._pending_space = ""  # Held back, since a marker may follow it.
        self._body: list[str] = []  # The text so far of a header, or of a call in reasoning.
        self._calls: CallParser | None = None  # In the CALL section.
        self._after_marker = section is ReplySection.REASONING
        self._backticks = 0  # In the content so far. The count is odd inside Markdown's code.

    @property
    def is_reasoning(self) -> bool:
        return self.section in (ReplySection.REASONING, ReplySection.CALL_IN_REASONING)

    @property
    def is_inside_marker(self) -> bool:
        """Whether the text so far ends with what may be the start of a marker."""
        return bool(self._pending)

    def feed(self, chunk: str) -> list[ReplyPart]:
        """The parts that `chunk` completes."""
        self._pending += chunk
        parts: list[ReplyPart] = []
        while self._leave_opening():
            text = self._pending
            if self._calls:
                parts += self._from_calls(self._calls.feed(text))
                if self._calls:
                    return parts
                continue
            at, marker = self._next_marker(text)
            self._pending = text[at:]
            parts += self._consume(text[:at])
            if marker is None:
                return parts
            parts += self._enter(marker)
        return parts

    def finish(self, *, truncated: bool) -> list[ReplyPart]:
        """The remaining parts. If `truncated` by the token limit, no open call is completed."""
        if self._calls:
            if truncated:
                return []
            ended = self._from_calls(self._calls.finish())
            return ended + self.feed("") + self.finish(truncated=False)
        pending, self._pending = self._pending, ""
        if self.section is ReplySection.OPENING:
            self.section = ReplySection.CONTENT
        is_half_marker = truncated and len(pending.strip()) > 1
        is_text = pending.lstrip().startswith(UNMARKED_AT_START) and not any(
            marker.startswith(pending.lstrip())
            for marker in (self._reply_format.call_start, *self._reply_format.ignored_markers)
        )
        parts = self._consume("" if is_half_marker and not is_text else pending)
        if self.section is ReplySection.CALL_IN_REASONING:
            return self._end_call_in_reasoning(truncated=truncated)
        if self.section is ReplySection.HEADER:
            header = "".join(self._body)
            return [] if truncated or "<|" in header else [(ReplySection.CONTENT, header)]
        return [*parts, (self.section, self._pending_space)]

    def _next_marker(self, text: str) -> tuple[int, str | None]:
        """The place of the first marker in `text`, and it. If None, where one may yet begin."""
        markers = self._transitions[self.section]
        safe = min((partial_match_start(text, marker) for marker in markers), default=len(text))
        start = 0
        while hits := [(at, marker) for marker in markers if (at := text.find(marker, start)) >= 0]:
            at, marker = min(hits)
            if (is_marker := self._is_marker(text, at, marker)) is not False:
                return at, marker if is_marker else None
            start = at + 1
        return safe, None

    def _is_marker(self, text: str, at: int, marker: str) -> bool | None:
        """Whether `marker`, found at `at`, counts. None if more text is needed to tell."""
        if marker not in self._guesses:
            if marker != self._reply_format.call_start or self.is_reasoning:
                return True
            names = [tool.name for tool in self._tools]
            return follows_marker_as_call(text, at + len(marker), names)
        is_in_code = (self._backticks + text.count("`", 0, at)) % 2
        if is_in_code and self.section is ReplySection.CONTENT and marker != BARE_CALL:
            return False  # An example, or a quotation from a file.
        return begins_call(text, at, self._guesses[marker])

    def _leave_opening(self) -> bool:
        """Moves on from OPENING. Returns False if more text is needed to tell what follows."""
        while self.section is ReplySection.OPENING:
            text, markers = self._pending.lstrip(), self._transitions[ReplySection.OPENING]
            found = {m: self._is_marker(text, 0, m) for m in markers if text.startswith(m)}
            if marker := next(filter(found.get, found), None):
                self._pending = text
                self._enter(marker)
            elif None in found.values() or any(m.startswith(text) for m in markers if m != text):
                return False
            else:
                self.section = ReplySection.CONTENT
        return True

    def _consume(self, text: str) -> list[ReplyPart]:
        """Adds `text`, which contains no marker, to the current section."""
        if self.section in (ReplySection.CALL_IN_REASONING, ReplySection.HEADER):
            self._body.append(text)
            return []
        if self.section is ReplySection.CONTENT:
            self._backticks += text.count("`")
        text = text.lstrip() if self._after_marker else self._pending_space + text
        self._after_marker &= not text
        emitted = text.rstrip() if self._transitions[self.section] else text
        self._pending_space = text[len(emitted) :]
        return [(self.section, emitted)] if emitted else []

    def _enter(self, marker: str) -> list[ReplyPart]:
        """Ends the current section at `marker`, which the pending text begins with."""
        section, header = self._transitions[self.section][marker], ""
        parts = self._as_reasoning() if self.section is ReplySection.CALL_IN_REASONING else []
        if self.section is ReplySection.HEADER:
            section, header = self._read_header("".join(self._body))
        # A call in reasoning may yet turn out to be text, which keeps its marker and whitespace.
        if section is not ReplySection.CALL_IN_REASONING:
            self._pending_space = ""
            if marker not in self._guesses:
                self._pending = self._pending[len(marker) :]
        if section is ReplySection.CALL:
            self._backticks = 0
            self._calls = CallParser(
                self._reply_format,
                self._tools,
                only=self._guesses.get(marker),
                header=header,
            )
        self.section, self._body, self._after_marker = section, [], True
        return parts

    def _read_header(self, header: str) -> tuple[ReplySection, str]:
        """The section that a harmony header begins, and for a call its header in plain form."""
        if recipient := re.search(r"to=([^\s<]+)", header):
            section = ReplySection.CALL if self._tools else ReplySection.REASONING
            return section, f"{recipient[1]}<|message|>"
        return ReplySection.REASONING if "analysis" in header else ReplySection.CONTENT, ""

    def _from_calls(self, parts: list[CallPart]) -> list[ReplyPart]:
        """The call parser's `parts`. Leaves the CALL section if that parser has ended."""
        assert self._calls
        self._pending = self._calls.rest or ""
        if self._calls.rest is not None:
            self._calls = None
            self.section = initial_section("", self._reply_format)
        # A malformed call is returned as content, so that what the model wrote is not lost.
        return [(ReplySection.CONTENT, part) if isinstance(part, str) else part for part in parts]

    def _end_call_in_reasoning(self, *, truncated: bool) -> list[ReplyPart]:
        """Parses the text as a call after all: models often call without closing reasoning."""
        inner = ReplyParser(
            self._reply_format, ReplySection.OPENING, self._tools, unmarked=self._unmarked
        )
        parts = inner.feed("".join(self._body)) + inner.finish(truncated=truncated)
        is_real_call = not truncated and any(isinstance(part, ToolCall) for part in parts)
        return parts if is_real_call else self._as_reasoning()

    def _as_reasoning(self) -> list[ReplyPart]:
        return [(ReplySection.REASONING, (self._pending_space + "".join(self._body)).rstrip())]


def _transitions(
    reply_format: ReplyFormat, has_tools: bool, is_json: bool, guesses: Sequence[str]
) -> _Transitions:
    """For each section, the markers that it recognises and the sections that they lead to."""
    at_start = [reply_format.call_start, *guesses] if has_tools else []
    anywhere = [marker for marker in at_start if marker not in UNMARKED_AT_START]
    in_reasoning = [marker for marker in anywhere if marker != BARE_CALL]
    thinking = {
        reply_format.think_start: ReplySection.REASONING,
        reply_format.think_end: ReplySection.OPENING,
    }
    ignored = reply_format.ignored_markers
    in_content = dict.fromkeys(anywhere, ReplySection.CALL) | dict.fromkeys(
        ignored, ReplySection.CONTENT
    )
    return {
        ReplySection.OPENING: thinking
        | dict.fromkeys(at_start, ReplySection.CALL)
        | dict.fromkeys(ignored, ReplySection.OPENING),
        ReplySection.REASONING: thinking
        | dict.fromkeys(in_reasoning, ReplySection.CALL_IN_REASONING),
        ReplySection.CALL_IN_REASONING: {reply_format.think_end: ReplySection.OPENING},
        ReplySection.CONTENT: {} if is_json else in_content,
    }


def _harmony_transitions(reply_format: ReplyFormat) -> _Transitions:
    ends = dict.fromkeys(reply_format.call_ends, ReplySection.HEADER)
    bodies = dict.fromkeys((ReplySection.REASONING, ReplySection.CONTENT), ends)
    return bodies | {ReplySection.HEADER: {"<|message|>": ReplySection.CONTENT}}
