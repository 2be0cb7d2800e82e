"""Many inputs for a worker, as a run of short jobs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from inference.failure import Failure, Kind
from inference.jobs import JobResult
from inference.tasks import together

T = TypeVar("T", bound=Sequence[object])

JOB_SECONDS = 0.1  # A chat on the same node waits for up to two jobs between its steps.
FIRST_JOB_LENGTH = 2048  # Characters or tokens, before the model's speed is known.
MAX_ROWS = 512


def next_count(count: int, seconds: float) -> int:
    """Inputs come longest first, so the next ones cost no more than the last."""
    wanted = count * min(4.0, JOB_SECONDS / max(seconds, 1e-6))
    return max(1, min(MAX_ROWS, round(wanted)))


async def in_batches(
    inputs: Sequence[T], work: Callable[[tuple[T, ...]], Awaitable[JobResult]], *, truncate: bool
) -> JobResult:
    """Its rows are in the order of `inputs`. Similar lengths go together, to spare padding."""
    left = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    count = max(1, min(64, FIRST_JOB_LENGTH // max([1, *map(len, inputs)])))
    rows, tokens = [b""] * len(inputs), 0

    async def lane() -> None:
        nonlocal left, count, tokens
        while left:
            batch, left = left[:count], left[count:]
            result = await work(tuple(inputs[index] for index in batch))
            if result.cut and not truncate:
                row, limit = min(result.cut.items())
                message = (
                    f"input.{batch[row]} is longer than this model's {limit} tokens. "
                    'Split it, or send "truncate": true to embed its start.'
                )
                raise Failure(Kind.INVALID, message, "input", "context_length_exceeded")
            for index, vector in zip(batch, result.rows, strict=True):
                rows[index] = vector
            tokens, count = tokens + result.tokens, next_count(len(batch), result.seconds)

    await together(lane(), lane())  # One job runs while the next is on its way.
    return JobResult(tuple(rows), tokens)
