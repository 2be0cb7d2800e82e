"""Routes that generate. Each dialect is a translation around the same handler."""

from collections.abc import Callable
from contextlib import aclosing, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.failure import Failure
from node.api.http import SERVICES, read_json
from node.cluster.ingress import Reply
from node.dialects.base import Exchange, Json
from node.dialects.openai.chat import ChatCompletion
from node.dialects.openai.completions import TextCompletion


def _handler(dialect: Callable[[Json], Exchange]) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        exchange = dialect(await read_json(request))
        reply = await request.app[SERVICES].ingress.open(exchange.request)
        exchange.model = reply.model
        if exchange.streams:
            return await _stream(request, exchange, reply)
        async with aclosing(reply.events()) as events:
            return web.json_response(exchange.whole([event async for event in events]))

    return handle


async def _stream(request: web.Request, exchange: Exchange, reply: Reply) -> web.StreamResponse:
    headers = {"Content-Type": exchange.stream_type, "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # The client has hung up.
        await response.prepare(request)
        await response.write(exchange.opening().encode())
        try:
            async with aclosing(reply.events()) as events:
                async for event in events:
                    await response.write(exchange.frames(event).encode())
        except Failure as failure:
            await response.write(exchange.failure_frames(failure).encode())
    return response


routes = [
    web.post("/v1/chat/completions", _handler(ChatCompletion)),
    web.post("/v1/completions", _handler(TextCompletion)),
]
