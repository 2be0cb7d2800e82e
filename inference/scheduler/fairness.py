"""How a pipeline's places, memory and steps are shared between tenants. It does no I/O.

A tenant is a client's API key. With only one, every rule here comes down to order of arrival.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from inference.scheduler.sequence import Sequence

# A tenant's first tokens go ahead of the work of one that has this many times as many sequences.
BURST_RATIO = 4


class WaitingQueue:
    """The sequences that wait for memory, in one queue for each tenant."""

    def __init__(self) -> None:
        self._queues: dict[str, dict[int, Sequence]] = {}  # None is empty.

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue.values())

    def counts(self) -> Counter[str]:
        return Counter({tenant: len(queue) for tenant, queue in self._queues.items()})

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.tenant, {})[sequence.id] = sequence

    def prepend(self, sequence: Sequence) -> None:
        behind = self._queues.get(sequence.tenant, {})
        self._queues[sequence.tenant] = {sequence.id: sequence} | behind

    def remove(self, sequence: Sequence) -> None:
        del self._queues[sequence.tenant][sequence.id]
        if not self._queues[sequence.tenant]:
            del self._queues[sequence.tenant]

    def next(self, active: Collection[Sequence], places: int) -> Sequence | None:
        """The first sequence of the tenant with the fewest `active`, if there is a place for it.

        When all `places` are taken, a tenant with less than an equal share still gets one, up to
        twice as many in all. That wastes no work, as preempting a reply would.
        """
        if not self._queues:
            return None
        held = Counter(sequence.tenant for sequence in active)
        firsts = (next(iter(queue.values())) for queue in self._queues.values())
        first = min(firsts, key=lambda sequence: (held[sequence.tenant], sequence.id))
        share = max(1, places // len({*held, *self._queues}))
        limit = 2 * places if held[first.tenant] < share else places
        return first if len(active) < limit else None


def choose_victim(active: list[Sequence]) -> Sequence:
    """The sequence to preempt: the newest of the tenant that holds the most memory.

    A tenant's only sequence goes last, so the oldest of all always makes progress.
    """
    counts, held = Counter(sequence.tenant for sequence in active), _positions(active)
    spare = (sequence for sequence in reversed(active) if counts[sequence.tenant] > 1)
    return max(spare, key=lambda sequence: held[sequence.tenant], default=active[-1])


def victim_for(waiting: Sequence, active: list[Sequence]) -> Sequence | None:
    """The sequence whose memory `waiting` may take, if there is one.

    Its tenant must be left with no less than that of `waiting`, so it cannot take the memory back.
    """
    if not active:
        return None
    victim, held = choose_victim(active), _positions(active)
    left = held[victim.tenant] - victim.num_reserved
    return victim if left >= held[waiting.tenant] + waiting.next_reservation else None


def _positions(active: Iterable[Sequence]) -> Counter[str]:
    held = Counter[str]()
    for sequence in active:
        held[sequence.tenant] += sequence.num_reserved
    return held


class ServiceCounter:
    """The cost of the steps that each tenant has had lately, as in the Virtual Token Counter.

    A light tenant may run ahead of a burst by `lead`, and from then on shares the steps equally.
    No count falls more than twice that behind the highest, so the past is soon forgotten.
    """

    def __init__(self, lead: float) -> None:
        self._lead, self._window = lead, 2 * lead
        self._served: dict[str, float] = {}  # From 0 to the window.

    def charge(self, costs: Iterable[tuple[str, float]], active: Iterable[Sequence]) -> None:
        """Count a step. A tenant that is alone takes from nobody, so it only catches up."""
        served, is_alone = self._served, len({sequence.tenant for sequence in active}) < 2
        limit = max(served.values(), default=0) if is_alone else math.inf
        for tenant, cost in costs:
            served[tenant] = min(limit, self._of(tenant) + cost)
        if (excess := max(served.values(), default=0) - self._window) > 0:
            self._served = {t: cost - excess for t, cost in served.items() if cost > excess}

    def least_served(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those of `sequences` that belong to the tenant that has had the least."""
        tenant = min((sequence.tenant for sequence in sequences), key=self._of, default=None)
        return [sequence for sequence in sequences if sequence.tenant == tenant]

    def favoured(self, running: list[Sequence], waiting: Mapping[str, int]) -> list[Sequence]:
        """The sequences whose first tokens go ahead of all other work. There may be none.

        They are of one tenant, which has none `waiting`, and is not far ahead of one with a burst.
        """
        counts = Counter(sequence.tenant for sequence in running)
        if len(counts) < 2:
            return []
        sizes = {tenant: count + waiting.get(tenant, 0) for tenant, count in counts.items()}
        busiest = max(sizes, key=sizes.__getitem__)
        light = {
            tenant
            for tenant, size in sizes.items()
            if BURST_RATIO * size <= sizes[busiest]
            and tenant not in waiting
            and self._of(tenant) <= self._of(busiest) + self._lead
        }
        return self.least_served(
            [s for s in running if s.tenant in light and not s.has_begun_reply]
        )

    def _of(self, tenant: str) -> float:
        return self._served.get(tenant, 0)
