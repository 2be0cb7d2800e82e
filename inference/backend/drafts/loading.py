"""Loads whichever kind of draft a folder holds."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
from mlx.utils import tree_flatten

from inference.backend.base.arrays import Arrays
from inference.backend.base.folders import cast, read_json
from inference.backend.checkpoint.build import build_published, normalized_checkpoint
from inference.backend.compat.drafters import load_vlm_drafter
from inference.backend.drafts.draft_model import DraftModel
from inference.backend.drafts.heads import DraftHead
from inference.core.request import Tokens
from inference.core.spec import Dtype, SpeculativeConfig
from inference.core.step import Row
from inference.spec_decode.proposers import DraftRequest, reads_hidden_states


class DraftRunner(Protocol):
    """A loaded draft model or draft head, as the head's shard uses it."""

    @property
    def taps(self) -> tuple[str, ...]:
        """The names of the target model's taps that it needs."""

    @property
    def max_rows(self) -> int:
        """How many sequences it can draft for at once."""

    def observe(self, rows: Mapping[int, Row], taps: Arrays) -> None:
        """Takes a step's taps, each [batch, tokens, ...]. `rows` is by index in the batch."""

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """Up to `count` draft tokens for each request."""

    def free(self, sequence: int) -> None: ...

    def attention(self, tokens: Tokens) -> list[float]:
        """A score for each of a prompt's `tokens`. Sparse prefill keeps the highest."""


def load_draft_runner(
    folder: Path, dtype: Dtype | None, target: Any, vocabulary: int, speculation: SpeculativeConfig
) -> DraftRunner:
    """Loads the draft in `folder` for the model `target`, which has `vocabulary` token ids."""
    config = read_json(folder / "config.json")
    if config.get("model_file"):
        raise ValueError("a draft that brings code of its own is never run")
    if speculation.has_bundled_head or reads_hidden_states(config):
        with (
            normalized_checkpoint(folder, with_head=True)
            if speculation.has_bundled_head
            else nullcontext(folder) as path
        ):
            drafter, kind = load_vlm_drafter(path, target)
            # One at a time, since a stack of experts takes twice its size while it is made.
            for weight in dict(tree_flatten(cast(drafter, dtype).parameters())).values():
                mx.eval(weight)
        return DraftHead(drafter, kind, target, vocabulary)
    model = build_published(folder, dtype, trust_remote_code=False, as_text=True)
    mx.eval(model.parameters())
    return DraftModel(model, vocabulary)
