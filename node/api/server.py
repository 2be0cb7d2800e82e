"""The HTTP server: the aiohttp application with all its routes, and the sockets that it serves."""

import asyncio
import json
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from inference.core.concurrency import FairSemaphore
from node.api import openapi
from node.api.access import ACCESS, Access, add_cors_headers, check_access
from node.api.admin import key_routes as admin_keys
from node.api.admin import model_routes as admin_models
from node.api.admin import request_routes as admin_requests
from node.api.admin import routes as admin
from node.api.anthropic import routes as anthropic
from node.api.common.http import SERVICES
from node.api.common.metrics import METRICS, Metrics, observe_request
from node.api.common.pacing import PACER, Pacer, pace
from node.api.common.progress import handler_scope
from node.api.common.uploads import (
    HELD_INPUTS,
    LARGE_BODIES,
    MAX_BODY_BYTES,
    MAX_LARGE_BODIES,
    HeldInputs,
    release_large_body,
)
from node.api.errors import errors_as_json
from node.api.ollama import routes as ollama
from node.api.openai import audio_routes as openai_audio
from node.api.openai import model_routes as openai_models
from node.api.openai import routes as openai
from node.api.viewer import routes as viewer
from node.base.config import TLS_REQUIRED
from node.base.sockets import bind_all
from node.base.tls import ServerTls
from node.serving.services import Services

log = logging.getLogger(__name__)

# Every route that a node serves is in one of these.
ROUTE_TABLES = (
    openai.routes,
    openai_audio.routes,
    openai_models.routes,
    anthropic.routes,
    ollama.routes,
    admin.routes,
    admin_models.routes,
    admin_requests.routes,
    admin_keys.routes,
    viewer.routes,
    openapi.routes,
)
MAX_CONNECTIONS = 1024
IDLE_SECONDS = 120.0  # A connection with no request in flight is closed after this long.
REFUSAL_SECONDS = 1.0  # A refused client has this long to begin, and as long to read the answer.
BACKLOG = 512
TLS_HANDSHAKE = b"\x16"  # The first byte of a TLS connection. No HTTP method begins with it.


def _redact_parser_errors(record: logging.LogRecord) -> bool:
    """Drop the HTTP parser's error from a log record: it quotes a line that may hold a key."""
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.exc_info = f"{record.msg}: malformed HTTP", None
    return True


logging.getLogger("aiohttp.server").addFilter(_redact_parser_errors)


def make_app(services: Services, access: Access) -> web.Application:
    # Outermost first.
    middlewares = [
        observe_request,
        errors_as_json,
        check_access,
        pace,
        release_large_body,
        handler_scope,
    ]
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app[SERVICES], app[ACCESS], app[METRICS] = services, access, Metrics()
    app[LARGE_BODIES], app[HELD_INPUTS] = FairSemaphore(total=MAX_LARGE_BODIES), HeldInputs()
    app[PACER] = Pacer()
    app.on_response_prepare.append(add_cors_headers)
    for table in ROUTE_TABLES:
        app.add_routes(table)
    return app


class HttpServer:
    """Serves an application on one port, at a set of addresses that may change while it runs.

    The port takes both HTTP and HTTPS, which a connection's first byte tells apart. With a user's
    certificate, plain HTTP is refused.
    """

    def __init__(self, app: web.Application, tls: ServerTls) -> None:
        # Without handler_cancellation, a cluster would go on decoding for a client that has gone.
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            keepalive_timeout=IDLE_SECONDS,
            shutdown_timeout=0.2,
        )
        self._tls, self._port = tls, 0
        self._listeners: dict[str, socket.socket] = {}  # By host.
        self._admitted: set[socket.socket] = set()  # Closed ones stay until the set is full.
        self._opening: set[asyncio.Task[None]] = set()

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        await self._runner.setup()
        self._listen(sockets)

    async def move_to(self, hosts: Sequence[str]) -> None:
        """Listen on exactly `hosts`, at the same port. Connections that are open stay open."""
        for host in self._listeners.keys() - set(hosts):
            with self._listeners.pop(host) as listener:
                asyncio.get_running_loop().remove_reader(listener)
        self._listen(bind_all([h for h in hosts if h not in self._listeners], self._port))

    async def stop(self) -> None:
        await self.move_to([])
        for task in self._opening:
            task.cancel()
        await self._runner.cleanup()

    def _listen(self, sockets: Sequence[socket.socket]) -> None:
        for listener in sockets:
            host, self._port = listener.getsockname()[:2]
            self._listeners[host] = listener
            listener.setblocking(False)
            listener.listen(BACKLOG)
            self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners.values():
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(BACKLOG):
            try:
                connection = listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # Such as too many open files.
                log.warning("Accepting no connection for a second: %s", error)
                loop.remove_reader(listener)
                loop.call_later(1, self._watch, listener)
                return
            connection.setblocking(False)
            self._opening.add(task := loop.create_task(self._open(connection)))
            task.add_done_callback(self._opening.discard)

    def _admit(self, connection: socket.socket) -> bool:
        """Count a connection against the limit, since aiohttp has none. False if it is over."""
        if len(self._admitted) >= MAX_CONNECTIONS:
            self._admitted = {each for each in self._admitted if each.fileno() >= 0}
        if has_room := len(self._admitted) < MAX_CONNECTIONS:
            self._admitted.add(connection)
        return has_room

    async def _open(self, connection: socket.socket) -> None:
        """Do the TLS handshake if the client begins one, and then serve or refuse it."""
        assert self._runner.server
        is_admitted, loop = self._admit(connection), asyncio.get_running_loop()
        protocol: Callable[[], asyncio.BaseProtocol] = self._runner.server
        with ExitStack() as on_error, suppress(OSError):  # Includes failed handshakes and timeouts.
            on_error.enter_context(connection)
            async with asyncio.timeout(IDLE_SECONDS if is_admitted else REFUSAL_SECONDS):
                is_tls = await _peek(connection) == TLS_HANDSHAKE
                if not is_admitted:
                    protocol = _too_many_connections
                elif self._tls.user_certificate and not is_tls:
                    protocol = _tls_required
                context = await asyncio.to_thread(self._tls.context) if is_tls else None
                on_error.pop_all()  # From here on, asyncio closes it.
                await loop.connect_accepted_socket(protocol, connection, ssl=context)


async def _peek(connection: socket.socket) -> bytes:
    """Wait for a connection's first byte, and leave it unread."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(connection)
    return connection.recv(1, socket.MSG_PEEK)


class _Refusal(asyncio.Protocol):
    """Answers a connection with an error, whatever it asks, and closes it."""

    def __init__(self, head: str, **error: str) -> None:
        self._head, self._body = head, json.dumps({"error": error})

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        stream = cast(asyncio.Transport, transport)
        stream.write(
            f"HTTP/1.1 {self._head}\r\nConnection: close\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(self._body)}\r\n\r\n{self._body}".encode()
        )
        # Closing before the request has been read would reset the connection, and lose the answer.
        asyncio.get_running_loop().call_later(REFUSAL_SECONDS, stream.abort)


def _too_many_connections() -> _Refusal:
    message = f"This node has {MAX_CONNECTIONS} connections open, its limit. Try again soon."
    head = "429 Too Many Requests\r\nRetry-After: 1"
    return _Refusal(head, message=message, type="rate_limit_error")


def _tls_required() -> _Refusal:
    message = "This node serves only HTTPS. Begin its address with https://."
    return _Refusal(
        "400 Bad Request", message=message, type="invalid_request_error", code=TLS_REQUIRED
    )
