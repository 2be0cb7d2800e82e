"""The HTTP server."""

import errno
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from aiohttp import web

from node.api.access import ACCESS, Access, add_cors_headers, guard
from node.api.http import MAX_BODY_BYTES, SERVICES, errors_as_json
from node.api.routes import all_routes
from node.cluster.services import Services
from node.config import DEFAULT_PORT, UsageError

PORTS_TRIED = 100


def make_app(services: Services, access: Access) -> web.Application:
    app = web.Application(middlewares=[errors_as_json, guard], client_max_size=MAX_BODY_BYTES)
    app[SERVICES], app[ACCESS] = services, access
    app.on_response_prepare.append(add_cors_headers)
    app.add_routes(all_routes())
    return app


def bind(hosts: Sequence[str], port: int | None) -> list[socket.socket]:
    """One port on all of `hosts`: the one given, or else the first free from the default on."""
    for candidate in range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TRIED) if port is None else [port]:
        try:
            return _bind_all(hosts, candidate)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                message = f"Cannot listen on {', '.join(hosts)}, port {candidate}: {error}."
                raise UsageError(message) from error
    raise UsageError(f"Port {port or DEFAULT_PORT} is taken. Choose another with --port.")


def _bind_all(hosts: Sequence[str], port: int) -> list[socket.socket]:
    with ExitStack() as opened:
        sockets = []
        for host in hosts:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            sockets.append(opened.enter_context(socket.create_server((host, port), family=family)))
            port = sockets[0].getsockname()[1]
        opened.pop_all()
        return sockets


@asynccontextmanager
async def serving(app: web.Application, sockets: Sequence[socket.socket]) -> AsyncIterator[None]:
    # Without handler_cancellation, a cluster would go on decoding for a client that has gone.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        for listener in sockets:
            await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
