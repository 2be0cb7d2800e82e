"""The handlers of the audio routes: transcription, speech, processing and spoken dialogue."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace

from aiohttp import web

from inference.backend.multimodal.audio_files import check_encodable, decode_sound, encode_sound
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import (
    Converse,
    Job,
    ProcessAudio,
    Segment,
    Sound,
    Speak,
    Transcribe,
)
from inference.core.spec import ModelKind
from inference.processing.speech_chunks import duration, split_sound, split_text
from node.api.common.body import Json
from node.api.common.handler import RunJob, job_runner
from node.api.common.http import read_json
from node.api.common.streaming import stream
from node.api.common.uploads import hold_input, read_form, take_turn
from node.api.openai.audio import (
    Dialogue,
    Processing,
    Speech,
    Transcription,
    content_type_of,
)
from node.api.openai.audio_stream import SpeechEvents, encode_stream, stream_bytes

routes = web.RouteTableDef()

# The sample rate at which an upload is decoded, and its greatest length in seconds.
TRANSCRIPTION_LIMITS = 16_000, 2 * 3600
PROCESSING_LIMITS = 48_000, 20 * 60
DIALOGUE_LIMITS = 16_000, 2 * 60
SHORT_SOUND_SECONDS = 60  # A longer sound is a large input, however small its file.


@routes.post("/v1/audio/transcriptions")
async def transcribe(request: web.Request) -> web.Response:
    """Speech to text, in the language that is spoken."""
    fields, file = await _read_form(request)
    return await _transcribe(request, Transcription.parse(fields), file, translate=False)


@routes.post("/v1/audio/translations")
async def translate(request: web.Request) -> web.Response:
    """Speech to text, translated into English."""
    fields, file = await _read_form(request)
    return await _transcribe(request, Transcription.parse(fields), file, translate=True)


async def _transcribe(
    request: web.Request, body: Transcription, file: bytes, *, translate: bool
) -> web.Response:
    """Run one job for each chunk. The first chunk with speech sets the language, if none is set."""
    _, run_job = await job_runner(request, body.model, ModelKind.TRANSCRIPTION)
    sound = await _decode(request, file, *TRANSCRIPTION_LIMITS)
    segments, language, offset = list[Segment](), body.language, 0.0
    for chunk in split_sound(sound):
        result = await run_job(
            Transcribe(chunk, translate, language, body.prompt, body.temperature)
        )
        segments += [
            replace(s, start=offset + s.start, end=offset + s.end) for s in result.segments
        ]
        language = language or (result.language if result.segments else None)
        offset += duration(chunk)
    text, content_type = body.answer(segments, language, offset)
    return web.Response(text=text, content_type=content_type)


@routes.post("/v1/audio/speech")
async def speak(request: web.Request) -> web.StreamResponse:
    """Text to speech, sent sentence by sentence."""
    body = Speech.parse(await read_json(request))
    _, run_job = await job_runner(request, body.model, ModelKind.SPEECH)
    check_encodable(file_format := body.response_format)
    texts = split_text(body.input)
    sounds = _sounds(run_job, (Speak(t, body.voice, body.speed, body.instructions) for t in texts))
    if body.stream_format == "sse":
        pieces = encode_stream(sounds, file_format)
        return await stream(request, SpeechEvents(), SpeechEvents.of(pieces))
    if body.streams and len(texts) > 1:
        pieces = encode_stream(sounds, file_format)
        return await stream_bytes(request, pieces, content_type_of(file_format))
    return await _file_response([sound async for sound in sounds], file_format)


@routes.post("/v1/audio/process")
async def process(request: web.Request) -> web.Response:
    """Speech to speech, such as removing noise."""
    fields, file = await _read_form(request)
    body = Processing.parse(fields)
    _, run_job = await job_runner(request, body.model, ModelKind.AUDIO)
    check_encodable(body.response_format)
    sound = await _decode(request, file, *PROCESSING_LIMITS)
    sounds = _sounds(run_job, map(ProcessAudio, split_sound(sound)))
    return await _file_response([each async for each in sounds], body.response_format)


@routes.post("/v1/audio/dialogue")
async def converse(request: web.Request) -> web.Response:
    """A spoken reply to what is said in a file."""
    fields, file = await _read_form(request)
    body = Dialogue.parse(fields)
    _, run_job = await job_runner(request, body.model, ModelKind.DIALOGUE)
    check_encodable(body.response_format)
    sound = await _decode(request, file, *DIALOGUE_LIMITS)
    reply = await run_job(Converse(sound, body.instructions))
    assert reply.sound
    if body.response_format != "json":
        return await _file_response([reply.sound], body.response_format)
    audio = base64.b64encode(await asyncio.to_thread(encode_sound, reply.sound, "wav")).decode()
    return web.json_response({"text": reply.text, "audio": audio})


async def _sounds(run_job: RunJob, jobs: Iterable[Job]) -> AsyncGenerator[Sound]:
    """Run `jobs` in turn, and yield the audio of each."""
    for job in jobs:
        if sound := (await run_job(job)).sound:
            yield sound


async def _file_response(parts: list[Sound], file_format: str) -> web.Response:
    """Answer with `parts` joined into one file."""
    sound = Sound(b"".join(part.samples for part in parts), parts[0].rate)
    body = await asyncio.to_thread(encode_sound, sound, file_format)
    return web.Response(body=body, content_type=content_type_of(file_format))


async def _decode(request: web.Request, file: bytes, rate: int, max_seconds: int) -> Sound:
    """Decode an upload. A long one takes a turn for that, and its samples count as held input."""
    try:
        return await asyncio.to_thread(decode_sound, file, rate, SHORT_SOUND_SECONDS)
    except Failure as failure:
        if failure.kind is not FailureKind.TOO_LARGE:
            raise
    await take_turn(request)
    sound = await asyncio.to_thread(decode_sound, file, rate, max_seconds)
    hold_input(request, len(sound.samples))
    return sound


async def _read_form(request: web.Request) -> tuple[Json, bytes]:
    """The text fields of a multipart form that are not empty, and the bytes of its `file`."""
    form = await read_form(request)
    if not isinstance(file := form.get("file"), web.FileField):
        message = "file: send the audio as a file in multipart/form-data, as `curl -F file=@a.mp3`."
        raise Failure(FailureKind.INVALID, message, "file")
    with file.file:
        content = await asyncio.to_thread(file.file.read)
    hold_input(request)
    return {name: value for name, value in form.items() if value and type(value) is str}, content
