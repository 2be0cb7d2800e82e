"""Video and audio files for tests."""

import base64
import tempfile
from pathlib import Path

import numpy as np

from inference.backend.multimodal.audio_files import encode_sound
from inference.core.jobs import Sound


def video_file(seed, frames=12, fps=4, size=(112, 56)):
    """An MP4 file of random colours, the same for the same seed."""
    import cv2

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.mp4")
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, size)
        for pixels in np.random.default_rng(seed).integers(0, 256, (frames, 4, 8, 3), np.uint8):
            writer.write(cv2.resize(pixels, size))
        writer.release()
        return path.read_bytes()


def sound_file(seed, seconds=1, rate=16_000):
    """A WAV file of noise, the same for the same seed."""
    samples = np.random.default_rng(seed).normal(0, 0.1, int(seconds * rate)).astype(np.float32)
    return encode_sound(Sound(samples.tobytes(), rate), "wav")


def video_part(data):
    """vLLM's content part for an MP4 file."""
    url = f"data:video/mp4;base64,{base64.b64encode(data).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


def audio_part(data):
    """OpenAI's content part for a WAV file."""
    encoded = base64.b64encode(data).decode()
    return {"type": "input_audio", "input_audio": {"data": encoded, "format": "wav"}}
