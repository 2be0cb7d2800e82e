"""Tests on a model's miniature whether batching and draft tokens leave its logits unchanged.

Some models run batched without an error, but take padding for positions. Others mask a step of
several tokens differently from steps of one. Whatever a trial cannot show is answered with no.
"""

import copy
import json
import logging
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from inference.backend.compat import layer_caches as compat
from inference.backend.compat.graphs import uncompiled
from inference.backend.kv_cache.sequence_caches import BatchCheckpoint, CacheCheckpoint
from inference.backend.probe.miniature import VOCABULARY, WINDOW, MiniatureSpec
from inference.core.step import pad_right
from inference.core.time_sharing import job_context, off_thread, yield_turn

log = logging.getLogger(__name__)

ISOLATED_FROM_BYTES = 2**30  # A model with this many bytes of weights is tried in a subprocess.
TIMEOUT_SECONDS = 45
# The largest error allowed, as a share of the logits' standard deviation. Rounding gives about
# 1e-6, and a wrong mask 1e-1.
TOLERANCE = 1e-3
# The prompts are past the window, about to pass it, and within it. In a batch the second gets odd
# padding, which shifts any blocks that a model counts from the cache's start. The third is a single
# token, after which a state of the last few tokens is still short.
_PROMPT_LENGTHS = (2 * WINDOW + 2, WINDOW - 2, 1)
_REPLY_LENGTHS = (4, WINDOW + 3, 2)  # Some windows count only what was decoded.


class TrialResults(NamedTuple):
    """Whether batched steps, and steps with draft tokens, gave the right logits."""

    supports_batching: bool = False
    supports_speculation: bool = False
    supports_batched_prefill: bool = False
    supports_batched_speculation: bool = False


@cache
def trial_results(miniature_spec: MiniatureSpec) -> TrialResults:
    """Runs the trials once for each spec, in a subprocess if the model is large.

    A narrowed config may crash MLX, which must not end the node. But a process takes seconds to
    start, so a model that loads faster than that does without.
    """
    if miniature_spec.real_bytes < ISOLATED_FROM_BYTES:
        return try_miniature(miniature_spec)
    with _ignoring_errors():
        command, pickled = [sys.executable, "-m", __name__], pickle.dumps(miniature_spec)
        child = off_thread(
            subprocess.run,
            command,
            input=pickled,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
        return TrialResults(*json.loads(child.stdout.splitlines()[-1]))
    return TrialResults()


def try_miniature(miniature_spec: MiniatureSpec) -> TrialResults:
    """Runs the trials in this process."""
    results = TrialResults()
    # A fault shows with any weights, but rounding can tip a near tie between two experts, so
    # there are two tries. The CPU rounds least; some models' kernels need the GPU.
    for seed, device in enumerate((mx.Device(mx.cpu), mx.default_device())):
        with job_context(partial(mx.stream, device)), job_context(uncompiled), _ignoring_errors():
            trial = _Trial(miniature_spec.build(seed), seed)
            parts = trial.batched, trial.speculative, trial.batched_prefill, trial.batched_drafts
            results = TrialResults(
                *(passed or _passes(part) for passed, part in zip(results, parts, strict=True))
            )
        if all(results[:3]):  # The last alone is not worth a second miniature.
            break
    return results


class _Trial:
    """Some texts, and the logits that each gives when decoded alone, a token at a time."""

    def __init__(self, model: Any, seed: int) -> None:
        self._model, rng = model, random.Random(seed)
        self._texts = [rng.choices(range(VOCABULARY // 2), k=length) for length in _REPLY_LENGTHS]
        self._prefilled = [compat.make_layer_caches(model) for _ in _PROMPT_LENGTHS]
        self._prompts = [rng.choices(range(VOCABULARY // 2), k=n) for n in _PROMPT_LENGTHS]
        for layer_caches, prompt in zip(self._prefilled, self._prompts, strict=True):
            self._run([prompt], layer_caches)
        self._expected = []
        for row, text in enumerate(self._texts):
            layer_caches = self._copy_of_prefilled(row)
            self._expected.append([self._run([[token]], layer_caches)[0, 0] for token in text])

    def batched(self) -> Iterator[bool]:
        """Merges, extends, filters and splits a batch. Yields whether each step was right."""
        batch = compat.merge([self._copy_of_prefilled(1), self._copy_of_prefilled(2)])
        yield self._step(batch, {1: 0, 2: 0})
        compat.extend(batch, compat.merge([self._copy_of_prefilled(0)]))
        yield self._step(batch, {1: 1, 2: 1, 0: 0})
        compat.keep_rows(batch, [2, 0])
        yield self._step(batch, {0: 1, 1: 2})
        yield self._step(compat.extract(batch, 1), {1: 3})

    def batched_prefill(self) -> Iterator[bool]:
        """Prefills new and begun sequences in padded steps. Yields whether decoding was right."""
        batch = compat.empty_batch(compat.make_layer_caches(self._model), 2)
        self._run_padded(self._prompts[:2], batch)
        yield self._step(compat.extract(batch, 1), {1: 0})
        yield self._step(batch, {0: 0, 1: 0})
        batch = compat.merge([self._copy_of_prefilled(0), self._copy_of_prefilled(1)])
        self._run_padded([self._texts[0][:2], self._texts[1][:-1]], batch)
        yield self._step(compat.extract(batch, 0), {0: 2})
        yield self._step(batch, {0: 2, 1: -1})

    def speculative(self) -> Iterator[bool]:
        """Rewinds rejected draft tokens, then verifies others. Yields whether each was right."""
        for row in (0, 1):
            layer_caches, text = self._copy_of_prefilled(row), self._texts[row]
            yield self._step(layer_caches, {row: 0})
            checkpoint = CacheCheckpoint(layer_caches, _PROMPT_LENGTHS[row] + 1)
            self._run([text[:2]], layer_caches)
            checkpoint.restore(layer_caches, checkpoint.length)
            yield _agree(self._run([text[1:]], layer_caches)[0], self._expected[row][1:])

    def batched_drafts(self) -> Iterator[bool]:
        """Verifies tokens in a batch, and rewinds one row. Yields whether each step was right."""
        batch = compat.merge([self._copy_of_prefilled(0), self._copy_of_prefilled(1)])
        yield not any(map(compat.is_model_specific, compat.leaves(self._prefilled[0])))
        yield self._step(batch, {0: 0, 1: 0})
        (first, second, _), starts = self._texts, [length + 1 for length in _PROMPT_LENGTHS[:2]]
        checkpoint = BatchCheckpoint(batch, starts, 3)
        # A stage hands its model a copy of the list, so parts must be changed in place.
        logits = self._run([first[:3], second[1:4]], list(batch))
        yield _agree(logits[1], self._expected[1][1:4])
        checkpoint.restore(batch, {0: starts[0]})
        logits = self._run([first[1:3], second[4:6]], batch)
        yield _agree(logits.flatten(0, 1), [*self._expected[0][1:3], *self._expected[1][4:6]])
        yield self._step(batch, {0: 3, 1: 6})

    def _copy_of_prefilled(self, row: int) -> compat.LayerCaches:
        return copy.deepcopy(self._prefilled[row])

    def _step(self, layer_caches: compat.LayerCaches, positions: dict[int, int]) -> bool:
        """Decodes one batched step, and returns whether its logits are the expected ones.

        `positions` maps each row's text to the index of the token to decode.
        """
        logits = self._run(
            [[self._texts[row][position]] for row, position in positions.items()], layer_caches
        )
        return _agree(
            logits[:, 0], [self._expected[row][position] for row, position in positions.items()]
        )

    def _run_padded(self, rows: list[list[int]], batch: compat.LayerCaches) -> None:
        compat.pad_rows(batch, list(map(len, rows)))
        self._run(list(map(list, pad_right(rows))), batch)
        compat.drop_padding(batch, compat.make_layer_caches(self._model))

    def _run(self, tokens: list[list[int]], layer_caches: compat.LayerCaches) -> mx.array:
        logits: mx.array = self._model(mx.array(tokens), cache=layer_caches)
        mx.eval(logits)
        yield_turn()
        return logits


def _agree(actual: mx.array, rows: Sequence[mx.array]) -> bool:
    """Whether logits `[rows, vocabulary]` match the expected rows. NaN or constant ones do not."""
    expected = mx.stack(list(rows))
    allowed = ~(expected < -1e4)  # Some models rule tokens out.
    gap = mx.where(allowed, actual - expected, 0).abs().max()
    return actual.shape == expected.shape and bool(
        gap < TOLERANCE * mx.where(allowed, expected, 0).std()
    )


def _passes(trial: Callable[[], Iterator[bool]]) -> bool:
    with _ignoring_errors():
        return all(trial())
    return False


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # Model code can raise anything, and any error means no.
        log.debug("A trial of the model's miniature failed", exc_info=True)


if __name__ == "__main__":
    print(json.dumps(try_miniature(pickle.load(sys.stdin.buffer))))
