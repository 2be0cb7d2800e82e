"""The child process that decodes a video file with OpenCV. `video_files` runs it by its path.

It first writes a line of JSON: why it can decode no video, or null. On stdin it gets a line, [the
file's size, the most frames to count], and then the file. It answers with a line, [frames, frames a
second, width, height]. It then gets a line, [frame indices, width, height], and answers with those
frames as RGB bytes, stopping at any that it cannot read.
"""

import io
import json
import os
import sys
from typing import IO, Any

MAX_SKIPPED_FRAMES = 250  # Up to a usual keyframe interval, decoding on is quicker than seeking.


def _why_unusable() -> str | None:
    try:
        import cv2
    except ImportError as error:
        return f"OpenCV cannot be imported ({error})"
    has_ffmpeg = cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG)
    return None if has_ffmpeg else "its OpenCV was built without FFmpeg"


def _write_line(sink: IO[bytes], value: object) -> None:
    sink.write(f"{json.dumps(value)}\n".encode())
    sink.flush()


def _open(data: bytes) -> Any:
    import cv2

    capture = cv2.VideoCapture(io.BytesIO(data), cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
    if not capture.isOpened():
        sys.exit(1)
    return capture


def _decode(source: IO[bytes], sink: IO[bytes]) -> None:
    import cv2

    size, max_count = json.loads(source.readline())
    capture = _open(data := source.read(size))
    count, fps = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    shape = [int(capture.get(n)) for n in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
    if count <= 0:  # A recording that was written as a stream, as browsers do, states no length.
        count = next((at for at in range(max_count) if not capture.grab()), max_count)
        capture = _open(data)
    _write_line(sink, [count, fps, *shape])

    indices, width, height = json.loads(source.readline())
    position = 0
    for index in indices:
        if not 0 <= index - position <= MAX_SKIPPED_FRAMES:
            capture.set(cv2.CAP_PROP_POS_FRAMES, position := index)
        for _ in range(index - position):
            capture.grab()
        is_read, frame = capture.read()
        if not is_read:
            return
        position = index + 1
        if frame.shape[:2] != (height, width):
            frame = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
        sink.write(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB).tobytes())


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as sink:
        os.dup2(2, 1)  # OpenCV logs to stdout, where its lines would pass for pixels.
        _write_line(sink, why := _why_unusable())
        if not why:
            _decode(sys.stdin.buffer, sink)
    os._exit(0)  # The status tells whether the frames are whole, so no clean-up may change it.


if __name__ == "__main__":
    main()
