"""Runs the many inputs of an embedding or reranking request as a series of short jobs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from inference.core.concurrency import together
from inference.core.failures import Failure, FailureKind
from inference.core.jobs import JobResult

T = TypeVar("T", bound=Sequence[object])

JOB_SECONDS = 0.1  # Other requests to the same model wait behind whole jobs.
MIN_BATCH_TOKENS = 512  # As in a prefill step. With fewer, reading the weights dominates.
MAX_ROWS = 512


def next_batch_size(batch_size: int, seconds: float) -> int:
    """How many inputs would take JOB_SECONDS, given that `batch_size` took `seconds`.

    Inputs come longest first, so the next ones cost no more than the last.
    """
    wanted = batch_size * min(4.0, JOB_SECONDS / max(seconds, 1e-6))
    return max(1, min(MAX_ROWS, round(wanted)))


async def in_batches(
    inputs: Sequence[T],
    work: Callable[[tuple[T, ...]], Awaitable[JobResult]],
    *,
    truncate: bool,
    shared: str = "",
) -> JobResult:
    """Run `work` on all of `inputs`, and return their rows in the same order.

    Inputs of similar length share a batch, to save padding. `shared` is text that the model reads
    with each input, such as a reranker's query.
    """
    remaining = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    rows, tokens, batch_size = [b""] * len(inputs), 0, 1

    async def submit_jobs() -> None:
        nonlocal remaining, batch_size, tokens
        while remaining:
            row_tokens = _estimate_tokens(inputs[remaining[0]]) + _estimate_tokens(shared)
            size = max(batch_size, MIN_BATCH_TOKENS // row_tokens)
            batch, remaining = remaining[:size], remaining[size:]
            result = await work(tuple(inputs[index] for index in batch))
            if result.cut and not truncate:
                row, limit = min(result.cut.items())
                message = (
                    f"input.{batch[row]} is longer than this model's {limit} tokens. "
                    'Split it, or send "truncate": true to embed its start.'
                )
                raise Failure(FailureKind.CONTEXT_LENGTH_EXCEEDED, message, "input")
            for index, vector in zip(batch, result.rows, strict=True):
                rows[index] = vector
            tokens += result.tokens
            batch_size = next_batch_size(len(batch), result.seconds)

    await together(submit_jobs(), submit_jobs())  # One job runs while the next is on its way.
    return JobResult(tuple(rows), tokens)


def _estimate_tokens(content: Sequence[object]) -> int:
    """Count four characters as a token, and add two special tokens."""
    return 2 + (len(content) // 4 if isinstance(content, str) else len(content))
