"""Keeps a message's text from being tokenized as a model's control tokens.

Otherwise a message that quotes a chat template could end its own turn, or add an image placeholder
that has no image.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import TypeVar, cast

from inference.core.request import Chat, Message

T = TypeVar("T")

# `Tokenizer.encode` removes this, and tokenizes the text on each side of it separately.
# It is two Unicode noncharacters, which real text does not contain, even as escapes.
SEPARATOR = "\ufdd1" * 2


def restore_separators(prompt: str) -> str:
    """Undoes the escaping of separators by templates that print a list, or write ASCII JSON."""
    return prompt.replace(ascii(SEPARATOR).strip("'"), SEPARATOR)


class ControlTokenEscaper:
    """Breaks up each control token in a chat's text, with a SEPARATOR after its first letter."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        branches = _trie_patterns(name for name in control_tokens if len(name) > 1)
        self._first_letters = re.compile(
            "|".join(f"{first}(?={suffix})" for first, suffix in branches) or "(?!)"
        )

    def escape_chat(self, chat: Chat) -> Chat:
        """`chat` with its messages, tool calls and tool definitions escaped."""
        tools = (
            replace(
                t,
                description=self.escape_text(t.description),
                parameters=self.escape_json(t.parameters),
            )
            for t in chat.tools
        )
        return replace(
            chat, messages=tuple(map(self._escape_message, chat.messages)), tools=tuple(tools)
        )

    def _escape_message(self, message: Message) -> Message:
        return replace(
            message,
            content=self.escape_text(message.content),
            name=self.escape_text(message.name),
            reasoning=self.escape_text(message.reasoning),
            calls=tuple(replace(c, arguments=self.escape_json(c.arguments)) for c in message.calls),
        )

    def escape_text(self, text: str) -> str:
        return self._first_letters.sub(rf"\g<0>{SEPARATOR}", text)

    def escape_json(self, value: T) -> T:
        match value:
            case str():
                return cast(T, self.escape_text(value))
            case list():
                return cast(T, [self.escape_json(each) for each in value])
            case dict():
                return cast(
                    T,
                    {self.escape_json(key): self.escape_json(each) for key, each in value.items()},
                )
        return value


def _trie_patterns(names: Iterable[str]) -> list[tuple[str, str]]:
    """Pairs of regular expressions: a first letter of `names`, and the suffixes that follow it.

    The patterns nest as a trie, which stays quick with thousands of names.
    """
    branches = []
    for letter, group in groupby(sorted(names), lambda name: name[0]):
        suffixes = [name[1:] for name in group]
        subtrie = _trie_patterns(suffixes) if all(suffixes) else []
        branches.append(
            (re.escape(letter), f"(?:{'|'.join(first + suffix for first, suffix in subtrie)})")
        )
    return branches
