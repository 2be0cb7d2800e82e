"""The engine under memory pressure and failing steps, with toy shards on a simulated clock."""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

import pytest

from inference.core.failures import Failure, FailureKind, out_of_memory
from inference.core.footprint import PrefillCosts
from inference.core.outputs import FinishReason, OutputToken
from inference.core.request import EngineRequest
from inference.core.step import LoadBlocks, StepKind
from inference.engine.head import Engine
from inference.scheduler.batching import demand_of
from inference.scheduler.memory import MAX_WAIT_SECONDS, Shortage
from inference.scheduler.scheduler import SchedulerConfig
from inference.scheduler.sequence import Sequence
from inference.spec_decode.proposers import Drafting, PromptLookupProposer
from scripts.chaos.simulation.clock import FakeTimeLoop
from scripts.chaos.simulation.fakes import JOB_SECONDS, ToyBackend, ToyShard, reply_to

FAILING_TOKEN = 255


@dataclass
class Allocator:
    """Room for `tokens` tokens of KV, of which other models hold `taken` for now."""

    tokens: int
    taken: int = 0
    prefix_bytes: int = 0

    async def try_grow(self, demand):
        await asyncio.sleep(0.001)
        return demand.tokens <= self.tokens - self.taken

    async def grow_evicting(self, demand):
        is_granted = await self.try_grow(demand)
        return None if is_granted else Shortage(0, is_temporary=demand.tokens <= self.tokens)

    async def shrink(self, demand): ...

    async def lease_prefixes(self, size):
        return min(size, self.prefix_bytes)

    async def reclaim_prefixes(self, size): ...


class FailingShard(ToyShard):
    """Fails every prefill step that holds FAILING_TOKEN."""

    def read(self, step):
        tokens = super().read(step)
        fails = step.kind is StepKind.PREFILL and any(FAILING_TOKEN in r.tokens for r in step.rows)
        return Failure(FailureKind.INTERNAL, "The step failed.") if fails else tokens


class LosingShard(ToyShard):
    """Fails the first step of the first sequence that begins with a cached prefix."""

    prefill_costs = PrefillCosts(64, supports_batching=True)

    def __init__(self):
        super().__init__()
        self.loaded = []

    def begin(self, step, requests):
        self.loaded += [each.sequence for each in step.operations if isinstance(each, LoadBlocks)]
        return super().begin(step, requests)

    def read(self, step):
        tokens = super().read(step)
        fails = any(row.sequence in self.loaded[:1] for row in step.rows)
        return Failure(FailureKind.INTERNAL, "A block is missing.") if fails else tokens


class RecordingShard(ToyShard):
    """Keeps the steps that it has begun."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def begin(self, step, requests):
        self.steps.append(step)
        return super().begin(step, requests)

    def rows(self, kind):
        return [row for step in self.steps if step.kind is kind for row in step.rows]


@asynccontextmanager
async def running(allocator, shard=None, proposer=None, slowdown=1.0, **sizes):
    config = SchedulerConfig(chunk=64, lone_chunk_size=64, block=32, **sizes)
    shard, backend = shard or ToyShard(), ToyBackend()
    backend.slowdown = slowdown
    engine = Engine(shard, backend, config, None, allocator, drafting=Drafting(proposer))
    loop = asyncio.create_task(engine.run())
    yield engine
    await asyncio.sleep(5)
    assert not loop.done() and shard.sequences == 0
    loop.cancel()


def simulate(scenario):
    with asyncio.Runner(loop_factory=FakeTimeLoop) as runner:
        return runner.run(asyncio.wait_for(scenario, 100_000))


async def reply(engine, request):
    return [token.id async for output in engine.generate(request) for token in output.tokens]


def room_for(*lengths):
    return demand_of(lengths, 1).tokens


def request_of(draw, prompt, max_tokens):
    return EngineRequest(tuple(draw.choices(range(200), k=prompt)), max_tokens)


@pytest.fixture
def preemptions(monkeypatch):
    seen, resume = [], Sequence.resume
    monkeypatch.setattr(Sequence, "resume", lambda *args: seen.append(args[0]) or resume(*args))
    return seen


@pytest.mark.parametrize("seed", range(4))
def test_requests_that_each_fit_alone_all_finish_with_their_own_text(seed, preemptions):
    draw = random.Random(seed)
    requests = [
        request_of(draw, draw.randrange(1, 100), draw.randrange(500, 700)) for _ in range(3)
    ]
    allocator = Allocator(room_for(400, 400), prefix_bytes=seed % 2 * 2**40)

    async def scenario():
        async with running(allocator, proposer=PromptLookupProposer() if seed > 1 else None) as e:
            return await asyncio.gather(*(reply(e, request) for request in requests))

    assert simulate(scenario()) == [reply_to(r.prompt, r.max_tokens) for r in requests]
    assert preemptions


def test_memory_is_given_back_only_once_its_caches_are_free():
    shard, allocator, held = ToyShard(), Allocator(10_000), []

    async def shrink(demand):
        held.append((demand.sequences, shard.sequences))

    async def scenario():
        async with running(allocator, shard) as engine:
            await reply(engine, request_of(random.Random(0), 10, 5))

    allocator.shrink = shrink
    simulate(scenario())
    assert held[-1] == (0, 0)
    assert all(leased >= caches for leased, caches in held)


def test_only_a_reply_that_cannot_fit_alone_runs_out_of_memory():
    endless, short = (request_of(random.Random(0), 10, count) for count in (10_000, 600))

    async def scenario():
        async with running(Allocator(room_for(300, 300))) as engine:
            replies = reply(engine, endless), reply(engine, short)
            return await asyncio.gather(*replies, return_exceptions=True)

    failure, tokens = simulate(scenario())
    assert failure.kind is FailureKind.OUT_OF_MEMORY
    assert tokens == reply_to(short.prompt, 600)


def test_a_lone_reply_waits_for_memory_that_another_model_holds(preemptions):
    request, allocator = request_of(random.Random(0), 10, 400), Allocator(room_for(500), taken=100)

    async def scenario():
        async with running(allocator) as engine:
            replying = asyncio.create_task(reply(engine, request))
            while not preemptions:
                await asyncio.sleep(1)
            allocator.taken = 0
            return await replying

    assert simulate(scenario()) == reply_to(request.prompt, 400)


def test_a_machine_short_of_memory_preempts_the_newest_which_can_then_hang_up():
    request = request_of(random.Random(0), 10, 50)

    async def scenario():
        async with running(Allocator(10**6)) as engine:
            first, second = (asyncio.create_task(reply(engine, request)) for _ in range(2))
            async with aclosing(engine.generate(request)) as third:
                await anext(third)
                engine.stop_newest(out_of_memory())
                engine.stop_newest(out_of_memory())
                await asyncio.sleep(0.01)
                assert (engine.stats().running, engine.stats().waiting) == (1, 2)
            return await first, await second

    assert simulate(scenario()) == (reply_to(request.prompt, 50),) * 2


def test_requests_start_again_once_the_machine_has_memory():
    endless, short = (request_of(random.Random(0), 10, count) for count in (10**6, 50))

    async def scenario():
        async with running(Allocator(10**6)) as engine, aclosing(engine.generate(endless)) as first:
            await anext(first)
            second = asyncio.create_task(reply(engine, short))
            await asyncio.sleep(0.5)
            engine.stop_newest(out_of_memory())
            return await asyncio.wait_for(second, 20)

    assert simulate(scenario()) == reply_to(short.prompt, 50)


def test_a_queued_request_has_its_own_wait():
    request, allocator = request_of(random.Random(0), 10, 5), Allocator(10**6, taken=10**6)

    async def scenario():
        async with running(allocator) as engine:
            first = asyncio.create_task(reply(engine, request))
            await asyncio.sleep(MAX_WAIT_SECONDS - 1)
            second = asyncio.create_task(reply(engine, request))
            await asyncio.sleep(10)
            allocator.taken = 0
            return await asyncio.gather(first, second, return_exceptions=True)

    refusal, tokens = simulate(scenario())
    assert refusal.kind is FailureKind.MEMORY_IN_USE and tokens == reply_to(request.prompt, 5)


def test_a_resumed_sequence_reports_each_prompt_logprob_once():
    sequence = Sequence(0, EngineRequest((1,) * 7, 0, score_prompt=True))
    scores, seen = tuple(OutputToken(at, 0.0) for at in range(6)), []
    for count in (4, 2, 6):  # Each replay scores the prompt from its start.
        output = sequence.record(StepKind.SCORE, scores[:count])
        seen += output.scores
        sequence = sequence.resume(0, 0.0)
    assert tuple(seen) == scores and output.finish


def test_a_failed_step_leaves_other_prompts_in_the_prefix_cache():
    good = request_of(random.Random(0), 100, 2)
    bad = replace(good, prompt=(*good.prompt, *[7] * 100, FAILING_TOKEN, 7))

    async def scenario():
        async with running(Allocator(10**6, prefix_bytes=2**40), FailingShard()) as engine:
            await reply(engine, good)
            with pytest.raises(Failure, match="step failed"):
                await reply(engine, bad)
            return [output.cached async for output in engine.generate(good)]

    assert sum(simulate(scenario())) == 99


def test_a_prefix_that_fails_to_load_costs_no_reply_in_its_batch(preemptions):
    first = request_of(random.Random(0), 20, 4)
    requests = [replace(first, prompt=(*first.prompt, *[token] * 9)) for token in (7, 8)]

    async def scenario():
        async with running(Allocator(10**6, prefix_bytes=2**40), LosingShard()) as engine:
            await reply(engine, first)
            return await asyncio.gather(*(reply(engine, request) for request in requests))

    assert simulate(scenario()) == [reply_to(request.prompt, 4) for request in requests]
    assert len(preemptions) == 2


@pytest.mark.parametrize("others", [0, 1], ids=["alone", "in a batch"])
def test_a_reply_that_ends_with_two_more_steps_queued_is_exact_and_so_is_its_prefix(others):
    draw, shard = random.Random(0), RecordingShard()
    request, other = request_of(draw, 40, 100), request_of(draw, 40, 60)
    text = reply_to(request.prompt, 20)
    request = replace(request, end_tokens=(text[-1],))
    following = EngineRequest((*request.prompt, *text, 1, 2, 3), 5)

    async def outputs(engine, request):
        return [output async for output in engine.generate(request)]

    async def scenario():
        async with running(Allocator(10**6, prefix_bytes=2**40), shard, slowdown=0.1) as engine:
            replies = await asyncio.gather(
                *(outputs(engine, r) for r in [request, *[other] * others])
            )
            return *replies, await outputs(engine, following)

    results = simulate(scenario())
    expected = [text, *[reply_to(other.prompt, 60)] * others, reply_to(following.prompt, 5)]
    assert [[t.id for output in each for t in output.tokens] for each in results] == expected
    assert results[0][-1].finish is FinishReason.STOP
    assert sum(row.sequence == 0 for row in shard.rows(StepKind.DECODE)) == len(text) + 2
    assert sum(output.cached for output in results[-1]) == len(request.prompt) + len(text)


def test_warm_up_computes_its_prompts_whole_and_caches_none():
    shard = RecordingShard()

    async def scenario():
        allocator = Allocator(10**6, prefix_bytes=2**40)
        async with running(allocator, shard, warm_up_prompts=(30, 30)) as engine:
            await engine.warm_up()

    simulate(scenario())
    assert [len(row.tokens) for row in shard.rows(StepKind.PREFILL)][-2:] == [29, 29]
    assert shard.tokens == 0


def test_warm_up_neither_evicts_a_model_nor_waits_for_one():
    class Full(Allocator):
        async def grow_evicting(self, demand):
            evictions.append(demand)
            return await super().grow_evicting(demand)

    async def scenario():
        async with running(Full(10**6, taken=10**6), warm_up_prompts=(30,)) as engine:
            await engine.warm_up()

    evictions = []
    simulate(scenario())
    assert not evictions


def test_the_blocks_of_a_shared_prefill_stay_until_a_slow_link_has_fetched_them():
    request, shard = request_of(random.Random(0), 150, 1), ToyShard()

    async def scenario():
        async with running(None, shard) as engine:
            async for blocks in engine.prefill(request):
                await asyncio.sleep(10)
                assert len(shard.export({block.id: [0] for block in blocks})) == len(blocks)
            return blocks[-1].stop

    assert simulate(scenario()) == 149


@pytest.mark.parametrize("jobs", range(20, 26))
def test_a_stopped_engine_finishes_no_step_that_it_has_not_begun(jobs):
    class Shard(RecordingShard):
        def finish(self, packet):
            finished.append(packet.step)
            super().finish(packet)

    async def scenario():
        backend = ToyBackend()
        backend.slowdown = 0.01  # Only quick steps are queued ahead.
        engine = Engine(shard, backend, SchedulerConfig())
        replying = asyncio.create_task(reply(engine, EngineRequest((1, 2, 3), 500)))
        loop = asyncio.create_task(engine.run())
        while backend.jobs_done < jobs:
            await asyncio.sleep(JOB_SECONDS * backend.slowdown / 4)
        loop.cancel()
        await asyncio.sleep(1)
        replying.cancel()

    shard, finished = Shard(), []
    simulate(scenario())
    assert finished == shard.steps[: len(finished)] != []
