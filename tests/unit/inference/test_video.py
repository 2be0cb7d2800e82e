"""Sampling a video file's frames within limits, and where a step may end in its tokens."""

import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inference.backend.multimodal import video_files
from inference.backend.multimodal.video_files import VideoHeader, decode_video
from inference.core.failures import Failure
from inference.core.request import (
    MediaFile,
    PlacedMedia,
    chunk_end,
    chunk_start,
    longest_unsplit_span,
)
from inference.processing.multimodal import Mark, MultiModalProcessor, Placeholder
from tests.support.clips import video_file


def every_frame(header):
    return range(header.frames)


def test_a_long_video_is_sampled_evenly_and_scaled_to_fit(monkeypatch):
    monkeypatch.setattr(video_files, "MAX_SAMPLED_PIXELS", 64 * 56 * 28)
    video = decode_video(video_file(0, frames=127), every_frame)
    assert video.header == VideoHeader(127, 4, 112, 56)
    assert video.indices == list(range(0, 127, 2))
    assert video.frames.shape == (64, 28, 56, 3)


@pytest.mark.slow
def test_seeking_and_decoding_on_give_the_same_frame():
    data = video_file(0, frames=400)
    sought = decode_video(data, lambda _: [0, 390]).frames
    assert np.array_equal(sought, decode_video(data, lambda _: [0, 200, 390]).frames[::2])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg makes the file")
def test_a_recording_that_states_no_length_is_counted():
    command = "ffmpeg -v error -f lavfi -i testsrc=d=2:r=5:s=64x48 -live 1 -f webm -"
    video = decode_video(subprocess.check_output(command.split()), every_frame)
    assert video.frames.shape == (10, 48, 64, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: video_file(0, frames=601, fps=1), "may last 600 seconds"),
        (lambda: video_file(0, frames=1, size=(4096, 2320)), "4096 x 2304"),
        (lambda: video_file(0)[:-400], "damaged"),
        (lambda: b"", "damaged"),
    ],
    ids=["long", "huge", "cut short", "empty"],
)
def test_a_bad_video_is_refused_by_its_header(make, reason):
    with pytest.raises(Failure, match=reason):
        decode_video(make(), lambda _: pytest.fail("frames were chosen"))


def test_a_slow_decoder_is_stopped(monkeypatch):
    monkeypatch.setattr(video_files, "TIMEOUT_SECONDS", 0)
    with pytest.raises(Failure, match="to decode"):
        decode_video(video_file(0), every_frame)


@pytest.mark.slow
def test_opencvs_log_is_not_taken_for_frames(monkeypatch):
    plain = decode_video(video_file(0), every_frame).frames
    monkeypatch.setenv("OPENCV_LOG_LEVEL", "DEBUG")
    assert np.array_equal(decode_video(video_file(0), every_frame).frames, plain)


def test_a_broken_opencv_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    (tmp_path / "cv2.py").write_text("raise ImportError('no libGL')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Failure, match=r"can decode no video.*no libGL"):
        decode_video(video_file(0), every_frame)


def test_a_nodes_models_process_one_video_at_a_time():
    running, most, overlapped = [], [], threading.Event()

    def make_placeholder(file):
        running.append(file)
        most.append(len(running))
        if len(running) > 1:
            overlapped.set()
        overlapped.wait(0.02)
        running.remove(file)
        return Placeholder("#", (1,))

    def read(number):
        marks = {"video": Mark("video", "#")}
        processor = MultiModalProcessor(None, False, marks, make_placeholder, 2, 0)
        return processor.unreadable([MediaFile("video", bytes([number]))])

    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(read, range(4)))
    assert most == [1] * 4


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    import cv2

    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp4").write_bytes(video_file(0))
    playlist = b"ffconcat version 1.0\nfile private.mp4\n"
    with pytest.raises(Failure, match="is not MP4"):
        decode_video(playlist, every_frame)
    (tmp_path / "playlist").write_bytes(playlist)
    assert cv2.VideoCapture("playlist").read()[0], "Unrestricted, OpenCV would have followed it."


def test_a_step_ends_only_between_a_videos_frames():
    video = [PlacedMedia(None, "ab", 10, 3010, cuts=(1000, 2000))]
    assert [chunk_end(video, at) for at in (10, 11, 1010, 2500)] == [10, 1010, 1010, 3010]
    assert chunk_start(video, 2500) == 2010
    assert longest_unsplit_span(video) == 1000
