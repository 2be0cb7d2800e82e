"""The gRPC client and server between nodes.

Both ends use mutual TLS, so only holders of the cluster key can connect. `Greet` is the heartbeat,
and `Call` carries every other method as opaque bytes. A request is one gRPC message. A reply, which
may hold a step's tensors, is as many as it needs (framing.py).

When the key changes, new calls need the new key at once. Running calls stay on their connections.
Each end drops them by a deadline, unless a `Renew` under the new key has passed between the two.
"""

import asyncio
import math
import secrets
import socket
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any

import grpc

from networking.proto import peer_pb2 as pb
from networking.proto.peer_pb2_grpc import PeerStub, add_PeerServicer_to_server
from networking.security.identity import TLS_NAME, Credentials
from networking.transport.framing import FramingError, read_reply, to_frames
from networking.transport.probe import answers_handshake

MAX_MESSAGE_BYTES = 256 * 2**20
_CALL_SERVICE, _CALL_METHOD = "ringlet.Calls", "Call"
_FRAMING_BYTES = 40  # The most that a Request takes besides its method and its body.
_MAX_DETAILS_LENGTH = 500  # Of an error's text, which travels in a header.
_RETRY_SECONDS = 0.05  # Between tries, while the two ends may have different keys.
_REBIND_TRIES = 20
_KEY_CHANGED = "the cluster key has changed"

# Heartbeats cover one address of a peer, and a ring edge may be on another, so each end pings a
# quiet connection. gRPC's own threads answer, however busy Python is.
KEEPALIVE_SECONDS = 10
KEEPALIVE_TIMEOUT_SECONDS = 20  # Time for TCP to resend a ping six times over a lossy link.

GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # Peers are on the LAN, whatever the proxy variables say.
    ("grpc.so_reuseport", 0),  # Otherwise two nodes could silently share a port.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's back-off.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),  # A peer may take up a new key a moment later.
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_SECONDS * 1000),
    # Without this, gRPC waits a minute for a ping's answer, whatever the option above says.
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_TIMEOUT_SECONDS * 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),  # No limit: an idle pipeline's ring carries nothing.
    # A server hangs up on a client that pings more often than this.
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_SECONDS * 1000 // 2),
)

# The statuses of a call that failed over a working connection: a message over the limit, a missing
# RPC, and _Servicer's own. UNKNOWN and INTERNAL are not among them, since gRPC may also give those
# for a broken connection. See https://grpc.io/docs/guides/status-codes.
_CALL_FAILED_CODES = (
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.ABORTED,
)

# Answers a heartbeat.
Greeter = Callable[[pb.Greeting], pb.Greeting]
# Answers a call: takes the method's name and the request body, and yields the reply bodies.
Handler = Callable[[str, bytes], AsyncGenerator[bytes]]


class CallFailed(Exception):
    """A call failed though the peer can be reached. The same call would fail again."""


class RequestTooLarge(CallFailed):
    """A request is over MAX_MESSAGE_BYTES, and was not sent."""


class Unreachable(Exception):
    """A peer does not answer. gRPC gives the cause only as text, which the properties classify."""

    @property
    def failed_handshake(self) -> bool:
        return any(word in str(self).lower() for word in ("ssl", "tls"))

    @property
    def has_another_key(self) -> bool:
        return "certificate" in str(self).lower()

    @property
    def has_no_route(self) -> bool:
        return "no route to host" in str(self).lower()


class _Channel:
    """A gRPC channel under one cluster key."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        tls = grpc.ssl_channel_credentials(
            credentials.authority, credentials.private_key, credentials.certificate
        )
        options = (*GRPC_OPTIONS, ("grpc.ssl_target_name_override", TLS_NAME))
        channel = grpc.aio.secure_channel(address, tls, options)
        path = f"/{_CALL_SERVICE}/{_CALL_METHOD}"
        self.stub = PeerStub(channel)
        self.call = channel.unary_stream(path, pb.Request.SerializeToString)
        self.close = channel.close


class PeerClient:
    """Calls one address of one peer.

    Until `rotation_deadline`, on the event loop's clock, the two may have different keys. A call
    that fails before any reply is then tried again.
    """

    def __init__(self, address: str, credentials: Credentials) -> None:
        self.address, self.rotation_deadline = address, -math.inf
        self._channel = _Channel(address, credentials)
        self._calls = Counter[_Channel]()  # Those running, also under earlier keys.
        self._caller, self._is_closed = secrets.token_bytes(16), False
        self._renewals = set[asyncio.Task[None]]()

    async def greet(self, greeting: pb.Greeting, timeout: float) -> pb.Greeting:
        """Send one heartbeat and return the peer's reply, or raise Unreachable by `timeout`."""
        deadline = _now() + timeout
        while True:
            try:
                async with self._calling() as channel:
                    reply: pb.Greeting = await channel.stub.Greet(
                        greeting, timeout=deadline - _now()
                    )
                    return reply
            except CallFailed as error:
                raise Unreachable(*error.args) from error
            except Unreachable:
                if not await self._wait_to_retry() or _now() >= deadline:
                    raise

    async def probe(self) -> bool:
        """Whether the peer's process answers on a new connection."""
        return await answers_handshake(self.address)

    async def call(self, method: str, body: bytes) -> AsyncGenerator[bytes]:
        """Call `method` and yield its replies. Closing the iterator cancels the peer's handler.

        Raises Unreachable if the connection or the peer is gone, and CallFailed for other faults.
        """
        if len(body) + len(method) + _FRAMING_BYTES > MAX_MESSAGE_BYTES:
            raise RequestTooLarge(f"a request may take {MAX_MESSAGE_BYTES // 2**20} MiB at most")
        request, has_reply = pb.Request(method=method, body=body, caller=self._caller), False
        while True:
            try:
                async with self._calling() as channel:
                    call = channel.call(request)
                    try:
                        while (reply := await read_reply(call.read)) is not None:
                            has_reply = True
                            yield reply
                        return
                    finally:
                        call.cancel()
            except Unreachable:
                if has_reply or not await self._wait_to_retry():
                    raise

    async def rekey(self, credentials: Credentials) -> None:
        """Make new calls with `credentials`. Running calls end unless the peer has that key too."""
        if self._is_closed:
            return
        old, self._channel = self._channel, _Channel(self.address, credentials)
        if old not in self._calls:
            await old.close()
        self._renewals.add(renewal := asyncio.create_task(self._keep_earlier_calls()))
        renewal.add_done_callback(self._renewals.discard)

    async def close(self) -> None:
        """Close the client. Calls in flight raise Unreachable."""
        self._is_closed = True
        for channel in {self._channel, *self._calls}:
            await channel.close()

    async def _keep_earlier_calls(self) -> None:
        """Renew the calls made under earlier keys, or end them if the peer lacks the new key."""
        while (earlier := self._calls.keys() - {self._channel}) and not await self._renew():
            if not await self._wait_to_retry():
                for channel in earlier:
                    await channel.close()
                return

    async def _renew(self) -> bool:
        """Whether the peer answered under the current key, and so keeps this client's calls."""
        try:
            async with self._calling() as channel:
                timeout = max(0.0, self.rotation_deadline - _now())
                await channel.stub.Renew(pb.Renewal(caller=self._caller), timeout=timeout)
        except (Unreachable, CallFailed):
            return False
        return True

    async def _wait_to_retry(self) -> bool:
        if self._is_closed or _now() >= self.rotation_deadline:
            return False
        await asyncio.sleep(_RETRY_SECONDS)
        return True

    @asynccontextmanager
    async def _calling(self) -> AsyncIterator[_Channel]:
        """The channel for one call. An earlier key's closes with its last call."""
        channel = self._channel
        self._calls[channel] += 1
        try:
            with _translating_errors():
                yield channel
        finally:
            self._calls -= Counter([channel])
            if channel is not self._channel and channel not in self._calls:
                await channel.close()


def _now() -> float:
    return asyncio.get_running_loop().time()


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in _CALL_FAILED_CODES:
            raise CallFailed(error.details()) from error
        raise Unreachable(error.details()) from error
    except FramingError as error:
        raise CallFailed(*error.args) from error
    except grpc.aio.UsageError as error:
        raise Unreachable("the connection was closed") from error
    except asyncio.CancelledError:
        # gRPC also raises this for calls on a channel that we closed.
        if _is_cancelling():
            raise
        raise Unreachable("the connection was closed") from None


def _is_cancelling() -> bool:
    """Whether the current task was itself cancelled, and not only something that it awaited."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


class PeerServer:
    """The gRPC server for peers, listening on one port on each of this node's IPv4 addresses.

    gRPC takes 0.0.0.0 to mean IPv6 as well, so each address is bound explicitly. A running gRPC
    server cannot change its addresses, so each address has a server of its own.
    """

    def __init__(self, credentials: Credentials, hosts: Sequence[str], port: int) -> None:
        """Bind immediately, or raise OSError. Port 0 takes any free port."""
        self._tls = _server_tls(credentials)
        self._calls: dict[asyncio.Timeout, bytes] = {}  # Each running call's limit, and its caller.
        self._draining: dict[grpc.aio.Server, asyncio.Task[None]] = {}  # Earlier keys' servers.
        self.port = port or (_pick_free_port() if len(hosts) > 1 else 0)
        self._servers = {host: self._bind(host) for host in dict.fromkeys(hosts)}

    async def start(self, greeter: Greeter, handler: Handler) -> None:
        self._servicer = _Servicer(greeter, handler, self._calls)
        for server in self._servers.values():
            await self._serve(server)

    async def move_to(self, hosts: Sequence[str]) -> None:
        """Listen on exactly `hosts`, without disturbing connections to the hosts that remain."""
        for host in self._servers.keys() - set(hosts):
            await self._servers.pop(host).stop(grace=None)
        for host in set(hosts) - self._servers.keys():
            self._servers[host] = self._bind(host)
            await self._serve(self._servers[host])

    async def rekey(self, credentials: Credentials, hosts: Sequence[str], deadline: float) -> None:
        """Listen on `hosts` with `credentials` alone, on the same port, or raise OSError.

        Running calls end at `deadline`, on the event loop's clock, unless their callers renew them.
        """
        old = self._servicer
        self._tls, self._servicer = _server_tls(credentials), old.retire(deadline)
        for server in self._servers.values():
            self._draining[server] = asyncio.create_task(self._drain(server))
        self._servers = {}
        for _ in range(_REBIND_TRIES):  # gRPC does not say when it has let go of the port.
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(OSError):
                await self.move_to(hosts)
                return
        await self.move_to(hosts)

    async def stop(self) -> None:
        await self.move_to(())
        for server in list(self._draining):
            await server.stop(grace=None)

    async def _drain(self, server: grpc.aio.Server) -> None:
        await server.stop(grace=math.inf)
        del self._draining[server]

    def _bind(self, host: str) -> grpc.aio.Server:
        server = grpc.aio.server(options=GRPC_OPTIONS)
        try:
            self.port = server.add_secure_port(f"{host}:{self.port}", self._tls)
        except RuntimeError as error:
            raise OSError(f"cannot listen on {host}:{self.port}") from error
        return server

    async def _serve(self, server: grpc.aio.Server) -> None:
        add_PeerServicer_to_server(self._servicer, server)
        call = grpc.unary_stream_rpc_method_handler(self._servicer.Call, pb.Request.FromString)
        service = grpc.method_handlers_generic_handler(_CALL_SERVICE, {_CALL_METHOD: call})
        server.add_generic_rpc_handlers([service])
        await server.start()


def _server_tls(credentials: Credentials) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials(
        [(credentials.private_key, credentials.certificate)],
        root_certificates=credentials.authority,
        require_client_auth=True,
    )


def _pick_free_port() -> int:
    """A port that is free on every address. gRPC would check only the first that it binds."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


class _Servicer:
    """Adapts a Greeter and a Handler to the generated gRPC service, for one cluster key."""

    def __init__(
        self, greeter: Greeter, handler: Handler, calls: dict[asyncio.Timeout, bytes]
    ) -> None:
        self._greeter, self._handler, self._calls = greeter, handler, calls
        self._is_retired = False

    def retire(self, deadline: float) -> "_Servicer":
        """Refuse new calls, give running ones a deadline, and return the next key's servicer."""
        self._is_retired = True
        for limit in self._calls:
            if limit.when() is None:
                limit.reschedule(max(deadline, _now()))
        return _Servicer(self._greeter, self._handler, self._calls)

    async def Greet(self, greeting: pb.Greeting, context: Any) -> pb.Greeting:
        await self._require_current_key(context)
        return self._greeter(greeting)

    async def Renew(self, renewal: pb.Renewal, context: Any) -> pb.Renewal:
        await self._require_current_key(context)
        for limit, caller in self._calls.items():
            if secrets.compare_digest(caller, renewal.caller) and not limit.expired():
                limit.reschedule(None)
        return pb.Renewal()

    async def Call(self, request: pb.Request, context: Any) -> None:
        await self._require_current_key(context)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._calls[limit] = request.caller
                try:
                    await self._write_replies(request, context)
                finally:
                    del self._calls[limit]
        except grpc.aio.BaseError:
            raise  # A write failed, so there is no caller left to tell.
        except asyncio.CancelledError:
            if _is_cancelling():
                raise
            # The handler awaited something cancelled. gRPC would never answer the caller.
            await context.abort(grpc.StatusCode.ABORTED, "its handler was cancelled")
        except Exception as error:  # noqa: BLE001 (raised again in the caller)
            if limit.expired():
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, _KEY_CHANGED)
            await context.abort(grpc.StatusCode.ABORTED, str(error)[:_MAX_DETAILS_LENGTH])

    async def _write_replies(self, request: pb.Request, context: Any) -> None:
        async with aclosing(self._handler(request.method, request.body)) as replies:
            async for body in replies:
                for frame in to_frames(body):
                    await context.write(frame)

    async def _require_current_key(self, context: Any) -> None:
        """Refuse a request that was begun before the key changed, and is whole only now."""
        if self._is_retired:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, _KEY_CHANGED)
