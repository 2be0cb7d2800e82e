"""Sends draft tokens round the ring, and rewinds past the rejected ones. It runs on the head."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from inference.core.footprint import SMALLEST_CHUNK
from inference.core.outputs import OutputToken
from inference.core.request import Tokens
from inference.core.step import Rewind, Row, Step, StepKind, width_of
from inference.scheduler.scheduler import Scheduler
from inference.scheduler.sequence import Sequence
from inference.spec_decode.draft_length import (
    WIDTHS,
    Acceptance,
    DraftPlan,
    Load,
    RowForecast,
)
from inference.spec_decode.proposers import MAX_DRAFTED_ROWS, Drafting, DraftRequest, Proposer

MAX_UNREAD = 32  # Tokens. A drafter that is further behind needs time to catch up.


@dataclass
class _Prediction:
    """What a proposer expects a sequence to go on with. It is scored whether or not it is sent."""

    acceptance: Acceptance
    tokens: Tokens = ()
    streak: int = 0

    def score(self, token: int) -> None:
        if self.tokens:
            is_right = self.tokens[0] == token
            self.acceptance.record(self.streak, is_right)
            self.tokens, self.streak = (self.tokens[1:], self.streak + 1) if is_right else ((), 0)

    def chances(self, count: int) -> list[float]:
        return self.acceptance.chances(self.streak, count)


@dataclass
class _DraftState:
    """The speculation of one sequence."""

    sequence: Sequence
    lookup: _Prediction
    drafter: _Prediction
    draft_tokens: Tokens = ()  # Sent and not yet verified. They follow the sequence's tokens.
    source: _Prediction | None = None  # Of those, unless they only fill a row.
    # Where each step with draft tokens starts. Stages checkpoint untrimmable caches there.
    checkpoints: list[int] = field(default_factory=list)
    # Accepted tokens that a rewind to a checkpoint took back, and the next step computes again.
    # The scheduler counts them as computed, so that it keeps the sequence in its decode group.
    lag: int = 0
    is_batched: bool = False  # Whether its last verify step had other rows.
    drafted_at: int | None = None  # The sequence's length when the drafter last ran for it.
    recorded_at: float | None = None  # When its last tokens came, if no prefill has run since.
    was_plain: bool = False  # Whether those were a decode step's, with the next one overlapping.

    @property
    def is_drafter_current(self) -> bool:
        at = self.drafted_at
        return at is not None and self.sequence.num_tokens - at <= MAX_UNREAD


class SpeculativeDecoder:
    """Turns decode steps into verify steps where that pays, and accepts or rejects their drafts.

    A verify step samples a token after each of its inputs, exactly as decoding would. A draft token
    is accepted if it equals that sample, so the reply is the same with or without drafts. All rows
    of a step are equally wide. For a lone sequence, further steps may follow round the ring before
    the first is back.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        drafting: Drafting,
        *,
        max_rows: int,
        is_trimmable: bool,
        has_room: Callable[[int, int], bool],
        is_step_back: Callable[[], bool],
    ) -> None:
        """`has_room` takes a number of checkpoints, and the length of their sequence."""
        self._scheduler, self._drafting, self._policy = scheduler, drafting, drafting.policy
        self._max_rows = max_rows if drafting.lookup or drafting.drafter else 0
        self._is_trimmable, self._has_room = is_trimmable, has_room
        self._is_step_back = is_step_back
        self._states: dict[int, _DraftState] = {}
        # By step in flight: its seconds of drafting, and those of them spent catching up.
        self._draft_seconds: dict[int, tuple[float, float]] = {}
        self._being_drafted: set[int] = set()  # Sequences whose step still waits for its drafts.
        self._reads_first = False  # The last answer of `needs_last_token`.
        self.num_drafted = self.num_accepted = 0

    def needs_last_token(self, sequences: list[Sequence]) -> bool:
        """Whether the head must read these sequences' tokens before it schedules another step."""
        states = self._states.values()
        self._reads_first = any(state.lag or state.draft_tokens for state in states) or bool(
            self._plan([self._state(each) for each in sequences if not each.is_finished])
        )
        return self._reads_first

    def is_cancelled(self, step: Step) -> bool:
        """Whether `step` builds on a draft token that has since been rejected."""
        if step.kind is not StepKind.VERIFY or not _follows(row := step.rows[0]):
            return False
        state = self._states.get(row.sequence)
        accepted = tuple(state.sequence.tokens[row.start :]) if state else ()
        return not accepted or row.tokens[: len(accepted)] != accepted

    async def schedule(self) -> Step | None:
        """The next step: the scheduler's, with draft tokens if they pay, or one that follows."""
        if step := await self._schedule_behind():
            return step
        step = self._scheduler.schedule()
        if step and step.kind is StepKind.DECODE and all(row.tokens for row in step.rows):
            return await self._with_drafts(step)
        return step

    def accept(
        self, sequence: Sequence, tokens: tuple[OutputToken, ...]
    ) -> tuple[OutputToken, ...]:
        """The sampled tokens of a row, up to and including the first that no draft matches."""
        if not (state := self._states.get(sequence.id)):
            return tokens
        for count, token in enumerate(tokens, 1):
            state.lookup.score(token.id)
            state.drafter.score(token.id)
            if not state.draft_tokens:
                return tokens[:count]
            if state.draft_tokens[0] != token.id:
                self._rewind(state, sequence.num_tokens + count - 1)
                return tokens[:count]
            state.draft_tokens = state.draft_tokens[1:]
            self.num_accepted += bool(state.source)
        return tokens

    async def on_step_recorded(self, step: Step, sequences: list[Sequence], tokens: int) -> None:
        """Time a step that gave `tokens` tokens in all, and have the proposers predict the next."""
        draft_seconds = self._draft_seconds.pop(step.id, None)
        states = [self._state(each) for each in sequences if not each.is_finished]
        if step.kind in (StepKind.PREFILL, StepKind.SCORE):
            for state in self._states.values() if step.rows else ():
                state.recorded_at = None
        if not (tokens and states and step.kind in (StepKind.DECODE, StepKind.VERIFY)):
            return
        for state in states:
            # Of those within the accepted tokens, a rewind can need only the last.
            settled = sum(start <= state.sequence.num_tokens for start in state.checkpoints)
            del state.checkpoints[: max(0, settled - 1)]
        if not self._may_speculate(states):
            for state in states:
                state.recorded_at, state.lookup.tokens = None, ()
            return
        self._time(step, states, tokens, draft_seconds)
        if lookup := self._drafting.lookup:
            found = await lookup.draft([_request(state, WIDTHS[-1] - 1, ()) for state in states])
            for state, predicted in zip(states, found, strict=True):
                state.lookup.tokens = predicted
                state.lookup.streak *= bool(predicted)
        if step.kind is StepKind.DECODE and not self._reads_first:
            await self._try_drafter(states)

    def on_finish(self, sequence: Sequence, *, is_kv_valid: bool) -> bool:
        """Take unverified tokens out of a sequence's cache. Return whether it may be saved."""
        if not (state := self._states.pop(sequence.id, None)):
            return is_kv_valid
        if sequence.id in self._being_drafted:
            return False
        if state.draft_tokens and is_kv_valid:
            self._rewind(state, min(sequence.num_tokens, sequence.num_scheduled))
        sequence.num_scheduled -= state.lag
        return is_kv_valid

    # Making steps.

    async def _schedule_behind(self) -> Step | None:
        """A lone sequence's step behind those in flight, which hold drafts or are cancelled."""
        scheduler = self._scheduler
        sequence = scheduler.lone_sequence if self._states and scheduler.has_idle_stage else None
        if not (sequence and sequence.steps_in_flight and sequence.id in self._states):
            return None
        if (state := self._states[sequence.id]).is_batched:
            return None  # A stage cannot rewind a row that has left its batch.
        if not state.draft_tokens:
            is_rewound = sequence.has_begun_reply and sequence.num_scheduled < sequence.num_tokens
            if not is_rewound or sequence.num_scheduled >= sequence.num_reserved:
                return None
            return await self._with_drafts(scheduler.schedule_verify(sequence, 1, ()))
        more = await self._draft_further(state)
        # A step that came back meanwhile may show that these are of no use, so it is read first.
        if not more or self._is_step_back() or scheduler.lone_sequence is not sequence:
            return None
        state.draft_tokens += more
        state.checkpoints.append(sequence.num_scheduled)
        self.num_drafted += len(more)
        return scheduler.schedule_verify(sequence, 0, more)

    async def _draft_further(self, state: _DraftState) -> Tokens:
        """Tokens to follow those in flight, from the same proposer, if they are likely to count."""
        source, sequence, sent = state.source, state.sequence, state.draft_tokens
        proposer = self._drafting.lookup if source is state.lookup else self._drafting.drafter
        if not (source and proposer and self._may_speculate([state])):
            return ()
        chances = source.chances(len(sent) + 1)[len(sent) :]
        if not self._policy.should_follow(sum(chances)):
            return ()
        count = min(len(sent) + 1, WIDTHS[-1], sequence.num_reserved - sequence.num_scheduled)
        if count <= 0 or not self._has_room(sequence.steps_in_flight + 1, sequence.num_tokens):
            return ()
        (more,) = await proposer.draft([_request(state, count, sent)])
        source.tokens = sent + more
        return more

    async def _with_drafts(self, step: Step) -> Step:
        """`step`, which has each row's last token, with drafts and any tokens to compute again."""
        states = list(map(self._state, self._scheduler.sequences_of(step)))
        for state in states:  # As it was before the scheduler counted this step.
            state.sequence.num_scheduled -= 1
        least = min(state.lag + 1 for state in states)
        plan = self._plan(states) or DraftPlan(least, uses_drafter=False)
        drafter = self._drafter_for(states) if plan.uses_drafter else None
        began, is_behind = time.perf_counter(), not all(s.is_drafter_current for s in states)
        if drafter:
            self._being_drafted = {state.sequence.id for state in states}
            await self._run_drafter(drafter, states, plan.width - least)
            self._being_drafted = set()
        seconds = time.perf_counter() - began
        catching_up = seconds if drafter and is_behind else 0.0
        if catching_up:
            self._policy.record_trial(self._load(states), seconds)
        elif drafter:
            self._policy.record_drafting(len(states), plan.width - least, seconds)
        sources = [_best_source(state, plan) for state in states]
        wanted = (s.lag + 1 + len(p.tokens) for s, p in zip(states, sources, strict=True) if p)
        width = min(plan.width, max(wanted, default=least))
        if width == 1 and step.kind is StepKind.DECODE and not any(s.lag for s in states):
            for state in states:
                state.sequence.num_scheduled += 1
            return step
        self._draft_seconds[step.id] = seconds, catching_up
        for state in states:
            state.is_batched = len(states) > 1
        rows = (self._row(s, width, source) for s, source in zip(states, sources, strict=True))
        return replace(step, kind=StepKind.VERIFY, rows=tuple(rows))

    def _row(self, state: _DraftState, width: int, source: _Prediction | None) -> Row:
        """A row of `width` tokens. If drafts run out, its last token is repeated to fill it."""
        sequence = state.sequence
        start = sequence.num_scheduled - state.lag
        known = tuple(sequence.tokens[start : start + width])
        drafted = source.tokens[: width - len(known)] if source else ()
        state.draft_tokens = drafted + known[-1:] * (width - len(known) - len(drafted))
        state.source, state.checkpoints = source, [start] if state.draft_tokens else []
        self.num_drafted += len(state.draft_tokens) if source else 0
        sequence.num_scheduled = max(start + width, sequence.num_tokens - 1)
        state.lag = sequence.num_scheduled - start - width
        return Row(sequence.id, start, known + state.draft_tokens, sequence.num_tokens)

    def _plan(self, states: list[_DraftState]) -> DraftPlan | None:
        if not self._may_speculate(states):
            return None
        load, widest, drafter = self._load(states), self._widest(states), self._drafter_for(states)
        is_current = any(state.is_drafter_current for state in states)
        can_draft = is_current or self._policy.may_start_drafter(load)
        chances = self._policy.drafter.chances(0, widest - 1) if drafter and can_draft else ()
        rows = [
            RowForecast(s.lag + 1, s.lookup.chances(len(s.lookup.tokens)), chances) for s in states
        ]
        plan = self._policy.plan(load, rows, widest, is_trimmable=self._is_trimmable)
        checkpoints = len(self._states) + states[0].sequence.steps_in_flight - 1
        longest = max(state.sequence.num_tokens for state in states)
        return plan if plan and self._has_room(max(1, checkpoints), longest) else None

    def _widest(self, states: list[_DraftState]) -> int:
        """The widest step for which every stage has leased KV and scratch."""
        rooms = (s.sequence.num_reserved - s.sequence.num_tokens + s.lag + 1 for s in states)
        return min(SMALLEST_CHUNK // len(states), WIDTHS[-1], *rooms)

    def _may_speculate(self, states: list[_DraftState]) -> bool:
        if not 0 < len(states) <= self._max_rows or self._load(states).running > MAX_DRAFTED_ROWS:
            return False
        # A wider step rounds differently in 16 bits, and timing decides the widths.
        is_exact = self._drafting.is_exact
        sequences = (state.sequence for state in states)
        return all(s.may_speculate and (is_exact or not s.request.is_seeded) for s in sequences)

    def _rewind(self, state: _DraftState, length: int) -> None:
        """Cut every stage's cache back to `length`, or to the last checkpoint before it."""
        kept = length
        if not self._is_trimmable:
            kept = max(start for start in state.checkpoints if start <= length)
        self._scheduler.queue([Rewind(state.sequence.id, kept)])
        state.sequence.num_scheduled, state.lag = length, length - kept
        state.draft_tokens, state.checkpoints = (), []

    # The drafter.

    def _drafter_for(self, states: list[_DraftState]) -> Proposer | None:
        drafter = self._drafting.drafter
        return drafter if drafter and len(states) <= drafter.max_rows else None

    async def _run_drafter(self, drafter: Proposer, states: list[_DraftState], count: int) -> None:
        found = await drafter.draft([_request(state, count, ()) for state in states])
        for state, predicted in zip(states, found, strict=True):
            state.drafter.tokens, state.drafter.streak = predicted, 0
            state.drafted_at = state.sequence.num_tokens
            if not predicted:
                self._policy.drafter.record(0, is_accepted=False)

    async def _try_drafter(self, states: list[_DraftState]) -> None:
        """While plain steps run, now and then have the drafter predict a token that is not sent."""
        if not (drafter := self._drafter_for(states)):
            return
        load, first = self._load(states), states[0]
        was_right = first.drafter.streak > 0 and first.drafted_at == first.sequence.num_tokens - 1
        if self._policy.should_try_drafter(
            load, self._widest(states), is_trimmable=self._is_trimmable, was_right=was_right
        ):
            began = time.perf_counter()
            await self._run_drafter(drafter, states, 1)
            self._policy.record_trial(load, time.perf_counter() - began)
            for state in states:
                state.was_plain = False

    # Bookkeeping.

    def _time(
        self,
        step: Step,
        states: list[_DraftState],
        tokens: int,
        draft_seconds: tuple[float, float] | None,
    ) -> None:
        """Tell the policy how long it was from these sequences' last tokens to this step's."""
        now, load, width = time.perf_counter(), self._load(states), width_of(step.rows)
        since = states[0].recorded_at
        is_whole = len(states) == len(step.rows) and all(s.recorded_at == since for s in states)
        seconds = now - since if since is not None and is_whole else None
        is_plain = step.kind is StepKind.DECODE and not self._reads_first
        if step.kind is StepKind.DECODE:
            self._policy.record_plain(load, seconds if is_plain and states[0].was_plain else None)
        elif seconds is not None:
            waited, catching_up = draft_seconds or (0.0, 0.0)
            drafting = waited - catching_up if draft_seconds else None
            self._policy.record_verify(load, width, tokens, seconds - catching_up, drafting)
        for state in states:
            state.recorded_at, state.was_plain = now, is_plain

    def _load(self, states: list[_DraftState]) -> Load:
        return Load.of([state.sequence.num_tokens for state in states], len(self._scheduler.active))

    def _state(self, sequence: Sequence) -> _DraftState:
        if sequence.id not in self._states:
            lookup, drafter = _Prediction(self._policy.lookup), _Prediction(self._policy.drafter)
            self._states[sequence.id] = _DraftState(sequence, lookup, drafter)
        return self._states[sequence.id]


def _follows(row: Row) -> bool:
    """Whether a row begins with a draft token, and so was sent behind another step."""
    return row.start >= row.num_committed


def _request(state: _DraftState, count: int, sent: Tokens) -> DraftRequest:
    sequence = state.sequence
    return DraftRequest(sequence.id, sequence.request, sequence.tokens, sent, count)


def _best_source(state: _DraftState, plan: DraftPlan) -> _Prediction | None:
    """The prediction of which most tokens are expected to be accepted in the planned step."""
    count = plan.width - state.lag - 1
    predictions = (state.lookup, state.drafter) if plan.uses_drafter else (state.lookup,)
    usable = (each for each in predictions if each.tokens and count > 0)
    return max(usable, key=lambda p: sum(p.chances(min(count, len(p.tokens)))), default=None)
