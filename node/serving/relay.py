"""Has another node act as a request's ingress, when this one cannot store the model's tokenizer."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass, replace
from typing import Protocol, get_args

from inference.core.failures import Failure
from inference.core.outputs import Event, Usage
from inference.core.request import Request
from node.cluster.methods import Codec, Method
from node.cluster.requests import RequestStatus
from node.cluster.rpc import Rpc
from node.cluster.view import ClusterView

_CLIENT = "another node"  # As a relayed request is listed.
# By name, since on the wire several types of event look alike.
_EVENT_CODECS = {kind.__name__: Codec[Event](kind) for kind in get_args(Event)}


class OpenReply(Protocol):
    """The reply to a request that has been validated, on this node or on another."""

    model: str

    @property
    def prompt_tokens(self) -> int: ...

    def events(self) -> AsyncGenerator[Event]:
        """Yield all choices' events, then the Usage. Closing this cancels the generation."""

    def usage(self) -> Usage:
        """The token counts and timings so far."""

    def status(self) -> RequestStatus | None:
        """What it is doing, if this node knows."""


@dataclass(frozen=True)
class Accepted:
    """A peer's word that a request is valid."""

    model: str
    prompt_tokens: int


@dataclass(frozen=True)
class RelayedEvent:
    """One event, and the usage up to it."""

    kind: str
    event: bytes
    usage: Usage


VALIDATE = Method[Request, Accepted]("validate_request", Request, Accepted)
RELAY = Method[Request, RelayedEvent]("relay_request", Request, RelayedEvent)


@dataclass
class RelayedReply:
    """A reply whose events come from a peer. It ends if that peer is lost."""

    model: str
    prompt_tokens: int
    _stream: Callable[[], AsyncGenerator[RelayedEvent]]
    _usage: Usage

    async def events(self) -> AsyncGenerator[Event]:
        async with aclosing(self._stream()) as stream:
            async for relayed in stream:
                self._usage = relayed.usage
                yield _EVENT_CODECS[relayed.kind].decode(relayed.event)

    def usage(self) -> Usage:
        return self._usage

    def status(self) -> None:
        """The peer tracks it."""


class Relay:
    """Passes this node's requests to a peer, and serves those of peers through `open_here`.

    `counted` marks a request as under way.
    """

    def __init__(
        self,
        view: ClusterView,
        rpc: Rpc,
        open_here: Callable[[Request, str], Awaitable[OpenReply]],
        counted: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._view, self._rpc, self._open_here, self._counted = view, rpc, open_here, counted
        rpc.serve(VALIDATE, self._validate)
        rpc.serve_stream(RELAY, self._serve)

    async def open(self, request: Request) -> OpenReply | None:
        """The reply from the first peer whose disk works, or None if there is no such peer."""
        if request.seed is not None:  # MessagePack's integers have 64 bits.
            request = replace(request, seed=request.seed % 2**64)
        for node in (n for n in self._view.workers() if n != self._view.own.id):
            try:
                accepted = await self._rpc.call(node, VALIDATE, request)
            except Failure as failure:
                if failure.kind.is_disk_fault or failure.kind.is_loss:
                    continue
                raise
            return self._reply_from(node, request, accepted)
        return None

    def _reply_from(self, node: str, request: Request, accepted: Accepted) -> RelayedReply:
        async def stream() -> AsyncGenerator[RelayedEvent]:
            with self._counted():
                async with aclosing(self._rpc.stream(node, RELAY, request)) as events:
                    async for event in events:
                        yield event

        unstarted = Usage(accepted.prompt_tokens, 0, 0.0, 0.0, 0.0)
        return RelayedReply(accepted.model, accepted.prompt_tokens, stream, unstarted)

    async def _validate(self, request: Request) -> Accepted:
        reply = await self._open_here(request, _CLIENT)
        return Accepted(reply.model, reply.prompt_tokens)

    async def _serve(self, request: Request) -> AsyncGenerator[RelayedEvent]:
        reply = await self._open_here(request, _CLIENT)
        async with aclosing(reply.events()) as events:
            async for event in events:
                kind = type(event).__name__
                yield RelayedEvent(kind, _EVENT_CODECS[kind].encode(event), reply.usage())
