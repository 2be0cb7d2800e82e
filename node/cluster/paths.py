"""The ways to one peer: measuring each of its addresses, and moving to the best."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from inference.failure import Failure, Kind
from networking.client import Client, Unreachable
from networking.membership import Member
from node.cluster.codec import Method

log = logging.getLogger(__name__)

SAMPLE_BYTES = 256 * 1024
RUNS = 3
PATIENCE_SECONDS = 3.0
WORTH_MOVING = 0.7  # Of the present address's time. Less of a gain may be noise.

PROBE = Method[tuple[str, bool], bytes]("probe", tuple[str, bool], bytes)  # Whom; with a sample?


@dataclass(frozen=True)
class Timing:
    """Seconds for a call: one that is answered with nothing, and one with the sample."""

    empty: float = math.inf
    full: float = math.inf

    @property
    def bandwidth(self) -> float:
        # On a quick link the two differ by little more than noise.
        return SAMPLE_BYTES / max(self.full - self.empty, self.full / 10)


def answer_probe(own_id: str, asked: tuple[str, bool]) -> bytes:
    node, with_sample = asked
    if node != own_id:
        raise Failure(Kind.LOST, "Another node answers at this address.")
    return bytes(SAMPLE_BYTES if with_sample else 0)


class Paths(AsyncExitStack):
    """Calls under way stay on the address that they began on, so clients close only with this."""

    def __init__(self, member: Member, connect: Callable[[str], Client]) -> None:
        super().__init__()
        self._member, self._connect = member, connect
        self._clients = {member.client.address: member.client}

    async def choose(self) -> float | None:
        """Move to the best address. Its bytes a second, or None if none answered."""
        member = self._member
        for address in set(member.addresses) - set(self._clients):
            self._clients[address] = self._connect(address)
            self.push_async_callback(self._clients[address].close)
        # Together only while connecting, since a dead address takes long to say so.
        clients = list(self._clients.values())
        pings = await asyncio.gather(*(self._seconds(client, False) for client in clients))
        timings = {
            client: Timing(ping, await self._seconds(client, True))
            for client, ping in zip(clients, pings, strict=True)
            if ping < math.inf
        }
        present = timings.get(member.client, Timing())
        best = min(timings, key=lambda client: timings[client].full, default=None)
        if best and timings[best].full < WORTH_MOVING * present.full:
            log.info("%r is quicker to reach at %s", member.name, best.address)
            member.client, present = best, timings[best]
        return present.bandwidth if present.full < math.inf else None

    async def _seconds(self, client: Client, with_sample: bool) -> float:
        body, best = PROBE.request.encode((self._member.id, with_sample)), math.inf
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                for _ in range(RUNS):
                    started = time.perf_counter()
                    size = sum([len(reply) async for reply in client.call(PROBE.name, body)])
                    if with_sample and size < SAMPLE_BYTES:
                        break  # It refused.
                    best = min(best, time.perf_counter() - started)
        except (Unreachable, TimeoutError) as error:
            log.debug("Measuring %s was cut short: %r", client.address, error)
        return best
