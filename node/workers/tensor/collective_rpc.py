"""Keeps ranks in step: the others repeat, in order, each call that rank 0 makes on its shard.

This is on the path of every step, so it is a one-way byte stream with no replies, written from the
MLX thread. The nodes relay the bytes without decoding them.
"""

import logging
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgpack

from inference.core.failures import Failure, FailureKind
from inference.core.footprint import PrefillCosts, PrefixCosts
from inference.core.outputs import OutputToken
from inference.core.request import EngineRequest, Tokens
from inference.core.step import Packet, Step
from inference.engine.stage import StageShard
from inference.spec_decode.proposers import DraftRequest
from node.cluster.methods import Codec

log = logging.getLogger(__name__)

T = TypeVar("T")

_STEP, _PACKET = Codec[Step](Step), Codec[Packet](Packet)
# Of each DraftRequest: its sequence, the known tokens not sent before, its drafts and its count.
_DraftRows = list[tuple[int, list[int], Tokens, int]]
_DRAFT_ROWS = Codec[_DraftRows](_DraftRows)


def rank_lost(why: str) -> Failure:
    return Failure(FailureKind.RANK_LOST, f"A rank of the model's group {why}.")


class BroadcastingShard:
    """Rank 0's LoadedShard, which sends each call to the other ranks before making it.

    `finish` and `read` start no all-reduce, since `begin` has launched all that they read. So no
    rank waits for them, and they are buffered to travel with the next call.
    """

    def __init__(self, shard: StageShard, send: Callable[[bytes], None]) -> None:
        self._shard, self._send, self._requests = shard, send, RequestCodec()
        self._buffered = b""
        self.draft_rows, self.draft_failure = shard.draft_rows, shard.draft_failure
        self._known: dict[int, int] = {}  # By sequence: how many of its tokens the others have.

    @property
    def vocabulary(self) -> int:
        return self._shard.vocabulary

    @property
    def supports_batching(self) -> bool:
        return self._shard.supports_batching

    @property
    def supports_speculation(self) -> bool:
        return self._shard.supports_speculation

    @property
    def supports_batched_speculation(self) -> bool:
        return self._shard.supports_batched_speculation

    @property
    def prefill_costs(self) -> PrefillCosts:
        return self._shard.prefill_costs

    @property
    def prefix_costs(self) -> PrefixCosts:
        return self._shard.prefix_costs

    @property
    def sequences(self) -> int:
        return self._shard.sequences

    def forward(self, packet: Packet) -> Packet:
        self._broadcast("forward", _PACKET.encode(packet))
        return _checked(self._shard.forward(packet))

    def begin(self, step: Step, requests: Sequence[EngineRequest]) -> Packet:
        self._broadcast("begin", _STEP.encode(step), self._requests.encode(requests))
        for sequence in step.free:
            self._known.pop(sequence, None)
        return _checked(self._shard.begin(step, requests))

    def draft(self, requests: Sequence[DraftRequest]) -> list[Tokens]:
        """Every rank drafts, since the output head that a draft head uses may be divided."""
        rows = [
            (r.sequence, r.known[self._known.get(r.sequence, 0) :], r.draft_tokens, r.count)
            for r in requests
        ]
        self._known |= {r.sequence: len(r.known) for r in requests}
        encoded = self._requests.encode([r.request for r in requests])
        self._broadcast("draft", _DRAFT_ROWS.encode(rows), encoded)
        return self._shard.draft(requests)

    def finish(self, packet: Packet) -> None:
        self._buffered += msgpack.packb(("finish", _PACKET.encode(packet)))
        self._shard.finish(packet)

    def read(self, step: Step) -> list[list[OutputToken]] | Failure:
        self._buffered += msgpack.packb(("read", _STEP.encode(step)))
        return _checked(self._shard.read(step))

    def prebuild_graphs(self) -> None:
        self._broadcast("prebuild_graphs")
        self._shard.prebuild_graphs()

    def close(self) -> None:
        self._broadcast("close")
        self._shard.close()

    def _broadcast(self, name: str, *arguments: bytes) -> None:
        self._send(self._buffered + msgpack.packb((name, *arguments)))
        self._buffered = b""
        os.sched_yield()  # The node, which relays the bytes, may be waiting for this core.


class BroadcastFollower:
    """Repeats the calls of rank 0's BroadcastingShard on another rank's shard."""

    def __init__(self, shard: StageShard) -> None:
        self._shard, self._requests = shard, RequestCodec()
        self._calls = msgpack.Unpacker()
        self._known: dict[int, list[int]] = {}  # The tokens of each sequence that has drafted.

    def feed(self, data: bytes) -> None:
        """Run the calls that `data` completes. The stream may be cut at any byte."""
        self._calls.feed(data)
        for call in self._calls:
            match call:
                case ["begin", step, requests]:
                    self._begin(_STEP.decode(step), self._requests.decode(requests))
                case ["draft", rows, requests]:
                    self._draft(_DRAFT_ROWS.decode(rows), self._requests.decode(requests))
                case ["finish", packet]:
                    self._shard.finish(_PACKET.decode(packet))
                case ["read", step]:
                    _checked(self._shard.read(_STEP.decode(step)))
                case ["forward", packet]:
                    _checked(self._shard.forward(_PACKET.decode(packet)))
                case ["prebuild_graphs"]:
                    self._shard.prebuild_graphs()
                case ["close"]:
                    self._shard.close()
                case _:
                    raise rank_lost("got an unknown call")

    def _begin(self, step: Step, requests: Sequence[EngineRequest]) -> None:
        for sequence in step.free:
            self._known.pop(sequence, None)
        _checked(self._shard.begin(step, requests))

    def _draft(self, rows: _DraftRows, requests: Sequence[EngineRequest]) -> None:
        asked = []
        for (sequence, new, draft_tokens, count), request in zip(rows, requests, strict=True):
            (known := self._known.setdefault(sequence, [])).extend(new)
            asked.append(DraftRequest(sequence, request, known, draft_tokens, count))
        try:
            self._shard.draft(asked)
        except Exception:  # Rank 0 fails in the same way, and goes on without these drafts.
            log.warning("The drafter failed", exc_info=True)


# The keys of a step's requests, the requests not sent before, and the keys to forget first.
_RequestDelta = tuple[list[int], dict[int, EngineRequest], list[int]]
_REQUEST_DELTA = Codec[_RequestDelta](_RequestDelta)


class RequestCodec:
    """One end of a stateful codec for the requests of each step.

    A request holds a whole prompt, so it is sent once and then referred to by a key. The decoder
    forgets it once the encoder's copy has been garbage collected.
    """

    def __init__(self) -> None:
        self._received: dict[int, EngineRequest] = {}
        self._sent: set[int] = set()
        self._dropped: deque[int] = deque()  # Any thread may collect a request, and append here.

    def encode(self, requests: Sequence[EngineRequest]) -> bytes:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._sent.difference_update(dropped)
        new = {id(request): request for request in requests if id(request) not in self._sent}
        for key, request in new.items():
            self._sent.add(key)
            weakref.finalize(request, self._dropped.append, key)
        return _REQUEST_DELTA.encode(([id(request) for request in requests], new, dropped))

    def decode(self, encoded: bytes) -> Sequence[EngineRequest]:
        keys, new, dropped = _REQUEST_DELTA.decode(encoded)
        for key in dropped:
            del self._received[key]
        self._received |= new
        return [self._received[key] for key in keys]


def _checked(result: T) -> T:
    """End the group if a step failed, since its rank may have skipped some all-reduces."""
    if isinstance(result, Failure):
        raise rank_lost(f"failed: {result}")
    if isinstance(result, Packet) and result.error:
        raise rank_lost(f"failed: {result.error}")
    return result
