"""One tenant's burst does not hold up another's request, in the scheduler or at a semaphore."""

import asyncio
import itertools
from collections import Counter, deque

import pytest

from inference.core.concurrency import FairSemaphore
from inference.core.failures import Failure
from inference.core.footprint import PrefillCosts
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest
from inference.core.step import StepKind
from inference.prefix_cache.index import key_of, shared_length
from inference.scheduler.chunking import cost_of
from inference.scheduler.memory import MemoryManager, Shortage
from inference.scheduler.scheduler import MAX_RUNNING, Scheduler, SchedulerConfig
from inference.scheduler.sequence import Sequence

IDS = itertools.count()


def queue(scheduler, tenant, count=1, prompt=40, reply=20):
    request = EngineRequest((1,) * prompt, reply, tenant=tenant)
    sequences = [Sequence(next(IDS), request) for _ in range(count)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def start_waiting(scheduler):
    while sequence := scheduler.next_waiting:
        scheduler.reserve(sequence, sequence.max_positions)
        scheduler.mark_ready(sequence)


class Ring:
    """A scheduler whose stages each take their share of a step's cost. Time is in tokens."""

    def __init__(self, stages, on_cpu):
        config = SchedulerConfig.of(
            stages=stages, devices=stages, supports_batching=True, on_cpu=on_cpu
        )
        self.scheduler = Scheduler(config, PrefillCosts(32 if on_cpu else 256, 20_000, True))
        self.now, self.longest_step, self.spent = 0, 0, Counter()
        self._free_at, self._in_flight = [0] * stages, deque()

    def fill(self):
        scheduler, costs = self.scheduler, self.scheduler.prefill_costs
        start_waiting(scheduler)
        while step := scheduler.schedule():
            spans = (range(row.start, row.start + len(row.tokens)) for row in step.rows)
            cost, at = costs.step_overhead + sum(cost_of(s, costs) for s in spans), self.now
            for stage, free_at in enumerate(self._free_at):
                self._free_at[stage] = at = max(at, free_at) + cost / len(self._free_at)
            self._in_flight.append((at, step))
            for sequence in scheduler.sequences_of(step):
                self.spent[sequence.tenant] += cost / len(step.rows)
                if sequence.tenant == "burst":
                    self.longest_step = max(self.longest_step, cost)

    def advance(self):
        self.fill()
        self.now, step = self._in_flight.popleft()
        for sequence in self.scheduler.sequences_of(step) if step.kind is StepKind.DECODE else ():
            if sequence.record(step.kind, (OutputToken(1, 0.0),)).finish:
                self.scheduler.finish(sequence)
        self.scheduler.mark_returned(step)

    def first_token(self, prompt):
        """The time to the first token of a chat that comes just after the ring was filled."""
        self.fill()
        began, (chat,) = self.now, queue(self.scheduler, "chat", prompt=prompt, reply=1)
        while not chat.is_finished:
            self.advance()
        return self.now - began


@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu", "gpu"])
@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize(("prompt", "reply"), [(40, 10_000), (100, 1), (3000, 30)])
def test_a_first_token_takes_three_times_its_idle_time_and_a_step(stages, on_cpu, prompt, reply):
    ring = Ring(stages, on_cpu)
    ring.first_token(3000)  # What it had alone is not held against it.
    queue(ring.scheduler, "burst", 500, prompt, reply)
    for steps_before, length in ((0, 20), (3, 300), (3, 20), (3, 6000)):
        for _ in range(steps_before):
            ring.advance()
        idle = Ring(stages, on_cpu).first_token(length)
        assert ring.first_token(length) <= 3 * idle + ring.longest_step


def test_a_tenant_that_is_always_new_does_not_starve_the_burst():
    ring = Ring(2, on_cpu=True)
    queue(ring.scheduler, "burst", 100, 2000, 30)
    for _ in range(100):
        ring.first_token(100)
    assert ring.spent["burst"] > 0.8 * ring.spent["chat"]


def test_places_go_to_the_tenant_with_the_fewest(monkeypatch):
    monkeypatch.setattr("inference.scheduler.scheduler.MAX_WAITING", 100)
    scheduler = Scheduler(SchedulerConfig())
    first = queue(scheduler, "first", 100)
    with pytest.raises(Failure, match="waiting"):
        queue(scheduler, "first")
    start_waiting(scheduler)
    assert scheduler.active == first[:MAX_RUNNING]
    queue(scheduler, "second", 100)
    for sequence in first[:MAX_RUNNING]:
        start_waiting(scheduler)
        assert Counter(s.tenant for s in scheduler.active)["second"] == MAX_RUNNING // 2
        scheduler.finish(sequence)
    start_waiting(scheduler)
    assert set(Counter(s.tenant for s in scheduler.active).values()) == {MAX_RUNNING // 2}


class RoomForFour:
    """Leases that hold four sequences."""

    async def try_grow(self, demand):
        return demand.logits <= 4

    async def grow_evicting(self, demand):
        return Shortage(1000, is_temporary=False)

    async def shrink(self, demand):
        pass


@pytest.mark.parametrize(("newcomers", "share"), [(1, 1), (10, 2)])
def test_a_tenant_takes_memory_from_a_burst_up_to_an_equal_share(newcomers, share):
    scheduler, preempted = Scheduler(SchedulerConfig()), []

    def preempt(sequence):
        preempted.append(sequence)
        scheduler.finish(sequence)
        scheduler.requeue(sequence.resume(next(IDS), 0))

    async def scenario():
        memory = MemoryManager(
            scheduler,
            RoomForFour(),
            on_started=scheduler.mark_ready,
            on_extended=None,
            preempt=preempt,
            abort=None,
        )
        burst = queue(scheduler, "burst", 20)
        running = asyncio.create_task(memory.run())
        await asyncio.sleep(0)
        assert scheduler.active == burst[:4]
        chats = queue(scheduler, "chat", newcomers)
        memory.notify()
        await asyncio.sleep(0.01)
        assert scheduler.active == burst[: 4 - share] + chats[:share]
        assert preempted == burst[4 - share : 4][::-1] and not running.done()

    asyncio.run(scenario())


def test_tenants_take_turns_at_a_semaphore():
    async def scenario():
        semaphore, order = FairSemaphore(total=1), []

        async def work(tenant):
            async with semaphore.turn(tenant):
                order.append(tenant)
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(work(tenant)) for tenant in "aaaaaabcb"]
        await asyncio.sleep(0)
        tasks[2].cancel()
        await asyncio.wait(tasks)
        assert "".join(order) == "aabcbaaa" and not semaphore.locked()

    asyncio.run(scenario())


def test_a_waiter_that_is_cancelled_as_it_gets_its_permit_gives_it_back():
    async def scenario():
        semaphore = FairSemaphore(each=1)
        await semaphore.acquire("a")
        waiter = asyncio.create_task(semaphore.acquire("a"))
        await semaphore.acquire("b")
        await asyncio.sleep(0)
        assert not waiter.done()
        semaphore.release("a")
        waiter.cancel()
        await asyncio.wait_for(semaphore.acquire("a"), 10)

    asyncio.run(scenario())


def test_tenants_have_no_prefix_in_common():
    keys = [key_of((1, 2, 3), salt=salt) for salt in ("", "a", "b")]
    assert [shared_length(*two) for two in itertools.combinations(keys, 2)] == [0, 0, 0]
    assert shared_length(keys[1], key_of((1, 2, 4), salt="a")) == 2
