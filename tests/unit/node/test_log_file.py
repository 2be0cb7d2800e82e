"""A home's log is rotated, and a reader loses no line."""

import os
from itertools import islice

import pytest

from node.base import log_file
from node.base.log_file import LogFile, log_path, read_log


@pytest.fixture(autouse=True)
def small_log(monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 20)
    monkeypatch.setattr(log_file, "FOLLOW_SECONDS", 0)


def test_two_nodes_share_a_bounded_log_that_can_be_followed(tmp_path):
    writers, lines = (LogFile(tmp_path), LogFile(tmp_path)), [f"line {n}\n" for n in range(20)]
    writers[0].write("first\n")
    followed = read_log(tmp_path, 5, follow=True)
    assert next(followed) == "first\n"
    for start in range(0, 20, 2):
        for writer, line in zip(writers, lines[start : start + 2], strict=True):
            writer.write(line)
        assert list(islice(followed, 2)) == lines[start : start + 2]
    followed.close()
    assert list(read_log(tmp_path, 3)) == lines[-3:]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 60


def test_a_service_s_own_output_follows_a_rotation(tmp_path, monkeypatch):
    with log_path(tmp_path).open("ab") as stream:
        monkeypatch.setattr(log_file, "STDERR", stream.fileno())
        LogFile(tmp_path).write("more than the limit allows\n")
        os.write(stream.fileno(), b"a crash\n")
    assert log_path(tmp_path).read_text() == "a crash\n"
