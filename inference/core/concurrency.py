"""The thread that calls MLX, and small asyncio tools whose errors arrive as plain exceptions."""

import asyncio
import atexit
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

from inference.core.failures import Failure
from inference.core.time_sharing import SharedThread

T = TypeVar("T")

P = ParamSpec("P")

EXIT_SECONDS = 2.0


class Mailbox(Generic[T]):
    """An unbounded queue with one reader. Once closed and empty, reading raises its Failure."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._failure: Failure | None = None
        self._filled = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._filled.set()

    def close(self, failure: Failure) -> None:
        self._failure = self._failure or failure
        self._filled.set()

    async def take_all(self) -> list[T]:
        """Wait for an item, and return all that there are."""
        while not self._items:
            if self._failure:
                raise self._failure
            self._filled.clear()
            await self._filled.wait()
        items, self._items = self._items, []
        return items

    async def __aiter__(self) -> AsyncIterator[T]:
        while True:
            for item in await self.take_all():
                yield item


class Signal:
    """A condition variable without a lock: waiters check their conditions at each notification."""

    def __init__(self) -> None:
        self._notified = asyncio.Event()

    def notify_all(self) -> None:
        self._notified.set()
        self._notified.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._notified.wait()


class FairSemaphore:
    """A semaphore at which tenants take turns, however many waiters each has.

    It has `total` permits in all, of which one tenant may hold `each`.
    """

    def __init__(self, *, total: float = math.inf, each: float = math.inf) -> None:
        self._total, self._each = total, each
        self._held = Counter[str]()
        self._waiters: dict[str, deque[asyncio.Future[None]]] = {}  # The next tenant comes first.

    def locked(self) -> bool:
        return self._held.total() >= self._total

    async def acquire(self, tenant: str = "") -> None:
        granted = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(tenant, deque()).append(granted)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release(tenant)
            raise

    def release(self, tenant: str = "") -> None:
        self._held -= Counter([tenant])
        self._grant()

    @asynccontextmanager
    async def turn(self, tenant: str = "") -> AsyncIterator[None]:
        await self.acquire(tenant)
        try:
            yield
        finally:
            self.release(tenant)

    def _grant(self) -> None:
        """Give each free permit to the waiting tenant that holds the fewest, or else the next."""
        while self._waiters and not self.locked():
            tenant = min(self._waiters, key=self._held.__getitem__)
            if self._held[tenant] >= self._each:
                return
            waiters = self._waiters.pop(tenant)
            if not (first := waiters.popleft()).cancelled():
                first.set_result(None)
                self._held[tenant] += 1
            if waiters:
                self._waiters[tenant] = waiters


async def for_each(items: AsyncIterable[T], work: Callable[[T], Coroutine[Any, Any, None]]) -> None:
    """Start `work` on each item as it comes. The first error cancels the rest, and is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            async for item in items:
                group.create_task(work(item))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def race(*work: Awaitable[T]) -> T:
    """Return or raise as the first to end does, once the others have been cancelled."""
    return (await _wait(work, asyncio.FIRST_COMPLETED))[0]


async def together(*work: Awaitable[T]) -> list[T]:
    """Like asyncio.gather, but the first error cancels the rest before it is raised."""
    return await _wait(work, asyncio.FIRST_EXCEPTION) if work else []


async def _wait(work: tuple[Awaitable[T], ...], until: str) -> list[T]:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
        return [task.result() for task in tasks if task in done]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def within(seconds: float | None, work: Awaitable[object]) -> bool:
    """Whether `work` ended in time. If not, it is cancelled."""
    try:
        async with asyncio.timeout(seconds):
            await work
    except TimeoutError:
        return False
    return True


class Executor:
    """A queue of jobs for the one thread that calls MLX, whose lazy arrays belong to their thread.

    Its jobs run in order, and take turns with those of the thread's other queues. Unlike with a
    ThreadPoolExecutor, a long job cannot hold up exit.
    """

    def __init__(self, thread: SharedThread | None = None) -> None:
        """Start a thread and be its main queue, or be one more queue of `thread`."""
        self._thread = thread or SharedThread(time.perf_counter)
        self._queue = thread.add_queue() if thread else self._thread.main_queue
        if not thread:  # Exiting while a thread is in MLX aborts the process.
            atexit.register(self._thread.stop, EXIT_SECONDS)

    @property
    def jobs_done(self) -> int:
        """The count for all of the thread's queues."""
        return self._thread.jobs_done

    def new_queue(self) -> "Executor":
        """An executor on the same thread, for one model. Give it every call to that model."""
        return Executor(self._thread)

    def close(self) -> None:
        """Hand this queue's jobs, and any later ones, to the main queue."""
        if self._queue is not self._thread.main_queue:
            self._thread.remove_queue(self._queue)
            self._queue = self._thread.main_queue

    def submit(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Queue `job` now, so that it follows the one before without waiting for the event loop."""
        return asyncio.wrap_future(self._thread.submit(self._queue, partial(job, *args, **kwargs)))

    async def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.submit(job, *args, **kwargs)
