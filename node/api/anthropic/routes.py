"""The handlers of Anthropic's routes."""

import asyncio

from aiohttp import web

from inference.core.request import Chat
from node.api.anthropic.messages import Messages
from node.api.common.caller import tenant_of
from node.api.common.handler import answer, read_with_images
from node.api.common.http import SERVICES, model_for

routes = web.RouteTableDef()


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    """Anthropic's messages."""
    exchange = await asyncio.to_thread(Messages, await read_with_images(request))
    return await answer(request, exchange)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    """The length of the prompt that /v1/messages would make. It loads no weights."""
    services = request.app[SERVICES]
    exchange = await asyncio.to_thread(Messages, await read_with_images(request))
    await model_for(request, exchange.request.model)
    resolved = services.resolver.apply(exchange.request)
    processor = await services.resolver.input_processor(exchange.request.model)
    chat = resolved.offered(resolved.prompts[0])
    assert isinstance(chat, Chat)
    count = await asyncio.to_thread(
        processor.count, chat, resolved.template_arguments, tenant_of(request)
    )
    return web.json_response({"input_tokens": count})
