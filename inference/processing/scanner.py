"""A cursor over text that arrives in chunks, for parsers that are written as generators.

Such a parser reads as if it had the whole text. Wherever the text so far does not decide its next
move, it yields, and is resumed when there is more. So its result is the same wherever chunks break.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

T = TypeVar("T")
Parser = Generator[None, None, T]
Write = Callable[[str], object]

END = "\ufdd2"  # A noncharacter, which stands after the last chunk so that patterns can match it.
SPACE = r"\s{0,64}"  # Bounded, since text that may begin a match is read again with each chunk.


class Malformed(ValueError):
    """The text does not have the syntax that a parser expects."""


class Scanner:
    """The unread part of a text. No pattern given to it may match more when the text grows."""

    def __init__(self) -> None:
        self._text, self._at, self._is_closed = "", 0, False

    def feed(self, chunk: str) -> None:
        self._text, self._at = self.unread + chunk.replace(END, "\ufffd"), 0

    def close(self) -> None:
        self._text, self._is_closed = self._text + END, True

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def put_back(self, text: str) -> None:
        """Moves the cursor back over `text`, which is what it has just passed."""
        self._text, self._at = text + self.unread, 0

    def peek(self, pattern: Pattern[str]) -> Parser[Match[str] | None]:
        """The match of `pattern` at the cursor, if any. The cursor stays."""
        while True:
            found = pattern.match(self._text, self._at, partial=not self._is_closed)
            if not (found and found.partial):
                return found
            yield

    def take(self, pattern: Pattern[str]) -> Parser[Match[str] | None]:
        """The match of `pattern` at the cursor, if any. The cursor moves past it."""
        if found := (yield from self.peek(pattern)):
            self._at = found.end()
        return found

    def expect(self, pattern: Pattern[str]) -> Parser[Match[str]]:
        if not (found := (yield from self.take(pattern))):
            raise Malformed
        return found

    def until(self, pattern: Pattern[str], write: Write = len) -> Parser[Match[str]]:
        """Moves to the start of the next match of `pattern`, and writes the text as it passes."""
        while True:
            found = pattern.search(self._text, self._at, partial=not self._is_closed)
            if self._is_closed and not found:
                raise Malformed
            start, self._at = self._at, found.start() if found else len(self._text)
            if start < self._at:
                write(self._text[start : self._at])
            if found and not found.partial:
                return found
            yield
