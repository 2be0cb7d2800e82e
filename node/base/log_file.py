"""The log in a node's home: writing and rotating it, and reading it back."""

import fcntl
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_BYTES = 10 * 10**6  # Then the log replaces the older one, and a new log begins.
FOLLOW_SECONDS = 0.2
STDOUT, STDERR = 1, 2


def log_path(home: Path) -> Path:
    return home / "service.log"


def _older(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def _is_open_on(descriptor: int, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


class LogFile(logging.Handler):
    """Appends to a home's log, which other nodes may write and rotate too.

    launchd points a service's standard streams at the log, and they follow each rotation. A log
    that cannot be written, as on a full disk, is no reason for a node to fail.
    """

    def __init__(self, home: Path) -> None:
        super().__init__()
        self._path = log_path(home)
        self.streams = [each for each in (STDOUT, STDERR) if _is_open_on(each, self._path)]
        self.write("")  # Rotates the log of a service that fails before it logs anything.

    def emit(self, record: logging.LogRecord) -> None:
        self.write(self.format(record) + "\n")

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(self._path, "ab", opener=_open_private) as file:
                file.write(text.encode(errors="replace"))
                file.flush()
                if file.tell() > MAX_BYTES:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    if _is_open_on(file.fileno(), self._path):  # No other node was quicker.
                        self._path.replace(_older(self._path))
            for stream in self.streams:
                if not _is_open_on(stream, self._path):
                    with open(self._path, "ab", opener=_open_private) as file:
                        os.dup2(file.fileno(), stream)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def read_log(home: Path, count: int, *, follow: bool = False) -> Iterator[str]:
    """The log's last `count` lines. With `follow`, then each new one, across rotations."""
    path, backlog = log_path(home), deque[bytes](maxlen=count)
    with suppress(FileNotFoundError), _older(path).open("rb") as file:
        backlog.extend(file)
    is_first = True
    while is_first or follow:
        try:
            file = path.open("rb")
        except FileNotFoundError:
            yield from _drained(backlog)
        else:
            with file:
                if is_first:
                    backlog.extend(file)
                    yield from _drained(backlog)
                is_current = follow
                while is_current:  # One more read after a rotation gets the last lines.
                    time.sleep(FOLLOW_SECONDS)
                    is_current = _is_open_on(file.fileno(), path)
                    yield from (line.decode(errors="replace") for line in file)
        is_first = False
        time.sleep(FOLLOW_SECONDS if follow else 0)


def _drained(lines: deque[bytes]) -> Iterator[str]:
    while lines:
        yield lines.popleft().decode(errors="replace")
