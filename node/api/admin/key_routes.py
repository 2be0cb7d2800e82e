"""The handlers that add, list and revoke named API keys."""

import logging

from aiohttp import web
from pydantic import StrictBool

from node.api.common.body import Body
from node.api.common.caller import API_KEYS, CALLER
from node.api.common.http import read_json
from node.base.named_keys import described

log = logging.getLogger(__name__)

routes = web.RouteTableDef()


class NewKeyBody(Body):
    """The name of a new key. Without `admin`, it may only generate and list."""

    name: str
    admin: StrictBool = False


class RevokeKeyBody(Body):
    """The name of the key to revoke."""

    name: str


@routes.get("/v1/keys")
async def list_keys(request: web.Request) -> web.Response:
    """The names of the valid keys."""
    return web.json_response({"keys": described(request.app[API_KEYS].records)})


@routes.post("/v1/keys")
async def add_key(request: web.Request) -> web.Response:
    """Make a named key for the whole cluster. Only this reply ever shows it."""
    body = NewKeyBody.parse(await read_json(request))
    key, missed = await request.app[API_KEYS].add(body.name, admin=body.admin)
    kind = "admin" if body.admin else "plain"
    log.info("%r added the %s key %r.", request[CALLER].name, kind, body.name)
    reply = {"name": body.name, "admin": body.admin, "key": key, "missed": missed}
    return web.json_response(reply, headers={"Cache-Control": "no-store"})


@routes.post("/v1/keys/revoke")
async def revoke_key(request: web.Request) -> web.Response:
    """Revoke a named key on every node, and end its requests."""
    body = RevokeKeyBody.parse(await read_json(request))
    missed = await request.app[API_KEYS].revoke(body.name)
    log.info("%r revoked the key %r.", request[CALLER].name, body.name)
    return web.json_response({"name": body.name, "missed": missed})
