"""Decoding audio files, splitting long audio and text, and the formats of a transcript."""

import shutil
import subprocess

import numpy as np
import pytest

from inference.backend.multimodal.audio_files import decode_sound, encode_sound
from inference.core.failures import Failure
from inference.core.jobs import Segment, Sound
from inference.processing.speech_chunks import duration, split_sound, split_text
from node.api.openai.audio import Transcription

RATE = 16_000


def tone(seconds):
    return (0.5 * np.sin(np.arange(seconds * RATE) * 2 * np.pi * 440 / RATE)).astype(np.float32)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg makes the files")
@pytest.mark.parametrize("suffix", ["wav", "mp3", "m4a", "flac", "webm"])
def test_every_format_gives_the_same_tone(tmp_path, suffix):
    path, plain = tmp_path / f"a.{suffix}", encode_sound(Sound(tone(1).tobytes(), RATE), "wav")
    subprocess.run(["ffmpeg", "-i", "-", "-ac", "2", "-ar", "48000", path], input=plain, check=True)
    samples = np.frombuffer(decode_sound(path.read_bytes(), RATE, 60).samples, np.float32)
    assert len(samples) == pytest.approx(RATE, rel=0.1)
    assert np.abs(np.fft.rfft(samples[:RATE], RATE)).argmax() == 440


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg follows playlists")
def test_ffmpeg_is_not_left_to_guess_a_format(monkeypatch):
    """A file could be a playlist to ffmpeg, and another format by its first bytes."""
    monkeypatch.setattr("inference.backend.multimodal.audio_files.audio_format", lambda _: "m4a")
    with pytest.raises(Failure, match="damaged"):
        decode_sound(encode_sound(Sound(tone(1).tobytes(), RATE), "wav"), RATE, 60)


def test_an_overlong_sound_is_refused():
    with pytest.raises(Failure, match="may last 60 seconds"):
        decode_sound(encode_sound(Sound(tone(62).tobytes(), RATE), "wav"), RATE, 60)


def test_a_long_sound_is_cut_at_its_pause_and_nothing_is_lost():
    samples = tone(70)
    samples[24 * RATE : 25 * RATE] = 0
    chunks = list(split_sound(Sound(samples.tobytes(), RATE)))
    assert 24 < duration(chunks[0]) < 25 and max(map(duration, chunks)) <= 30
    assert b"".join(chunk.samples for chunk in chunks) == samples.tobytes()


def test_a_long_text_is_cut_at_sentences():
    text = " ".join(["This is one sentence."] * 40)
    chunks = split_text(text)
    assert " ".join(chunks) == text
    assert all(len(chunk) <= 300 and chunk.endswith(".") for chunk in chunks)


@pytest.mark.parametrize(
    "sentences",
    [
        ["This is the first.", "Is this the second?", "Yes."],
        ["Hi. I met Dr. Jones at 3.30 today.", 'She said "Come in."', "So I went in."],
        ["--------------- This is a heading.", "That was good! \U0001f642"],
    ],
)
def test_each_sentence_is_spoken_apart(sentences):
    assert split_text(" ".join(sentences)) == sentences


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("text", "a <b>\n"),
        ("json", '{"text": "a <b>"}'),
        ("srt", "1\n00:00:59,500 --> 01:01:01,000\na <b>\n\n"),
        ("vtt", "WEBVTT\n\n00:00:59.500 --> 01:01:01.000\na &lt;b&gt;\n\n"),
    ],
)
def test_transcript_formats(name, expected):
    body = Transcription(response_format=name)
    assert body.answer([Segment(59.5, 3660.9999, " a <b>")], "en", 4000)[0] == expected
