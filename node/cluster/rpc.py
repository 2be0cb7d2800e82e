"""RPC between nodes, over gRPC. A call to this node itself goes straight to the handler."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext, suppress
from functools import partial

from inference.core.failures import Failure, FailureKind
from networking.transport.peers import CallFailed, RequestTooLarge, Unreachable
from node.cluster.messages import GENERATE, RUN_JOB
from node.cluster.methods import Method, ReplyT, RequestT, RpcServer, single_reply, stream_over
from node.cluster.view import ClusterView

# A peer may name a node that has just joined. This node waits this long to discover it too.
DISCOVERY_SECONDS = 3.0
_CLIENTS_WAIT_FOR = (GENERATE.name, RUN_JOB.name)


class Rpc(RpcServer):
    """Serves this node's methods, and calls those of any node by its id.

    A node that cannot be reached raises a Failure of kind NODE_LOST. A call that fails over a
    working connection raises one that is not a loss, so that nothing replays it.
    """

    def __init__(self, view: ClusterView) -> None:
        super().__init__()
        self._view = view

    async def call(self, node: str, method: Method[RequestT, ReplyT], request: RequestT) -> ReplyT:
        return await single_reply(self.stream(node, method, request))

    def stream(
        self, node: str, method: Method[RequestT, ReplyT], request: RequestT
    ) -> AsyncGenerator[ReplyT]:
        """Closing the iterator cancels the handler."""
        if node == self._view.own.id:
            return self._handlers[method.name](request)
        return stream_over(partial(self._transport, node), method, request)

    async def _transport(self, node: str, name: str, body: bytes) -> AsyncGenerator[bytes]:
        view = self._view
        if not view.has_met(node):
            with suppress(TimeoutError):
                async with asyncio.timeout(DISCOVERY_SECONDS):
                    await view.until(lambda: view.has_met(node))
        if not (member := view.membership.members.get(node)):
            raise view.lost(node)
        try:
            with view.awaiting(node) if name in _CLIENTS_WAIT_FOR else nullcontext():
                async with aclosing(member.client.call(name, body)) as replies:
                    async for reply in replies:
                        yield reply
        except Unreachable as error:
            member.wake_heartbeat.set()  # To learn now whether the node is dead.
            raise view.lost(node) from error
        except CallFailed as error:
            too_large = isinstance(error, RequestTooLarge)
            kind = FailureKind.TOO_LARGE if too_large else FailureKind.INTERNAL
            message = f"The call {name!r} to the node {view.name_of(node)!r} failed: {error}."
            raise Failure(kind, message) from error
