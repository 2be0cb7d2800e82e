"""Where later chats will part from this one: caches that cannot be trimmed need snapshots there."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from inference.failure import Failure
from inference.request import Chat, Message
from inference.text.tokenizer import Tokenizer

_QUESTION, _ANSWER = Message("user", "probe-question"), Message("assistant", "probe-answer")


def marks_in(
    chat: Chat, length: int, tokenizer: Tokenizer, arguments: Mapping[str, Any]
) -> tuple[int, ...]:
    """The end of the system prompt, and of what a further turn leaves as it is.

    `length` is the chat's, in tokens. Each mark is a token early, since the last may merge.
    """

    def render(*messages: Message) -> str:
        return tokenizer.render(replace(chat, messages=messages, continues=False), arguments)[0]

    def count(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    system = list(takewhile(lambda message: message.role == "system", chat.messages))
    users = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    turn = chat.messages[users[-1] if users else 0 :]
    try:
        opening = render(*system, _QUESTION).partition(_QUESTION.content)[0]
        now, later = render(*turn), render(*turn, _ANSWER, _QUESTION)
    except Failure:
        return ()
    rewritten = now[len(commonprefix([now, later])) :]  # noqa: RUF071 (text, not paths)
    return count(opening) - 1, length - count(rewritten) - 1
