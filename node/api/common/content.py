"""A message's text, images, video and audio, parsed from any dialect's content parts."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator

from inference.backend.multimodal.audio_files import wav_header
from inference.core.failures import Failure, FailureKind
from inference.core.request import MEDIA_MARK, UNREAD_NOTES, MediaFile, Message, Modality


@dataclass(frozen=True)
class Unreadable:
    """A part that no model here can be given, such as a PDF or an image's URL.

    It is refused in the user's newest messages. Elsewhere the model reads `note` in its place:
    clients send their history again and again, so refusing would end the conversation.
    """

    reason: str
    note: str


Part = str | MediaFile | Unreadable

_ROLES = {"developer": "system", "function": "tool"}
_FIRST_BYTES: dict[Modality, bytes] = {
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM|II\*\0|MM\0\*|....ftyp",
    "video": rb"....(ftyp|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "audio": rb"RIFF....WAVE|ID3|\xff[\xe0-\xff]|fLaC|OggS|....ftyp|\x1a\x45\xdf\xa3",
}
# Claude Code puts this line in its system prompt. It changes with each request, which would defeat
# the prefix cache. Proxies carry it into the other dialects.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.I | re.M)
_EXPECTED: dict[Modality, str] = {
    "image": "an image must be a picture as a data URL or base64, never a path; "
    "--allow-image-urls allows http(s) links",
    "video": "a video must be MP4, MOV, WebM, Matroska or AVI as a data URL or base64, "
    "never a path or a link",
    "audio": "audio must be WAV, MP3, FLAC, M4A, Ogg or WebM as a data URL or base64, "
    "never a path or a link",
}


def inline_image(source: Any) -> MediaFile | Unreadable:
    return _media_file("image", _inline_bytes(source))


def _inline_bytes(source: Any) -> bytes:
    """The bytes in a data URL or in bare base64. Nothing is fetched, and no file is opened."""
    encoded = re.sub(r"^data:[^,]*,", "", source.strip()) if isinstance(source, str) else ""
    return _from_base64(encoded)


def _media_file(modality: Modality, data: bytes) -> MediaFile | Unreadable:
    if re.match(_FIRST_BYTES[modality], data, re.S):
        return MediaFile(modality, data)
    return Unreadable(_EXPECTED[modality], UNREAD_NOTES[modality])


def _inline_audio(source: Any, audio_format: Any) -> MediaFile | Unreadable:
    """An audio file. The Responses API also takes raw PCM, whose rate is in `audio_format`."""
    data = _inline_bytes(source)
    match audio_format:
        case {"type": "audio/pcm", "sample_rate": int(rate)} if 8_000 <= rate <= 48_000:
            is_inline = str(source).startswith("data:")
            data = wav_header(rate, len(data)) + data if is_inline else b""
        case {"type": "audio/pcm"}:
            return Unreadable("PCM needs a sample_rate of 8000 to 48000", UNREAD_NOTES["audio"])
    return _media_file("audio", data)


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
            yield from _file(file, given["type"])
        case _:
            yield _part(given)


def _part(part: Any) -> Part:
    match part:
        case MediaFile() | Unreadable():
            return part
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": {"url": source}} | {"image_url": source}:
            return inline_image(source)
        case {"video_url": {"url": source}} | {"video_url": source}:
            return _media_file("video", _inline_bytes(source))
        case (
            {"input_audio": {"data": source}}
            | {"audio_url": {"url": source}}
            | {"audio_url": source}
        ):
            return _inline_audio(source, part.get("format"))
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


def _file(file: dict[str, Any], kind: str) -> Iterator[Part]:
    """OpenAI's file, if it is inline: video, audio, or a text's name and then its content."""
    header, _, encoded = str(file.get("file_data")).partition(",")
    if re.fullmatch(r"data:(text/|application/json).*;base64", header[:200]):
        yield str(file.get("filename") or "")
        yield _from_base64(encoded).decode(errors="replace")
    elif header.startswith("data:video/"):
        yield _media_file("video", _from_base64(encoded))
    elif header.startswith("data:audio/"):
        yield _media_file("audio", _from_base64(encoded))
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
Image = Annotated[MediaFile | Unreadable, PlainValidator(inline_image, json_schema_input_type=str)]


def message_of(role: str, parts: Iterable[Part], **fields: Any) -> Message:
    """Join `parts` into a message: a newline between texts, and `MEDIA_MARK` for each file."""
    role = _ROLES.get(role, role)
    readable = (part.note if isinstance(part, Unreadable) else part for part in parts)
    if role == "system":
        readable = (_BILLING_LINE.sub("", p) if isinstance(p, str) else p for p in readable)
    content, media, after_text = [], [], False
    for part in filter(None, readable):
        if isinstance(part, str):
            content.append("\n" * after_text + part.replace(MEDIA_MARK, "\ufffd"))
        else:
            content.append(MEDIA_MARK)
            media.append(part)
        after_text = isinstance(part, str)
    return Message(role, "".join(content), tuple(media), **fields)
