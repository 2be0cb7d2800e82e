"""Sends synthesized speech as it is made: one audio file, as bytes or as server-sent events."""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from subprocess import PIPE

from aiohttp import web

from inference.backend.multimodal.audio_files import (
    PCM_RATE,
    encoder_command,
    pcm_bytes,
    wav_header,
)
from inference.core.failures import Failure, FailureKind, as_failure
from inference.core.jobs import Sound
from node.api.common.body import Json
from node.api.openai.completion_base import error_body

log = logging.getLogger(__name__)

READ_BYTES = 2**16


async def encode_stream(sounds: AsyncGenerator[Sound], file_format: str) -> AsyncGenerator[bytes]:
    """The pieces of one file that holds all of `sounds`. None is yielded before the first sound."""
    async with aclosing(sounds):
        first = await anext(sounds)
        rate = PCM_RATE if file_format == "pcm" else first.rate

        async def pcm() -> AsyncGenerator[bytes]:
            header = wav_header(rate) if file_format == "wav" else b""
            yield header + await asyncio.to_thread(pcm_bytes, first, rate)
            async for sound in sounds:
                yield await asyncio.to_thread(pcm_bytes, sound, rate)

        is_raw = file_format in ("wav", "pcm")
        pieces = pcm() if is_raw else _through(encoder_command(file_format, rate), pcm())
        async with aclosing(pieces):
            async for piece in pieces:
                if piece:
                    yield piece


async def _through(command: list[str], pieces: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    """What `command` writes as it reads `pieces`. Files encoded apart would not join up."""
    encoder = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    stdin, stdout = encoder.stdin, encoder.stdout
    assert stdin and stdout

    async def feed() -> None:
        try:
            with suppress(ConnectionError):  # The encoder has exited, and its status tells.
                async with aclosing(pieces):
                    async for piece in pieces:
                        stdin.write(piece)
                        await stdin.drain()
        finally:
            stdin.close()

    feeder = asyncio.create_task(feed())
    try:
        while encoded := await stdout.read(READ_BYTES):
            yield encoded
        await feeder
        if await encoder.wait():
            raise Failure(FailureKind.INTERNAL, "ffmpeg could not encode the audio. Ask for wav.")
    finally:
        feeder.cancel()
        if encoder.returncode is None:
            encoder.kill()
        await asyncio.gather(feeder, stdout.read(), encoder.wait(), return_exceptions=True)


async def stream_bytes(
    request: web.Request, pieces: AsyncGenerator[bytes], content_type: str
) -> web.StreamResponse:
    """Write `pieces` as a chunked body. An error before the first of them gets its own status.

    Audio has no place for a later error, so the connection is closed with the body unfinished.
    """
    response = web.StreamResponse(headers={"Content-Type": content_type, "X-Accel-Buffering": "no"})
    try:
        async with aclosing(pieces):
            async for piece in pieces:
                await response.prepare(request)
                await response.write(piece)
    except ConnectionError:  # The client has hung up.
        pass
    except Exception as error:
        if response.prepared and request.transport:
            log.warning("A stream of audio was cut short: %s", as_failure(error).kind.name)
            request.transport.close()
        raise
    return response


class SpeechEvents:
    """A StreamWriter for OpenAI's `speech.audio.*` events. An empty piece marks the file's end."""

    stream_type = "text/event-stream"

    @staticmethod
    async def of(pieces: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece
        yield b""

    def opening(self) -> str:
        return ""

    def frames(self, event: bytes) -> str:
        if not event:
            return _frame({"type": "speech.audio.done"})
        return _frame({"type": "speech.audio.delta", "audio": base64.b64encode(event).decode()})

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure_frames(self, failure: Failure) -> str:
        return _frame({"type": "error", **error_body(failure)})

    def streams_failure(self, failure: Failure) -> bool:
        return False


def _frame(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"
