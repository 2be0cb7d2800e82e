"""A child process that never outlives this one."""

import asyncio
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

_PACKAGES = Path(__file__).parents[2]
# The pipe closes however we die. The child cannot watch it itself: it may be stopped, or in MLX.
_GUARD = 'read _; kill -9 "$0"'


@asynccontextmanager
async def spawned(module: str, sockets: Sequence[socket.socket]) -> AsyncIterator[Process]:
    """`sockets` move to the child, which gets their numbers as its arguments."""
    numbers = [each.fileno() for each in sockets]
    async with AsyncExitStack() as running:
        # In sessions of their own, so that Ctrl-C leaves them working while the node drains.
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, *map(str, numbers)),
            stdin=DEVNULL,
            pass_fds=numbers,
            cwd=_PACKAGES,
            start_new_session=True,
        )
        running.push_async_callback(_end, child)
        for each in sockets:
            each.close()
        guard = await asyncio.create_subprocess_exec(
            "/bin/sh", "-c", _GUARD, str(child.pid), stdin=PIPE, start_new_session=True
        )
        running.push_async_callback(_end, guard)
        yield child


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()
