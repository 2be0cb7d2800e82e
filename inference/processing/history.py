"""Rewrites a conversation into the forms that a chat template accepts."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile, zip_longest

from inference.core.request import (
    MEDIA_MARK,
    UNREAD_NOTES,
    Chat,
    MediaFile,
    Message,
    Modality,
    Tool,
    ToolCall,
)
from inference.processing.reply_format import ReplyFormat, tool_definition

Messages = Sequence[Message]

_MOVED_NOTES: dict[Modality, str] = {
    "image": "[An image, shown below.]",
    "video": "[A video, shown below.]",
    "audio": "[Audio, given below.]",
}


def _merged(messages: Messages, role: str) -> Message:
    content = "\n\n".join(message.content for message in messages if message.content)
    return Message(role, content, tuple(file for each in messages for file in each.media))


def merge_leading_system(messages: Messages, *, allow_late_system: bool) -> list[Message]:
    """Merges the opening system messages into one. Later ones become the user's, unless allowed.

    They keep their place either way, so that the prompt before them still hits the prefix cache.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages))
    system = [_merged(leading, "system")] if leading else []
    others = messages[len(leading) :]
    return system + list(others if allow_late_system else system_as_user(others))


def names_as_text(messages: Messages) -> list[Message]:
    """Writes each speaker's name before the message's text, for a template that prints none.

    The assistant's is written only if there are several, or the model would copy it into replies.
    """
    assistants = {m.name for m in messages if m.role == "assistant" and m.name}
    roles = ("system", "user", "assistant") if len(assistants) > 1 else ("system", "user")
    return [
        replace(m, content=f"{m.name}: {m.content}", name="") if m.name and m.role in roles else m
        for m in messages
    ]


def cut_points(chat: Chat) -> list[int]:
    """The places before which `without_history` may drop a chat's messages, in order.

    Each is a user's turn, or after the last of those a round of tool calls.
    """
    users = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    last_turn = range(users[-1] + 1 if users else 0, len(chat.messages))
    return users + [index for index in last_turn if chat.messages[index].calls]


def without_history(chat: Chat, cut: int) -> Chat:
    """`chat` from the message `cut` on, with every system message and the user's last one."""
    last_user = max((i for i, m in enumerate(chat.messages) if m.role == "user"), default=-1)
    kept = (
        message
        for index, message in enumerate(chat.messages)
        if index >= cut or index == last_user or message.role == "system"
    )
    return replace(chat, messages=tuple(kept))


def system_as_user(messages: Messages) -> list[Message]:
    return [replace(m, role="user") if m.role == "system" else m for m in messages]


def alternating(messages: Messages) -> list[Message]:
    """Merges messages so that user and assistant take turns, with the user first."""
    messages = merge_leading_system(messages, allow_late_system=False)
    turns = [_merged(list(run), role) for role, run in groupby(messages, lambda m: m.role)]
    first = int(turns[0].role == "system")
    if first == len(turns) or turns[first].role != "user":
        turns.insert(first, Message("user", ""))
    return turns


def results_in_call_order(messages: Messages) -> Iterator[Message]:
    """Matches each tool result to a call, and makes each turn's nth result answer its nth call.

    Most templates print no ids, so position is all that a model can go by. A result that has no
    call, as when a client trims its history, becomes a user message.
    """
    for turn in _assistant_turns(messages):
        yield from _turn_in_call_order(turn)


def _assistant_turns(messages: Messages) -> list[Messages]:
    """Splits `messages` before each of the assistant's."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message.role == "assistant"]
    return [messages[start:stop] for start, stop in pairwise([*starts, len(messages)])]


def _turn_in_call_order(turn: Messages) -> list[Message]:
    """`results_in_call_order` for one assistant message and what follows it, up to the next."""
    calls = turn[0].calls if turn[0].role == "assistant" else ()
    answers = _match_results(calls, turn)
    ordered = [_result_as_text(m) if m.role == "tool" else m for m in turn]
    # The results swap places among themselves, so any message between them stays where it is.
    for place, call in zip(sorted(answers.values()), sorted(answers), strict=True):
        ordered[place] = replace(turn[answers[call]], call_id=calls[call].id)
    if answers:  # Unanswered calls go last, where no result lines up with them.
        order = sorted(range(len(calls)), key=lambda call: call not in answers)
        ordered[0] = replace(turn[0], calls=tuple(calls[call] for call in order))
    return ordered


def _match_results(calls: Sequence[ToolCall], turn: Messages) -> dict[int, int]:
    """Maps the index of each answered call to that of its result in `turn`.

    Results are matched by id first. Some clients give none, so the rest are matched by the tool's
    name, and then in order.
    """
    answers: dict[int, int] = {}
    places = [place for place, message in enumerate(turn) if message.role == "tool"]
    for call_keys, result_keys in (
        ([call.id for call in calls], [message.call_id for message in turn]),
        ([call.name for call in calls], [message.name for message in turn]),
        ([""] * len(calls), [""] * len(turn)),
    ):
        unanswered: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, key in enumerate(call_keys):
            if index not in answers:
                unanswered[key].append(index)
        matched = set(answers.values())
        for place in places:
            if place not in matched and (waiting := unanswered[result_keys[place]]):
                answers[waiting.popleft()] = place
    return answers


def one_call_per_turn(messages: Messages) -> list[Message]:
    """Splits parallel tool calls into assistant turns of one call, each followed by its result.

    The results must be in their calls' order.
    """
    turns: list[Message] = []
    for first, *rest in _assistant_turns(messages):
        calling = [replace(first, calls=first.calls[:1])]
        calling += [Message("assistant", "", calls=(call,)) for call in first.calls[1:]]
        results = [message for message in rest if message.role == "tool"]
        turns += [message for pair in zip_longest(calling, results) for message in pair if message]
        turns += [message for message in rest if message.role != "tool"]
    return turns


def short_id(call_id: str) -> str:
    """A call id of nine letters or digits, which is all that Mistral's templates accept."""
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def calls_as_text(messages: Messages, reply_format: ReplyFormat) -> Iterator[Message]:
    """Writes tool calls and their results into message content, for a template that drops them."""
    for message in messages:
        if message.role == "tool":
            yield _result_as_text(message)
            continue
        arguments = (json.dumps(call.arguments, ensure_ascii=False) for call in message.calls)
        calls = map(reply_format.format_call, (call.name for call in message.calls), arguments)
        yield replace(message, content="\n".join(filter(None, [message.content, *calls])), calls=())


def preambles_as_reasoning(messages: Messages) -> list[Message]:
    """Moves the text before a tool call into the reasoning: gpt-oss's template takes only one."""
    return [
        replace(m, content="", reasoning="\n".join(filter(None, [m.reasoning, m.content])))
        if m.calls
        else m
        for m in messages
    ]


def media_only_from(roles: Collection[str], messages: Messages) -> list[Message]:
    """Moves the media of all but `roles` to a new user message, after any tool results."""
    turns: list[Message] = []
    moved: tuple[MediaFile, ...] = ()
    for message, following in zip_longest(messages, messages[1:]):
        if message.role in roles:
            turns.append(message)
        else:
            moved += message.media
            turns.append(_with_notes(message, message.media, _MOVED_NOTES))
        if moved and not (following and following.role in ("system", "tool")):
            turns.append(Message("user", MEDIA_MARK * len(moved), moved))
            moved = ()
    return turns


def tools_as_text(tools: Sequence[Tool], reply_format: ReplyFormat) -> Message:
    """A system message that lists `tools` and shows how to call one."""
    listed = (json.dumps(tool_definition(tool)["function"], ensure_ascii=False) for tool in tools)
    example = reply_format.format_call("NAME", '{"PARAMETER": VALUE}')
    return Message(
        "system", "\n".join(["You have tools:", *listed, "To call one, write:", example])
    )


def without_unreadable_media(
    messages: Messages, unreadable: Collection[MediaFile]
) -> list[Message]:
    """Replaces each `unreadable` file with a note, except in the user's newest messages.

    Those stay, so that the request is refused. Refusing a file in the history or in a tool's
    result would make every later turn of the chat fail too.
    """
    last_reply = max((i for i, m in enumerate(messages) if m.role == "assistant"), default=-1)
    return [
        message
        if message.role == "user" and index > last_reply
        else _with_notes(message, unreadable, UNREAD_NOTES)
        for index, message in enumerate(messages)
    ]


def _with_notes(
    message: Message, files: Collection[MediaFile], notes: dict[Modality, str]
) -> Message:
    """`message` with a note in place of each of `files`."""
    content, *pieces = message.content.split(MEDIA_MARK, len(message.media))
    for file, piece in zip(message.media, pieces, strict=True):
        content += (notes[file.modality] if file in files else MEDIA_MARK) + piece
    kept = tuple(file for file in message.media if file not in files)
    return replace(message, content=content, media=kept)


def _result_as_text(message: Message) -> Message:
    return Message("user", f"<tool_response>\n{message.content}\n</tool_response>", message.media)
