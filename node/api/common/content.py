"""A message's text and images, parsed from any dialect's content parts."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from inference.core.failures import Failure, FailureKind
from inference.core.request import IMAGE_MARK, UNSEEN_IMAGE, Message


@dataclass(frozen=True)
class Unreadable:
    """A part that no model here can be given, such as a PDF or an image's URL.

    It is refused in the user's newest messages. Elsewhere the model reads `note` in its place:
    clients send their history again and again, so refusing would end the conversation.
    """

    reason: str
    note: str


Part = str | bytes | Unreadable  # Bytes are an image file.

_ROLES = {"developer": "system", "function": "tool"}
_IMAGE_FILE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftyp", re.S)
# Claude Code puts this line in its system prompt. It changes with each request, which would defeat
# the prefix cache. Proxies carry it into the other dialects.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.I | re.M)
_NOT_AN_IMAGE = Unreadable(
    "an image must be a picture as a data URL or base64, never a path; "
    "--allow-image-urls allows http(s) links",
    UNSEEN_IMAGE,
)


def inline_image(source: Any) -> bytes | Unreadable:
    """The image file in a data URL or in bare base64. Nothing is fetched, and no file is opened."""
    encoded = re.sub(r"^data:[^,]*,", "", source.strip()) if isinstance(source, str) else ""
    image = _from_base64(encoded)
    return image if _IMAGE_FILE.match(image) else _NOT_AN_IMAGE


def _from_base64(encoded: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(encoded + "==")  # Takes either alphabet, and line breaks.
    except ValueError:
        return b""


def parts_of(content: Any) -> tuple[Part, ...]:
    """The parts of a message's content, which is a string, one part or a list of parts."""
    if not isinstance(content, str | list | tuple | dict):
        raise ValueError("must be a string or a list of parts")
    listed = content if isinstance(content, list | tuple) else [content]
    return tuple(part for given in listed for part in _parts(given))


def _parts(given: Any) -> Iterator[Part]:
    match given:
        case {"type": "document" | "search_result"}:
            yield from _document(given)
        case {"type": "file", "file": dict(file)} | ({"type": "input_file"} as file):
            yield from _text_file(file, given["type"])
        case _:
            yield _part(given)


def _part(part: Any) -> Part:
    match part:
        case bytes() | Unreadable():
            return part
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": {"url": source}} | {"image_url": source}:
            return inline_image(source)
        case {"type": "image" | "input_image"}:
            source = part.get("source")
            return inline_image(source.get("data") if isinstance(source, dict) else None)
        case {"type": "text" | "input_text" | "output_text"} if part.get("text") is None:
            return ""
        case {"type": str(kind)} if "text" not in part:
            return unreadable(kind)
    raise ValueError("each part must be a string, or an object with a type and its text")


def _document(block: dict[str, Any]) -> Iterator[Part]:
    """Anthropic's document or search result, if it is text: its labels, and then its content."""
    labels = (block.get(key) for key in ("title", "source", "context"))
    yield from (label for label in labels if isinstance(label, str))
    match block:
        case {"source": {"type": "text", "data": content}}:
            yield from parts_of(content)
        case {"source": {"type": "content", "content": content}} | {"content": content}:
            yield from parts_of(content)
        case _:
            yield unreadable(block["type"])
    match block:
        case {"citations": {"enabled": True}}:
            yield Unreadable("citations are not supported", "")


def _text_file(file: dict[str, Any], kind: str) -> Iterator[Part]:
    """OpenAI's file, if it is inline text: its name, and then its content."""
    header, _, encoded = str(file.get("file_data")).partition(",")
    if re.fullmatch(r"data:(text/|application/json).*;base64", header[:200]):
        yield str(file.get("filename") or "")
        yield _from_base64(encoded).decode(errors="replace")
    else:
        yield unreadable(kind)


def unreadable(kind: str) -> Unreadable:
    return Unreadable(
        f"this part of type {kind[:40]!r} cannot be read; send its content as text or an image",
        f"[A part of type {kind[:40]!r} is left out: this server cannot read it.]",
    )


def refuse_unreadable(field: str, messages: Sequence[tuple[str, Iterable[Part]]]) -> None:
    """Raise a 400 for an unreadable part in the user's messages since the last reply.

    `messages` has the role and the parts of each entry of the request's `field`.
    """
    for index in newest_user_messages([role for role, _ in messages]):
        if part := next((p for p in messages[index][1] if isinstance(p, Unreadable)), None):
            param = f"{field}.{index}.content"
            raise Failure(FailureKind.INVALID, f"{param}: {part.reason}.", param)


def newest_user_messages(roles: Sequence[object]) -> list[int]:
    last_reply = max((i for i, role in enumerate(roles) if role == "assistant"), default=-1)
    return [index for index in range(last_reply + 1, len(roles)) if roles[index] == "user"]


def result_of(output: Any) -> tuple[Part, ...]:
    """The parts of a tool's result. Other JSON becomes text."""
    with suppress(ValueError):
        if isinstance(output, str | list):
            return parts_of(output)
    return (json.dumps(output, ensure_ascii=False),)


Result = Annotated[tuple[Part, ...], PlainValidator(result_of)]
Content = Annotated[tuple[Part, ...], PlainValidator(parts_of, json_schema_input_type=str | list)]
Image = Annotated[bytes | Unreadable, PlainValidator(inline_image, json_schema_input_type=str)]


def message_of(role: str, parts: Iterable[Part], **fields: Any) -> Message:
    """Join `parts` into a message: a newline between texts, and `IMAGE_MARK` for each image."""
    role = _ROLES.get(role, role)
    readable = (part.note if isinstance(part, Unreadable) else part for part in parts)
    if role == "system":
        readable = (_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in readable)
    content, images, after_text = [], [], False
    for part in filter(None, readable):
        if isinstance(part, str):
            content.append("\n" * after_text + part.replace(IMAGE_MARK, "\ufffd"))
        else:
            content.append(IMAGE_MARK)
            images.append(part)
        after_text = isinstance(part, str)
    return Message(role, "".join(content), tuple(images), **fields)
