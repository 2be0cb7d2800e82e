"""The handlers for the viewer's files, and for the stream that keeps the page current."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiohttp import web

from node.api.admin.cluster import cluster_as_seen_by
from node.api.common.body import Json
from node.api.common.caller import API_KEYS, CALLER
from node.api.common.http import SERVICES
from node.cluster.view import ClusterView

routes = web.RouteTableDef()

MIN_GAP_SECONDS = 0.2  # Between two events of the stream.
MAX_GAP_SECONDS = 5.0  # So that a client can tell a quiet cluster from a dead connection.

STATIC_FOLDER = Path(__file__).parent / "static"
CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# A request's path is only ever a key of this table, so it cannot reach another file.
FILES = {
    path.relative_to(STATIC_FOLDER).as_posix(): path
    for path in STATIC_FOLDER.rglob("*")
    if path.suffix in CONTENT_TYPES
}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types entity"
)


@routes.get("/")
@routes.get("/viewer/{name:.+}")
async def page_file(request: web.Request) -> web.FileResponse:
    """The viewer's page, or one of its files. They need no key."""
    path = FILES.get(request.match_info.get("name", "index.html"))
    if path is None:
        raise web.HTTPNotFound
    headers = {
        "Content-Type": f"{CONTENT_TYPES[path.suffix]}; charset=utf-8",
        "Content-Security-Policy": CONTENT_SECURITY_POLICY,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return web.FileResponse(path, headers=headers)


@routes.get("/v1/cluster/events", allow_head=False)
async def cluster_events(request: web.Request) -> web.StreamResponse:
    """The JSON of /v1/cluster as server-sent events: on each change, and at least every 5 s."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    response = web.StreamResponse(headers=headers)
    view, keys, caller = request.app[SERVICES].view, request.app[API_KEYS], request[CALLER]
    describe = partial(cluster_as_seen_by, caller, view, keys)
    with suppress(ConnectionError):  # The client has hung up.
        await response.prepare(request)
        while not keys.is_revoked(caller.tenant):
            await _push_and_wait(view, describe, response)
    return response


async def _push_and_wait(
    view: ClusterView, describe: Callable[[], Json], response: web.StreamResponse
) -> None:
    """Send the cluster's state, and return when it is time to send the next."""
    sent = describe()
    await response.write(f"data: {json.dumps(sent)}\n\n".encode())
    with suppress(TimeoutError):
        async with asyncio.timeout(MAX_GAP_SECONDS):
            await asyncio.sleep(MIN_GAP_SECONDS)
            await view.until(lambda: describe() != sent)
