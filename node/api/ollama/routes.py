"""The handlers of Ollama's routes."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator

from aiohttp import web

from inference.backend.base.model_kinds import kind_of
from node.api.common.body import Json
from node.api.common.caller import require_admin
from node.api.common.handler import answer, keep_loaded
from node.api.common.http import SERVICES, model_for, read_json
from node.api.common.streaming import stream
from node.api.ollama import models
from node.api.ollama.body import ModelBody, OllamaEmbed, OllamaEmbedding
from node.api.ollama.generation import Generation, OllamaChat, OllamaGenerate
from node.api.openai.model_routes import describe_models, modified_time
from node.api.openai.routes import embed
from node.serving.services import Services

PROGRESS_SECONDS = 0.5

routes = web.RouteTableDef()


@routes.post("/api/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    """Ollama's chat. With no messages, it loads or unloads the model."""
    return await _generate(request, OllamaChat)


@routes.post("/api/generate")
async def generate(request: web.Request) -> web.StreamResponse:
    """Ollama's generate. With no prompt, it loads or unloads the model."""
    return await _generate(request, OllamaGenerate)


async def _generate(request: web.Request, dialect: type[Generation]) -> web.StreamResponse:
    exchange = await asyncio.to_thread(dialect, await read_json(request))
    if exchange.request.prompts:
        return await answer(request, exchange)
    services = request.app[SERVICES]
    exchange.model = await model_for(request, exchange.request.model)
    model = await services.resolver.loaded_as(exchange.model)
    if exchange.keep_seconds == 0:
        require_admin(request, "unload a model")
        if not await services.placer.unload(model) and model not in services.registry.ids():
            raise services.registry.not_found(model)
        return web.json_response(exchange.final_object("unload"))
    await services.placer.pipeline(await services.resolver.checked_base(exchange.model))
    await keep_loaded(request, model, exchange.keep_seconds)
    return web.json_response(exchange.final_object("load"))


@routes.post("/api/embed")
async def embed_inputs(request: web.Request) -> web.Response:
    """Ollama's embeddings."""
    body = await asyncio.to_thread(OllamaEmbed.parse, await read_json(request))
    return await embed(request, body, body.keep_alive)


@routes.post("/api/embeddings")
async def embed_prompt(request: web.Request) -> web.Response:
    """Ollama's older embeddings route, for one prompt."""
    body = await asyncio.to_thread(OllamaEmbedding.parse, await read_json(request))
    return await embed(request, body, body.keep_alive)


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    """The version of Ollama's API that this follows."""
    return web.json_response({"version": models.VERSION})


@routes.get("/api/tags")
async def tags(request: web.Request) -> web.Response:
    """The models that some node has, and their aliases."""
    services = request.app[SERVICES]
    described, ids = await describe_models(services), set(services.registry.ids())
    listed = [
        models.list_entry(entry["id"], entry["size"] or 0, entry["created"])
        for entry in described
        if entry.get("alias_of", entry["id"]) in ids
    ]
    return web.json_response({"models": listed})


@routes.get("/api/ps")
async def running(request: web.Request) -> web.Response:
    """The models that are loaded."""
    view, loaded = request.app[SERVICES].view, []
    leases = [lease for node in view.nodes.values() for lease in node.leases]
    for placement in view.one_placement_each().values():
        own = {replica.spec.id for replica in view.placements(placement.spec.model)}
        size = sum(lease.size for lease in leases if lease.pipeline in own)
        ttl = math.inf if placement.pinned or placement.ttl is None else placement.ttl
        expiry = models.iso_time((placement.idle_since or time.time()) + ttl)
        model = placement.spec.model
        entry = models.list_entry(model, size, modified_time(request.app[SERVICES], model))
        loaded.append(entry | {"size_vram": size, "expires_at": expiry})
    return web.json_response({"models": loaded})


@routes.post("/api/show")
async def show(request: web.Request) -> web.Response:
    """A model's context length and capabilities."""
    name, services = ModelBody.parse(await read_json(request)).model, request.app[SERVICES]
    model = await model_for(request, name)
    base = await services.resolver.loaded_as(model)
    summary = await services.registry.summary(base)
    kind = kind_of(summary.config, summary.files, base)
    processor = await services.resolver.input_processor(name) if kind.generates else None
    preview = (await services.listing.previews(services.registry.ids())).get(model)
    servable = preview and preview.context
    limits = (
        processor and processor.card.context,
        servable,
        services.resolver.defaults(name).context,
    )
    context = min((limit for limit in limits if limit), default=None)
    modified = modified_time(services, model)
    reply = models.show_reply(model, summary.config, kind, context, processor, modified)
    return web.json_response(reply)


@routes.post("/api/pull")
async def pull(request: web.Request) -> web.StreamResponse:
    """Fetch a model to this node."""
    body, services = ModelBody.parse(await read_json(request)), request.app[SERVICES]
    model = services.resolver.resolve(body.model)
    if body.stream:
        return await stream(request, models.PullWriter(), _pull_progress(services, model))
    await services.drafts.pull(model)
    return web.json_response({"status": "success"})


async def _pull_progress(services: Services, model: str) -> AsyncGenerator[Json]:
    """Pull `model`, yielding its progress. Closing the generator cancels the wait for the pull."""
    task, digest = asyncio.create_task(services.drafts.pull(model)), models.digest(model)
    try:
        while not (await asyncio.wait([task], timeout=PROGRESS_SECONDS))[0]:
            for transfer in services.view.own.inventory.transfers:
                if transfer.model == model:
                    named = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
                    yield {**named, "total": transfer.total, "completed": transfer.done}
        task.result()
        yield {"status": "success"}
    finally:
        task.cancel()
