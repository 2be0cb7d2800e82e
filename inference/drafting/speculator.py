"""Sends guesses round the ring, and takes back the wrong ones. On the head.

Only a sequence that has the pipeline to itself speculates: with more, batching uses the time.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from inference.drafting.drafter import Ask, Drafter
from inference.drafting.policy import Policy
from inference.events import Token
from inference.operations import Rewind
from inference.request import Tokens
from inference.scheduling.scheduler import Scheduler
from inference.scheduling.sequence import Sequence
from inference.step import Step, Work

TRIAL_EVERY = 8  # Tokens between trials of a drafter that costs something and is not in use.
MOST_BEHIND = 8  # Right tokens that a rewind to a checkpoint may leave to be computed again.


@dataclass
class _Run:
    sequence: Sequence
    streak: int = 0
    guesses: Tokens = ()  # Sent, and not yet judged. They follow the known tokens.
    checkpoints: list[int] = field(default_factory=list)  # Where the steps that hold them start.
    trial: Tokens | None = None  # What the drafter made of the next token, if it was not sent.
    clock: tuple[int, float] | None = None  # The width of the trip being timed, and its start.


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        drafter: Drafter | None,
        policy: Policy,
        *,
        trims: bool,
        has_room: Callable[[int, int], bool],
    ) -> None:
        """`has_room` takes a number of checkpoints, and the length of their sequence."""
        self._scheduler, self._drafter, self._policy = scheduler, drafter, policy
        self._trims, self._has_room = trims, has_room
        self._run: _Run | None = None
        self.drafted = self.accepted = 0

    def needs_token(self) -> bool:
        """Whether the next step may depend on the token that the last one gave."""
        run = self._run
        return bool(run and (run.guesses or (self._is_alone(run) and self._width(run) > 1)))

    def is_void(self, step: Step) -> bool:
        """Whether it followed a guess that was wrong."""
        if step.work is not Work.VERIFY:
            return False
        (row,), run = step.rows, self._run
        if not run or run.sequence.id != row.sequence:
            return True
        known = tuple(run.sequence.tokens[row.start :])
        return not known or row.tokens[: len(known)] != known

    async def next_step(self) -> Step | None:
        run, scheduler = self._run, self._scheduler
        if not run or not self._is_alone(run) or not scheduler.has_idle_stage:
            return None
        sequence, began = run.sequence, time.perf_counter()
        width, due = self._width(run), max(0, sequence.known - sequence.scheduled)
        if due:
            count = width - 1 if due <= MOST_BEHIND else 0
        elif sequence.steps_in_ring and self._policy.should_follow(
            run.streak, len(run.guesses) + 1
        ):
            count = width
        else:
            return None
        guesses = await self._draft(run, min(count, sequence.reserved - sequence.scheduled - due))
        # A decode step is faster, but must wait for void steps and takes one token.
        is_needed = guesses or (due and (due > 1 or sequence.steps_in_ring))
        if not is_needed or not self._is_alone(run):
            return None
        run.guesses += guesses
        run.checkpoints += [sequence.scheduled] if guesses else []
        if due:
            run.clock = (width, began) if guesses else None
        self.drafted += len(guesses)
        return scheduler.verify(sequence, due, guesses)

    def judge(self, sequence: Sequence, tokens: tuple[Token, ...]) -> tuple[Token, ...]:
        """Those of a step's tokens that follow no wrong guess."""
        run = self._run
        if not run or run.sequence is not sequence:
            return tokens
        if run.clock:
            self._policy.time(run.clock[0], time.perf_counter() - run.clock[1])
        for count, token in enumerate(tokens, 1):
            if not run.guesses:
                if run.trial is not None:
                    self._score(run, run.trial == (token.id,))
                return tokens[:count]
            run.trial = None
            if not self._score(run, run.guesses[0] == token.id):
                self._rewind(run, sequence.known + count - 1)
                return tokens[:count]
            run.guesses = run.guesses[1:]
            self.accepted += 1
        return tokens

    async def observe(self) -> None:
        """After tokens are recorded: time plain decoding, and see whether guesses would pay."""
        lone, drafter = self._scheduler.lone, self._drafter
        if not self._run and drafter and lone and lone.may_speculate:
            self._run = _Run(lone)
        if not (run := self._run):
            return
        known, run.trial, run.clock = run.sequence.known, None, None
        del run.checkpoints[: max(0, sum(start <= known for start in run.checkpoints) - 1)]
        if drafter and self._is_alone(run) and not run.guesses:
            run.clock = 1, time.perf_counter()
            if drafter.is_free or (known % TRIAL_EVERY == 0 and self._width(run) == 1):
                run.trial = await self._draft(run, 1)

    def leave(self, sequence: Sequence, *, is_sound: bool) -> None:
        if self._run and self._run.sequence is sequence:
            if self._run.guesses and is_sound:  # So that its cache can be kept.
                self._rewind(self._run, sequence.known)
            self._run = None

    def _is_alone(self, run: _Run) -> bool:
        return self._scheduler.lone is run.sequence

    def _width(self, run: _Run) -> int:
        return self._policy.width(run.streak)

    async def _draft(self, run: _Run, count: int) -> Tokens:
        sequence = run.sequence
        fits = self._has_room(sequence.steps_in_ring + 1, sequence.known)
        if not self._drafter or count <= 0 or not fits:
            return ()
        ask = Ask(sequence.id, sequence.journal, sequence.tokens, run.guesses, count)
        return await self._drafter.draft(ask)

    def _score(self, run: _Run, is_right: bool) -> bool:
        self._policy.judge(run.streak, is_right)
        run.streak = run.streak + 1 if is_right else 0
        return is_right

    def _rewind(self, run: _Run, length: int) -> None:
        if not self._trims:
            length = max(start for start in run.checkpoints if start <= length)
        self._scheduler.queue([Rewind(run.sequence.id, length)])
        run.sequence.scheduled, run.guesses, run.checkpoints = length, (), []
