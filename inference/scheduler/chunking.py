"""How much of which prompts a prefill step takes.

Sizes come from the model's shape and never from timings, so a prompt is cut at the same places in
every run. Costs are in tokens at the start of a prompt.
"""

import math
from collections.abc import Sequence

from inference.core.footprint import PrefillCosts

PARTS = 4  # A chunk is a whole number of these parts of its usual size, so that shapes repeat.


def cost_of(span: range, costs: PrefillCosts) -> float:
    """What it costs to prefill the positions of `span`."""
    return len(span) * (1 + (span.start + span.stop) / 2 / costs.attention_parity)


def pipelined_chunk(tokens: int, stages: int, costs: PrefillCosts) -> int:
    """The power of two at which several stages prefill `tokens` tokens soonest.

    Each chunk adds a step's overhead, while each stage idles for a chunk as the pipeline fills and
    drains. The sum of the two is least where they are equal.
    """
    best = math.sqrt(tokens * costs.step_overhead / (stages - 1))
    return 1 << round(math.log2(max(best, 1)))


def equal_time_chunk(usual: int, usual_at: int, start: int, costs: PrefillCosts) -> int:
    """The tokens from `start` that take about as long as `usual` tokens from `usual_at`."""
    target, part = cost_of(range(usual_at, usual_at + usual), costs), max(1, usual // PARTS)
    sizes = range(part, PARTS * usual + 1, part)
    return min(sizes, key=lambda size: abs(cost_of(range(start, start + size), costs) - target))


def choose_batch(spans: Sequence[range], limit: int, costs: PrefillCosts) -> list[int]:
    """The indices of the prompts that share a step with the first, which leads the list.

    `spans` has the positions that are left of each. Rows are padded to the longest, and the padding
    must cost less than the steps that it saves. Cached positions count against `limit`, since a
    batch copies them. Empty caches are batched only with each other.
    """
    chosen = [0]
    for index, span in enumerate(spans[1:], 1):
        rows = [*(spans[each] for each in chosen), span]
        width, cached = max(map(len, rows)), max(row.start for row in rows)
        padding = len(rows) * width - sum(map(len, rows))
        if (
            bool(span.start) == bool(spans[0].start)
            and len(rows) * (cached + width) <= limit
            and padding <= (len(rows) - 1) * costs.step_overhead
        ):
            chosen.append(index)
    return chosen
