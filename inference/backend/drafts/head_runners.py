"""The ways to run a draft head: as a batch, a sequence at a time, or on the target's own KV."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from inference.backend.base.arrays import Arrays, as_numpy
from inference.backend.compat import drafters
from inference.backend.compat.batch_rows import trim_rows
from inference.backend.compat.layer_caches import LayerCaches, make_layer_caches, states, trim_to
from inference.backend.sampling.sampler import Sampler, sample
from inference.backend.split.forward import kv_tap_name, tap_name
from inference.core.request import Tokens
from inference.spec_decode.proposers import HEAD_CONTEXT, DraftRequest

MAX_BATCHED_POSITIONS = 32  # A row with more to read does that alone, so that none is padded to it.


class HeadInput(NamedTuple):
    """One sequence's request, with the n positions that the head has not read. n may be 0."""

    request: DraftRequest
    taps: Arrays  # Each [1, n, ...].
    tokens: list[int]  # The n at those positions, and the one after them.
    sampler: Sampler


class TokenChooser:
    """Chooses draft tokens with the target's own random keys, so that the two agree more often."""

    def __init__(self, vocabulary: int, target: Any) -> None:
        self._vocabulary, self._target = vocabulary, target

    def choose(self, logits: mx.array, inputs: Sequence[HeadInput], depth: int) -> mx.array:
        """Tokens [batch, 1] from logits [batch, 1, vocabulary], `depth` past the known tokens."""
        logits = drafters.whole_logits(logits, self._vocabulary, self._target)
        if logits.shape != (len(inputs), 1, self._vocabulary):  # A block, or its own vocabulary.
            return mx.argmax(logits, axis=-1)
        positions = [len(each.request.known) + depth for each in inputs]
        samplers = [each.sampler for each in inputs]
        return sample(logits[:, 0].astype(mx.float32), samplers, positions)[:, None]

    def in_order(self, row: HeadInput, first: int) -> drafters.Choose:
        """A function that chooses one sequence's tokens at depths `first`, `first` + 1, ..."""
        depths = itertools.count(first)
        return lambda logits: self.choose(logits, [row], next(depths))


class HeadRunner(Protocol):
    """A draft head, with what it keeps of each sequence."""

    taps: tuple[str, ...]
    overlap: int  # How many of the positions that it has read it wants to be given again.

    def draft(self, inputs: Sequence[HeadInput], chooser: TokenChooser) -> list[Tokens]: ...

    def free(self, sequence: int) -> None: ...


def make_head_runner(drafter: Any, kind: str, target: Any) -> HeadRunner:
    if drafters.can_batch(drafter):
        return BatchedRunner(drafter, target)
    if drafters.reads_target_kv(drafter, kind):
        return AssistantRunner(drafter, target)
    return SessionRunner(drafter, kind, target)


@dataclass
class _Batch:
    """Sequences whose caches are stored together. A single one uses the unbatched classes."""

    sequences: list[int]
    cache: LayerCaches
    lengths: list[int]  # The positions in each row, with the last draft's.
    kept: list[int]  # Those of them that the next draft builds on.
    # For a single sequence: its length and tokens at the last draft, and the head's hidden state.
    last_draft: tuple[int, Tokens, mx.array] | None = None

    def trim(self, lengths: list[int]) -> None:
        if len(lengths) > 1:
            trim_rows(self.cache, self.lengths, lengths)
        else:
            for part in self.cache:
                trim_to(part, lengths[0])
        self.lengths = lengths


class BatchedRunner:
    """Runs an MTP head on all of a step's sequences at once, a draft token at a time."""

    overlap = 1  # So that every row has a position from which to draft.

    def __init__(self, drafter: Any, target: Any) -> None:
        self._head = drafters.BatchedMtp(drafter, target)
        self.taps: tuple[str, ...] = (tap_name(len(target.layers) - 1),)
        self._batch_of: dict[int, _Batch] = {}

    def draft(self, inputs: Sequence[HeadInput], chooser: TokenChooser) -> list[Tokens]:
        inputs = [self._read_most(each) for each in inputs]
        batch, request = self._gather([each.request.sequence for each in inputs]), inputs[0].request
        sent = request.draft_tokens  # Only a lone sequence has any.
        if sent and batch.last_draft and batch.last_draft[:2] == (len(request.known), sent):
            hidden, unread = batch.last_draft[2], sent[-1:]
        else:
            hidden, unread = self._read(batch, inputs), sent
        for token in unread:
            hidden = self._forward(batch, mx.array([[token]]), hidden)
        tokens: list[mx.array] = []
        for depth in range(len(sent), len(sent) + request.count):
            hidden = self._forward(batch, tokens[-1], hidden) if tokens else hidden
            tokens.append(chooser.choose(self._head.logits(hidden), inputs, depth))
            mx.async_eval(tokens[-1])  # The device works while the next is built.
        drafted = [tuple(row) for row in as_numpy(mx.concatenate(tokens, axis=1)).tolist()]
        batch.last_draft = len(request.known), sent + drafted[0], hidden
        return drafted

    def free(self, sequence: int) -> None:
        self._batch_of.pop(sequence, None)

    def _read_most(self, row: HeadInput) -> HeadInput:
        """If a row has many positions to read, reads all but the last, and returns what is left."""
        if len(row.tokens) <= MAX_BATCHED_POSITIONS:
            return row
        batch, hidden = self._gather([row.request.sequence]), row.taps[self.taps[0]]
        batch.trim(batch.kept)
        self._forward(batch, mx.array([row.tokens[1:-1]]), self._head.final_norm(hidden[:, :-1]))
        mx.async_eval(states(batch.cache))  # Only keys and values are computed.
        batch.kept, batch.last_draft = batch.lengths, None
        return row._replace(taps={self.taps[0]: hidden[:, -1:]}, tokens=row.tokens[-2:])

    def _read(self, batch: _Batch, inputs: Sequence[HeadInput]) -> mx.array:
        """Replaces the last draft with the target's positions. Returns each row's last state."""
        batch.trim(batch.kept)
        counts = [len(each.tokens) - 1 for each in inputs]
        tokens = [each.tokens[1:] + [0] * (max(counts) + 1 - len(each.tokens)) for each in inputs]
        taps = [each.taps[self.taps[0]] for each in inputs]
        padded = [mx.pad(t, [(0, 0), (0, max(counts) - t.shape[1]), (0, 0)]) for t in taps]
        hidden = self._head.final_norm(mx.concatenate(padded))
        hidden = self._forward(batch, mx.array(tokens), hidden)
        batch.trim([kept + count for kept, count in zip(batch.kept, counts, strict=True)])
        batch.kept = [length - self.overlap for length in batch.lengths]
        return mx.take_along_axis(hidden, mx.array([[[count - 1]] for count in counts]), axis=1)

    def _forward(self, batch: _Batch, tokens: mx.array, hidden: mx.array) -> mx.array:
        hidden = self._head.forward(tokens, hidden, batch.cache, batch.lengths)
        batch.lengths = [length + tokens.shape[1] for length in batch.lengths]
        return hidden

    def _gather(self, sequences: list[int]) -> _Batch:
        """The batch of exactly `sequences`, which is made if it is not the last draft's."""
        batch = self._batch_of.get(sequences[0])
        is_intact = all(self._batch_of.get(sequence) is batch for sequence in sequences)
        if batch and is_intact and batch.sequences == sequences:
            return batch
        singles = list(map(self._single, sequences))
        batch = singles[0]
        if len(singles) > 1:
            layers = zip(*(single.cache for single in singles), strict=True)
            lengths = [single.lengths[0] for single in singles]
            batch = _Batch(sequences, [each[0].merge(each) for each in layers], lengths, lengths)
        self._batch_of.update(dict.fromkeys(sequences, batch))
        return batch

    def _single(self, sequence: int) -> _Batch:
        """A sequence's cache in a batch of its own, without the last draft."""
        if not (batch := self._batch_of.get(sequence)):
            return _Batch([sequence], self._head.make_cache(), [0], [0])
        if len(batch.sequences) > 1:
            row = batch.sequences.index(sequence)
            cache = [part.extract(row) for part in batch.cache]
            batch = _Batch([sequence], cache, [batch.lengths[row]], [batch.kept[row]])
        batch.trim(batch.kept)
        return batch


class SessionRunner:
    """Runs any of mlx-vlm's MTP, EAGLE and DFlash drafters, on one sequence after another."""

    overlap = 0

    def __init__(self, drafter: Any, kind: str, target: Any) -> None:
        self._arguments = drafter, kind, target
        self.taps = tuple(map(tap_name, drafters.target_layers(drafter, kind, target)))
        self._sessions: dict[int, drafters.VlmDrafter] = {}
        drafters.VlmDrafter(*self._arguments)  # Raises if it does not suit the target.

    def draft(self, inputs: Sequence[HeadInput], chooser: TokenChooser) -> list[Tokens]:
        return [_after(row.request.draft_tokens, self._draft(row, chooser)) for row in inputs]

    def free(self, sequence: int) -> None:
        self._sessions.pop(sequence, None)

    def _draft(self, row: HeadInput, chooser: TokenChooser) -> list[int]:
        sequence, count = row.request.sequence, len(row.request.draft_tokens) + row.request.count
        if sequence not in self._sessions:
            self._sessions[sequence] = drafters.VlmDrafter(*self._arguments)
        if not row.taps:
            return self._sessions[sequence].propose_again(count, chooser.in_order(row, 1))
        hidden = mx.concatenate([row.taps[name] for name in self.taps], axis=-1)
        return self._sessions[sequence].propose(hidden, row.tokens, count, chooser.in_order(row, 0))


class AssistantRunner:
    """Runs an assistant on a copy of the KV that it reads, since other stages may hold that KV."""

    overlap = 0

    def __init__(self, drafter: Any, target: Any) -> None:
        self._head = head = drafters.AssistantDrafter(
            drafter, target, len(make_layer_caches(target))
        )
        self._kv_taps = {kind: kv_tap_name(layer) for kind, layer in head.kv_layers.items()}
        self._hidden_tap = tap_name(len(target.layers) - 1)
        self.taps: tuple[str, ...] = (self._hidden_tap, *self._kv_taps.values())
        # How many of each tap's last positions are kept.
        self._limits = {self._hidden_tap: 1} | {
            name: head.windows.get(kind, HEAD_CONTEXT) for kind, name in self._kv_taps.items()
        }
        self._kept: dict[int, Arrays] = {}

    def draft(self, inputs: Sequence[HeadInput], chooser: TokenChooser) -> list[Tokens]:
        return [_after(row.request.draft_tokens, self._draft(row, chooser)) for row in inputs]

    def free(self, sequence: int) -> None:
        self._kept.pop(sequence, None)

    def _draft(self, row: HeadInput, chooser: TokenChooser) -> list[int]:
        request, kept = row.request, self._kept.setdefault(row.request.sequence, {})
        for name, tap in row.taps.items():
            joined = mx.concatenate([kept[name], tap], axis=1) if name in kept else tap
            kept[name] = joined[:, -self._limits[name] :]
        halves = {k: kept[name].swapaxes(1, 2).split(2, -1) for k, name in self._kv_taps.items()}
        kv = {kind: (keys, values) for kind, (keys, values) in halves.items()}
        count, choose = len(request.draft_tokens) + request.count, chooser.in_order(row, 0)
        return self._head.propose(kept[self._hidden_tap], kv, request.known, count, choose)


def _after(sent: Tokens, drafted: Sequence[int]) -> Tokens:
    """The tokens of `drafted` that follow those in flight, or none if it begins otherwise."""
    return tuple(drafted[len(sent) :]) if tuple(drafted[: len(sent)]) == sent else ()
