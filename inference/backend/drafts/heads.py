"""Drafts with an MTP, EAGLE or DFlash head, from the target model's own hidden states.

Those come back with each step as taps. They are only kept until the head next drafts, so a head
that is not in use costs next to nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx

from inference.backend.base.arrays import Arrays
from inference.backend.drafts.head_runners import HeadInput, TokenChooser, make_head_runner
from inference.backend.sampling.sampler import Sampler
from inference.core.request import EngineRequest, Tokens
from inference.core.step import Row
from inference.spec_decode.proposers import HEAD_CONTEXT, MAX_DRAFTED_ROWS, DraftRequest

MAX_UNREAD = HEAD_CONTEXT // 2  # Positions of a sequence whose taps are kept.


class _Chunk(NamedTuple):
    """One row of a step's taps, whose first token is at `start`. It is valid up to `stop`."""

    start: int
    stop: int
    taps: Arrays
    row: int


@dataclass
class _Unread:
    """One sequence's taps from position `start` on, which the head has not read."""

    start: int
    chunks: list[_Chunk] = field(default_factory=list)
    read_from: int | None = None  # Where the head's cache begins, or None if it must begin anew.
    sampler: Sampler | None = None

    def add(self, chunk: _Chunk) -> None:
        """Appends a chunk, in place of any positions that were rejected or are computed again."""
        chunks = self.chunks
        while chunks and chunks[-1].start >= chunk.start:
            chunks.pop()
        if chunk.start > (chunks[-1].stop if chunks else self.start):
            chunks.clear()
            self.start, self.read_from = chunk.start, None
        elif chunks:
            chunks[-1] = chunks[-1]._replace(stop=chunk.start)
        chunks.append(chunk)
        if chunk.stop - self.start > MAX_UNREAD:
            self.skip_to(chunk.stop - MAX_UNREAD)
            self.read_from = None

    def reaches(self, stop: int) -> bool:
        return self.start <= stop <= max(self.start, self.chunks[-1].stop if self.chunks else 0)

    def taps_until(self, stop: int) -> Arrays:
        """Each tap [1, tokens, ...] of positions `start` to `stop`. Empty if there are none."""
        pieces: dict[str, list[mx.array]] = {}
        for start, end, taps, row in self.chunks:
            if (first := max(self.start, start) - start) < (last := min(stop, end) - start):
                for name, tap in taps.items():
                    pieces.setdefault(name, []).append(tap[row : row + 1, first:last])
        return {name: mx.concatenate(each, axis=1) for name, each in pieces.items()}

    def skip_to(self, position: int) -> None:
        self.start = position
        while self.chunks and self.chunks[0].stop <= position:
            del self.chunks[0]


class DraftHead:
    """The DraftRunner for a drafter that reads hidden states."""

    max_rows = MAX_DRAFTED_ROWS

    def __init__(self, drafter: Any, kind: str, target: Any, vocabulary: int) -> None:
        self._runner, self._vocabulary = make_head_runner(drafter, kind, target), vocabulary
        self.taps = self._runner.taps
        self._chooser = TokenChooser(vocabulary, target)
        self._unread: dict[int, _Unread] = {}

    def observe(self, rows: Mapping[int, Row], taps: Arrays) -> None:
        for index, row in rows.items():
            if row.sequence not in self._unread and len(self._unread) < MAX_DRAFTED_ROWS:
                self._unread[row.sequence] = _Unread(row.start)
            if unread := self._unread.get(row.sequence):
                unread.add(_Chunk(row.start, row.start + (len(row.tokens) or 1), taps, index))

    def free(self, sequence: int) -> None:
        self._unread.pop(sequence, None)
        self._runner.free(sequence)

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """A sequence gets no tokens unless its taps reach its last known token but one."""
        inputs = list(filter(None, map(self._input, requests)))
        try:
            drafted = self._runner.draft(inputs, self._chooser) if inputs else []
        except Exception:
            for request in requests:  # Its cache may be half updated.
                self.free(request.sequence)
            raise
        by_sequence = {i.request.sequence: row for i, row in zip(inputs, drafted, strict=True)}
        return [by_sequence.get(request.sequence, ()) for request in requests]

    def attention(self, tokens: Tokens) -> list[float]:
        raise ValueError("sparse_prefill needs a language model as the draft")

    def _input(self, request: DraftRequest) -> HeadInput | None:
        unread, stop = self._unread.get(request.sequence), len(request.known) - 1
        if not (unread and unread.reaches(stop)):
            return None
        if not (taps := unread.taps_until(stop)) and unread.read_from is None:
            return None
        start = unread.start
        if unread.read_from is None or (taps and stop - unread.read_from > HEAD_CONTEXT):
            self._runner.free(request.sequence)
            unread.read_from = start
        unread.skip_to(max(start, stop - self._runner.overlap))
        unread.sampler = unread.sampler or Sampler(_for_drafts(request.request), self._vocabulary)
        return HeadInput(request, taps, request.known[start:], unread.sampler)


def _for_drafts(request: EngineRequest) -> EngineRequest:
    """`request` without the rules that count tokens, since some draft tokens will not stay."""
    sampling = replace(
        request.sampling, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
    )
    return replace(request, sampling=sampling, min_tokens=0)
