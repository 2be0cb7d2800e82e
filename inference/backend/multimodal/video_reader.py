"""The child process that decodes a video file with OpenCV. `video_files` runs it by its path.

On stdin it gets a line of JSON, [the file's size, the most frames to count], and then the file. It
answers with a line, [frames, frames a second, width, height]. It then gets a line, [frame indices,
width, height], and answers with those frames as RGB bytes, stopping at any that it cannot read.
"""

import io
import json
import sys
from typing import Any

import cv2

MAX_SKIPPED_FRAMES = 250  # Up to a usual keyframe interval, decoding on is quicker than seeking.


def _open(data: bytes) -> Any:
    capture = cv2.VideoCapture(io.BytesIO(data), cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
    if not capture.isOpened():
        sys.exit(1)
    return capture


def main() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    size, max_count = json.loads(source.readline())
    capture = _open(data := source.read(size))
    count, fps = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    shape = [int(capture.get(n)) for n in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
    if count <= 0:  # A recording that was written as a stream, as browsers do, states no length.
        count = next((at for at in range(max_count) if not capture.grab()), max_count)
        capture = _open(data)
    print(json.dumps([count, fps, *shape]), flush=True)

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


if __name__ == "__main__":
    main()
