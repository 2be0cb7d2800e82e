"""How queues share the MLX thread. The clock moves only when a job says that it has worked."""

import threading
from contextlib import contextmanager

import pytest

from inference.core.time_sharing import (
    SharedThread,
    before_switch,
    is_shared,
    job_context,
    off_thread,
    yield_turn,
)


class Bench:
    """A SharedThread that starts nothing until `run`, and a log of the work done on it."""

    def __init__(self, grace_seconds=0):
        self.now, self.log, self._futures = 0, "", []
        self.thread = SharedThread(lambda: self.now, grace_seconds)
        self.a, self.b = self.thread.add_queue(), self.thread.add_queue()
        self._gate = threading.Event()
        self.submit(self.thread.main_queue, self._gate.wait)

    def submit(self, queue, call):
        self._futures.append(self.thread.submit(queue, call))
        return self._futures[-1]

    def work(self, name, seconds=1, pieces=1):
        def job():
            for piece in range(pieces):
                if piece:
                    yield_turn()
                self.now += seconds
                self.log += name

        return job

    def run(self):
        self._gate.set()
        for future in self._futures:
            future.result(30)
        return self.log


def test_a_long_job_and_a_stream_get_equal_time():
    bench = Bench()
    bench.submit(bench.a, bench.work("L", seconds=2.9, pieces=3))
    for _ in range(8):
        bench.submit(bench.b, bench.work("s"))
    assert bench.run() == "LsssLsssLss"


def test_a_queues_jobs_never_overlap():
    bench = Bench()
    for queue, name in ((bench.a, "a"), (bench.a, "A"), (bench.b, "b")):
        bench.submit(queue, bench.work(name, pieces=3))
    log = bench.run()
    assert log.replace("b", "") == "aaaAAA" and log.index("b") == 1


def test_idle_time_earns_no_credit():
    bench = Bench()
    for _ in range(50):
        bench.submit(bench.a, bench.work(""))
    bench.submit(bench.a, lambda: bench.submit(bench.b, bench.work("b", pieces=5)))
    bench.submit(bench.a, bench.work("a", pieces=5))
    assert "bbb" not in bench.run()


def test_a_paused_job_waits_for_the_next_step_of_a_stream_that_is_owed_time():
    bench = Bench(grace_seconds=30)
    long = bench.submit(bench.a, bench.work("L", seconds=2.5, pieces=2))
    step = bench.submit(bench.b, bench.work("s"))
    bench._gate.set()
    for _ in range(2):  # As the event loop does, this queues a step once it has seen the last.
        step.result(30)
        step = bench.submit(bench.b, bench.work("s"))
    long.result(30)
    assert bench.log == "LsssL"


def test_other_queues_run_while_a_job_waits_for_a_thread_and_see_none_of_its_settings():
    bench, settings, released = Bench(), [], threading.Event()

    @contextmanager
    def setting():
        settings.append("set")
        yield
        settings.pop()

    def waiting():
        with job_context(setting):
            return off_thread(released.wait, 30), [*settings]

    waited = bench.submit(bench.a, waiting)
    other = bench.submit(bench.b, lambda: ([*settings], released.set())[0])
    bench.run()
    assert (waited.result(), other.result(), settings) == ((True, ["set"]), [], [])


def test_an_error_off_the_thread_is_the_jobs():
    bench = Bench()
    bench.submit(bench.a, lambda: off_thread(int, "six"))
    with pytest.raises(ValueError, match="six"):
        bench.run()


def test_a_queues_callback_runs_once_before_another_queue_has_a_turn():
    bench = Bench()
    bench.submit(bench.a, lambda: before_switch(bench.work("!", seconds=0)))
    bench.submit(bench.a, bench.work("a"))
    bench.submit(bench.b, bench.work("b"))
    bench.submit(bench.a, bench.work("a"))
    assert bench.run() == "a!ba"


def test_the_main_queue_finishes_a_removed_queues_jobs_before_its_own_later_ones():
    bench = Bench()

    def remove():
        bench.thread.remove_queue(bench.a)
        bench.submit(bench.thread.main_queue, bench.work("u"))
        return is_shared()

    bench.submit(bench.a, bench.work("a", pieces=3))
    bench.submit(bench.a, bench.work("A"))
    before, after = bench.submit(bench.b, is_shared), bench.submit(bench.b, remove)
    assert (bench.run(), before.result(), after.result()) == ("aaaAu", True, False)
