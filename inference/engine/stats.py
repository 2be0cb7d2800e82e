"""How busy a pipeline is, and where a decode step's time goes. Time is an argument."""

import math
from dataclasses import dataclass

from inference.core.step import Packet, Step, StepKind, Timing

SMOOTHING = 0.1  # The weight of a new sample in a moving average.
RATE_SECONDS = 0.5  # The least time over which a rate is taken.


@dataclass(frozen=True)
class EngineStats:
    """What a head publishes about its pipeline. Counts of tokens are since the model loaded."""

    tokens: int = 0  # Generated.
    tokens_per_second: float = 0.0
    running: int = 0  # Sequences that hold memory.
    waiting: int = 0
    stages: tuple[Timing, ...] = ()  # A decode step's average time on each stage.
    # A decode step's seconds on the network. Nodes' clocks differ, so only the sum is known.
    network: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    drafter_failure: str = ""  # Why the draft model or draft head is not in use after all.
    can_speculate: bool = True  # Whether the model passed its trial with draft tokens.


class StatsCollector:
    """Counts an engine's tokens, and keeps moving averages of its decode steps' times."""

    def __init__(self) -> None:
        self.tokens = self.prompt_tokens = self.cached_tokens = 0
        self._in_flight: dict[int, tuple[Timing, float]] = {}  # By step: on the head; when sent.
        self._returned_at: dict[int, float] = {}  # By the first sequence of a decode group.
        self._means: list[float] = []  # The network, and then each stage's wait and compute.
        self._rate, self._rate_began = 0.0, (0, 0.0)

    def sent(self, step: Step, begun: float, now: float) -> None:
        """Note that the head, which began `step` at `begun`, has run its layers."""
        if step.kind is StepKind.DECODE:
            wait = begun - self._returned_at.pop(step.rows[0].sequence, begun)
            self._in_flight[step.id] = Timing(wait, now - begun), now
        for sequence in step.free:
            self._returned_at.pop(sequence, None)

    def returned(self, packet: Packet, now: float) -> None:
        """Note that a step is back. The time that no stage accounts for was the network's."""
        step = packet.step
        if step.id not in self._in_flight:
            return
        head, sent = self._in_flight.pop(step.id)
        if not step.rows[0].tokens:  # Mid-reply, so the sequence's next step or its end follows.
            self._returned_at[step.rows[0].sequence] = now
        others = [seconds for timing in packet.timings for seconds in (timing.wait, timing.compute)]
        network = max(0.0, now - sent - sum(others)) if others else 0.0
        sample = [network, head.wait, head.compute, *others]
        self._means = list(map(_smoothed, self._means or sample, sample))

    @property
    def step_seconds(self) -> float:
        """How long decode steps have lately taken. Infinite before the first."""
        return sum(self._means) if self._means else math.inf

    def read(self, running: int, waiting: int, now: float) -> EngineStats:
        tokens, then = self._rate_began
        if now - then >= RATE_SECONDS:
            self._rate, self._rate_began = (self.tokens - tokens) / (now - then), (self.tokens, now)
        if not running:
            self._returned_at.clear()
        network, *rest = self._means or [0.0]
        stages = tuple(map(Timing, rest[::2], rest[1::2]))
        prompts = self.prompt_tokens, self.cached_tokens
        return EngineStats(self.tokens, self._rate, running, waiting, stages, network, *prompts)


def _smoothed(mean: float, sample: float) -> float:
    # A steep fall counts for more, so that one kernel compile is soon forgotten.
    return mean + (sample - mean) * (0.5 if sample < mean / 2 else SMOOTHING)
