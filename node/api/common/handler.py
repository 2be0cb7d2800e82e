"""Running a request on the cluster: the one generation handler, and jobs for other models."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from aiohttp import web

from inference.core.jobs import Job, JobResult
from inference.core.outputs import Event, Usage
from inference.core.spec import ModelKind, wrong_model_kind
from node.api.common.body import Json
from node.api.common.caller import CALLER, tenant_of
from node.api.common.exchange import Exchange, without_broken_calls
from node.api.common.http import SERVICES, model_for, read_json
from node.api.common.image_urls import inline_images
from node.api.common.metrics import ANSWERED, record_usage
from node.api.common.progress import HANDLER_SCOPE, PROGRESS_SECONDS, client_of, progress_comment
from node.api.common.streaming import stream
from node.api.common.uploads import end_turn, take_turn_if_large

RunJob = Callable[[Job], Awaitable[JobResult]]


async def answer(request: web.Request, exchange: Exchange) -> web.StreamResponse:
    """Generate the reply to `exchange`, streamed or not. Every generating route ends here."""
    if exchange.is_streamed:
        idle_seconds = PROGRESS_SECONDS if exchange.wants_progress else None
        comment = partial(progress_comment, exchange)
        return await stream(request, exchange, _events(request, exchange), idle_seconds, comment)
    async with aclosing(_events(request, exchange)) as events:
        collected = [event async for event in events]
    reply = await asyncio.to_thread(exchange.full_reply, without_broken_calls(collected))
    return web.json_response(reply)


async def _events(request: web.Request, exchange: Exchange) -> AsyncGenerator[Event]:
    """The reply's events, from the ingress. Also records its usage, and applies `keep_seconds`."""
    await model_for(request, exchange.request.model)
    own = replace(exchange.request, tenant=tenant_of(request))
    reply = await request.app[SERVICES].ingress.open(own, client_of(request))
    end_turn(request)
    exchange.model, exchange.prompt_tokens = reply.model, reply.prompt_tokens
    exchange.status, usage = reply.status, None
    try:
        async with aclosing(reply.events()) as events:
            async for event in events:
                if isinstance(event, Usage):
                    record_usage(request, reply.model, usage := event)
                    request[ANSWERED] = exchange.is_streamed
                    await keep_loaded(request, reply.model, exchange.keep_seconds)
                yield event
    finally:
        # A reply that was cut short has no Usage event, but its tokens still count.
        if not usage and (so_far := reply.usage()).completion_tokens:
            record_usage(request, reply.model, so_far)


async def keep_loaded(request: web.Request, model: str, seconds: float | None) -> None:
    """Set how long a model may stay idle. That affects everyone, so a plain key's is ignored."""
    services = request.app[SERVICES]
    if seconds is not None and request[CALLER].is_admin:
        await services.placer.set_idle_ttl(await services.resolver.loaded_as(model), seconds)


async def read_with_images(request: web.Request) -> Json:
    """The request's JSON, with images that it names by URL inlined if the node allows that."""
    body = await read_json(request)
    if request.app[SERVICES].config.allow_image_urls:
        await inline_images(body, partial(take_turn_if_large, request))
    return body


async def job_runner(request: web.Request, name: str | None, kind: ModelKind) -> tuple[str, RunJob]:
    """The id of the model called `name`, and a function that runs a job on it.

    A model that is not of `kind` is refused before it is loaded.
    """
    services = request.app[SERVICES]
    model = await model_for(request, name)
    if (found := await services.registry.kind(model)) is not kind:
        raise wrong_model_kind(model, found)
    end_turn(request)
    tracking = services.ingress.requests.track(model, client_of(request), tenant_of(request))
    tracked = request[HANDLER_SCOPE].enter_context(tracking)
    return model, partial(services.ingress.run_job, model, tracked)
