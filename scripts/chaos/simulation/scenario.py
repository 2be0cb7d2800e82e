"""The run that a seed stands for: a random cluster, requests under faults, and then the oracle."""

import asyncio
import hashlib
import logging
import random
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from unittest.mock import patch

from inference.core.concurrency import race, within
from inference.core.failures import Failure
from scripts.chaos.simulation import oracle
from scripts.chaos.simulation.injector import (
    GPU_FULL,
    GPU_TIMEOUT,
    JOIN_SECONDS,
    KINDS,
    FaultInjector,
)
from scripts.chaos.simulation.oracle import ANSWER_SECONDS, IDLE_SECONDS, Request
from scripts.chaos.simulation.world import World, simulate

log = logging.getLogger(__name__)

PAUSES = 0, 0, 0.003, 0.05, 0.3, 1, 1.5, 4  # Seconds between two events.
DURATIONS = 0.05, 0.5, 3, 9, 14  # Of a fault, or of a client's patience, in seconds.


@dataclass(frozen=True)
class Outcome:
    """How a seed ended. Two runs with the same `digest` logged the same at the same times."""

    seed: int
    violation: str | None
    digest: str
    answered: int
    refused: int
    faults: int


class Scenario:
    """One seed's cluster, with the faults and requests that it has been given so far.

    Each seed draws from only a few kinds of fault, so that rare combinations come up often.
    """

    def __init__(self, world: World, seed: int) -> None:
        self._world, self._rng = world, random.Random(seed)
        self._clock = asyncio.get_running_loop().time
        self._models = "xyz"[: self._rng.choice([1, 1, 2, 2, 3])]
        self.injector = FaultInjector(world, self._rng)
        self.requests: list[Request] = []  # Those that have ended, and whose clients had waited.
        self._clients: dict[asyncio.Task[None], Request] = {}

    async def run(self) -> None:
        await race(self._play(), self._watch())

    async def _watch(self) -> None:
        while True:
            oracle.check_nodes(self._world)
            await asyncio.sleep(0.1)

    async def _play(self) -> None:
        count = self._rng.randint(2, 4)
        while len(self._world.nodes) < count or not oracle.fits(self._budgets().values(), 0):
            self.injector.start_node()
        await asyncio.sleep(JOIN_SECONDS + 0.1)
        await self._under_faults()
        log.info("The faults have stopped")
        await asyncio.gather(self._check_answers(), asyncio.sleep(oracle.RECOVERY_SECONDS + 0.1))
        await self._without_faults()

    async def _under_faults(self) -> None:
        rng = self._rng
        kinds = rng.sample(KINDS, rng.randint(1, 4))
        async with asyncio.TaskGroup() as faults:
            for _ in range(rng.randint(6, 16)):
                if rng.random() < 0.6:
                    self._send(hangs_up_after=rng.choice(DURATIONS) if rng.random() < 0.2 else None)
                else:
                    fault = rng.choice(kinds), rng.choice(DURATIONS), rng.choice(self._models)
                    faults.create_task(self.injector.inject(*fault))
                await asyncio.sleep(rng.choice(PAUSES))

    async def _without_faults(self) -> None:
        """Send a burst of requests, let the cluster go idle, and unload every model."""
        world, rng = self._world, self._rng
        for _ in range(rng.randint(2, 5)):
            self._send()
            await asyncio.sleep(rng.choice(PAUSES[:5]))
        await self._check_answers()
        placements = world.placements()
        loaded = {p.spec.model for p in placements if p.phase == "ready"}
        loaded |= {last.model for last in self.requests[-1:] if not last.failure}
        moving = {p.spec.model for p in placements} - loaded  # These may stay or go.

        def check_settled() -> None:
            now = {p.spec.model for p in world.placements()}
            oracle.check_settled(world, loaded | (moving & now))

        await self._eventually(IDLE_SECONDS, check_settled)
        for model in self._models:
            unload = world.nodes[rng.choice(self.injector.members)].placer.unload(model)
            assert await within(ANSWER_SECONDS, unload), f"Unloading {model!r} hangs."
        await self._eventually(2, lambda: oracle.check_settled(world, ()))

    async def _eventually(self, seconds: float, check: Callable[[], None]) -> None:
        deadline = self._clock() + seconds
        while self._clock() < deadline:
            with suppress(AssertionError):
                return check()
            await asyncio.sleep(0.5)
        return check()

    def _budgets(self) -> dict[str, int]:
        return {name: node.view.own.budget for name, node in self._world.nodes.items()}

    def _send(self, hangs_up_after: float | None = None) -> None:
        rng = self._rng
        # Prompts share their beginnings, and a long one outgrows the first lease.
        prompt = (rng.randrange(2),) * rng.choice([1, 1, 300, 1000, 2500]) + (rng.randrange(256),)
        model, length = rng.choice(self._models), rng.choice([2, 10, 40])
        budgets = {n: size for n, size in self._budgets().items() if n in self.injector.members}
        request = Request(rng.choice(list(budgets)), model, prompt, length, self._clock(), budgets)
        ask = race(self._ask(request, hangs_up_after), self.injector.until_stopped(request.ingress))
        self._clients[asyncio.create_task(ask)] = request

    async def _ask(self, request: Request, hangs_up_after: float | None) -> None:
        if not (node := self._world.nodes.get(request.ingress)):
            return
        log.info("%s begins", request)
        try:
            reply = node.generate(request.model, request.prompt, request.length, request.reply)
            if not await within(hangs_up_after, reply):
                log.info("%s hangs up", request)
                return
        except Failure as failure:
            request.failure = failure
        request.ended = self._clock()
        self.requests.append(request)
        log.info("%s ends: %s", request, request.failure or "answered")

    async def _check_answers(self) -> None:
        if self._clients:
            await asyncio.wait(self._clients, timeout=ANSWER_SECONDS)
        for task, request in self._clients.items():
            assert task.done(), f"{request} hangs."
            task.result()
        for request in self.requests:
            oracle.check_request(request, self.injector.faults)


class _Transcript(logging.Handler):
    """Hashes the log with its simulated times, and keeps any error that no fault explains."""

    def __init__(self, *, prints: bool) -> None:
        super().__init__()
        self._prints, self.digest = prints, hashlib.sha256()
        self.crashes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        line = f"{asyncio.get_running_loop().time():9.3f}  {record.getMessage()}"
        self.digest.update(line.encode())
        if self._prints:
            print(line, *traceback.format_exception(error) if error else ())
        is_injected = isinstance(error, OSError) or str(error) in (GPU_TIMEOUT, GPU_FULL)
        if error and not (is_injected or isinstance(error, Failure)):
            self.crashes.append(f"A node logged {error!r}: {record.getMessage()}")


def run_seed(seed: int, *, verbose: bool = False) -> Outcome:
    """Run a seed's scenario. With `verbose`, print its events and the nodes' logs."""

    async def main(world: World) -> Outcome:
        scenario, transcript, violation = Scenario(world, seed), _Transcript(prints=verbose), None
        with patch.object(root, "handlers", [transcript]):
            try:
                await scenario.run()
                assert not transcript.crashes, transcript.crashes[0]
            except* AssertionError as errors:
                violation = str(errors.exceptions[0])
            except* Exception as errors:
                violation = f"Unexpected {errors.exceptions[0]!r}"
                log.exception(violation)
            log.info("The end, after %s bytes on the network", world.network.sent.total())
        refused = sum(request.failure is not None for request in scenario.requests)
        counts = len(scenario.requests) - refused, refused, len(scenario.injector.faults)
        return Outcome(seed, violation, transcript.digest.hexdigest()[:16], *counts)

    root = logging.getLogger()
    with ExitStack() as stack:
        stack.enter_context(patch.object(root, "handlers", [logging.NullHandler()]))
        stack.callback(root.setLevel, root.level)
        root.setLevel(logging.INFO)
        return simulate(main, seed)
