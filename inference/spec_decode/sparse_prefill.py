"""Sparse prefill: the model reads only the parts of a prompt that its draft model attends to.

What is left is an ordinary, shorter prompt. So its entries in the prefix cache are exact for those
tokens, and can never stand in for the whole prompt's.
"""

import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from inference.core.request import EngineRequest, Tokens

MIN_DROPPABLE = 512  # A prompt with fewer droppable tokens is read whole.
SPAN = 32  # Tokens that stay or go together.
OPENING, ENDING = 8, 64  # The prompt's first and last tokens: always kept, in every window.
WINDOW = 1024  # Tokens that the draft model reads at once, which bounds its memory.


async def sparsify_prompt(
    request: EngineRequest, share: float, attention: Callable[[Tokens], Awaitable[list[float]]]
) -> EngineRequest:
    """The request with `share` of its droppable tokens, and all its other tokens."""
    prompt, last = request.prompt, len(request.prompt) - ENDING
    droppable = [
        at for span in request.droppable_spans for at in range(*span) if OPENING <= at < last
    ]
    if len(droppable) < MIN_DROPPABLE or request.media or request.score_prompt:
        return request
    scores: list[float] = []
    for first in range(0, len(droppable), WINDOW):
        window = tuple(prompt[at] for at in droppable[first : first + WINDOW])
        weights = await attention(prompt[:OPENING] + window + prompt[last:])
        scores += weights[OPENING:-ENDING]
    kept = {at for first in best_spans(scores, share) for at in droppable[first : first + SPAN]}
    dropped = set(droppable) - kept
    return replace(
        request,
        prompt=tuple(token for at, token in enumerate(prompt) if at not in dropped),
        snapshot_points=tuple(point for point in request.snapshot_points if point <= droppable[0]),
        droppable_spans=(),
    )


def best_spans(scores: Sequence[float], share: float) -> list[int]:
    """The starts of the highest-scoring spans, in order.

    Each is scored with a few tokens on either side, so that a fact on a boundary is not cut.
    """
    starts, edge = range(0, len(scores), SPAN), SPAN // 4
    means = {at: statistics.fmean(scores[max(0, at - edge) : at + SPAN + edge]) for at in starts}
    ranked = sorted(starts, key=means.__getitem__, reverse=True)
    return sorted(ranked[: max(1, round(share * len(starts)))])
