"""A loaded shard at work: see inference.shards for what each method promises."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import mlx.core as mx

from inference.backend.caches import Caches
from inference.backend.forward import Forward, Section
from inference.backend.lookahead import Lookahead
from inference.backend.parcels import Inlet, Outlet, Parcel
from inference.backend.sampling import Picks, Sampler, last_tokens, sample
from inference.backend.slots import states
from inference.events import Token
from inference.failure import Failure, Kind, as_failure
from inference.request import Journal
from inference.step import Packet, Step, Work

log = logging.getLogger(__name__)


@dataclass
class _Flight:
    """What this stage has made of a step so far."""

    error: str | None = None
    samplers: list[Sampler] = field(default_factory=list)
    forward: Forward | None = None
    hidden: bytes = b""
    picks: Picks | None = None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A step's error ends its own requests, never the stage."""
        try:
            yield
        except Exception as error:
            log.exception("A step failed")
            self.error = as_failure(error).message

    def packet(self, step: Step, *, keep_forward: bool) -> Packet:
        if not keep_forward:
            self.drop_forward()
        hidden, self.hidden = self.hidden, b""
        return Packet(step, hidden, self.error)

    def drop_forward(self) -> None:
        if self.forward is not None:
            self.forward.abandon()
            self.forward = None


class ModelShard:
    def __init__(self, section: Section, vocabulary: int, batches: bool) -> None:
        self.vocabulary, self.batches = vocabulary, batches
        self._section = section
        self._caches = Caches(section.make_slots)
        self._lookahead = Lookahead(section)
        self._samplers: dict[int, Sampler] = {}
        self._flights: dict[int, _Flight] = {}

    @property
    def sequences(self) -> int:
        return len(self._caches)

    def forward(self, packet: Packet) -> Packet:
        step, flight = packet.step, _Flight(packet.error)
        self._free(step.free)
        if step.rows and not flight.error:
            with flight.guard():
                self._run_part(step, flight, Parcel.from_bytes(packet.hidden))
        return flight.packet(step, keep_forward=False)

    def begin(self, step: Step, journals: Sequence[Journal]) -> Packet:
        flight = self._flights[step.id] = _Flight()
        self._free(step.free)
        with flight.guard():
            for row, journal in zip(step.rows, journals, strict=True):
                if row.sequence not in self._samplers:
                    self._samplers[row.sequence] = Sampler(journal, self.vocabulary)
                flight.samplers.append(self._samplers[row.sequence])
            tokens = [row.tokens for row in step.rows]
            if tokens and self._section.is_whole:
                self._run_whole(step, flight, last_tokens(flight.samplers, tokens))
            elif tokens:
                self._run_part(step, flight, Parcel.of_tokens(tokens))
        return flight.packet(step, keep_forward=step.work is not Work.PREFILL)

    def finish(self, packet: Packet) -> list[list[Token]]:
        step, flight = packet.step, self._flights.pop(packet.step.id)
        flight.error = packet.error
        tokens: list[list[Token]] = [[] for _ in step.rows]
        with flight.guard():
            if flight.forward is not None and not flight.error:
                parcel = Parcel.from_bytes(packet.hidden)
                logits = flight.forward.resume(Inlet(parcel.layout).fill(parcel).result)
                flight.picks = _pick(step, logits, flight.samplers)
            if flight.picks:
                tokens = _read(step, flight.picks, flight.samplers)
        flight.drop_forward()
        if flight.error:
            raise Failure(Kind.INTERNAL, f"The model failed on this request: {flight.error}")
        return tokens

    def look_ahead(self) -> None:
        with _Flight().guard():
            self._lookahead.build()

    def close(self) -> None:
        for flight in self._flights.values():
            flight.drop_forward()
        self._lookahead.close()
        del self._flights, self._samplers, self._caches, self._lookahead, self._section

    def _free(self, sequences: Sequence[int]) -> None:
        self._caches.free(sequences)
        self._lookahead.discard(sequences)
        for sequence in sequences:
            self._samplers.pop(sequence, None)

    def _run_whole(self, step: Step, flight: _Flight, tokens: mx.array) -> None:
        slots = self._caches.advance(step.rows, tokens.shape[1])
        logits = self._section.run(tokens, slots, None, eager=False).result
        if step.work is Work.PREFILL:
            mx.eval(states(slots))
        else:
            flight.picks = _pick(step, logits, flight.samplers, states(slots))

    def _run_part(self, step: Step, flight: _Flight, parcel: Parcel) -> None:
        section, outlet = self._section, None
        if built := self._lookahead.claim(step, parcel.layout):
            flight.forward, outlet = built.forward, built.outlet
            slots = self._caches.advance(step.rows, 1)
            slots[:] = built.slots
            built.inlet.fill(parcel)
        else:
            inlet = Inlet(parcel.layout).fill(parcel)
            slots = self._caches.advance(step.rows, inlet.tokens.shape[1])
            flight.forward = section.run(inlet.tokens, slots, inlet.result, eager=True)
            if not (step.work is Work.PREFILL and section.is_last):
                outlet = Outlet(inlet.tokens, flight.forward.result, section.unused)
        # Cache state that no result depends on would otherwise pile up as a lazy graph.
        mx.eval(outlet and outlet.buffers, states(slots))
        flight.hidden = outlet.to_bytes() if outlet else b""
        self._lookahead.expect_after(step, parcel.layout, slots)


def _pick(step: Step, logits: mx.array, samplers: list[Sampler], also: object = None) -> Picks:
    """Set the device to work on the step's tokens, and `also`."""
    if step.work is Work.SCORE:
        (row,), journal = step.rows, samplers[0].journal
        following = (journal.prompt + journal.reply)[row.start + 1 :][: len(row.tokens)]
        logits, tokens = logits[0].astype(mx.float32), mx.array(following)
    else:
        logits = logits[:, -1].astype(mx.float32)
        tokens = sample(logits, samplers, [row.start + 1 for row in step.rows])
    picks = Picks.of(logits, tokens, max(sampler.journal.alternatives for sampler in samplers))
    mx.async_eval(picks.tokens, picks.logprobs, picks.alternatives, also)
    return picks


def _read(step: Step, picks: Picks, samplers: list[Sampler]) -> list[list[Token]]:
    wanted = [sampler.journal.alternatives for sampler in samplers]
    if step.work is Work.SCORE:
        return [picks.read(wanted * len(step.rows[0].tokens))]
    return [[token] for token in picks.read(wanted)]
