"""The failure detector: tells a peer that is frozen or cut off from one that is slow to answer.

A late heartbeat proves little. After a lost packet TCP holds back all that follows, and doubles its
wait at each further loss; and a peer's Python may be busy. So a late peer is probed, many times
over. Each probe has a connection of its own, and needs nothing of the peer's Python.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

OVERDUE_SECONDS = 0.25  # A heartbeat that takes longer starts the probes.
PROBE_INTERVAL_SECONDS = 0.1

# How long a peer may answer no probe. At 10% loss a third of the probes fail, each independently.
AWAITED_SILENCE_SECONDS = 1.6
IDLE_SILENCE_SECONDS = 7.0  # Long, because Wi-Fi stalls for seconds, and nobody is waiting.
CONFIRMING_SILENCE_SECONDS = 0.5

Probe = Callable[[], Coroutine[Any, Any, bool]]  # Returns whether the peer answered.


class FailureDetector:
    """Decides, from probes, whether one peer whose heartbeat is overdue is lost."""

    def __init__(self) -> None:
        self._reported = asyncio.Event()  # Another member has lost it since it last answered.

    def report_lost(self) -> None:
        """Note that another member has lost the peer, so that a shorter silence confirms it."""
        self._reported.set()

    def note_answer(self) -> None:
        self._reported.clear()

    async def until_silent(self, probe: Probe, allowed_silence: Callable[[], float]) -> None:
        """Run beside a heartbeat. Returns once probes go unanswered for `allowed_silence()`."""
        await asyncio.sleep(OVERDUE_SECONDS)
        while await self._is_answered(probe, allowed_silence):
            self.note_answer()
            await asyncio.sleep(OVERDUE_SECONDS)

    def allowed_silence(self, rtt: float, *, is_awaited: bool) -> float:
        """In seconds. `is_awaited` means that a client's reply depends on the peer."""
        if self._reported.is_set():
            silence = CONFIRMING_SILENCE_SECONDS
        else:
            silence = AWAITED_SILENCE_SECONDS if is_awaited else IDLE_SILENCE_SECONDS
        return min(silence + 2 * rtt, IDLE_SILENCE_SECONDS)  # A probe takes two round trips.

    async def _is_answered(self, probe: Probe, allowed_silence: Callable[[], float]) -> bool:
        """Start probes at intervals, until one is answered or the silence is too long."""
        probes: list[asyncio.Task[bool]] = []
        try:
            # Time is counted in probes, so that this node's own pause is not held against a peer.
            while len(probes) * PROBE_INTERVAL_SECONDS < allowed_silence():
                probes.append(asyncio.create_task(probe()))
                await self._wait_interval()
                if any(each.done() and each.result() for each in probes):
                    return True
            return False
        finally:
            for each in probes:
                each.cancel()

    async def _wait_interval(self) -> None:
        """A new report ends it early, so that this node agrees before it is given a new stage."""
        if self._reported.is_set():
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
        else:
            await wait_for_event(self._reported, PROBE_INTERVAL_SECONDS)


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until `event` is set or `seconds` have passed."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
