"""The caches of a stage's running sequences: batched to match each step, and rewound on demand."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from inference.backend.compat import batch_rows
from inference.backend.compat import layer_caches as compat
from inference.backend.compat.layer_caches import LayerCaches, parts, plain_parts
from inference.core.step import Row, is_batched_prefill


class CacheCheckpoint:
    """A state of one sequence's caches, to return to when draft tokens are rejected.

    Plain parts need only be trimmed. The others are copied, which costs memory only once they
    change.
    """

    def __init__(self, layer_caches: LayerCaches, length: int) -> None:
        self.length, plain = length, plain_parts(layer_caches, length)
        others = {
            k: compat.fields_of(part) for k, part in parts(layer_caches).items() if k not in plain
        }
        self._snapshots = copy.deepcopy(others)

    def restore(self, layer_caches: LayerCaches, length: int) -> None:
        """Returns the caches to `length` tokens, in place.

        `length` may exceed the checkpoint's own only if every part is plain.
        """
        for key, part in parts(layer_caches).items():
            if key in self._snapshots:
                compat.replace_fields(part, copy.deepcopy(self._snapshots[key]))
            else:
                compat.trim_to(part, length)


class BatchCheckpoint:
    """The state of batched caches before a step with draft tokens, to which any row can return."""

    def __init__(self, layer_caches: LayerCaches, starts: Sequence[int], width: int) -> None:
        self._lengths = [start + width for start in starts]
        batch_rows.unrotate(compat.leaves(layer_caches))
        recurrent = ((k, p) for k, p in parts(layer_caches).items() if compat.is_recurrent(p))
        self._states = {key: batch_rows.recurrent_state(part) for key, part in recurrent}

    def restore(self, layer_caches: LayerCaches, lengths: Mapping[int, int]) -> None:
        """Returns some rows to these lengths, in place.

        If any part is not plain, a row can return only to where the step began.
        """
        wanted = [lengths.get(row, length) for row, length in enumerate(self._lengths)]
        filled = {k: part for k, part in parts(layer_caches).items() if not compat.is_empty(part)}
        with_keys = [part for key, part in filled.items() if key not in self._states]
        batch_rows.trim_rows(with_keys, self._lengths, wanted)
        is_rewound = [row in lengths for row in range(len(wanted))]
        for key in filled.keys() & self._states.keys():
            batch_rows.restore_rows(filled[key], self._states[key], is_rewound)
        self._lengths = wanted


@dataclass(eq=False)
class _Batch:
    """Sequences whose caches are stored together, one row each."""

    # In row order. A batch of one uses the model's unbatched cache classes, which are faster.
    sequences: list[int]
    layer_caches: LayerCaches
    has_run: bool = False  # Until it has, its caches may have any capacity.
    checkpoint: BatchCheckpoint | None = None  # From before its last step, if that had drafts.
    # The new lengths of rows, by index. They are applied together, as that copies the caches.
    rewinds: dict[int, int] = field(default_factory=dict)

    def apply_rewinds(self) -> None:
        if self.rewinds:
            assert self.checkpoint
            self.checkpoint.restore(self.layer_caches, self.rewinds)
            self.rewinds = {}


class SequenceCaches:
    """The caches and lengths of all sequences on one stage.

    Sequences that decode together stay in one batch, so caches are only merged or split when a step
    names other rows than the step before.
    """

    def __init__(self, make_layer_caches: Callable[[], LayerCaches]) -> None:
        self._make_layer_caches = make_layer_caches
        self._batch_of: dict[int, _Batch] = {}
        self._lengths: dict[int, int] = {}
        # The checkpoints taken before steps with draft tokens, oldest first.
        self._checkpoints: dict[int, list[CacheCheckpoint]] = {}

    def __len__(self) -> int:
        return len(self._lengths)

    def length(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0)

    def extract(self, sequence: int) -> LayerCaches:
        """One sequence's caches, unbatched. They must only be read."""
        batch = self._batch_of[sequence]
        if len(batch.sequences) == 1:
            return batch.layer_caches
        batch.apply_rewinds()
        return compat.extract(batch.layer_caches, batch.sequences.index(sequence))

    def begin(self, sequence: int, layer_caches: LayerCaches, length: int) -> None:
        """Starts a sequence with caches that already hold `length` tokens."""
        self._register(_Batch([sequence], layer_caches))
        self._lengths[sequence] = length

    def free(self, sequences: Iterable[int]) -> None:
        """Forgets sequences. A row's memory goes at its batch's next step, or with the batch."""
        for sequence in sequences:
            self._batch_of.pop(sequence, None)
            self._lengths.pop(sequence, None)
            self._checkpoints.pop(sequence, None)

    def rewind(self, sequence: int, length: int) -> None:
        """Drops a sequence's positions from `length` on, which held rejected draft tokens."""
        batch = self._batch_of[sequence]
        if batch.checkpoint:
            batch.rewinds[batch.sequences.index(sequence)] = length
        else:
            *_, checkpoint = (c for c in self._checkpoints.pop(sequence) if c.length <= length)
            checkpoint.restore(batch.layer_caches, length)
        self._lengths[sequence] = length

    def advance(self, rows: Sequence[Row], *, verifies: bool = False) -> LayerCaches:
        """The batched caches of `rows`. Run the rows on them, and then call `drop_padding`.

        A step that `verifies` draft tokens has no padding.
        """
        for row in rows:
            if row.start != (length := self.length(row.sequence)):
                raise ValueError(f"a step starts at position {row.start}; the cache has {length}")
        if is_batched_prefill(rows) and rows[0].start == 0:
            caches = compat.empty_batch(self._make_layer_caches(), len(rows))
            self._register(_Batch([row.sequence for row in rows], caches))
        else:
            for row in rows:
                if row.start == 0:
                    self.begin(row.sequence, self._make_layer_caches(), 0)
        for row in rows:
            self._lengths[row.sequence] = row.start + (len(row.tokens) or 1)
        first, batch = rows[0], self._gather([row.sequence for row in rows])
        layer_caches = batch.layer_caches
        if len(rows) == 1 and (first.tokens or not batch.has_run):
            compat.grow_in_steps(layer_caches, first.start, self.length(first.sequence))
        batch.has_run = True
        if len(rows) == 1:
            self._update_checkpoints(first, layer_caches)
            return layer_caches
        for row in rows:
            self._checkpoints.pop(row.sequence, None)
        if verifies:
            starts = [row.start for row in rows]
            batch.checkpoint = BatchCheckpoint(layer_caches, starts, len(first.tokens))
        elif is_batched_prefill(rows):
            compat.pad_rows(layer_caches, [len(row.tokens) for row in rows])
        return layer_caches

    def drop_padding(self, rows: Sequence[Row]) -> None:
        """Drops any padding that the step of `rows` has added to their caches."""
        if is_batched_prefill(rows):
            batch = self._batch_of[rows[0].sequence]
            compat.drop_padding(batch.layer_caches, self._make_layer_caches())

    def _update_checkpoints(self, row: Row, layer_caches: LayerCaches) -> None:
        """Adds a checkpoint before a row with draft tokens, and drops those no rewind can need."""
        checkpoints = self._checkpoints.pop(row.sequence, [])
        if row.tokens and row.start + len(row.tokens) > row.num_committed:
            checkpoints.append(CacheCheckpoint(layer_caches, row.start))
            settled = sum(checkpoint.length <= row.num_committed for checkpoint in checkpoints)
            self._checkpoints[row.sequence] = checkpoints[settled - 1 :]

    def _gather(self, sequences: list[int]) -> _Batch:
        """Regroups the caches so that one batch has exactly `sequences`, in that order."""
        involved = {self._batch_of[sequence] for sequence in sequences}
        for batch in involved:
            batch.apply_rewinds()
            batch.checkpoint = None
        if (current := self._batch_of[sequences[0]]).sequences == sequences:
            return current
        for batch in involved:
            self._filter(batch, sequences)
        if len(sequences) == 1:
            return self._batch_of[sequences[0]]
        batches = list(dict.fromkeys(self._batch_of[sequence] for sequence in sequences))
        batched: list[LayerCaches] = []
        for is_single, group in groupby(batches, lambda batch: len(batch.sequences) == 1):
            caches = [batch.layer_caches for batch in group]
            batched += [compat.merge(caches)] if is_single else caches
        for more in batched[1:]:
            compat.extend(batched[0], more)
        order = [sequence for batch in batches for sequence in batch.sequences]
        if order != sequences:
            compat.keep_rows(batched[0], [order.index(sequence) for sequence in sequences])
        return self._register(_Batch(sequences, batched[0]))

    def _filter(self, batch: _Batch, wanted: list[int]) -> None:
        """Leaves only wanted rows in `batch`. Other live rows get batches of their own."""
        kept = [row for row, sequence in enumerate(batch.sequences) if sequence in wanted]
        if len(kept) == len(batch.sequences):
            return
        for row, sequence in enumerate(batch.sequences):
            if sequence in self._batch_of and (row not in kept or len(kept) == 1):
                self._register(_Batch([sequence], compat.extract(batch.layer_caches, row)))
        if len(kept) > 1:
            compat.keep_rows(batch.layer_caches, kept)
            batch.sequences = [batch.sequences[row] for row in kept]

    def _register(self, batch: _Batch) -> _Batch:
        self._batch_of.update(dict.fromkeys(batch.sequences, batch))
        return batch
