"""Reads files past the system's page cache, which would hold memory that no budget counts."""

import errno
import fcntl
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

PAGE = mmap.PAGESIZE
READ_THREADS = 8  # An SSD reaches its speed only with several reads queued.
SAMPLE_BYTES, SAMPLE_READ = 64 * 2**20, 2**20  # What `read_speed` reads: in all, and at a time.


def padded(size: int) -> int:
    """The buffer that `DirectFile.read` needs for `size` bytes at any offset."""
    return (size // PAGE + 2) * PAGE


def aligned_buffer(size: int) -> memoryview:
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


class DirectFile:
    """A file that threads may read at once. It stays readable if it is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._drops_pages = False  # Whether reads go through the cache, and must leave it.
        try:
            self._fd = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
        except OSError as error:
            if error.errno != errno.EINVAL:  # Which says that the file system has no O_DIRECT.
                raise
            self._fd, self._drops_pages = os.open(path, os.O_RDONLY), True
        bypass_cache_on_macos(self._fd)
        self._opened_as = self._version()

    @property
    def was_written(self) -> bool:
        """Whether the file has been written to since it was opened."""
        return self._version() != self._opened_as

    def read(self, offset: int, size: int, buffer: memoryview) -> memoryview:
        """The bytes asked for, as a part of `buffer`, which must begin on a page."""
        first, skipped = offset - offset % PAGE, offset % PAGE
        pages, done = buffer[: -(-(skipped + size) // PAGE) * PAGE], 0
        while done < skipped + size:
            count = os.preadv(self._fd, [pages[done:]], first + done)
            done += count
            if done < skipped + size and (not count or done % PAGE):
                raise OSError(errno.EIO, f"the file ends before byte {offset + size}")
        if sys.platform == "linux" and self._drops_pages:
            os.posix_fadvise(self._fd, first, len(pages), os.POSIX_FADV_DONTNEED)
        return pages[skipped : skipped + size]

    def close(self) -> None:
        os.close(self._fd)

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns  # Not the ctime, which deleting it changes too.


def bypass_cache_on_macos(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_NOCACHE, 1)


def read_speed(path: Path, most: int = SAMPLE_BYTES) -> float:
    """The bytes a second at which parallel reads get up to `most` bytes, from all over a file."""
    size = path.stat().st_size
    count = min(size, most) // SAMPLE_READ
    offsets = [index * (size // count) for index in range(count)]

    def read_all(offsets: list[int], buffer: memoryview) -> None:
        for offset in offsets:
            file.read(offset, SAMPLE_READ, buffer)

    shares = [offsets[thread::READ_THREADS] for thread in range(READ_THREADS)]
    buffers, seconds = [aligned_buffer(padded(SAMPLE_READ)) for _ in shares], []
    with closing(DirectFile(path)) as file, ThreadPoolExecutor(READ_THREADS) as threads:
        for _ in range(2):  # The first round also starts the threads and maps the buffers.
            started = time.perf_counter()
            list(threads.map(read_all, shares, buffers))
            seconds.append(time.perf_counter() - started)
    return count * SAMPLE_READ / min(seconds)
