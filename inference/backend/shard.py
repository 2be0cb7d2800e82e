"""A loaded shard at work: see inference.shards for what each method promises."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import mlx.core as mx

from inference.backend.caches import Caches
from inference.backend.forward import Forward, Section
from inference.backend.sampling import Picks, Sampler, last_tokens, sample
from inference.backend.slots import states
from inference.backend.values import Parcel, unpack
from inference.events import Token
from inference.failure import Failure, Kind, as_failure
from inference.request import Journal
from inference.step import Packet, Step, Work

log = logging.getLogger(__name__)


@dataclass
class _Flight:
    """What this stage has made of a step so far."""

    samplers: list[Sampler] = field(default_factory=list)
    forward: Forward | None = None
    parcel: Parcel | None = None
    pending: list[object] = field(default_factory=list)
    picks: Picks | None = None
    error: str | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A step's error ends its own requests, never the stage."""
        try:
            yield
        except Exception as error:
            log.exception("A step failed")
            self.error = as_failure(error).message

    def drop_forward(self) -> None:
        if self.forward is not None:
            self.forward.abandon()
            self.forward = None


class ModelShard:
    def __init__(self, section: Section, vocabulary: int, batches: bool) -> None:
        self.vocabulary, self.batches = vocabulary, batches
        self._section = section
        self._caches = Caches(section.make_slots)
        self._samplers: dict[int, Sampler] = {}
        self._flights: dict[int, _Flight] = {}

    @property
    def sequences(self) -> int:
        return len(self._caches)

    def forward(self, packet: Packet) -> Packet:
        step, flight = packet.step, _Flight(error=packet.error)
        self._caches.free(step.free)
        if step.rows and not flight.error:
            with flight.guard():
                self._launch(step, flight, *unpack(packet.hidden))
            flight.drop_forward()
        return self._packet(step, flight)

    def begin(self, step: Step, journals: Sequence[Journal]) -> None:
        flight = self._flights[step.id] = _Flight()
        self._caches.free(step.free)
        for sequence in step.free:
            self._samplers.pop(sequence, None)
        if not step.rows:
            return
        with flight.guard():
            for row, journal in zip(step.rows, journals, strict=True):
                if row.sequence not in self._samplers:
                    self._samplers[row.sequence] = Sampler(journal, self.vocabulary)
                flight.samplers.append(self._samplers[row.sequence])
            given = [row.tokens for row in step.rows]
            decoding = step.work is Work.DECODE
            tokens = last_tokens(flight.samplers, given) if decoding else mx.array(given, mx.int32)
            self._launch(step, flight, tokens, None)

    def emit(self, step: Step) -> Packet:
        return self._packet(step, self._flights[step.id])

    def finish(self, packet: Packet) -> None:
        step, flight = packet.step, self._flights[packet.step.id]
        flight.error = packet.error
        if flight.forward is not None and step.work is not Work.PREFILL and not flight.error:
            with flight.guard():
                forward, whole = flight.forward, self._section.is_whole
                logits = forward.result if whole else forward.resume(unpack(packet.hidden)[1])
                flight.picks = _pick(step, logits.astype(mx.float32), flight.samplers)
        flight.drop_forward()

    def read(self, step: Step) -> list[list[Token]]:
        flight = self._flights.pop(step.id)
        tokens: list[list[Token]] = [[] for _ in step.rows]
        if flight.picks:
            wanted = [sampler.journal.alternatives for sampler in flight.samplers]
            with flight.guard():
                if step.work is Work.SCORE:
                    tokens = [flight.picks.read(wanted * len(step.rows[0].tokens))]
                else:
                    tokens = [[token] for token in flight.picks.read(wanted)]
        if flight.error:
            raise Failure(Kind.INTERNAL, f"The model failed on this request: {flight.error}")
        return tokens

    def close(self) -> None:
        for flight in self._flights.values():
            flight.drop_forward()
        del self._flights, self._samplers, self._caches, self._section

    def _launch(self, step: Step, flight: _Flight, tokens: mx.array, received: object) -> None:
        section = self._section
        slots = self._caches.advance(step.rows, tokens.shape[1])
        flight.forward = forward = section.run(tokens, slots, received)
        # State that no result depends on would otherwise pile up as a lazy graph.
        flight.pending = states(slots)
        if step.work is Work.PREFILL and section.is_last:
            mx.async_eval(flight.pending)
        elif section.is_whole:
            mx.async_eval(forward.result, flight.pending)
        else:
            flight.parcel = Parcel(tokens, forward.result, section.unused)
            mx.async_eval(flight.parcel.buffers, flight.pending)
        if step.work is Work.DECODE:
            flight.pending = []  # Holding these would make the next step copy the cache.

    def _packet(self, step: Step, flight: _Flight) -> Packet:
        hidden = b""
        if not flight.error:
            with flight.guard():
                mx.eval(flight.pending)
                hidden = flight.parcel.to_bytes() if flight.parcel else b""
        flight.parcel, flight.pending = None, []
        if step.work is Work.PREFILL:
            flight.drop_forward()
        return Packet(step, hidden, flight.error)


def _pick(step: Step, logits: mx.array, samplers: list[Sampler]) -> Picks:
    alternatives = max(sampler.journal.alternatives for sampler in samplers)
    if step.work is Work.SCORE:
        (row,), journal = step.rows, samplers[0].journal
        following = (journal.prompt + journal.reply)[row.start + 1 :][: len(row.tokens)]
        return Picks.launch(logits[0], mx.array(following), alternatives)
    logits = logits[:, -1]
    tokens = sample(logits, samplers, [row.start + 1 for row in step.rows])
    return Picks.launch(logits, tokens, alternatives)
