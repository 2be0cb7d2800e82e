"""Continuous batching with chunked prefill. It does no I/O and reads no clock."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from inference.core.failures import Failure, FailureKind
from inference.core.footprint import PrefillCosts
from inference.core.request import Tokens
from inference.core.step import CacheOp, Step, StepKind
from inference.scheduler.batching import choose_group
from inference.scheduler.chunking import choose_batch, cost_of, equal_time_chunk, pipelined_chunk
from inference.scheduler.fairness import BURST_RATIO, ServiceCounter, WaitingQueue
from inference.scheduler.sequence import Sequence, SequenceStatus

MAX_RUNNING = 64  # Sequences that hold memory at once, unless tenants compete for the places.
MAX_WAITING = 2048  # For each tenant.
MAX_BATCH_SIZE = 32
BURST_STEPS = 8  # Decode steps' worth of time that first tokens may wait for a burst's prompts.
SCORE_CHUNK = 128  # Tokens in a step that scores a prompt. It holds [tokens, vocabulary] float32.


@dataclass(frozen=True)
class SchedulerConfig:
    """The sizes of one pipeline's steps."""

    stages: int = 1
    groups: int = 1  # Decode groups to aim for: one for each device, so that none idles.
    rows: int = MAX_BATCH_SIZE  # The most sequences in a step.
    chunk: int = 512  # The most prompt tokens in a step that other sequences wait for.
    lone_chunk_size: int = 2048  # The most in any step.
    block: int = 256  # Tokens in a block of the prefix cache.
    prefill_budget: int = 512  # The cost of prefill between two decode steps. See `cost_of`.
    # The lengths of further prompts to run before any request.
    warm_up_prompts: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, *, stages: int, devices: int, supports_batching: bool, on_cpu: bool
    ) -> "SchedulerConfig":
        """The sizes for a pipeline. A model without `supports_batching` gets one row a step."""
        chunk, rows = 128 if on_cpu else 512, MAX_BATCH_SIZE if supports_batching else 1
        # A GPU compiles other kernels for quantized steps of up to 16, up to 32 and more tokens.
        warm_up_prompts = () if on_cpu else (14, 30, 128)
        return cls(stages, devices, rows, chunk, 4 * chunk, warm_up_prompts=warm_up_prompts)


class Scheduler:
    """Owns a pipeline's live sequences, and decides what each step computes.

    No other table of sequences exists. The memory manager and the prefix cache, whose work waits
    on other nodes, read this one and report back through `reserve` and `mark_ready`.

    A step is one prefill chunk, several short prompts, or one token for each sequence of a decode
    group. The members of a group share one batched cache on every stage. Several steps are in
    flight at once, so that every stage has work.
    """

    def __init__(self, config: SchedulerConfig, prefill_costs: PrefillCosts | None = None) -> None:
        self.config, self.prefill_costs = config, prefill_costs or PrefillCosts()
        self.chunk_limit = config.lone_chunk_size  # The longest chunk that there is memory for.
        self._active: dict[int, Sequence] = {}  # In the order in which they got memory.
        self._waiting = WaitingQueue()
        self._service = ServiceCounter(config.lone_chunk_size + self.prefill_costs.step_overhead)
        self._is_shared = False  # Whether any named tenant has come.
        self._groups: list[list[Sequence]] = []  # The one that has waited longest comes first.
        self._in_flight: dict[int, list[Sequence]] = {}  # Each step's sequences, by its id.
        self._step_ids = itertools.count()
        self._to_free: list[int] = []
        self._freeing: set[int] = set()  # The ids of the steps in flight that free caches.
        self._operations: list[CacheOp] = []
        self._prefilled = 0.0  # The cost of prefill since the last decode step.
        self._oldest_has_turn = itertools.cycle((True, False))

    # Sequences.

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence, or raise a Failure if its tenant's queue is full."""
        if self._waiting.counts()[sequence.tenant] >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are waiting for this model. Ask again shortly."
            raise Failure(FailureKind.QUEUE_FULL, message)
        self._waiting.append(sequence)
        self._is_shared |= bool(sequence.tenant)

    def requeue(self, sequence: Sequence) -> None:
        """Queue a preempted sequence's successor ahead of all of its tenant's that wait."""
        self._waiting.prepend(sequence)

    def reserve(self, sequence: Sequence, positions: int) -> None:
        """Note that every stage has memory for `positions` of a sequence's KV."""
        sequence.num_reserved = positions
        if sequence.status is SequenceStatus.WAITING:
            sequence.status = SequenceStatus.LOADING_PREFIX
            self._waiting.remove(sequence)
            self._active[sequence.id] = sequence

    def mark_ready(self, sequence: Sequence) -> None:
        """Note that a sequence has all that the prefix cache could give it."""
        if sequence.is_finished:  # Stages may have read blocks for it since it was freed.
            self._to_free.append(sequence.id)
        else:
            sequence.status = SequenceStatus.READY

    def finish(self, sequence: Sequence) -> None:
        """Forget a sequence. The next step frees its caches on every stage."""
        if sequence.status is SequenceStatus.WAITING:
            self._waiting.remove(sequence)
        else:
            self._to_free.append(sequence.id)
            del self._active[sequence.id]
        sequence.status = SequenceStatus.FINISHED
        remaining = ([s for s in group if s is not sequence] for group in self._groups)
        self._groups = [group for group in remaining if group]

    @property
    def sequences(self) -> list[Sequence]:
        """All that have not finished: the active ones, and then those that wait."""
        return [*self._active.values(), *self._waiting]

    @property
    def active(self) -> list[Sequence]:
        """The sequences that hold memory, oldest first."""
        return list(self._active.values())

    @property
    def num_waiting(self) -> int:
        return self._waiting.counts().total()

    @property
    def next_waiting(self) -> Sequence | None:
        """The sequence to find memory for next. None may pass it, or a long prompt could starve."""
        return self._waiting.next(self._active.values(), MAX_RUNNING)

    @property
    def lone_sequence(self) -> Sequence | None:
        """The running sequence that has the pipeline to itself, if there is one."""
        runnable = [s for s in self.active if s.status is not SequenceStatus.LOADING_PREFIX]
        return runnable[0] if len(runnable) == 1 else None

    # Steps.

    def schedule(self) -> Step | None:
        """Admit the sequences that are ready, and make the next step if there can be one now."""
        running = self._admit()
        # One step more than there are stages, so that none idles while a chunk is on the wire.
        if len(self._in_flight) > self.config.stages:
            return None
        favoured = self._service.favoured(running, self._waiting.counts())
        if step := self._towards_first_token(favoured):
            return step
        if any(sequence.steps_in_flight for sequence in favoured):
            return None  # Its next step would wait in the ring behind any that is sent now.
        if self._must_leave_room(running) and not self.has_idle_stage:
            return None
        prefilling = [s for s in running if s.prefill_left or not s.has_run]
        prefers_prefill = self._prefers_prefill(running)
        # While prefill is preferred, groups also wait for sequences whose last chunk is in flight.
        self._join_groups(
            s for s in running if s.can_decode or (prefers_prefill and not s.prefill_left)
        )
        group = next(filter(_can_step, self._groups), None)
        if prefilling and (not group or prefers_prefill):
            return self._prefill(prefilling, running)
        if group:
            return self._decode(group)
        # An empty step carries what the stages must still do to their caches.
        return self._step(StepKind.PREFILL, [], 0) if self._to_free or self._operations else None

    def schedule_verify(self, sequence: Sequence, count: int, draft_tokens: Tokens) -> Step:
        """A step of `count` known tokens and then `draft_tokens`. It may follow one in flight."""
        return self._step(StepKind.VERIFY, [sequence], count, draft_tokens)

    def queue(self, operations: Iterable[CacheOp]) -> None:
        """Send cache operations to every stage with the next step."""
        self._operations += operations

    def sequences_of(self, step: Step) -> list[Sequence]:
        """The sequence of each row of a step in flight. Some may have finished since."""
        return self._in_flight[step.id]

    def mark_returned(self, step: Step) -> None:
        """Note that `step` is back from the ring. Its tokens may still be unread."""
        for sequence in self._in_flight.pop(step.id):
            sequence.steps_in_flight -= 1
        self._freeing.discard(step.id)

    @property
    def is_freeing(self) -> bool:
        """Whether some stage may still hold the cache of a sequence that has finished."""
        return bool(self._to_free or self._freeing)

    @property
    def has_idle_stage(self) -> bool:
        return len(self._in_flight) < self.config.stages

    def _admit(self) -> list[Sequence]:
        """Start the sequences that have their memory and their prefix. Return all that run."""
        active = self.active
        for sequence in active:
            if sequence.status is SequenceStatus.READY:
                sequence.status = SequenceStatus.RUNNING
        return [sequence for sequence in active if sequence.status is SequenceStatus.RUNNING]

    def _towards_first_token(self, favoured: list[Sequence]) -> Step | None:
        """The next step of sequences that go ahead of another tenant's burst, as if alone."""
        if ready := next((sequence for sequence in favoured if sequence.can_decode), None):
            return self._step(StepKind.DECODE, [ready], 1)
        prefilling = [sequence for sequence in favoured if sequence.prefill_left]
        return self._prefill(prefilling, favoured, is_favoured=True) if prefilling else None

    def _must_leave_room(self, running: list[Sequence]) -> bool:
        """Whether a burst's steps must be short and few, since another tenant may come."""
        return self._is_shared and len(running) + self.num_waiting >= BURST_RATIO

    def _prefers_prefill(self, running: list[Sequence]) -> bool:
        """Whether to prefill rather than decode next.

        While no reply has begun, the budget stretches if that finishes every prompt, so that a
        burst of prompts starts decoding as one batch.
        """
        budget = self.config.prefill_budget
        if self._prefilled < budget:
            return True
        left = sum(sequence.prefill_left for sequence in running)
        burst = 2 * budget + BURST_STEPS * self.prefill_costs.step_overhead
        return self._prefilled + left <= burst and not any(s.has_begun_reply for s in running)

    def _join_groups(self, sequences: Iterable[Sequence]) -> None:
        """Put each sequence that has a cache and no decode group into one that has its adapter."""
        config = self.config
        grouped = {sequence.id for group in self._groups for sequence in group}
        for sequence in sequences:
            if sequence.id not in grouped and sequence.has_run:
                groups = [group for group in self._groups if _same_adapter(group[0], sequence)]
                lengths = [[member.num_scheduled for member in group] for group in groups]
                target = config.groups - (len(self._groups) - len(groups))
                index = choose_group(lengths, sequence.num_scheduled, config.rows, target)
                if index is None:
                    self._groups.append([sequence])
                else:
                    groups[index].append(sequence)

    def _prefill(
        self, prefilling: list[Sequence], running: list[Sequence], *, is_favoured: bool = False
    ) -> Step:
        due = self._service.least_served(prefilling)
        # Oldest and shortest take turns, so short prompts pass a long one, and never starve it.
        shortest = min(due, key=lambda sequence: sequence.prefill_left)
        sequence = due[0] if next(self._oldest_has_turn) else shortest
        if not sequence.prefill_left:
            # Its prompt is one token, or all cached. It decodes once alone, so that a fault in its
            # new cache fails no batch. That counts as a chunk, or many such would starve decoding.
            self._prefilled += self.config.chunk
            return self._step(StepKind.DECODE, [sequence], 1)
        batch = self._batch_with(sequence, prefilling, running)
        count = self._chunk_of(sequence, is_alone=is_favoured or bool(self.lone_sequence))
        if len(batch) > 1:
            step = self._step(StepKind.PREFILL, batch, None)
        elif sequence.request.score_prompt:
            step = self._step(StepKind.SCORE, [sequence], min(count, SCORE_CHUNK))
        else:
            step = self._step(StepKind.PREFILL, [sequence], count)
        spans = (range(row.start, row.start + len(row.tokens)) for row in step.rows)
        self._prefilled += sum(cost_of(span, self.prefill_costs) for span in spans)
        return step

    def _chunk_of(self, sequence: Sequence, *, is_alone: bool) -> int:
        """The tokens of a prompt's next chunk.

        Where another stage or sequence waits for it, it is sized to take the same time throughout.
        """
        config, start = self.config, sequence.num_scheduled
        if not is_alone:
            chunk = equal_time_chunk(config.chunk, 0, start, self.prefill_costs)
            # A chunk shorter than a step's overhead would save the others little time.
            chunk = max(chunk, min(config.chunk, self.prefill_costs.step_overhead))
        elif config.stages > 1:
            first, end = sequence.num_cached, sequence.prefill_end
            usual = self._unshared_chunk(end - first)
            chunk = equal_time_chunk(
                usual, max(first, (first + end - usual) // 2), start, self.prefill_costs
            )
        else:
            chunk = config.lone_chunk_size
        return min(chunk, sequence.prefill_left, self.chunk_limit)

    def _unshared_chunk(self, tokens: int) -> int:
        """The size of step that prefills `tokens` tokens soonest, when no reply waits for it."""
        config = self.config
        if config.stages == 1:
            return config.lone_chunk_size
        best = pipelined_chunk(tokens, config.stages, self.prefill_costs)
        return min(max(best, config.chunk), config.lone_chunk_size)

    def _batch_with(
        self, first: Sequence, prefilling: list[Sequence], running: list[Sequence]
    ) -> list[Sequence]:
        """`first`, and the other prompts that one step can finish together with it."""
        config = self.config
        if not (self.prefill_costs.supports_batching and first.can_share_prefill):
            return [first]
        others = (s for s in prefilling if s is not first and _same_adapter(s, first))
        able = [first, *(s for s in others if s.can_share_prefill)]
        limit = config.chunk
        if not (self._must_leave_room(running) or any(s.has_begun_reply for s in running)):
            limit = self._unshared_chunk(sum(sequence.prefill_end for sequence in running))
        spans = [range(sequence.num_scheduled, sequence.prefill_end) for sequence in able]
        chosen = choose_batch(spans, min(limit, self.chunk_limit), self.prefill_costs)
        return [able[index] for index in chosen[: config.rows]]

    def _decode(self, group: list[Sequence]) -> Step:
        self._groups.remove(group)
        self._groups.append(group)
        self._prefilled = 0
        return self._step(StepKind.DECODE, [s for s in group if s.can_decode], 1)

    def _step(
        self,
        kind: StepKind,
        sequences: list[Sequence],
        count: int | None,
        draft_tokens: Tokens = (),
    ) -> Step:
        """A step of `count` tokens of each sequence, or else of the rest of its prompt."""
        rows = tuple(s.next_row(count or s.prefill_left, draft_tokens) for s in sequences)
        step = Step(next(self._step_ids), kind, rows, tuple(self._to_free), tuple(self._operations))
        self._to_free, self._operations = [], []
        self._in_flight[step.id] = sequences
        if step.free:
            self._freeing.add(step.id)
        costs, spans = self.prefill_costs, (range(r.start, r.start + len(r.tokens)) for r in rows)
        shares = (
            (sequence.tenant, cost_of(span, costs) + costs.step_overhead / len(rows))
            for sequence, span in zip(sequences, spans, strict=True)
        )
        self._service.charge(shares, self._active.values())
        return step


def _same_adapter(one: Sequence, other: Sequence) -> bool:
    return one.request.adapter == other.request.adapter


def _can_step(group: list[Sequence]) -> bool:
    """A group's batched cache may change only while none of its steps is in flight."""
    return not any(s.steps_in_flight for s in group) and any(s.can_decode for s in group)
