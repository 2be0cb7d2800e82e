"""Reading a request's body, within limits on its size, its pace and how many large ones are held.

Parsing and tokenizing a body takes several times its size in memory, and a thread. So large bodies
take turns, and the rest of a waiting one stays in its socket. A small body never waits.

Embedding, reranking and audio requests keep their whole input until they are answered. So when its
turn ends, a large one counts against a joint limit on bytes instead.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, Awaitable
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.core.concurrency import FairSemaphore, race, within
from inference.core.failures import Failure, FailureKind
from node.api.common.caller import tenant_of
from node.api.common.pacing import end_paced_turn

MAX_BODY_BYTES = 64 * 2**20
SMALL_BODY_BYTES = 2**20
MAX_LARGE_BODIES = 2  # Being read, parsed or tokenized at once.
MAX_WAIT_SECONDS = 60.0
MAX_HELD_BYTES = 256 * 2**20  # A key's only request may go beyond it.
# An upload has stalled if a period of STALL_SECONDS brings fewer than MIN_PROGRESS_BYTES.
STALL_SECONDS = 15.0
MIN_PROGRESS_BYTES = 64 * 2**10


@dataclass
class HeldInputs:
    """The bytes of large inputs that accepted requests keep in memory."""

    by_tenant: Counter[str] = field(default_factory=Counter)

    @property
    def size(self) -> int:
        return self.by_tenant.total()


LARGE_BODIES = web.AppKey("large_bodies", FairSemaphore)
HELD_INPUTS = web.AppKey("held_inputs", HeldInputs)
_HELD_BYTES = web.RequestKey("held_bytes", int)
_HAS_TURN = web.RequestKey("has_turn", bool)

T = TypeVar("T")


class UploadStalled(Failure):
    """A body stopped arriving. It is answered with a 408, and its connection is closed."""

    def __init__(self) -> None:
        message = (
            f"The upload stalled: under {MIN_PROGRESS_BYTES // 2**10} KiB of the body came in "
            f"{STALL_SECONDS:g} s. Check its Content-Length, and send it again."
        )
        super().__init__(FailureKind.INVALID, message)


def body_too_large() -> Failure:
    return Failure(FailureKind.TOO_LARGE, f"The body may be {MAX_BODY_BYTES // 2**20} MiB at most.")


async def read_body(request: web.Request) -> bytearray:
    """The whole body. A chunked or compressed one counts as large once enough of it has come."""
    body = bytearray()

    async def read_past(size: int) -> bool:
        """Read until the body ends or exceeds `size`, and return whether it exceeds it."""
        while len(body) <= size and (chunk := await request.content.readany()):
            body.extend(chunk)
        return len(body) > size

    is_large = _declared_size(request) > SMALL_BODY_BYTES
    if is_large or await _unless_stalled(request, read_past(SMALL_BODY_BYTES)):
        await take_turn(request)
        request.content.set_read_chunk_size(SMALL_BODY_BYTES)  # Pauses the socket less often.
        if await _unless_stalled(request, read_past(MAX_BODY_BYTES)):
            raise body_too_large()
    return body


async def read_form(request: web.Request) -> dict[str, object]:
    """The fields of a form. One of unknown size counts as large, since aiohttp reads it whole."""
    is_compressed = "Content-Encoding" in request.headers
    if is_compressed or not 0 < _declared_size(request) <= SMALL_BODY_BYTES:
        await take_turn(request)
    try:
        return dict(await _unless_stalled(request, request.post()))
    except ValueError as error:
        raise Failure(FailureKind.INVALID, f"The body is not a valid form: {error}.") from error


async def collect(request: web.Request, texts: AsyncIterable[str]) -> list[str]:
    """Stored `texts` that a request refers to. If they come to a large body, it takes a turn."""
    collected, size = [], 0
    async for text in texts:
        collected.append(text)
        await take_turn_if_large(request, size := size + len(text))
    return collected


async def take_turn_if_large(request: web.Request, size: int) -> None:
    """Take a turn if `size` bytes, which the request has brought in by reference, are large."""
    if size > SMALL_BODY_BYTES:
        await take_turn(request)


async def take_turn(request: web.Request) -> None:
    """Wait until this request may hold a large body, or raise a 429. Keys take turns."""
    if request.get(_HAS_TURN):
        return
    if not await within(MAX_WAIT_SECONDS, request.app[LARGE_BODIES].acquire(tenant_of(request))):
        message = f"This body waited {MAX_WAIT_SECONDS:g} s behind other large ones. Try again."
        raise Failure(FailureKind.BUSY, message)
    request[_HAS_TURN] = True


def end_turn(request: web.Request) -> None:
    """Let the next body in. Call it once the request is accepted, before any long work."""
    end_paced_turn(request)
    if request.pop(_HAS_TURN, False):
        request.app[LARGE_BODIES].release(tenant_of(request))


def hold_input(request: web.Request, decoded_bytes: int = 0) -> None:
    """End the turn, and count the body and `decoded_bytes` until the answer, or raise a 429."""
    if not request.get(_HAS_TURN):
        return
    held, size = request.app[HELD_INPUTS], request.content.total_bytes + decoded_bytes
    tenant, before = tenant_of(request), request.get(_HELD_BYTES, 0)
    if held.by_tenant[tenant] > before and held.size - before + size > MAX_HELD_BYTES:
        message = (
            f"Large embedding, reranking and audio inputs may come to {MAX_HELD_BYTES // 2**20} "
            "MiB at once on a node. Try again when others have been answered."
        )
        raise Failure(FailureKind.BUSY, message)
    held.by_tenant[tenant] += size - before
    request[_HELD_BYTES] = size
    end_turn(request)


@web.middleware
async def release_large_body(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that ends a request's turn however it ends, and frees a body that was refused."""
    try:
        return await handler(request)
    except Failure as refusal:
        if request.get(_HAS_TURN) or request.get(_HELD_BYTES):
            # Its frames hold the body, in reference cycles that are only seldom collected.
            refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
        raise
    finally:
        end_turn(request)
        if size := request.pop(_HELD_BYTES, 0):
            request.app[HELD_INPUTS].by_tenant[tenant_of(request)] -= size


def _declared_size(request: web.Request) -> int:
    """The Content-Length, or 0 if there is none. One over the limit is refused unread."""
    if (size := request.content_length or 0) > MAX_BODY_BYTES:
        raise body_too_large()
    return size


async def _unless_stalled(request: web.Request, reading: Awaitable[T]) -> T:
    async def watch() -> NoReturn:
        while True:
            before = request.content.total_bytes
            await asyncio.sleep(STALL_SECONDS)
            progress = request.content.total_bytes - before
            if progress < MIN_PROGRESS_BYTES and not request.content.is_eof():
                raise UploadStalled

    return await (reading if request.content.is_eof() else race(reading, watch()))
