"""Synthesized speech leaves as it is made, as one file, and a late error is not hidden."""

import asyncio
import shutil

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from inference.backend.multimodal.audio_files import PCM_RATE, decode_sound
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import Sound
from inference.processing.speech_chunks import duration
from node.api.errors import errors_as_json
from node.api.openai.audio_stream import encode_stream, stream_bytes
from scripts.check.speech import word_errors, words_of

SAMPLES = np.random.default_rng(0).normal(0, 0.1, 2 * PCM_RATE).astype(np.float32)
SENTENCE = Sound(SAMPLES.tobytes(), PCM_RATE)
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="it encodes them")
COMPRESSED = [
    pytest.param("mp3", marks=needs_ffmpeg),
    *(pytest.param(n, marks=[needs_ffmpeg, pytest.mark.slow]) for n in ("opus", "aac", "flac")),
]


@pytest.mark.parametrize("file_format", ["wav", *COMPRESSED])
def test_a_sentence_is_sent_before_the_next_is_made(file_format):
    async def run():
        is_heard, file = asyncio.Event(), b""

        async def sounds():
            yield SENTENCE
            await asyncio.wait_for(is_heard.wait(), 60)
            yield SENTENCE

        async for piece in encode_stream(sounds(), file_format):
            if len(file := file + piece) > 10_000:  # More than any header.
                is_heard.set()
        return file

    assert duration(decode_sound(asyncio.run(run()), PCM_RATE, 60)) == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("file_format", ["pcm", COMPRESSED[0]])
def test_an_error_gets_its_status_or_breaks_the_stream(file_format):
    async def handler(request):
        async def sounds():
            if request.query:
                yield SENTENCE
            raise Failure(FailureKind.INVALID, "No such voice.")

        return await stream_bytes(request, encode_stream(sounds(), file_format), "audio/pcm")

    async def run():
        app = web.Application(middlewares=[errors_as_json])
        app.router.add_get("/", handler)
        async with TestClient(TestServer(app)) as client:
            assert (await client.get("/")).status == 400
            with pytest.raises(aiohttp.ClientPayloadError):
                await (await client.get("/?late")).read()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("heard", "errors"),
    [("it's a Warm, day", 0), ("its warm day", 1), ("its a worm day out", 2), ("", 4)],
)
def test_word_errors(heard, errors):
    assert word_errors(words_of("It's a warm day."), words_of(heard)) == errors
