"""The bodies of OpenAI's audio routes, and transcripts as JSON, text or subtitles."""

import html
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Literal

from pydantic import Field, field_validator

from inference.core.jobs import Segment
from node.api.common.body import Body

SoundFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
_CONTENT_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}

# OpenAI's clients must name one of these voices. Each stands for the model's default voice.
_OPENAI_VOICES = frozenset(
    {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage"}
    | {"shimmer", "verse"}
)


def content_type_of(file_format: str) -> str:
    return _CONTENT_TYPES.get(file_format, f"audio/{file_format}")


class Speech(Body):
    """Text to speak."""

    model: str | None = None
    input: str = Field(max_length=4096, pattern=r"\S")
    # The pattern keeps out paths, which some models would open as a file.
    voice: str | None = Field(None, pattern=r"^[\w, -]{0,64}$")
    speed: float = Field(1.0, ge=0.25, le=4)
    instructions: str | None = Field(None, max_length=4096)
    response_format: SoundFormat = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool | None = None

    @property
    def streams(self) -> bool:
        """By default only a WAV comes whole, since programs rely on the length in its header."""
        return self.response_format != "wav" if self.stream is None else self.stream

    @field_validator("voice")
    @classmethod
    def _default_voice(cls, voice: str) -> str | None:
        return None if voice in _OPENAI_VOICES else voice


class Processing(Body):
    """The form fields that go with an audio file to process."""

    model: str | None = None
    response_format: SoundFormat = "wav"


class Dialogue(Body):
    """The form fields that go with an audio file to reply to."""

    model: str | None = None
    instructions: str | None = Field(None, max_length=4096)
    response_format: SoundFormat | Literal["json"] = "wav"


class Transcription(Body):
    """The form fields that go with an audio file to transcribe or translate."""

    model: str | None = None
    language: str | None = Field(None, max_length=40)
    prompt: str | None = Field(None, max_length=4096)
    temperature: float = Field(0.0, ge=0, le=1)
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: bool = False

    @field_validator("language")
    @classmethod
    def _without_region(cls, language: str) -> str:
        return language.strip().lower().replace("_", "-").partition("-")[0]

    @field_validator("stream")
    @classmethod
    def _refuse_streaming(cls, stream: bool) -> bool:
        if stream:
            raise ValueError("transcripts come whole")
        return stream

    def answer(
        self, segments: Sequence[Segment], language: str | None, seconds: float
    ) -> tuple[str, str]:
        """The transcript in `response_format`, and its content type."""
        text = "".join(segment.text for segment in segments).strip()
        match self.response_format:
            case "text":
                return f"{text}\n", "text/plain"
            case "srt":
                cues = (f"{number}\n{_cue(s, ',')}" for number, s in enumerate(segments, 1))
                return "".join(cues), "text/plain"
            case "vtt":
                return "WEBVTT\n\n" + "".join(_cue(s, ".") for s in segments), "text/vtt"
        details = {
            "language": language,
            "duration": seconds,
            "segments": [{"id": index, **asdict(s)} for index, s in enumerate(segments)],
        }
        body = {"text": text, **(details if self.response_format == "verbose_json" else {})}
        return json.dumps(body), "application/json"


def _cue(segment: Segment, decimal_mark: str) -> str:
    """One subtitle. The decimal mark is "," in SRT and "." in WebVTT."""

    def timestamp(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        clock = f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"
        return f"{clock}{decimal_mark}{milliseconds:03}"

    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if decimal_mark == "." else text  # WebVTT has markup.
    return f"{timestamp(segment.start)} --> {timestamp(segment.end)}\n{text}\n\n"
