"""Splits long audio and text at their pauses, so that each chunk is one short job."""

import re
import textwrap
from collections.abc import Iterator

import numpy as np

from inference.core.jobs import Sound

CHUNK_SECONDS = 30  # Whisper's window.
SEARCH_SECONDS = 10  # The end of a chunk, which is searched for its quietest moment.
CHUNK_CHARACTERS = 300
MIN_CHUNK_CHARACTERS = 12  # Models speak a lone word badly, so it joins the next sentence.

_SENTENCE_END = re.compile(
    r"(?<=[.!?])\s+|(?<=[.!?][\"')\u201d])\s+|(?<=[\u3002\uff01\uff1f])|\n\s*\n"
)
_ABBREVIATION = re.compile(r"\b(Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-Z])\.$")


def duration(sound: Sound) -> float:
    """The length in seconds. A sample is a float32, of 4 bytes."""
    return len(sound.samples) / 4 / sound.rate


def split_sound(sound: Sound) -> Iterator[Sound]:
    """Chunks of at most CHUNK_SECONDS, each cut at the quietest fifth of a second near its end."""
    samples, rate, frame = np.frombuffer(sound.samples, np.float32), sound.rate, sound.rate // 5
    while len(samples) > CHUNK_SECONDS * rate:
        first = (CHUNK_SECONDS - SEARCH_SECONDS) * rate
        frames = samples[first:][: SEARCH_SECONDS * 5 * frame].reshape(-1, frame)
        cut = first + int(np.abs(frames).sum(axis=1).argmin()) * frame + frame // 2
        yield Sound(samples[:cut].tobytes(), rate)
        samples = samples[cut:]
    yield Sound(samples.tobytes(), rate)


def split_text(text: str) -> list[str]:
    """The sentences, each cut between words if it is over CHUNK_CHARACTERS."""
    chunks: list[str] = []
    for sentence in _SENTENCE_END.split(text):
        for part in textwrap.wrap(sentence, CHUNK_CHARACTERS):
            if chunks and _should_join(chunks[-1], part):
                chunks[-1] += f" {part}"
            else:
                chunks.append(part)
    return chunks or [text]


def _should_join(chunk: str, part: str) -> bool:
    """Whether `part` is spoken with the chunk before it. One with no word gives nothing to say."""
    runs_on = len(chunk) < MIN_CHUNK_CHARACTERS or _ABBREVIATION.search(chunk)
    has_words = all(any(map(str.isalnum, each)) for each in (chunk, part))
    return bool(runs_on or not has_words) and len(chunk + part) < CHUNK_CHARACTERS
