"""The web page, and the stream that keeps it current."""

import asyncio
import json
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from node.api.http import SERVICES
from node.api.routes.cluster import describe_cluster
from node.cluster.view import ClusterView

routes = web.RouteTableDef()

LEAST_GAP_SECONDS = 0.2
LONGEST_GAP_SECONDS = 5.0  # So that a client can tell a quiet cluster from a dead connection.

FOLDER = Path(__file__).parents[2] / "viewer"
TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    path.relative_to(FOLDER).as_posix(): path for path in FOLDER.rglob("*") if path.suffix in TYPES
}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types entity"
)


@routes.get("/")
@routes.get("/viewer/{name:.+}")
async def page_file(request: web.Request) -> web.FileResponse:
    path = FILES.get(request.match_info.get("name", "index.html"))
    if path is None:
        raise web.HTTPNotFound
    headers = {
        "Content-Type": f"{TYPES[path.suffix]}; charset=utf-8",
        "Content-Security-Policy": POLICY,
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return web.FileResponse(path, headers=headers)


@routes.get("/v1/cluster/events", allow_head=False)
async def cluster_events(request: web.Request) -> web.StreamResponse:
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # The client has hung up.
        await response.prepare(request)
        while True:
            await _push_and_wait(request.app[SERVICES].view, response)
    return response


async def _push_and_wait(view: ClusterView, response: web.StreamResponse) -> None:
    sent = describe_cluster(view)
    await response.write(f"data: {json.dumps(sent)}\n\n".encode())
    with suppress(TimeoutError):
        async with asyncio.timeout(LONGEST_GAP_SECONDS):
            await asyncio.sleep(LEAST_GAP_SECONDS)
            await view.until(lambda: describe_cluster(view) != sent)
