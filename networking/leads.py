"""Addresses at which a peer may be, and when to try each. No I/O; time is an argument."""

import math
from collections.abc import Collection
from dataclasses import dataclass

FIRST_RETRY = 0.25
SLOWEST_RETRY = 3.0
FORGET_AFTER = 3600.0  # Seconds since an address last answered or was mentioned.
MAX_LEADS = 1024


@dataclass
class _Lead:
    node: str | None = None  # Who is thought to be there.
    forget_at: float = math.inf
    try_at: float = 0.0
    delay: float = FIRST_RETRY


class Leads:
    def __init__(self, given: Collection[str]) -> None:
        self._given = frozenset(given)  # Never forgotten, and whoever answers is welcome.
        self._leads = {address: _Lead() for address in given}

    def is_given(self, address: str) -> bool:
        return address in self._given

    def mention(self, node: str, address: str, now: float) -> None:
        # The dictionary's order is that of last mention, and every heartbeat mentions a member.
        lead = self._leads[address] = self._leads.pop(address, _Lead())
        if len(self._leads) > MAX_LEADS + len(self._given):
            del self._leads[next(old for old in self._leads if not self.is_given(old))]
        if lead.node != node:
            lead.node, lead.try_at, lead.delay = node, min(lead.try_at, now), FIRST_RETRY
        lead.forget_at = now + FORGET_AFTER

    def due(self, present: Collection[str], now: float) -> list[str]:
        """Addresses to try now, which should not be asked for again while they are in use."""
        due = []
        for address, lead in list(self._leads.items()):
            if lead.node in present:
                lead.forget_at = now + FORGET_AFTER
            elif now >= lead.forget_at and not self.is_given(address):
                del self._leads[address]
            elif now >= lead.try_at:
                lead.try_at = now + lead.delay
                lead.delay = min(2 * lead.delay, SLOWEST_RETRY)
                due.append(address)
        return due
