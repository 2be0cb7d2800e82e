"""Writing a streamed response, with keep-alives while no event arrives."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Protocol, TypeVar

from aiohttp import web

from inference.core.failures import Failure, as_failure

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)


class StreamWriter(Protocol[T_contra]):
    """Formats a stream's events as text. `Exchange` is one, and describes each method."""

    stream_type: str

    def opening(self) -> str: ...

    def frames(self, event: T_contra) -> str: ...

    def keep_alive(self) -> str: ...

    def failure_frames(self, failure: Failure) -> str: ...

    def streams_failure(self, failure: Failure) -> bool: ...


async def stream(
    request: web.Request,
    writer: StreamWriter[T],
    events: AsyncGenerator[T],
    idle_seconds: float | None = None,
    comment: Callable[[], str] = str,
) -> web.StreamResponse:
    """Write `events` to the client as they arrive.

    The 200 is held back until the first event or keep-alive. An error before then is raised, and
    gets its own HTTP status; a later one is written into the stream. A keep-alive is sent after
    `idle_seconds` without an event, by default KEEP_ALIVE_SECONDS, and `comment()` goes before it.
    """
    headers = {"Content-Type": writer.stream_type, "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers | {"X-Accel-Buffering": "no"})

    clock = asyncio.get_running_loop().time
    written_at = clock()

    def keep_alive() -> str:
        return comment() + writer.keep_alive()

    async def begin() -> None:
        if not response.prepared:
            await response.prepare(request)
            await response.write(writer.opening().encode())

    with suppress(ConnectionError):  # The client has hung up.
        try:
            async with aclosing(_with_idle_ticks(events, idle_seconds)) as ticking:
                async for event in ticking:
                    await begin()
                    frames = keep_alive() if event is None else writer.frames(event)
                    # A dialect may hold events back for minutes, as Ollama does a call's arguments.
                    if not frames and clock() - written_at >= KEEP_ALIVE_SECONDS:
                        frames = writer.keep_alive()
                    if frames:
                        written_at = clock()
                        await response.write(frames.encode())
        except ConnectionError:
            raise
        except Exception as error:
            if not (response.prepared or writer.streams_failure(as_failure(error))):
                raise
            if not isinstance(error, Failure):
                log.exception("A stream failed")
            await begin()
            await response.write(writer.failure_frames(as_failure(error)).encode())
    return response


async def _with_idle_ticks(
    events: AsyncGenerator[T], seconds: float | None
) -> AsyncGenerator[T | None]:
    """Yield `events`, and None whenever `seconds` or else KEEP_ALIVE_SECONDS pass without one.

    A single task iterates `events`, since a generator that holds timeouts or task groups cannot
    move between tasks.
    """
    queue = asyncio.Queue[T | Exception](1)

    async def pump() -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    await queue.put(event)
            await queue.put(StopAsyncIteration())
        except Exception as error:  # noqa: BLE001 (raised again below)
            await queue.put(error)

    task = asyncio.create_task(pump())
    try:
        while True:
            item = None
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds or KEEP_ALIVE_SECONDS):
                    item = await queue.get()
            if isinstance(item, StopAsyncIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        task.cancel()
        await asyncio.wait([task])
