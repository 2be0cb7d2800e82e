"""The handlers that list and cancel the requests of every node's clients."""

from aiohttp import web
from pydantic import Field

from node.api.admin.cluster import describe_request, describe_requests, visible_to
from node.api.common.body import Body
from node.api.common.caller import CALLER
from node.api.common.http import SERVICES, read_json

routes = web.RouteTableDef()


class CancelBody(Body):
    """The id of the request to cancel, from GET /v1/cluster/requests."""

    id: str = Field(min_length=1, max_length=64)


@routes.get("/v1/cluster/requests")
async def list_requests(request: web.Request) -> web.Response:
    """The requests under way on every node, and the recent ones. It never shows their text."""
    services = request.app[SERVICES]
    by_node = visible_to(request[CALLER], await services.ingress.requests.everywhere())
    return web.json_response({"requests": describe_requests(by_node, services.view)})


@routes.post("/v1/cluster/cancel")
async def cancel_request(request: web.Request) -> web.Response:
    """Cancel a request on any node, unless it has ended."""
    services, body = request.app[SERVICES], CancelBody.parse(await read_json(request))
    node, status = await services.ingress.requests.cancel(body.id)
    return web.json_response(describe_request(status, services.view.name_of(node)))
