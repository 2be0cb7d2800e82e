"""Timed completion requests over HTTP, and Markdown tables that compare their results."""

import asyncio
import json
import random
import statistics
import string
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import aiohttp

from scripts.dev.servers import Server

T = TypeVar("T")
S = TypeVar("S")

TEMPLATE_TOKENS = len("user: \nassistant:")  # What the random models' chat template adds.


@dataclass(frozen=True)
class Load:
    """Requests that start together, written as STREAMSxPROMPTxREPLY, such as 8x128x24."""

    streams: int
    prompt_tokens: int
    reply_tokens: int

    @classmethod
    def parse(cls, text: str) -> "Load":
        return cls(*map(int, text.split("x")))

    def __str__(self) -> str:
        return f"{self.streams}x{self.prompt_tokens}x{self.reply_tokens}"


@dataclass(frozen=True)
class Reply:
    """One streamed completion, with the time at which each chunk of its text arrived."""

    text: str
    usage: dict[str, Any]
    arrivals: list[float]  # Seconds since the request was sent.

    @property
    def tokens(self) -> int:
        return int(self.usage["completion_tokens"])

    @property
    def cached(self) -> int:
        """The prompt tokens that the server found in its prefix cache."""
        return int((self.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0))

    @property
    def decode_rate(self) -> float:
        """Tokens a second, after the first token."""
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])

    @property
    def longest_gap(self) -> float:
        """The longest wait between two chunks, in seconds."""
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


@dataclass(frozen=True)
class Run:
    """One measurement of a `Load`: its replies, the elapsed time, and the server's CPU time."""

    replies: list[Reply]
    seconds: float
    cpu_seconds: float

    @property
    def first_token(self) -> float:
        """The median time to first token, in seconds."""
        return statistics.median(reply.arrivals[0] for reply in self.replies)

    @property
    def rate(self) -> float:
        """Tokens a second, of all streams together, with prefill's time included."""
        return sum(reply.tokens for reply in self.replies) / self.seconds


def random_prompt(count: int) -> str:
    """A prompt of `count` tokens for the random models, to which each letter is a token."""
    return "".join(random.choices(string.ascii_letters, k=count))


async def stream(
    server: Server,
    prompt: str | list[int],
    tokens: int,
    temperature: float = 1,
    on_text: Callable[[], object] = lambda: None,
    **fields: Any,
) -> Reply:
    """Stream one completion and time it. `on_text` is called for each chunk of text."""
    body: dict[str, Any] = {"model": server.model, "max_tokens": tokens, "stream": True}
    if server.is_chat_only:
        route = "chat/completions"
        body["messages"] = [{"role": "user", "content": prompt[:-TEMPLATE_TOKENS]}]
    else:
        route, body["prompt"] = "completions", prompt
    body |= {"temperature": temperature, "stream_options": {"include_usage": True}, **fields}
    started, text, usage, arrivals = time.perf_counter(), "", None, []
    url, no_timeout = f"{server.url}/v1/{route}", aiohttp.ClientTimeout(total=None)
    async with aiohttp.request("POST", url, json=body, timeout=no_timeout) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage") or usage
                if piece := "".join(map(_text_of, chunk["choices"])):
                    text += piece
                    on_text()
                    arrivals.append(time.perf_counter() - started)
    assert usage and arrivals, f"{server.name} sent no whole reply"
    return Reply(text, usage, arrivals)


def _text_of(choice: dict[str, Any]) -> str:
    return (choice["delta"].get("content") or "") if "delta" in choice else str(choice["text"])


def measure(server: Server, load: Load) -> Run:
    """Send all of the load's requests at once, each with a prompt that is not cached."""

    async def replies() -> list[Reply]:
        prompts = (random_prompt(load.prompt_tokens) for _ in range(load.streams))
        return await asyncio.gather(*(stream(server, p, load.reply_tokens) for p in prompts))

    with server.running():
        cpu_before, started = server.cpu_seconds(), time.perf_counter()
        done, seconds = asyncio.run(replies()), time.perf_counter() - started
        return Run(done, seconds, server.cpu_seconds() - cpu_before)


def interleave(subjects: Sequence[S], run: Callable[[S], T], rounds: int) -> list[tuple[T, ...]]:
    """Each subject's results over `rounds`, after one round of warm-up.

    The subjects take turns, so that drift in the machine's speed affects them all alike.
    """
    by_round = [[run(subject) for subject in subjects] for _ in range(rounds + 1)]
    return list(zip(*by_round[1:], strict=True))


def median_range(values: Iterable[float], digits: int) -> str:
    """The values as "median (lowest to highest)"."""
    ranked = sorted(values)
    low, middle, high = ranked[0], statistics.median(ranked), ranked[-1]
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratios(ours: Sequence[T], theirs: Sequence[T], figure: Callable[[T], float]) -> str:
    """The median and range of our `figure` divided by theirs, round by round."""
    return median_range((figure(a) / figure(b) for a, b in zip(ours, theirs, strict=True)), 2)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")
