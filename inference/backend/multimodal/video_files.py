"""Samples frames from a video file. No MLX is called, so any thread may.

The file is decoded in a child process, so that a decoder that hangs or crashes takes no node down.
"""

import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from inference.core.failures import Failure, FailureKind

MAX_SECONDS = 600
MAX_SOURCE_FRAMES = 120 * MAX_SECONDS
MAX_FRAME_PIXELS = 4096 * 2304
MAX_FRAMES = 64  # That are sampled.
MAX_SAMPLED_PIXELS = 2**25  # Of all the sampled frames, which are scaled down to fit.
TIMEOUT_SECONDS = 30
MAX_READERS = 2  # Child processes at once. The ingress needs one at most, so a head has the other.

# FFmpeg has formats that name other files and URLs, such as HLS and concat. None is listed here,
# and with no protocol allowed it can read nothing but the bytes that it is given.
_FFMPEG_OPTIONS = "format_whitelist;mov,matroska,avi|protocol_whitelist;none"
_READER = Path(__file__).with_name("video_reader.py")
_readers = threading.Semaphore(MAX_READERS)


@dataclass(frozen=True)
class VideoHeader:
    """What a video file states of itself."""

    frames: int
    fps: float
    width: int
    height: int


@dataclass(frozen=True)
class Video:
    """The frames sampled from a video file."""

    header: VideoHeader
    indices: list[int]  # Of each frame, in the file.
    frames: np.ndarray  # RGB uint8, [frames, height, width, 3].


def decode_video(data: bytes, choose_frames: Callable[[VideoHeader], Sequence[int]]) -> Video:
    """The frames at the indices that `choose_frames` gives. Raises a Failure for a bad file."""
    with _readers, _reader() as child:
        to_reader, from_reader = child.stdin, child.stdout
        assert to_reader and from_reader
        if why := json.loads(from_reader.readline()):
            message = f"A node can decode no video: {why}. Reinstall opencv-python there."
            raise Failure(FailureKind.INVALID, message, "messages")
        _send(to_reader, [len(data), MAX_SOURCE_FRAMES + 1], data)
        header = VideoHeader(*json.loads(from_reader.readline()))
        _check(header)
        indices = evenly(choose_frames(header), MAX_FRAMES)
        scaled = _scaled_to_fit(header, len(indices))
        _send(to_reader, [indices, scaled.width, scaled.height])
        pixels = np.frombuffer(from_reader.read(), np.uint8)
        frames = pixels.reshape(-1, scaled.height, scaled.width, 3)
        if child.wait() or not len(frames):
            raise ValueError("the reader crashed, or no frame can be read")
    return Video(header, indices[: len(frames)], frames)


def evenly(indices: Sequence[int], count: int) -> list[int]:
    """At most `count` of `indices`, evenly spaced from the first to the last."""
    places = np.linspace(0, len(indices) - 1, min(count, len(indices))).round()
    return [int(indices[int(place)]) for place in places]


def _check(header: VideoHeader) -> None:
    if not all(each > 0 for each in (header.frames, header.fps, header.width, header.height)):
        raise ValueError("its header is incomplete")
    if header.width * header.height > MAX_FRAME_PIXELS:
        message = "A video's frames may have 4096 x 2304 pixels at most. Scale it down."
        raise Failure(FailureKind.TOO_LARGE, message, "messages")
    if header.frames > min(MAX_SOURCE_FRAMES, MAX_SECONDS * header.fps):
        message = f"A video may last {MAX_SECONDS} seconds, and have {MAX_SOURCE_FRAMES} frames."
        raise Failure(FailureKind.TOO_LARGE, message, "messages")


def _scaled_to_fit(header: VideoHeader, count: int) -> VideoHeader:
    scale = min(1, math.sqrt(MAX_SAMPLED_PIXELS / (max(1, count) * header.width * header.height)))
    width, height = (max(1, int(side * scale)) for side in (header.width, header.height))
    return replace(header, width=width, height=height)


def _send(pipe: IO[bytes], line: object, data: bytes = b"") -> None:
    pipe.write(f"{json.dumps(line)}\n".encode())
    pipe.write(data)
    pipe.flush()


@contextmanager
def _reader() -> Iterator[subprocess.Popen[bytes]]:
    """A reader's process. If its answer breaks off, this raises a Failure."""
    child = subprocess.Popen(
        [sys.executable, "-P", _READER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENCV_FFMPEG_CAPTURE_OPTIONS": _FFMPEG_OPTIONS},
    )
    is_late = threading.Event()

    def time_out() -> None:
        is_late.set()
        child.kill()

    timer = threading.Timer(TIMEOUT_SECONDS, time_out)
    timer.start()
    try:
        yield child
    except (ValueError, BrokenPipeError) as error:
        if not is_late.is_set():
            message = "A video is damaged, or is not MP4, MOV, WebM, Matroska or AVI."
            raise Failure(FailureKind.INVALID, message, "messages") from error
    finally:
        timer.cancel()
        child.kill()
        with suppress(BrokenPipeError), child:  # Closes its pipes, and waits for it.
            pass
    if is_late.is_set():
        message = f"A video took over {TIMEOUT_SECONDS} s to decode. Send a shorter or smaller one."
        raise Failure(FailureKind.TOO_LARGE, message, "messages")
