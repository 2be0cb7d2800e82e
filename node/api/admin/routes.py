"""The handlers for whoever operates the cluster: its state, settings, caches, key and shutdown."""

import asyncio
import json
import time
from contextlib import aclosing
from dataclasses import replace

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from inference.core.failures import Failure, FailureKind
from node.api.admin.cluster import by_name, cluster_as_seen_by
from node.api.common.body import Body, Json
from node.api.common.caller import API_KEYS, CALLER, tenant_of
from node.api.common.client import is_local
from node.api.common.http import SERVICES, read_json
from node.api.common.metrics import METRICS, KeyCounters, NodeGauges
from node.api.openai.completions import TextCompletion
from node.cluster.keys import KeyRotation
from node.settings.schema import AllSettings
from node.settings.sync import Settings

routes = web.RouteTableDef()

STOP = web.AppKey("stop", asyncio.Event)  # Setting it drains and stops the node.
KEYS = web.AppKey("keys", KeyRotation)


class WarmupBody(Body):
    """The model to warm up, or else the default model."""

    model: str | None = None


class RotateBody(Body):
    """The new cluster key."""

    key: str


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    """Whether this node is up. It needs no key."""
    return web.json_response({"status": "ok"})


@routes.get("/v1/cluster")
async def show_cluster(request: web.Request) -> web.Response:
    """The cluster's nodes, links and placements, as this node sees them."""
    view, keys = request.app[SERVICES].view, request.app[API_KEYS]
    return web.json_response(cluster_as_seen_by(request[CALLER], view, keys))


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    """This node's metrics, in Prometheus's text format."""
    services = request.app[SERVICES]
    usage = by_name(services.ingress.requests.usage().items(), request.app[API_KEYS])
    collectors = request.app[METRICS].registry, NodeGauges(services.view), KeyCounters(usage)
    body = b"".join(map(generate_latest, collectors))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


@routes.get("/v1/settings")
async def show_settings(request: web.Request) -> web.Response:
    """The cluster's aliases and its settings for each model."""
    return _settings_response(request.app[SERVICES].settings)


@routes.patch("/v1/settings")
async def change_settings(request: web.Request) -> web.Response:
    """Change the given settings, for the whole cluster. If-Match may give an ETag that was read."""
    settings, body = request.app[SERVICES].settings, await read_json(request)
    # A client may send back the whole of a GET's reply, which has some fields that are no settings.
    remarks = ("file", "problem", "warnings")
    # A proxy that compresses the reply makes its ETag weak.
    etag = request.headers.get("If-Match", "*").removeprefix("W/").strip('"')
    tables = {name: body[name] for name in body if name not in remarks}
    await settings.patch(tables, None if etag == "*" else etag)
    return _settings_response(settings)


@routes.get("/v1/settings/schema")
async def settings_schema(request: web.Request) -> web.Response:
    """The JSON Schema of the settings."""
    return web.json_response(AllSettings.model_json_schema())


def _settings_response(settings: Settings) -> web.Response:
    tables: Json = {"aliases": {}, "models": {}} | settings.all.model_dump(exclude_unset=True)
    # "never" is held as infinity, which JSON cannot express.
    tables = json.loads(json.dumps(tables), parse_constant=lambda _: "never")
    remarks = {"file": str(settings.path), "problem": settings.problem}
    headers = {"ETag": f'"{settings.version}"', "Cache-Control": "no-store"}
    return web.json_response(tables | remarks | {"warnings": settings.warnings}, headers=headers)


@routes.post("/clear-cache")
async def clear_cache(request: web.Request) -> web.Response:
    """Clear the prefix cache on every node."""
    nodes = await request.app[SERVICES].stages.disk_tiers.clear_everywhere()
    return web.json_response({"status": "cleared", "nodes": nodes})


@routes.post("/warmup")
async def warmup(request: web.Request) -> web.Response:
    """Load a model, and send a prefill and a decode step round its ring."""
    body = WarmupBody.parse(await read_json(request) if request.body_exists else {})
    started = time.perf_counter()
    exchange = TextCompletion({"model": body.model, "prompt": "Hello there", "max_tokens": 2})
    own = replace(exchange.request, tenant=tenant_of(request))
    reply = await request.app[SERVICES].ingress.open(own)
    async with aclosing(reply.events()) as events:
        async for _ in events:
            pass
    seconds = round(time.perf_counter() - started, 3)
    return web.json_response({"model": reply.model, "state": "ready", "seconds": seconds})


@routes.post("/shutdown")
async def shutdown(request: web.Request) -> web.Response:
    """Drain and stop this node. Only a client on the same machine may ask."""
    if not is_local(request, or_own_address=True):
        raise Failure(FailureKind.FORBIDDEN, "Only a client on its own machine may stop a node.")
    request.app[STOP].set()
    return web.json_response({"status": "stopping"})


@routes.post("/v1/cluster/rotate-key")
async def rotate_key(request: web.Request) -> web.Response:
    """Move the cluster to a new key, and list the nodes that moved and those that were missed."""
    moved, missed = await request.app[KEYS].rotate(RotateBody.parse(await read_json(request)).key)
    return web.json_response({"moved": moved, "missed": missed})
