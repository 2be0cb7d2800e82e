"""Sorts a chat reply into reasoning, content and calls, alike wherever its chunks break."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from inference.request import Tool, ToolCall
from inference.text.markup import BARE_CALL, Markup
from inference.text.stops import start_of_partial


class State(Enum):
    OPENING = auto()  # Nothing but space since the start, or since reasoning or a call ended.
    REASONING = auto()
    MUSED_CALL = auto()  # Begun in reasoning. It is a call only if the reasoning never ends.
    CONTENT = auto()
    CALL = auto()
    HEADER = auto()  # Of a harmony message.


Piece = tuple[State, str] | ToolCall

_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")


def state_after(prompt: str, markup: Markup) -> State:
    """Where a reply begins, given how its prompt ends."""
    if prompt.rstrip().endswith(markup.think_start):
        return State.REASONING
    return State.HEADER if markup.harmony else State.OPENING


class ReplyParser:
    """Space next to a marker is dropped with it."""

    def __init__(
        self, markup: Markup, state: State, tools: Sequence[Tool] = (), *, is_json: bool = False
    ) -> None:
        self._markup, self.state, self._tools = markup, state, tools
        self._exits = _harmony_exits() if markup.harmony else _exits(markup, bool(tools), is_json)
        self._unread = ""  # It may be the start of a marker.
        self._space = ""  # It may stand before a marker.
        self._body: list[str] = []  # Of a call or a header.
        self._recipient = ""
        self._after_marker = state is State.REASONING

    def feed(self, chunk: str) -> list[Piece]:
        self._unread += chunk
        pieces: list[Piece] = []
        while self._opened():
            text, exits = self._unread, self._exits[self.state]
            hits = [(at, marker) for marker in exits if (at := text.find(marker)) >= 0]
            if not hits:
                safe = min((start_of_partial(text, marker) for marker in exits), default=len(text))
                self._unread = text[safe:]
                return pieces + self._take(text[:safe])
            at, marker = min(hits)
            self._unread = text[at + len(marker) :]
            pieces += self._take(text[:at])
            if self.state is State.CALL and _ends_in_string("".join(self._body)):
                self._body.append(marker)
            else:
                pieces += self._enter(exits[marker])
        return pieces

    def finish(self, *, cut: bool) -> list[Piece]:
        """`cut` by the token limit, half a call or half a marker is dropped."""
        rest, self._unread = self._unread, ""
        if self.state is State.OPENING:
            self.state = State.CONTENT
        pieces = self._take("" if cut and len(rest.strip()) > 1 else rest)
        if self.state is State.CALL:
            return [] if cut else self._end_call()
        if self.state is State.MUSED_CALL:
            return self._end_mused_call(cut=cut)
        if self.state is State.HEADER:
            header = "".join(self._body)
            return [] if cut or "<|" in header else [(State.CONTENT, header)]
        return [*pieces, (self.state, self._space)]

    def _opened(self) -> bool:
        """Whether enough has come to tell what follows."""
        while self.state is State.OPENING:
            text, exits = self._unread.lstrip(), self._exits[State.OPENING]
            if marker := next(filter(text.startswith, exits), None):
                self._unread = text[len(marker) :]
                self._enter(exits[marker])
            elif any(marker.startswith(text) for marker in exits):
                return False
            else:
                self.state = State.CONTENT
        return True

    def _take(self, text: str) -> list[Piece]:
        if self.state in (State.CALL, State.MUSED_CALL, State.HEADER):
            self._body.append(text)
            return []
        text = text.lstrip() if self._after_marker else self._space + text
        self._after_marker &= not text
        said = text.rstrip() if self._exits[self.state] else text
        self._space = text[len(said) :]
        return [(self.state, said)] if said else []

    def _enter(self, state: State) -> list[Piece]:
        pieces = self._end_call() if self.state is State.CALL else []
        if self.state is State.MUSED_CALL:
            pieces = self._as_reasoning()
        if self.state is State.HEADER:
            state = self._channel("".join(self._body))
        is_bare_call = state is State.CALL and self._markup.call_start == BARE_CALL
        if not (is_bare_call or state is State.MUSED_CALL):  # Either may yet turn out to be text.
            self._space = ""
        self.state, self._body, self._after_marker = state, [], True
        return pieces

    def _channel(self, header: str) -> State:
        if recipient := re.search(r"to=([^\s<]+)", header):
            self._recipient = f"{recipient[1]}<|message|>"
            return State.CALL if self._tools else State.REASONING
        return State.REASONING if "analysis" in header else State.CONTENT

    def _end_mused_call(self, *, cut: bool) -> list[Piece]:
        """Models often call a tool without closing their reasoning."""
        inner = ReplyParser(self._markup, State.OPENING, self._tools)
        pieces = inner.feed(self._markup.call_start + "".join(self._body)) + inner.finish(cut=cut)
        is_meant = not cut and any(isinstance(piece, ToolCall) for piece in pieces)
        return pieces if is_meant else self._as_reasoning()

    def _as_reasoning(self) -> list[Piece]:
        mused = self._space + self._markup.call_start + "".join(self._body)
        return [(State.REASONING, mused.rstrip())]

    def _end_call(self) -> list[Piece]:
        body, markup = "".join(self._body), self._markup
        if calls := markup.read_calls(self._recipient + body, self._tools):
            return list(calls)
        # What the model wrote is not lost.
        if markup.call_start == BARE_CALL:
            return [(State.CONTENT, self._space + BARE_CALL + body)]
        return [(State.CONTENT, body.replace(markup.call_end, "").strip())]


def _exits(markup: Markup, has_tools: bool, is_json: bool) -> dict[State, dict[str, State]]:
    """For each state, the markers that it heeds and the states that they lead to."""
    calls = {markup.call_start: State.CALL} if has_tools else {}
    thinking = {markup.think_start: State.REASONING, markup.think_end: State.OPENING}
    call_ends = {markup.call_end: State.OPENING} if markup.call_end else calls
    mused = {} if markup.call_start == BARE_CALL else dict.fromkeys(calls, State.MUSED_CALL)
    return {
        State.OPENING: thinking | calls | dict.fromkeys(markup.noise, State.OPENING),
        State.REASONING: thinking | mused,
        State.MUSED_CALL: {markup.think_end: State.OPENING},
        State.CONTENT: {} if is_json else calls | dict.fromkeys(markup.noise, State.CONTENT),
        State.CALL: {} if markup.call_start == BARE_CALL else call_ends,
    }


def _harmony_exits() -> dict[State, dict[str, State]]:
    ends = dict.fromkeys(_HARMONY_ENDS, State.HEADER)
    bodies = dict.fromkeys((State.REASONING, State.CONTENT, State.CALL), ends)
    return bodies | {State.HEADER: {"<|message|>": State.CONTENT}}


def _ends_in_string(body: str) -> bool:
    """An argument may quote a marker."""
    return body.lstrip().startswith("{") and re.sub(r"\\.", "", body).count('"') % 2 == 1
