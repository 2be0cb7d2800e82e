"""Reads and writes audio files, with mlx-audio's codecs or ffmpeg. No MLX is called."""

import io
import shutil
import struct
import subprocess
import tempfile

import numpy as np
from miniaudio import MiniaudioError
from mlx_audio import audio_io

from inference.backend.compat.audio_models import audio_format
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import Sound

PCM_RATE = 24_000  # Hz. OpenAI's rate for raw PCM, which has no header to state one.
TIMEOUT_SECONDS = 120  # For ffmpeg to decode a file.

_BUILT_IN = ("wav", "mp3", "flac")
# Left to guess the format, ffmpeg might take a file for a playlist, and open what that names.
_DEMUXERS = {"m4a": "mov", "webm": "matroska", "ogg": "ogg", "aac": "aac", "caf": "caf"}
_DEMUXERS |= {"aiff": "aiff", "aifc": "aiff"}
_ENCODERS = {
    "mp3": "-b:a 128k -f mp3",
    "opus": "-c:a libopus -b:a 128k -page_duration 100000 -f opus",
    "aac": "-f adts",
    "flac": "-f flac",
}


def decode_sound(data: bytes, rate: int, max_seconds: int, param: str = "file") -> Sound:
    """An audio file as mono samples at `rate` Hz. A Failure names the request's field `param`."""
    try:
        samples = _read(data, rate, max_seconds + 1)
    except (ValueError, RuntimeError, MiniaudioError, subprocess.SubprocessError) as error:
        message = f"{param}: the audio is damaged, or is not WAV, MP3, FLAC, M4A, Ogg or WebM."
        if not shutil.which("ffmpeg"):
            message += " The last three need ffmpeg, which this node lacks."
        raise Failure(FailureKind.INVALID, message, param) from error
    if len(samples) > max_seconds * rate:
        limit = f"{max_seconds // 60} minutes" if max_seconds >= 120 else f"{max_seconds} seconds"
        raise Failure(FailureKind.TOO_LARGE, f"{param}: the audio may last {limit}.", param)
    if len(samples) < rate // 10:
        message = f"{param}: the audio must last at least 0.1 seconds."
        raise Failure(FailureKind.INVALID, message, param)
    return Sound(samples.tobytes(), rate)


def _read(data: bytes, rate: int, seconds: int) -> np.ndarray:
    """The first `seconds` of a file, as float32."""
    if (file_format := audio_format(data)) in _BUILT_IN:
        samples, _ = audio_io.read(
            io.BytesIO(data), False, "float32", rate, nchannels=1, duration=seconds
        )
        return np.asarray(samples)
    if file_format not in _DEMUXERS or not shutil.which("ffmpeg"):
        raise ValueError("there is no decoder for it")
    with tempfile.NamedTemporaryFile() as file:  # An M4A's index may come last, so ffmpeg seeks.
        file.write(data)
        file.flush()
        source = f"-v error -nostdin -protocol_whitelist file -f {_DEMUXERS[file_format]} -i"
        # `-t` cuts by timestamps, which can jump, so `asetpts` makes them count samples.
        sink = f"-vn -af asetpts=N/SR/TB -t {seconds} -ac 1 -ar {rate} -f s16le pipe:1"
        command = ["ffmpeg", *source.split(), file.name, *sink.split()]
        pcm = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
    return np.asarray(np.frombuffer(pcm, "<i2") / np.float32(32768))


def check_encodable(file_format: str) -> None:
    """Raises a Failure if `file_format` needs ffmpeg, and this node has none."""
    if file_format in _ENCODERS and not shutil.which("ffmpeg"):
        message = f"response_format: {file_format} needs ffmpeg on this node. wav and pcm do not."
        raise Failure(FailureKind.INVALID, message, "response_format")


def encode_sound(sound: Sound, file_format: str) -> bytes:
    """The whole file."""
    if file_format == "pcm":
        return pcm_bytes(sound, PCM_RATE)
    pcm = pcm_bytes(sound, sound.rate)
    if file_format == "wav":
        return wav_header(sound.rate, len(pcm)) + pcm
    return subprocess.check_output(encoder_command(file_format, sound.rate), input=pcm)


def encoder_command(file_format: str, rate: int) -> list[str]:
    """The ffmpeg command that encodes PCM from its stdin to its stdout, as the samples arrive."""
    source = f"-v error -probesize 32 -analyzeduration 0 -f s16le -ar {rate} -ac 1 -i pipe:0"
    return f"ffmpeg {source} -flush_packets 1 {_ENCODERS[file_format]} pipe:1".split()


def pcm_bytes(sound: Sound, rate: int) -> bytes:
    """The samples at `rate` Hz, as 16-bit little-endian integers."""
    return bytes((resampled(sound, rate).clip(-1, 1) * 32767).astype("<i2").tobytes())


def wav_header(rate: int, size: int | None = None) -> bytes:
    """The header for `size` bytes of mono PCM. A stream's states the largest size, as is usual."""
    whole, data = (2**32 - 1, 2**32 - 1) if size is None else (size + 36, size)
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return b"RIFF%bWAVEfmt %bdata%b" % (struct.pack("<I", whole), layout, struct.pack("<I", data))


def resampled(sound: Sound, rate: int) -> np.ndarray:
    """The float32 samples at `rate` Hz."""
    samples = np.frombuffer(sound.samples, np.float32)
    if rate == sound.rate or not len(samples):
        return samples
    from mlx_audio.resample import resample_audio_array  # SciPy takes a second to import.

    return np.asarray(resample_audio_array(samples, sound.rate, rate))
