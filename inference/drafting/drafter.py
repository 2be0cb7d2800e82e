"""What guesses tokens."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from inference.backend import Executor
from inference.request import Journal, Tokens
from inference.spec import Dtype

log = logging.getLogger(__name__)

DRAFT_CONTEXT = 4096  # The most tokens in a draft's cache.


@dataclass(frozen=True)
class Ask:
    """For up to `count` tokens that follow `known` and then `guesses`."""

    sequence: int
    journal: Journal
    known: list[int]  # The sequence's own list, which only grows.
    guesses: Tokens
    count: int


class Drafter(Protocol):
    @property
    def is_free(self) -> bool:
        """Whether a guess costs so little that it can be tried on every token."""

    async def draft(self, ask: Ask) -> Tokens: ...


class DraftingShard(Protocol):
    """A head with a model of its own that guesses. All of this runs on the executor thread."""

    def load_draft(self, folder: Path, dtype: Dtype | None) -> None: ...

    def draft(self, ask: Ask) -> Tokens: ...

    def attention(self, tokens: Tokens) -> list[float]:
        """How much the draft model looks at each token as it begins to answer them."""


@dataclass(frozen=True)
class ModelDrafter:
    shard: DraftingShard
    executor: Executor
    is_free = False

    async def draft(self, ask: Ask) -> Tokens:
        try:
            return await self.executor.run(self.shard.draft, ask)
        except Exception:  # A reply needs no guesses.
            log.warning("The draft model failed", exc_info=True)
            return ()


def reads_hidden_states(config: Mapping[str, Any]) -> bool:
    """Whether a draft's config is that of an MTP, EAGLE or DFlash drafter."""
    marks = ("dflash_config", "target_layer_ids", "speculators_model_type")
    endings = ("mtp", "eagle3", "dflash", "dspark", "assistant")
    return any(mark in config for mark in marks) or str(config.get("model_type")).endswith(endings)
