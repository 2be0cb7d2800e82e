"""Noticing that a node must rejoin: its key or its addresses have changed, or it has slept."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from networking.interfaces import addresses_of
from node.cluster.keys import Keyring

log = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
ASLEEP_SECONDS = 10.0


@dataclass(frozen=True)
class Surroundings:
    fingerprint: str
    addresses: tuple[str, ...]


def why_rejoin(before: Surroundings, now: Surroundings, seconds_between: float) -> str | None:
    if now.fingerprint != before.fingerprint:
        return "Taking up the new cluster key"
    if set(now.addresses) != set(before.addresses):
        return f"This node's addresses are now: {', '.join(now.addresses) or 'none'}"
    if seconds_between > ASLEEP_SECONDS:
        return f"Awake again after {seconds_between:.0f} s"
    return None


async def follow(
    known: Surroundings,
    interface: str | None,
    keyring: Keyring,
    rejoin: Callable[[Surroundings], Awaitable[None]],
) -> None:
    def look() -> Surroundings:
        keyring.reread()
        return Surroundings(keyring.identity.fingerprint, tuple(addresses_of(interface)))

    looked_at = time.time()  # The monotonic clock stands still while a machine sleeps.
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        now = await asyncio.to_thread(look)
        if reason := why_rejoin(known, now, time.time() - looked_at):
            log.info("%s.", reason)
            await asyncio.sleep(LOOK_SECONDS)  # Whoever sent a new key gets its answer first.
            try:
                await rejoin(now)
            except OSError as error:  # An address may go as quickly as it came.
                log.warning("Could not rejoin yet: %s", error)
                continue
        known, looked_at = now, time.time()
