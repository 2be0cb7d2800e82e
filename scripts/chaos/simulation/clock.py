"""An event loop whose time jumps to the next timer."""

import asyncio
import itertools
import selectors
from collections.abc import Callable, Coroutine
from typing import Any


class _Selector(selectors.SelectSelector):
    """Advances the clock by the timeout instead of waiting for it."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("The simulation is deadlocked.")
        self.now += timeout
        return []


class _NumberedTask(asyncio.Task[Any]):
    """A task that hashes by its number, not its address, so that a set of tasks has one order."""

    def __init__(self, number: int, work: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._number = number
        super().__init__(work, **options)

    def __hash__(self) -> int:
        return self._number


class FakeTimeLoop(asyncio.SelectorEventLoop):
    """An event loop on simulated time. Work meant for a thread runs at once, in the loop."""

    def __init__(self) -> None:
        self._fake = _Selector()
        super().__init__(self._fake)
        self._task_numbers = itertools.count()

    def create_task(self, coro: Any, **options: Any) -> Any:
        return _NumberedTask(next(self._task_numbers), coro, loop=self, **options)

    def time(self) -> float:
        return self._fake.now

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:  # noqa: BLE001 (raised again where it is awaited)
            future.set_exception(error)
        return future


class FakeTime:
    """Stands in for the time module."""

    @staticmethod
    def monotonic() -> float:
        return asyncio.get_running_loop().time()

    @staticmethod
    def process_time() -> float:
        return 0.0

    perf_counter = time = monotonic
