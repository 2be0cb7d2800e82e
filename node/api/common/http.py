"""What a handler needs from its HTTP request: the node's services, the model and the JSON."""

import asyncio

from aiohttp import web

from node.api.common.body import Json, parse_json
from node.api.common.caller import CALLER, check_is_downloaded, check_not_revoked
from node.api.common.uploads import read_body
from node.serving.services import Services

SERVICES = web.AppKey("services", Services)


async def model_for(request: web.Request, name: str | None) -> str:
    """The id of the model called `name`, if the request's key may use it and any base of it."""
    check_not_revoked(request)
    services = request.app[SERVICES]
    model = services.resolver.resolve(name)
    if not request[CALLER].is_admin:
        check_is_downloaded(request, services, model)
        check_is_downloaded(request, services, await services.resolver.loaded_as(name))
    return model


async def read_json(request: web.Request) -> Json:
    """The body as a JSON object, whatever its content type says: curl's default is a form."""
    body = await read_body(request)
    check_not_revoked(request)
    return await asyncio.to_thread(parse_json, body)
