"""Which sequences decode together, and the memory that batching them takes."""

from collections.abc import Collection
from dataclasses import replace

from inference.core.footprint import CACHE_STEP, SMALLEST_CHUNK, MemoryDemand
from inference.scheduler.sequence import RESERVE_AHEAD

# A batched cache costs rows x longest, so a group's lengths stay within a factor of two,
# give or take this many tokens.
PADDING_ALLOWED = 512


def choose_group(
    groups: list[list[int]], length: int, max_rows: int, target_groups: int
) -> int | None:
    """The index of the decode group that a sequence of `length` joins. None starts a new one.

    `groups` has the lengths of each group's members. Every group reads all the weights, so there
    are more than `target_groups` only to bound padding, or to keep within `max_rows` members.
    """
    if len(groups) < target_groups:
        return None
    fitting = [
        index
        for index, lengths in enumerate(groups)
        if len(lengths) < max_rows
        and max(length, *lengths) <= 2 * min(length, *lengths) + PADDING_ALLOWED
    ]
    return min(fitting, key=lambda index: len(groups[index]), default=None)


def demand_of(lengths: Collection[int], chunk: int) -> MemoryDemand:
    """The most that sequences of these lengths can take, however they are grouped."""
    longest = max(lengths, default=0)
    padded = sum(min(longest, 2 * length + PADDING_ALLOWED) + CACHE_STEP for length in lengths)
    copies = 2 if len(lengths) > 1 else 1  # Regrouping copies a group's cache.
    chunk = min(max(chunk, SMALLEST_CHUNK), longest)  # Any step may carry draft tokens.
    return MemoryDemand(padded * copies, len(lengths) * copies, chunk, longest, len(lengths))


def with_batched_prefill(demand: MemoryDemand, positions: int) -> MemoryDemand:
    """Add a step whose rows hold `positions` in all. It takes no more than one such prompt."""
    return replace(
        demand, chunk=max(demand.chunk, positions), context=max(demand.context, positions)
    )


def demand_of_prompt(tokens: int, chunk: int = SMALLEST_CHUNK) -> MemoryDemand:
    """What a prompt of `tokens` tokens needs in order to run alone."""
    return demand_of([tokens + RESERVE_AHEAD - 1], chunk)
