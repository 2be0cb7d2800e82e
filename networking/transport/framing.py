"""How a reply is divided into gRPC messages, called frames here, with as few copies as possible.

A small reply is one frame: a tag, and its bytes. A large one is a frame with another tag and its
size, and then its bytes alone, in parts.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

INLINE_BYTES = 512 * 2**10  # Up to this size, copying a reply is quicker than one more frame.
PART_BYTES = 64 * 2**20
MAX_REPLY_BYTES = 2 * 2**30

_INLINE_TAG, _SIZE_TAG = b"\0", b"\1"


class FramingError(Exception):
    """A reply is too large, or its frames do not make a whole."""


def to_frames(reply: bytes) -> Iterator[bytes]:
    """A reply of one part is not copied, and a larger one a part at a time."""
    if len(reply) <= INLINE_BYTES:
        yield _INLINE_TAG + reply
        return
    _check_size(len(reply))
    yield _SIZE_TAG + len(reply).to_bytes(8, "little")
    for start in range(0, len(reply), PART_BYTES):
        yield reply[start : start + PART_BYTES]


async def read_reply(read: Callable[[], Awaitable[object]]) -> bytes | None:
    """The next reply, or None at the end. `read` gives the next frame, or no bytes at the end."""
    if not isinstance(frame := await read(), bytes):
        return None
    if frame.startswith(_INLINE_TAG):
        return frame[1:]
    _check_size(missing := int.from_bytes(frame[1:9], "little"))
    parts = []
    while missing > 0:
        if not isinstance(part := await read(), bytes):
            raise FramingError("a reply ended before its last part")
        parts.append(part)
        missing -= len(part)
    if missing:
        raise FramingError("a reply is longer than it said")
    # A large join releases the GIL.
    return parts[0] if len(parts) == 1 else await asyncio.to_thread(b"".join, parts)


def _check_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise FramingError(f"a reply may take {MAX_REPLY_BYTES // 2**20} MiB at most")
