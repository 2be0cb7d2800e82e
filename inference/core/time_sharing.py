"""Shares the MLX thread between queues of jobs, one for each model, so that none stalls another.

The queue that has had the least time goes next (start-time fair queuing). Within a queue, jobs run
in order and never overlap. Each job is a greenlet, so a long one can pause between two pieces of
its work by calling `yield_turn`. Off that thread, the functions here have no effect.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from greenlet import getcurrent, greenlet

log = logging.getLogger(__name__)

T = TypeVar("T")
P = ParamSpec("P")

# A stream's next step is queued only once the event loop has seen its last. A paused job waits
# this long for it, or the stream would get one job for each of the paused job's far longer turns.
GRACE_SECONDS = 0.01

_Context = Callable[[], AbstractContextManager[object]]


@dataclass(eq=False)
class JobQueue:
    """Jobs that run in order. The first may have begun."""

    jobs: deque["_Job"] = field(default_factory=deque)
    served: float = 0.0  # Seconds of the thread that it has had, on a scale that all queues share.

    @property
    def is_ready(self) -> bool:
        return bool(self.jobs) and not self.jobs[0].is_blocked


@dataclass(eq=False)
class _Job:
    """A call, and where it stands."""

    call: Callable[[], Any]
    future: Future[Any]
    queue: JobQueue
    paused_in: greenlet | None = None
    is_blocked: bool = False  # Whether it waits for another thread.
    contexts: list[tuple[_Context, ExitStack]] = field(default_factory=list)  # See `job_context`.

    def run(self) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self.call())
            except Exception as error:  # noqa: BLE001 (raised again where the job is awaited)
                self.future.set_exception(error)


class SharedThread:
    """A thread that gives its queues turns. A turn lasts until a job ends or pauses."""

    def __init__(self, clock: Callable[[], float], grace_seconds: float = GRACE_SECONDS) -> None:
        self.main_queue = JobQueue()
        self.jobs_done = 0
        self._clock, self._grace_seconds = clock, grace_seconds
        self._changed = threading.Condition()  # Guards the queues, and `_is_stopping`.
        self._queues = [self.main_queue]
        self._is_stopping = False
        self._last = self.main_queue  # The queue of the current turn, or else of the last.
        self._virtual_time = 0.0  # What that queue had been served when its turn began.
        self._turn_began = 0.0
        self._job: _Job | None = None
        self._before_switch: Callable[[], None] | None = None
        threading.Thread(target=self._work, name="mlx", daemon=True).start()

    def add_queue(self) -> JobQueue:
        with self._changed:
            self._queues.append(queue := JobQueue())
        return queue

    def remove_queue(self, queue: JobQueue) -> None:
        """Moves the queue's jobs to the end of the main queue."""
        with self._changed:
            self._queues.remove(queue)
            while queue.jobs:
                self._enqueue(queue.jobs.popleft(), self.main_queue)

    def submit(self, queue: JobQueue, call: Callable[[], T]) -> Future[T]:
        job = _Job(call, Future(), queue)
        with self._changed:
            self._enqueue(job, queue)
        return job.future

    def stop(self, timeout: float) -> None:
        """Begins no more turns, and waits at most `timeout` seconds for the current one to end."""
        with self._changed:
            self._is_stopping = True
            self._changed.wait_for(lambda: not self._job, timeout)

    def _enqueue(self, job: _Job, queue: JobQueue) -> None:
        job.queue = queue
        queue.jobs.append(job)
        self._wake(queue)

    def _wake(self, queue: JobQueue) -> None:
        queue.served = max(queue.served, self._virtual_time)  # Idle time earns no credit.
        self._changed.notify_all()

    def _work(self) -> None:
        _local.thread, _local.greenlet = self, getcurrent()
        while True:
            self._give_turn()  # A call of its own, so that no local keeps a job's arrays alive.

    def _give_turn(self) -> None:
        with self._changed:
            queue = self._next_queue()
            self._job = job = queue.jobs[0]
        if queue is not self._last:
            self._leave_last_queue()
        with self._changed:
            self._last, self._virtual_time, self._turn_began = queue, queue.served, self._clock()
        resumed, job.paused_in = job.paused_in or greenlet(job.run), None
        resumed.switch()
        with self._changed:
            queue.served += self._clock() - self._turn_began
            self._job = None
            if job.paused_in is None:
                job.queue.jobs.remove(job)
                self.jobs_done += 1
            if self._is_stopping:
                self._changed.notify_all()

    def _next_queue(self) -> JobQueue:
        """Waits for a queue to be ready, and returns the one that has been served least."""
        self._changed.wait_for(self._least_served)
        last, queue = self._last, self._least_served()
        if queue and queue.jobs[0].paused_in and not last.jobs and last.served < queue.served:
            began = self._clock()
            self._changed.wait_for(lambda: last.jobs, self._grace_seconds)
            last.served += self._clock() - began
        return self._changed.wait_for(self._least_served) or self.main_queue

    def _least_served(self) -> JobQueue | None:
        ready = (queue for queue in self._queues if queue.is_ready and not self._is_stopping)
        return min(ready, key=lambda queue: queue.served, default=None)

    def _leave_last_queue(self) -> None:
        callback, self._before_switch, began = self._before_switch, None, self._clock()
        try:
            if callback:
                callback()
        except Exception:  # It must not end the thread.
            log.exception("Finishing a model's turn failed")
        with self._changed:
            self._last.served += self._clock() - began

    def _is_turn_over(self) -> bool:
        with self._changed:
            served = self._last.served + self._clock() - self._turn_began
            others = (queue for queue in self._queues if queue is not self._last)
            return self._is_stopping or any(q.is_ready and q.served < served for q in others)

    def _pause(self) -> None:
        """Ends the running job's turn, and returns when its next begins."""
        job = self._job
        assert job
        for _, entered in reversed(job.contexts):
            entered.close()
        job.paused_in = getcurrent()
        _local.greenlet.switch()
        for context, entered in job.contexts:
            entered.enter_context(context())

    def _wait_for_thread(self, call: Callable[[], T]) -> T:
        """Pauses the running job until a new thread has run `call`."""
        job = self._job
        assert job
        helper = _Job(call, Future(), job.queue)

        def work() -> None:
            helper.run()
            with self._changed:
                job.is_blocked = False
                self._wake(job.queue)

        job.is_blocked = True
        try:
            threading.Thread(target=work, name="mlx-helper", daemon=True).start()
        except RuntimeError:  # The system allows no more threads.
            job.is_blocked = False
            raise
        self._pause()
        result: T = helper.future.result()
        return result


class _Local(threading.local):
    """On a SharedThread: itself, and the greenlet that gives the turns."""

    thread: SharedThread | None = None
    greenlet: Any = None


_local = _Local()


def is_shared() -> bool:
    """Whether a model other than the running job's has a queue, and so may want a turn."""
    thread = _local.thread
    return bool(thread and set(thread._queues) - {thread.main_queue, thread._last})


def yield_turn() -> None:
    """Pauses the running job while other queues that are owed time have their turns.

    The device must have finished what the job gave it, and no graph may be being exported or
    compiled. Any process-wide setting that the job has changed must be a `job_context`.
    """
    if (thread := _local.thread) and thread._is_turn_over():
        thread._pause()


def off_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a slow call that makes no MLX array on another thread, while other queues have turns."""
    if not (thread := _local.thread):
        return call(*args, **kwargs)
    return thread._wait_for_thread(lambda: call(*args, **kwargs))


@contextmanager
def job_context(context: _Context) -> Iterator[None]:
    """Like `with context():`, but it is left while the job is paused, so no other job sees it."""
    job = _local.thread and _local.thread._job
    contexts = job.contexts if job else []
    with ExitStack() as entered:
        entered.enter_context(context())
        contexts.append((context, entered))
        try:
            yield
        finally:
            contexts.pop()


def before_switch(callback: Callable[[], None]) -> None:
    """Has `callback` run once, before any other queue's next turn. It replaces any earlier one."""
    if (thread := _local.thread) and len(thread._queues) > 1:
        thread._before_switch = callback
