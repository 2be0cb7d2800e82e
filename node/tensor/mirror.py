"""Keeps ranks in step: the others make the calls that rank 0 makes of its shard, in order."""

import inspect
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgpack

from inference.failure import Failure, Kind
from inference.request import Journal
from inference.shards import LoadedShard
from inference.step import Packet
from node.cluster.codec import Codec
from node.tensor.signature import Signature

T = TypeVar("T")

# These start no sum, since `begin` has launched all that they read. They travel with the next call.
_WITHOUT_SUMS = ("finish", "read")


def rank_lost(why: str) -> Failure:
    return Failure(Kind.LOST, f"A rank of the model's group {why}.", code="rank_lost")


class Mirror:
    """Rank 0's shard."""

    def __init__(self, shard: LoadedShard, send: Callable[[bytes], None]) -> None:
        self._shard, self._send, self._signatures = shard, send, _signatures(Journals())
        self._unsent = b""

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in self._signatures else getattr(self._shard, name)

    def _call(self, name: str, /, *args: object, **kwargs: object) -> object:
        self._unsent += msgpack.packb((name, self._signatures[name].encode(args, kwargs)))
        if name not in _WITHOUT_SUMS:
            self._send(self._unsent)
            self._unsent = b""
            os.sched_yield()  # The node, which passes it on, may be waiting for this core.
        return _sound(getattr(self._shard, name)(*args, **kwargs))


class Follower:
    def __init__(self, shard: LoadedShard) -> None:
        self._shard, self._signatures = shard, _signatures(Journals())
        self._calls = msgpack.Unpacker()

    def follow(self, data: bytes) -> None:
        """`data` is the next piece of what the Mirror sent, cut anywhere."""
        self._calls.feed(data)
        for name, arguments in self._calls:
            decoded = self._signatures[name].decode(arguments)
            _sound(getattr(self._shard, name)(**decoded))


class Journals:
    """One end of a codec. A journal holds a whole prompt, so it is sent once and then named."""

    # The keys named, the journals that are new, and the keys to forget first.
    _CODEC = Codec[Any](tuple[list[int], dict[int, Journal], list[int]])

    def __init__(self) -> None:
        self.received: dict[int, Journal] = {}
        self._sent: set[int] = set()
        self._dropped: deque[int] = deque()  # Any thread may collect a journal.

    def encode(self, journals: Sequence[Journal]) -> bytes:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._sent.difference_update(dropped)
        new = {id(journal): journal for journal in journals if id(journal) not in self._sent}
        for key, journal in new.items():
            self._sent.add(key)
            weakref.finalize(journal, self._dropped.append, key)
        return self._CODEC.encode(([id(journal) for journal in journals], new, dropped))

    def decode(self, packed: bytes) -> Sequence[Journal]:
        keys, new, dropped = self._CODEC.decode(packed)
        for key in dropped:
            del self.received[key]
        self.received |= new
        return [self.received[key] for key in keys]


def _signatures(journals: Journals) -> dict[str, Signature]:
    methods = inspect.getmembers(LoadedShard, inspect.isfunction)
    codecs = {Sequence[Journal]: journals}
    return {name: Signature(method, codecs) for name, method in methods if name[0] != "_"}


def _sound(result: T) -> T:
    """A step that fails may have done only some of its sums, so it ends the group."""
    error = result.error if isinstance(result, Packet) else isinstance(result, Failure) and result
    if error:
        raise rank_lost(f"failed: {error}")
    return result
