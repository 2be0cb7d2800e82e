"""How loaded a pipeline is, and how much of a prompt it has seen. It does no I/O.

Prompts are compared by hashes of their prefixes, so that asking about a long one takes few bytes.
"""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from cachetools import LRUCache

from inference.core.request import EngineRequest
from inference.prefix_cache.index import BYTES_PER_TOKEN, key_of

HASHES_REMEMBERED = 2**15  # For each pipeline: half a million tokens of short prompts, or more.


def _prefix_lengths() -> Iterator[int]:
    """Every 16th position up to 4,096, and then steps of under 1% of the position."""
    length = 0
    while length < 2**31:
        yield length
        length += 1 << max(4, length.bit_length() - 8)


_PREFIX_LENGTHS = tuple(_prefix_lengths())


def tokens_in(hashes: int) -> int:
    """The length of the prefix that the first `hashes` hashes of a PromptDigest cover."""
    return _PREFIX_LENGTHS[min(hashes, len(_PREFIX_LENGTHS) - 1)]


@dataclass(frozen=True)
class PromptDigest:
    """A prompt's length, and a hash of each of its prefixes at fixed lengths, shortest first."""

    length: int = 0
    hashes: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, request: EngineRequest) -> "PromptDigest":
        """The digest of all that a head must read: the prompt, its media and any reply so far."""
        tokens = request.prompt + request.reply
        key = memoryview(key_of(tokens, request.media, salt=request.cache_salt))
        hasher, hashes = hashlib.blake2b(digest_size=8), []
        for index in range(1, bisect_right(_PREFIX_LENGTHS, len(tokens))):
            start, stop = (BYTES_PER_TOKEN * tokens_in(n) for n in (index - 1, index))
            hasher.update(key[start:stop])
            hashes.append(hasher.digest())
        return cls(len(tokens), tuple(hashes))


@dataclass(frozen=True)
class PipelineLoad:
    """The work that a pipeline has, as it bears on one prompt."""

    requests: int = 0  # Running or queued.
    prefill_tokens: int = 0  # Uncached prompt tokens of the requests that have no token yet.
    cached_tokens: int = 0  # Of this prompt. Those of a running request count.
    sharers: tuple[int, ...] = ()  # For each leading hash of this prompt: the requests with it.
    choices: int = 0  # How often it has ever been chosen for a request.

    def __add__(self, other: "PipelineLoad") -> "PipelineLoad":
        return PipelineLoad(
            self.requests + other.requests,
            self.prefill_tokens + other.prefill_tokens,
            max(self.cached_tokens, other.cached_tokens),
            tuple(map(sum, zip_longest(self.sharers, other.sharers, fillvalue=0))),
            self.choices + other.choices,
        )


class ActiveRequests:
    """The requests that one ingress has under way on one pipeline."""

    def __init__(self) -> None:
        self._prefills: dict[object, Callable[[], int]] = {}
        self._hashes = Counter[bytes]()

    def __len__(self) -> int:
        return len(self._prefills)

    @contextmanager
    def track(self, prompt: PromptDigest, prefill_left: Callable[[], int]) -> Iterator[None]:
        """Count a request. `prefill_left` gives the tokens that it has yet to prefill."""
        self._prefills[request := object()] = prefill_left
        self._hashes.update(prompt.hashes)
        try:
            yield
        finally:
            del self._prefills[request]
            for each in prompt.hashes:
                self._hashes[each] -= 1
                if not self._hashes[each]:
                    del self._hashes[each]

    def load(self, prompt: PromptDigest) -> PipelineLoad:
        sharers = tuple(takewhile(bool, (self._hashes[each] for each in prompt.hashes)))
        prefill = sum(left() for left in self._prefills.values())
        return PipelineLoad(len(self), prefill, tokens_in(len(sharers)), sharers)


class LoadTracker:
    """Active requests by a key: on a head by their ingress, and on an ingress by their pipeline."""

    def __init__(self) -> None:
        self._active: dict[str, ActiveRequests] = {}

    @contextmanager
    def track(
        self, key: str, prompt: PromptDigest, prefill_left: Callable[[], int] = lambda: 0
    ) -> Iterator[None]:
        active = self._active.setdefault(key, ActiveRequests())
        try:
            with active.track(prompt, prefill_left):
                yield
        finally:
            if not active:
                del self._active[key]

    def load(self, prompt: PromptDigest, counts: Callable[[str], bool]) -> PipelineLoad:
        """The load of the requests whose key `counts`."""
        loads = (active.load(prompt) for key, active in self._active.items() if counts(key))
        return sum(loads, PipelineLoad())


class RecentPrompts:
    """The prefixes that a pipeline has computed lately.

    As in SGLang's router, this only approximates the prefix cache, in memory and on disk: it does
    not hear of evictions. An error costs time, and never changes a reply.
    """

    def __init__(self) -> None:
        self._hashes = LRUCache[bytes, None](HASHES_REMEMBERED)

    def add(self, prompt: PromptDigest) -> None:
        for each in reversed(prompt.hashes):  # So that a prefix outlasts what extends it.
            self._hashes[each] = None

    def cached_tokens(self, prompt: PromptDigest) -> int:
        return tokens_in(sum(1 for _ in takewhile(self._hashes.__contains__, prompt.hashes)))

    def clear(self) -> None:
        self._hashes.clear()
