"""Timing a cluster's replies, as a client sees them."""

import random
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from node.client import Client

# Text that asks to be continued, so that a reply seldom ends early.
_TEXT = "the keeper of the light wrote down each ship, its flag, its cargo and the hour, and then "


@dataclass(frozen=True)
class Job:
    model: str
    prompt_tokens: int
    max_tokens: int
    runs: int
    concurrency: int


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    tokens: int
    tokens_per_second: float


def measure(node: Client, job: Job) -> dict[str, Any]:
    text = {"model": job.model, "prompt": _TEXT, "add_special_tokens": False}
    words = node.ask("/tokenize", text)["tokens"]
    timings, totals = [], []
    pool = ThreadPoolExecutor(job.concurrency)
    try:
        for _ in range(job.runs):
            # Each prompt is new from its start, so that no cached prefix flatters the figure.
            prompts = [random.choices(words, k=job.prompt_tokens) for _ in range(job.concurrency)]
            started = time.perf_counter()
            run = list(pool.map(lambda prompt: _time(node, job, prompt), prompts))
            totals.append(sum(timing.tokens for timing in run) / (time.perf_counter() - started))
            timings += run
    finally:
        pool.shutdown(wait=False)
    waits = [timing.first_token_seconds for timing in timings]
    return asdict(job) | {
        "completion_tokens": statistics.median(timing.tokens for timing in timings),
        "first_token_ms": _spread(1000 * wait for wait in waits),
        "prompt_tokens_per_second": _spread(job.prompt_tokens / wait for wait in waits),
        "tokens_per_second": _spread(timing.tokens_per_second for timing in timings),
        "total_tokens_per_second": _spread(totals),
    }


def _time(node: Client, job: Job, prompt: list[int]) -> Timing:
    body = {"model": job.model, "prompt": prompt, "max_tokens": job.max_tokens, "temperature": 0}
    started = time.perf_counter()
    *_, last = node.stream("/v1/completions", body)
    # Counted back from the end, since the first token need not be a whole character.
    first = time.perf_counter() - started - last["timings"]["decode_ms"] / 1000
    return Timing(first, last["usage"]["completion_tokens"], last["timings"]["tokens_per_second"])


def _spread(values: Iterable[float]) -> dict[str, float]:
    found = [round(value, 2) for value in values]
    return {"median": statistics.median(found), "min": min(found), "max": max(found)}
