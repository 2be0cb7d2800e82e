"""Small asyncio tools."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

from inference.failure import Failure

T = TypeVar("T")


class Mailbox(Generic[T]):
    """An unbounded queue with one reader, who gets the Failure that closed it after its items."""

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
    """Has any number of waiters look at their conditions again."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()
        self._rung.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._rung.wait()


async def for_each(items: AsyncIterable[T], work: Callable[[T], Coroutine[Any, Any, None]]) -> None:
    """Work on each item at once. The first error cancels the rest, and is raised bare."""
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
    """Like gather, but the first error cancels the rest; like TaskGroup, but raises it bare."""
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
