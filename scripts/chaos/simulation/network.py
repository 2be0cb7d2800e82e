"""A network whose nodes can crash and whose links can be cut, also one way."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from inference.core.concurrency import race
from networking.proto import peer_pb2 as pb
from networking.transport.peers import Greeter, Handler, Unreachable

T = TypeVar("T")

LATENCY_SECONDS = 0.001


class Network:
    """Which nodes are up, which links are cut, and how much each node has sent."""

    def __init__(self) -> None:
        self.servers: dict[str, tuple[Greeter, Handler]] = {}  # A crashed node's is removed.
        self.cut: set[tuple[str, str]] = set()  # The first cannot call the second.
        self.sent: Counter[str] = Counter()  # Bytes, by node.
        self._changed = asyncio.Event()

    def changed(self) -> None:
        event, self._changed = self._changed, asyncio.Event()
        event.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()


class FakeClient:
    """A PeerClient on the simulated network. A cut link stalls a call, and a crash fails it."""

    def __init__(self, network: Network, caller: str, address: str) -> None:
        self.address, self._network = address, network
        self._link = caller, f"n{int(address.partition(':')[2]) - 1}"  # The port tells the node.
        self._closed = False

    async def greet(self, greeting: pb.Greeting, timeout: float) -> pb.Greeting:
        try:
            async with asyncio.timeout(timeout):
                await self._transmit(0, greeting.ByteSize())
                reply = self._network.servers[self._link[1]][0](greeting)
                await self._transmit(1, reply.ByteSize())
        except TimeoutError:
            raise Unreachable("deadline exceeded") from None
        return reply

    async def probe(self) -> bool:
        await asyncio.sleep(4 * LATENCY_SECONDS)  # A TCP and a TLS handshake.
        return not self._is_broken() and self._link not in self._network.cut

    async def call(self, method: str, body: bytes) -> AsyncGenerator[bytes]:
        await self._transmit(0, len(body))
        async with aclosing(self._network.servers[self._link[1]][1](method, body)) as replies:
            while reply := await self._unless_broken(anext(replies, None)):
                await self._transmit(1, len(reply))
                yield reply

    async def close(self) -> None:
        self._closed = True
        self._network.changed()

    async def _transmit(self, sender: int, size: int) -> None:
        """Carry `size` bytes over the link. `sender` is 0 for the caller and 1 for the callee."""
        self._network.sent[self._link[sender]] += size
        await asyncio.sleep(LATENCY_SECONDS)
        await self._network.until(lambda: self._is_broken() or self._link not in self._network.cut)
        if self._is_broken():
            raise Unreachable("connection reset")

    async def _unless_broken(self, work: Awaitable[T]) -> T | None:
        result = await race(work, self._network.until(self._is_broken))
        if self._is_broken():
            raise Unreachable("connection reset")
        return result

    def _is_broken(self) -> bool:
        return self._closed or not all(node in self._network.servers for node in self._link)
