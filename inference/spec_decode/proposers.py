"""Where draft tokens come from: the text so far, or a draft model or draft head on the head."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Protocol

from cachetools import LRUCache

from inference.core.concurrency import Executor
from inference.core.failures import as_failure
from inference.core.request import EngineRequest, Tokens, searchable
from inference.core.spec import Dtype, PipelineSpec, SpeculativeConfig
from inference.spec_decode.draft_length import CPU_WARM_UP_RUNS, GPU_WARM_UP_RUNS, DraftLengthPolicy

log = logging.getLogger(__name__)

MAX_DRAFTED_ROWS = 8  # With more running sequences than this, none speculates.
DRAFT_CONTEXT = 4096  # The most tokens in a draft model's cache.
HEAD_CONTEXT = 2048  # The most tokens of each sequence in a draft head's cache.
MAX_FAILURES = 3  # In a row. A drafter is then not used again.

NGRAM_SIZES = (2, 4, 8, 16, 32)  # The longest that is found wins, and of its matches the latest.


@dataclass(frozen=True)
class DraftRequest:
    """A request for up to `count` tokens that follow `known` and then `draft_tokens`."""

    sequence: int
    request: EngineRequest
    known: list[int]  # The sequence's own list, which only grows.
    draft_tokens: Tokens  # In flight, and not yet verified.
    count: int


class Proposer(Protocol):
    """Proposes the tokens that sequences are likely to go on with."""

    @property
    def max_rows(self) -> int:
        """How many sequences it can draft for at once."""

    async def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """For each request, up to its count of tokens. There may be none. The counts are equal."""


class Drafter(Protocol):
    """A loaded draft model or draft head. Its `draft` runs on the executor thread."""

    @property
    def draft_rows(self) -> int:
        """How many sequences it can draft for at once: 0 if it is not loaded."""

    @property
    def draft_failure(self) -> str:
        """Why it could not be loaded, if it was tried and could not."""

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]: ...


class DraftingShard(Drafter, Protocol):
    """A head that can also hold a draft model or draft head. This runs on the executor thread."""

    def load_draft(self, folder: Path, dtype: Dtype | None, config: SpeculativeConfig) -> None:
        """Raises a Failure, unless the draft was chosen automatically and is merely unusable."""

    def drop_draft(self) -> None:
        """Frees the draft. `draft` must not be called again."""

    def attention(self, tokens: Tokens) -> list[float]:
        """How much the draft model attends to each of `tokens` as it begins to answer them."""


class DraftModelProposer:
    """Proposes with the head's draft model or draft head, until that keeps failing."""

    def __init__(self, drafter: Drafter, executor: Executor) -> None:
        self._drafter, self._executor = drafter, executor
        self.max_rows, self.failure = drafter.draft_rows, drafter.draft_failure
        self._failures = 0

    async def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        if not self.max_rows:
            return [() for _ in requests]
        try:
            drafted = await self._executor.run(self._drafter.draft, requests)
        except Exception as error:  # The replies can go on without drafts.
            log.warning("The drafter failed", exc_info=True)
            self._failures += 1
            if self._failures >= MAX_FAILURES:
                self.max_rows, self.failure = 0, f"The drafter failed: {as_failure(error).message}"
            return [() for _ in requests]
        self._failures = 0
        return drafted


@dataclass(frozen=True)
class Drafting:
    """A pipeline's proposers, and the policy that chooses between them at each step."""

    lookup: Proposer | None = None  # It costs so little that it is asked at every step.
    drafter: DraftModelProposer | None = None  # It runs only where it is expected to pay.
    is_exact: bool = True  # Whether steps of any width give the same tokens, as in float32.
    policy: DraftLengthPolicy = field(default_factory=DraftLengthPolicy)

    @classmethod
    def of(
        cls, spec: PipelineSpec, drafter: Drafter, executor: Executor, *, on_cpu: bool
    ) -> "Drafting":
        config = spec.speculation
        return cls(
            PromptLookupProposer() if config.lookup else None,
            DraftModelProposer(drafter, executor) if config.has_weights else None,
            is_exact=spec.dtype == "float32",
            policy=DraftLengthPolicy(CPU_WARM_UP_RUNS if on_cpu else GPU_WARM_UP_RUNS),
        )


def reads_hidden_states(config: Mapping[str, Any]) -> bool:
    """Whether a draft's config is that of an MTP, EAGLE or DFlash head, not a whole model."""
    keys = ("dflash_config", "target_layer_ids", "speculators_model_type")
    endings = ("mtp", "eagle3", "dflash", "dspark", "assistant")
    return any(key in config for key in keys) or str(config.get("model_type")).endswith(endings)


class PromptLookupProposer:
    """Prompt lookup, or n-gram drafting: text that has begun to repeat goes on as it did."""

    max_rows = MAX_DRAFTED_ROWS

    def __init__(self) -> None:
        self._texts: LRUCache[int, str] = LRUCache(2 * MAX_DRAFTED_ROWS)  # By sequence.

    async def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        return list(map(self._draft, requests))

    def _draft(self, request: DraftRequest) -> Tokens:
        text = self._texts.get(request.sequence, "")
        self._texts[request.sequence] = text = text + searchable(request.known[len(text) :])
        text += searchable(request.draft_tokens)
        return tuple(map(ord, continuation(text, request.count)))


def continuation(text: str, count: int) -> str:
    """The `count` characters that followed the longest earlier match of the end of `text`."""
    following, end = "", len(text) - 1
    for length in NGRAM_SIZES:
        if (found := text.rfind(text[-length:], 0, end)) < 0:
            break
        end = found + length
        following = text[end : end + count]
    return "".join(islice(cycle(following), count))  # A match that runs to the end is a loop.
