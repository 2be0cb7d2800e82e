"""Prompt lookup: text that has begun to repeat goes on as it did before."""

from itertools import cycle, islice

from inference.drafting.drafter import Ask
from inference.request import Tokens, searchable

MATCHES = (2, 4, 8, 16, 32)  # Tokens. The longest that is found wins, and of those the latest.


class Lookup:
    is_free = True

    def __init__(self) -> None:
        self._sequence, self._text = -1, ""

    async def draft(self, ask: Ask) -> Tokens:
        if ask.sequence != self._sequence:
            self._sequence, self._text = ask.sequence, ""
        self._text += searchable(ask.known[len(self._text) :])
        text = self._text + searchable(ask.guesses)
        return tuple(map(ord, continuation(text, ask.count)))


def continuation(text: str, count: int) -> str:
    following, end = "", len(text) - 1
    for length in MATCHES:
        if (found := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = found + length
        following = text[end : end + count]
    return "".join(islice(cycle(following), count))  # What reaches the end is a loop.
