"""How many tokens a step should verify, from recent acceptance and step times. It reads no clock.

A step's width is its number of input tokens in each row: those that are known, and then drafts. A
streak is the number of tokens in a row that a proposer has just got right. Gains and losses are
counted in plain decode steps.
"""

import itertools
import operator
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

WIDTHS = (2, 3, 4, 5, 6, 8, 12, 16)  # Few, since a device prepares its kernels anew for each.
LONGEST_STREAK = 8  # Longer ones count as this.
MIN_SPEEDUP = 1.08  # Over plain decoding, for drafts to be used.
MIN_ROW_SPEEDUP = 0.97  # For each row of a batch: one with good drafts must not hold up the rest.
MIN_CHANCE_TO_FOLLOW = 0.25  # That a step behind those in flight will be of use.
MIN_CHANCE = 0.2  # A draft token that is less likely to be accepted is never sent.

# Until they are timed, as shares of a plain step: one more token in a step, and drafting it.
ASSUMED_TOKEN_COST, ASSUMED_DRAFT_COST = 0.04, 0.1
# In a batch whose caches cannot be trimmed, tokens that are computed again take the places of draft
# tokens. About this share of the gain is left, at any width and acceptance.
UNTRIMMABLE_BATCH_SHARE = 0.65
SAMPLES_NEEDED, SAMPLES_KEPT = 2, 9
# The first runs of a shape of work say nothing of its cost, so they are neither timed nor charged.
# The first may compile kernels. On CUDA, the next four take 2 to 5 times as long as later ones.
CPU_WARM_UP_RUNS, GPU_WARM_UP_RUNS = 1, 5
# The steps after which a time that has not been taken again is forgotten, and so is taken anew.
PLAIN_LIFETIME, DRAFTING_LIFETIME = 128, 1024
# A wide step of a batch can cost several plain ones. So for this many steps from its first try, a
# batch widens only from what has been timed. After that it may try a wide step outright.
CAUTIOUS_STEPS = 256
SHORT_CONTEXT = 8192  # Tokens. Beyond it, times are kept apart for each doubling.

ALLOWANCE = 0.01  # What each step adds to a budget that is spent.
MAX_VERIFY_BUDGET, MAX_TRIAL_BUDGET = 8.0, 16.0
FIRST_BATCH_BUDGET = 1.0  # Of each kind. A batch's gains vary less than a lone sequence's.
MAX_STEP_LOSS = 3.0  # A step that loses more was held up by something else.
MAX_TRIAL_LOSS = 32.0
TRIAL_EVERY = 32  # The fewest steps between trials of a drafter whose last token was wrong.
GOOD_ACCEPTANCE = 0.9  # A drafter that would not pay even with this gets no trial.


class Load(NamedTuple):
    """What a step's time depends on, besides its width."""

    rows: int
    running: int  # Sequences in the pipeline, in this step or not.
    context_class: int = 0

    @classmethod
    def of(cls, lengths: Sequence[int], running: int) -> "Load":
        """For a step of sequences that have `lengths` tokens."""
        return cls(len(lengths), running, (max(lengths) // SHORT_CONTEXT).bit_length())


class RowForecast(NamedTuple):
    """One row of a coming step. A list has the chance that 1, 2, ... draft tokens all hold."""

    known: int  # Tokens to compute before any draft: 1, and any that a rewind took back.
    lookup: Sequence[float]
    drafter: Sequence[float]


class DraftPlan(NamedTuple):
    """The width of a verify step, and whether the drafter runs for it."""

    width: int
    uses_drafter: bool


class Acceptance:
    """How often a proposer's next token is right, by its streak."""

    def __init__(self, prior: Sequence[float]) -> None:
        self._rates, self._counts = list(prior), [4] * len(prior)

    def record(self, streak: int, is_accepted: bool) -> None:
        at = min(streak, LONGEST_STREAK)
        self._counts[at] = min(self._counts[at] + 1, 24)  # A mean at first, then a moving average.
        self._rates[at] += (is_accepted - self._rates[at]) / self._counts[at]

    def chances(self, streak: int, count: int) -> list[float]:
        """The chance that the next 1, 2, ... `count` tokens are all right, while it is of use."""
        rates = (self._rates[min(streak + at, LONGEST_STREAK)] for at in range(count))
        products = itertools.accumulate(rates, operator.mul)
        return list(itertools.takewhile(lambda chance: chance >= MIN_CHANCE, products))


class _Times:
    """The last few times of one kind of work. Their median ignores a stall."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=SAMPLES_KEPT)
        self._median: float | None = None
        self._expiry = 0

    def record(self, seconds: float, now: int, lifetime: int) -> None:
        if now > self._expiry:
            self._samples.clear()
        self._samples.append(seconds)
        is_known = len(self._samples) >= SAMPLES_NEEDED
        self._median = statistics.median_low(self._samples) if is_known else None
        self._expiry = now + lifetime

    def seconds(self, now: int) -> float | None:
        return self._median if now <= self._expiry else None


@dataclass
class _Budgets:
    """What may yet be lost: on verify steps, and on a drafter's trials and its reading of prompts.

    Gains refill both, and otherwise each grows by ALLOWANCE a step.
    """

    verify: float
    trial: float

    def add(self, gain: float) -> None:
        self.verify = min(self.verify + gain, MAX_VERIFY_BUDGET)
        self.trial = min(self.trial + gain, MAX_TRIAL_BUDGET)

    def count_step(self) -> None:
        self.verify += ALLOWANCE * (self.verify <= 0)
        self.trial += ALLOWANCE * (self.trial <= 0)


@dataclass
class DraftLengthPolicy:
    """Measured acceptance and times, and the step that they favour.

    Predictions can be wrong, so budgets bound the loss. Batches have their own, so that they do
    not spend what lone sequences gain, nor stop those from drafting.
    """

    warm_up_runs: int = CPU_WARM_UP_RUNS
    lookup: Acceptance = field(
        default_factory=lambda: Acceptance([(n + 1) / (n + 4) for n in range(LONGEST_STREAK + 1)])
    )
    drafter: Acceptance = field(default_factory=lambda: Acceptance([0.7] * (LONGEST_STREAK + 1)))
    _step_times: defaultdict[tuple[Load, int], _Times] = field(
        default_factory=lambda: defaultdict(_Times)
    )
    _draft_times: defaultdict[int, _Times] = field(default_factory=lambda: defaultdict(_Times))
    _plain: dict[Load, float] = field(default_factory=dict)  # The last known, however old.
    # By rows and width. The width of drafting is 0.
    _runs: Counter[tuple[int, int]] = field(default_factory=Counter)
    _steps: int = 0
    _last_drafted: int = 0
    _first_verified: dict[Load, int] = field(default_factory=dict)  # At which step.
    _lone: _Budgets = field(
        default_factory=lambda: _Budgets(MAX_VERIFY_BUDGET / 2, MAX_TRIAL_BUDGET / 2)
    )
    _batched: _Budgets = field(
        default_factory=lambda: _Budgets(FIRST_BATCH_BUDGET, FIRST_BATCH_BUDGET)
    )

    # Decisions.

    def plan(
        self, load: Load, rows: Sequence[RowForecast], widest: int, *, is_trimmable: bool
    ) -> DraftPlan | None:
        """The step with the most expected tokens a second, or None for one without drafts."""
        has_drafts = any(row.lookup or row.drafter for row in rows)
        may_lose = self._budgets(load).verify > 0
        if not (has_drafts and may_lose) or 1 not in (timed := self._timed(load)):
            return None
        costs, least = _filled_in(timed, load.rows), min(row.known for row in rows)
        plain, share = costs[1], 1.0
        if not is_trimmable and len(rows) > 1:  # It is judged by its steady state.
            rows, share = [row._replace(known=1) for row in rows], UNTRIMMABLE_BATCH_SHARE
        per_draft = self._draft_times[load.rows].seconds(self._steps) or plain * ASSUMED_DRAFT_COST
        reach = 1 if self._is_cautious(load) else 3  # A guess far out could cost much.
        widest = min(widest, max(2 * max(timed), least + reach))
        best, best_rate, known = None, MIN_SPEEDUP * len(rows) / plain, rows[0].known
        for width in (width for width in WIDTHS if least < width <= widest):
            for uses_drafter in (False, True) if any(row.drafter for row in rows) else (False,):
                expected = [_best_chances(row, width, uses_drafter) for row in rows]
                tokens = len(rows) + share * sum(map(sum, expected))
                seconds = costs[width] + uses_drafter * per_draft * (width - known)
                if not is_trimmable and len(rows) == 1:
                    # Computing tokens again is counted for the step whose rejection causes it.
                    all_hold = expected[0][-1] if len(expected[0]) == width - known else 0
                    seconds += (1 - all_hold) * (costs[(known + width + 1) // 2] - plain)
                    seconds -= costs[known] - plain
                fewest = 1 + share * min(map(sum, expected))
                if tokens / seconds > best_rate and fewest * plain / seconds >= MIN_ROW_SPEEDUP:
                    best, best_rate = DraftPlan(width, uses_drafter), tokens / seconds
        return best

    def should_follow(self, chance: float) -> bool:
        """Whether to send a step behind those in flight, which is of use with that chance."""
        return chance >= MIN_CHANCE_TO_FOLLOW

    def may_start_drafter(self, load: Load) -> bool:
        """Whether the drafter may catch up with text that it has not read."""
        return self._budgets(load).trial > 0

    def should_try_drafter(
        self, load: Load, widest: int, *, is_trimmable: bool, was_right: bool
    ) -> bool:
        """Whether to have an unused drafter predict a token, only to learn its acceptance."""
        is_due = self.may_start_drafter(load) and self._steps - self._last_drafted >= TRIAL_EVERY
        may_go_on = was_right and self._budgets(load).trial > -MAX_TRIAL_BUDGET
        if not (is_due or may_go_on):
            return False
        self._last_drafted = self._steps
        hoped = RowForecast(1, (), [GOOD_ACCEPTANCE**count for count in range(1, widest)])
        return self.plan(load, [hoped] * load.rows, widest, is_trimmable=is_trimmable) is not None

    # Measurements.

    def record_plain(self, load: Load, seconds: float | None) -> None:
        """Note a decode step, and the time since the one before if that was a decode step too."""
        self._count_step(load)
        if seconds:
            times = self._step_times[load, 1]
            times.record(seconds, self._steps, PLAIN_LIFETIME)
            if known := times.seconds(self._steps):
                self._plain[load] = known

    def record_verify(
        self, load: Load, width: int, tokens: int, seconds: float, drafting: float | None
    ) -> None:
        """Note a verify step that gave `tokens` tokens in all, and add its gain to the budgets.

        Of its `seconds` it waited `drafting` for its drafts. That is None for a step that followed
        another round the ring, and so cannot be timed by itself.
        """
        self._count_step(load)
        self._first_verified.setdefault(load, self._steps)
        if not self._count_run(load.rows, width):
            return
        if plain := self._plain.get(load):
            self._budgets(load).add(max(tokens / load.rows - seconds / plain, -MAX_STEP_LOSS))
        if drafting is not None and width > 1 and seconds > drafting:
            lifetime = CAUTIOUS_STEPS if self._is_cautious(load) else DRAFTING_LIFETIME
            self._step_times[load, width].record(seconds - drafting, self._steps, lifetime)

    def record_drafting(self, rows: int, count: int, seconds: float) -> None:
        """Note the drafter's time for `count` tokens of each row."""
        self._last_drafted = self._steps
        if self._count_run(rows, 0):
            self._draft_times[rows].record(seconds / count, self._steps, DRAFTING_LIFETIME)

    def record_trial(self, load: Load, seconds: float) -> None:
        """Charge the drafter's time for a trial, or for catching up with unread text."""
        self._last_drafted = self._steps
        if self._count_run(load.rows, 0) and (plain := self._plain.get(load)):
            self._budgets(load).trial -= min(seconds / plain, MAX_TRIAL_LOSS)

    def _count_step(self, load: Load) -> None:
        self._steps += 1
        self._budgets(load).count_step()

    def _budgets(self, load: Load) -> _Budgets:
        return self._lone if load.rows == 1 else self._batched

    def _is_cautious(self, load: Load) -> bool:
        since = self._steps - self._first_verified.get(load, self._steps)
        return load.rows > 1 and since < CAUTIOUS_STEPS

    def _count_run(self, rows: int, width: int) -> bool:
        """Returns whether work of this shape has warmed up."""
        self._runs[rows, width] += 1
        return self._runs[rows, width] > self.warm_up_runs

    def _timed(self, load: Load) -> dict[int, float]:
        """A step's seconds, for each width that has been timed lately."""
        widths = range(1, WIDTHS[-1] + 1)
        return {w: s for w in widths if (s := self._step_times[load, w].seconds(self._steps))}


def _best_chances(row: RowForecast, width: int, uses_drafter: bool) -> Sequence[float]:
    count = max(0, width - row.known)
    return max(row.lookup[:count], row.drafter[:count] if uses_drafter else (), key=sum)


def _filled_in(timed: dict[int, float], rows: int) -> dict[int, float]:
    """Times for all widths: on a line between those that are timed, and never falling."""
    plain, costs = timed[1], {1: timed[1]}
    # Noise that made a step look slow must not rule out the wider ones too.
    points = [(w, max(plain, min(s for v, s in timed.items() if v >= w))) for w in timed][1:]
    last, last_cost = points[-1] if points else (1, plain)
    # A step with any drafts pays for some things that a wider one does not pay for again.
    slope = 0.75 * (last_cost - plain) / (last - 1) if points else plain * rows * ASSUMED_TOKEN_COST
    points.append((WIDTHS[-1] + 1, last_cost + slope * (WIDTHS[-1] + 1 - last)))
    for (low, low_cost), (high, high_cost) in itertools.pairwise([(1, plain), *points]):
        for width in range(low + 1, high + 1):
            costs[width] = low_cost + (high_cost - low_cost) * (width - low) / (high - low)
    return costs
