"""The one thread that calls MLX, whose streams and lazy arrays belong to their thread."""

import asyncio
import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

EXIT_SECONDS = 2.0


class Executor:
    """Runs jobs in order. Unlike a ThreadPoolExecutor's, a long job cannot hold up exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self.jobs_done = 0
        threading.Thread(target=self._work, name="mlx", daemon=True).start()
        atexit.register(self._settle)

    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Queue `job` now, so that it follows the one before without waiting for the event loop."""
        future: Future[T] = Future()
        self._jobs.put((partial(job, *args, **kwargs), future))
        return asyncio.wrap_future(future)

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.submit(job, *args, **kwargs)

    def _settle(self) -> None:
        """A thread that is inside MLX when the interpreter ends aborts the process."""
        idle: Future[int] = Future()
        self._jobs.put((int, idle))
        wait([idle], timeout=EXIT_SECONDS)

    def _work(self) -> None:
        while True:
            # A call of its own, so that no local keeps the last job's arrays alive.
            _run(*self._jobs.get())
            self.jobs_done += 1


def _run(job: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:  # noqa: BLE001 (raised again where the job is awaited)
            future.set_exception(error)
