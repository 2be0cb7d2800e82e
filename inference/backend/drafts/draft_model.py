"""Drafts with a small language model that has the target model's tokenizer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from inference.backend.base.arrays import Arrays, as_list
from inference.backend.compat.drafters import observe_attention
from inference.backend.compat.layer_caches import LayerCaches, make_layer_caches, states
from inference.backend.kv_cache.sequence_caches import CacheCheckpoint
from inference.backend.sampling.sampler import Sampler, sample
from inference.core.request import Tokens
from inference.core.step import Row
from inference.core.time_sharing import is_shared, yield_turn
from inference.spec_decode.proposers import DRAFT_CONTEXT, DraftRequest

PREFILL_CHUNK, LAST_CHUNK = 256, 16  # Tokens.
LOOKAHEAD_TOKENS = 4  # Generated for sparse prefill, which sums their attention to the prompt.


class DraftModel:
    """The DraftRunner for a separate language model. Its cache holds one sequence at a time."""

    taps: tuple[str, ...] = ()
    max_rows = 1

    def __init__(self, model: Any, vocabulary: int) -> None:
        """`vocabulary` is the target model's size. The two may be padded differently."""
        self._model, self._vocabulary = model, vocabulary
        self._own_vocabulary = model(mx.array([[0]])).shape[-1]
        self._caches: LayerCaches = []
        self._checkpoint: CacheCheckpoint | None = None  # After the last known token.
        self._next_logits = mx.zeros(0)  # After that token too.
        self._sequence, self._start = -1, 0  # `_start` is the first cached token's position.

    def observe(self, rows: Mapping[int, Row], taps: Arrays) -> None:
        """A draft model needs none of the target's hidden states."""

    def free(self, sequence: int) -> None:
        if sequence == self._sequence:
            self._caches, self._checkpoint = [], None

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        (request,) = requests
        self._catch_up(request)
        # With the target's own random keys, the two agree as often as their distributions do.
        sampler = Sampler(request.request, self._vocabulary)
        first = len(request.known) + len(request.draft_tokens)
        logits, draft_tokens = self._next_logits, list[mx.array]()
        if request.draft_tokens:
            logits = self._logits(mx.array(request.draft_tokens), self._caches)
        for position in range(first, first + request.count):
            logits = self._logits(draft_tokens[-1], self._caches) if draft_tokens else logits
            draft_tokens.append(sample(logits, [sampler], [position]))
            mx.async_eval(draft_tokens[-1])
        return [tuple(as_list(mx.concatenate(draft_tokens)))]

    def attention(self, tokens: Tokens) -> list[float]:
        """Each token's greatest attention weight in any head, summed over a few greedy tokens."""
        scores: list[mx.array] = []  # For each layer, [tokens].

        def record(queries: mx.array, keys: mx.array, scale: float) -> None:
            if keys.shape[2] >= len(tokens):  # Not a sliding-window layer.
                grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[-1])
                weights = mx.softmax(grouped @ keys.swapaxes(2, 3) * scale, axis=-1, precise=True)
                scores.append(weights.max(axis=(0, 1, 2))[: len(tokens)])

        self._caches, self._checkpoint = make_layer_caches(self._model), None
        self._prefill(tokens[:-1])
        last, total = mx.array(tokens[-1:]), mx.zeros(len(tokens))
        for _ in range(LOOKAHEAD_TOKENS):
            with observe_attention(record):
                last = mx.argmax(self._logits(last, self._caches), axis=-1)
            if not scores:
                raise ValueError("sparse_prefill needs a draft model with full attention")
            total += mx.stack(scores).max(axis=0)
            scores.clear()
        return as_list(total)

    def _catch_up(self, request: DraftRequest) -> None:
        """Rolls back the last draft, and reads the known tokens that are new.

        Of a long text it reads only the last DRAFT_CONTEXT / 2 tokens, and starts afresh when the
        cache has grown to twice that.
        """
        end, checkpoint = len(request.known), self._checkpoint
        if checkpoint and request.sequence == self._sequence and end - self._start < DRAFT_CONTEXT:
            checkpoint.restore(self._caches, checkpoint.length)
            unread = request.known[self._start + checkpoint.length :]
        else:
            self._sequence, self._start = request.sequence, max(0, end - DRAFT_CONTEXT // 2)
            self._caches = make_layer_caches(self._model)
            unread = request.known[self._start :]
        self._checkpoint = None
        # The last few go in one pass with logits, since each pass reads all the weights.
        self._prefill(unread[:-LAST_CHUNK])
        if unread:
            self._next_logits = self._logits(mx.array(unread[-LAST_CHUNK:]), self._caches)
        self._checkpoint = CacheCheckpoint(self._caches, end - self._start)

    def _prefill(self, tokens: Sequence[int]) -> None:
        for at in range(0, len(tokens), PREFILL_CHUNK):
            self._logits(mx.array(list(tokens[at : at + PREFILL_CHUNK])), self._caches)
            for layer_cache in self._caches if is_shared() else [self._caches]:
                mx.eval(states(layer_cache))
                yield_turn()

    def _logits(self, tokens: mx.array, caches: LayerCaches) -> mx.array:
        """Float32 logits [1, target's vocabulary] after the last of `tokens` [tokens]."""
        tokens = mx.minimum(tokens, self._own_vocabulary - 1)
        logits = self._model(tokens[None], cache=caches)[:, -1, : self._vocabulary]
        padding = [(0, 0), (0, self._vocabulary - logits.shape[-1])]
        return mx.pad(logits.astype(mx.float32), padding, constant_values=-math.inf)
