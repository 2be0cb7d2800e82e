"""A small language model that guesses for a large one with the same tokenizer."""

import math
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from inference.backend.checkpoint import Checkpoint
from inference.backend.sampling import Sampler, sample
from inference.backend.slots import Slots, make_slots, states
from inference.backend.values import Arrays, as_list
from inference.drafting.drafter import DRAFT_CONTEXT, Ask
from inference.request import Tokens
from inference.step import Row

CHUNK = 256
ANSWER_TOKENS = 4  # Whose attention is averaged.


class DraftModel:
    taps: tuple[int, ...] = ()

    def __init__(self, model: Any, vocabulary: int) -> None:
        """`vocabulary` is the large model's. The two may be padded differently."""
        self._model, self._vocabulary = model, vocabulary
        self._own_vocabulary = model(mx.array([[0]])).shape[-1]
        self._slots: Slots = []
        self._checkpoint: Checkpoint | None = None  # After the last known token but one.
        self._sequence, self._start = -1, 0

    def see(self, row: Row, taps: Arrays) -> None:
        """It needs nothing of the large model."""

    def draft(self, ask: Ask) -> Tokens:
        self._catch_up(ask)
        # With the large model's own noise, it is as often right as their chances are alike.
        sampler, first = Sampler(ask.journal, self._vocabulary), len(ask.known) + len(ask.guesses)
        tokens, guesses = mx.array([ask.known[-1], *ask.guesses]), []
        for position in range(first, first + ask.count):
            tokens = sample(self._logits(tokens, self._slots), [sampler], [position])
            mx.async_eval(tokens)
            guesses.append(tokens)
        return tuple(as_list(mx.concatenate(guesses)))

    def attention(self, tokens: Tokens) -> list[float]:
        attend, looks = mx.fast.scaled_dot_product_attention, list[mx.array]()

        def watch(queries: mx.array, keys: mx.array, *rest: Any, scale: float, **more: Any) -> Any:
            if keys.shape[2] >= len(tokens):  # Not a window.
                grouped = queries.reshape(1, keys.shape[1], -1, queries.shape[-1])
                chances = mx.softmax(grouped @ keys.swapaxes(2, 3) * scale, axis=-1, precise=True)
                looks.append(chances.max(axis=(0, 1, 2))[: len(tokens)])
            return attend(queries, keys, *rest, scale=scale, **more)

        self._slots, self._checkpoint = make_slots(self._model), None
        self._read(tokens[:-1])
        last, total = mx.array(tokens[-1:]), mx.zeros(len(tokens))
        for _ in range(ANSWER_TOKENS):
            with patch.object(mx.fast, "scaled_dot_product_attention", watch):
                last = mx.argmax(self._logits(last, self._slots), axis=-1)
            if not looks:
                raise ValueError("sparse_prefill needs a draft model with full attention")
            total += mx.stack(looks).max(axis=0)
            looks.clear()
        return as_list(total)

    def _catch_up(self, ask: Ask) -> None:
        """It reads a long text's end alone, and starts afresh when that has doubled."""
        end, held = len(ask.known) - 1, self._checkpoint
        if held and ask.sequence == self._sequence and end - self._start < DRAFT_CONTEXT:
            held.restore(self._slots, held.length)
            self._read(ask.known[self._start + held.length : end])
        else:
            self._sequence, self._start = ask.sequence, max(0, end - DRAFT_CONTEXT // 2)
            self._slots, self._checkpoint = make_slots(self._model), None
            self._read(ask.known[self._start : end])
        self._checkpoint = Checkpoint(self._slots, end - self._start)

    def _read(self, tokens: Sequence[int]) -> None:
        for at in range(0, len(tokens), CHUNK):
            self._logits(mx.array(list(tokens[at : at + CHUNK])), self._slots)
            mx.eval(states(self._slots))

    def _logits(self, tokens: mx.array, slots: Slots) -> mx.array:
        tokens = mx.minimum(tokens, self._own_vocabulary - 1)
        logits = self._model(tokens[None], cache=slots)[:, -1, : self._vocabulary]
        lacking = [(0, 0), (0, self._vocabulary - logits.shape[-1])]
        return mx.pad(logits.astype(mx.float32), lacking, constant_values=-math.inf)
