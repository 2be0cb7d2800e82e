"""One choice of one request, as the head tracks it."""

from dataclasses import replace
from enum import Enum, auto

from inference.core.concurrency import Mailbox
from inference.core.outputs import EngineOutput, FinishReason, OutputToken
from inference.core.request import EncoderMemory, EngineRequest, Tokens, chunk_end
from inference.core.step import Row, StepKind

RESERVE_AHEAD = 256  # Tokens of KV that are reserved at a time, beyond those scheduled.


class SequenceStatus(Enum):
    """A sequence passes through these in order, and may skip to FINISHED from any of them."""

    WAITING = auto()  # For memory on every stage.
    LOADING_PREFIX = auto()  # It has memory, and the prefix cache is looking for its prompt.
    READY = auto()  # The next call of Scheduler.schedule() admits it.
    RUNNING = auto()
    FINISHED = auto()


class Sequence:
    """The tokens of one choice, how many of them are computed, and where its outputs go.

    All tokens but the last are prefilled. The last is the input of the first decode step.
    The counts are positions from the start of the prompt, and
    `num_cached <= num_scheduled <= num_reserved <= max_positions`. Only the Scheduler changes
    `status`.
    """

    def __init__(
        self,
        sequence_id: int,
        request: EngineRequest,
        encoder: EncoderMemory | None = None,
        queued_at: float = 0.0,
    ) -> None:
        self.id, self.request, self.queued_at = sequence_id, request, queued_at
        self.is_resumed = False  # Whether it goes on from a sequence that was preempted.
        self.may_load_prefix = not request.score_prompt  # Scoring needs every position's logits.
        self.successor: Sequence | None = None  # The sequence that goes on from this one.
        self.status = SequenceStatus.WAITING
        self.outputs = Mailbox[EngineOutput]()
        self.encoder = encoder or EncoderMemory()
        self.tokens = [*request.prompt, *request.reply]
        self.prefill_end = len(self.tokens) - 1
        # The reply's last token is never fed back, so it needs no position.
        self.max_positions = len(request.prompt) + request.max_tokens - 1
        self.num_cached = 0  # Positions that came from the prefix cache.
        self.num_reused = 0  # Those of them that no other pipeline computed for this request.
        self.num_scheduled = 0  # Positions that are cached or given to steps, drafts included.
        self.num_reserved = 0  # Positions that every stage has memory for.
        self.steps_in_flight = 0
        # Positions at which a prefill chunk must end, so that the prefix cache can save the state.
        self.snapshot_points: set[int] = set()
        self.prefix_key = b""  # The prefix cache's key for `tokens`, as far as it has been made.
        self._tokens_due = request.max_tokens - len(request.reply)
        self._scores_due = len(request.prompt) - 1 if request.score_prompt else 0
        self._scores_to_skip = 0  # Prompt logprobs that the client has from before a preemption.

    def resume(self, sequence_id: int, now: float) -> "Sequence":
        """Make this sequence's successor, which replays it and feeds the same outputs.

        It has a new id, so that steps of this one that are still in flight cannot touch it.
        """
        request, reply = self.request, tuple(self.tokens[len(self.request.prompt) :])
        request = replace(request, reply=reply, score_prompt=self._scores_due > 0)
        self.successor = successor = Sequence(sequence_id, request, self.encoder, now)
        successor.outputs, successor.is_resumed = self.outputs, True
        if request.score_prompt:
            scored = successor._scores_due - self._scores_due
            successor._scores_to_skip = scored + self._scores_to_skip
        return successor

    @property
    def latest(self) -> "Sequence":
        """The last of its successors, or itself if it was never preempted."""
        sequence = self
        while sequence.successor:
            sequence = sequence.successor
        return sequence

    @property
    def tenant(self) -> str:
        return self.request.tenant

    @property
    def num_tokens(self) -> int:
        """The length of the prompt and of the reply so far."""
        return len(self.tokens)

    @property
    def prefill_left(self) -> int:
        """Tokens that no prefill step has taken yet."""
        return max(0, self.num_tokens - 1 - self.num_scheduled)

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def reached_max_tokens(self) -> bool:
        """Whether it has all the tokens and prompt logprobs that the request allows."""
        return self._tokens_due <= 0 and self._scores_due <= 0

    @property
    def has_run(self) -> bool:
        """Whether any step has taken tokens of it."""
        return self.num_scheduled > self.num_cached

    @property
    def can_share_prefill(self) -> bool:
        """Whether the rest of its prompt may be a row of a batch.

        A grammar can fail in a sequence's first step, which would fail the other rows too.
        """
        request = self.request
        is_plain = not (request.media or request.score_prompt or request.grammar)
        stops_early = any(point < self.prefill_end for point in self.snapshot_points)
        return is_plain and self.prefill_left > 1 and not (self.has_run or stops_early)

    @property
    def has_begun_reply(self) -> bool:
        """Whether this pipeline has sampled a token for it."""
        return self.num_tokens > self.prefill_end + 1

    @property
    def may_speculate(self) -> bool:
        return self.has_begun_reply and not self.request.score_prompt

    @property
    def can_decode(self) -> bool:
        # Its prefill must be back first: a failed one would fail the whole decode batch.
        has_memory = self.num_scheduled < self.num_reserved
        return not self.prefill_left and not self.steps_in_flight and has_memory

    @property
    def needs_more_memory(self) -> bool:
        """Whether it is close enough to the end of its reservation to extend that now."""
        ahead = self.num_reserved - self.num_scheduled
        return self.num_reserved < self.max_positions and ahead <= RESERVE_AHEAD // 2

    @property
    def next_reservation(self) -> int:
        """The positions to have memory for next: the whole prompt, and some of the reply."""
        return min(self.max_positions, max(self.prefill_end, self.num_scheduled) + RESERVE_AHEAD)

    def skip_cached(self, length: int, *, computed: int = 0) -> None:
        """Begin at `length`. Of the positions before it, `computed` were not cached already."""
        self.num_scheduled = self.num_cached = length
        self.num_reused = length - computed
        self.snapshot_points = {point for point in self.snapshot_points if point > length}

    def next_row(self, count: int, draft_tokens: Tokens = ()) -> Row:
        """Give a step the next `count` tokens, and then `draft_tokens`.

        The row stops early at a snapshot point, and runs on to the end of an image.
        """
        start = self.num_scheduled
        stop = chunk_end(self.request.media, min([start + count, *self.snapshot_points]))
        self.num_scheduled = stop + len(draft_tokens)
        self.steps_in_flight += 1
        return Row(self.id, start, (*self.tokens[start:stop], *draft_tokens), self.num_tokens)

    def until_end_token(self, tokens: tuple[OutputToken, ...]) -> tuple[OutputToken, ...]:
        """`tokens`, without any that follow an end-of-sequence token."""
        ends = (at + 1 for at, token in enumerate(tokens) if token.id in self.request.end_tokens)
        return tokens[: next(ends, None)]

    def record(self, kind: StepKind, tokens: tuple[OutputToken, ...]) -> EngineOutput:
        """Append what a step gave, and return it as the client's next output."""
        if kind is StepKind.SCORE:
            self._scores_due -= len(tokens)
            finish = FinishReason.LENGTH if self.reached_max_tokens else None
            skipped = min(self._scores_to_skip, len(tokens))
            self._scores_to_skip -= skipped
            return EngineOutput(scores=tokens[skipped:], finish=finish)
        # A resumed sequence finds its own KV in the cache, which saved the client nothing.
        cached = 0 if self.has_begun_reply or self.is_resumed else self.num_reused
        self._tokens_due -= len(tokens)
        self.tokens += (token.id for token in tokens)
        finish = FinishReason.LENGTH if self.reached_max_tokens else None
        if tokens[-1].id in self.request.end_tokens:
            finish = FinishReason.STOP
        return EngineOutput(tokens=tokens, finish=finish, cached=cached)
