"""The handlers of OpenAI's routes that run a model: generation, embeddings and reranking."""

import asyncio
from itertools import groupby

from aiohttp import web

from inference.core.jobs import (
    Embed,
    JobResult,
    Rerank,
)
from inference.core.spec import ModelKind
from node.api.common.caller import tenant_of
from node.api.common.handler import answer, job_runner, keep_loaded, read_with_images
from node.api.common.http import read_json
from node.api.common.uploads import collect, hold_input
from node.api.openai.chat import ChatCompletion
from node.api.openai.completions import TextCompletion
from node.api.openai.response_store import ClusterResponses, Lookup, node_of
from node.api.openai.responses import Responses
from node.api.openai.responses_body import References
from node.api.openai.retrieval import Embeddings, Reranking
from node.cluster.methods import single_reply
from node.serving.batches import in_batches

routes = web.RouteTableDef()

RESPONSES = web.AppKey("responses", ClusterResponses)


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    """OpenAI's chat completions."""
    exchange = await asyncio.to_thread(ChatCompletion, await read_with_images(request))
    return await answer(request, exchange)


@routes.post("/v1/completions")
async def complete(request: web.Request) -> web.StreamResponse:
    """OpenAI's text completions."""
    exchange = await asyncio.to_thread(TextCompletion, await read_with_images(request))
    return await answer(request, exchange)


@routes.post("/v1/responses")
async def respond(request: web.Request) -> web.StreamResponse:
    """OpenAI's responses."""
    return await answer(request, await _read_responses_exchange(request))


async def _read_responses_exchange(request: web.Request) -> Responses:
    """Parse the body, with the stored items that it refers to, from whichever nodes hold them."""
    data, responses = await read_with_images(request), request.app[RESPONSES]
    references = await asyncio.to_thread(References.parse, data)
    history, referenced, tenant = list[str](), dict[str, str](), tenant_of(request)
    if previous := references.previous_response_id:
        history = await collect(
            request, responses.find(Lookup("conversation", (previous,), tenant))
        )
    for _, same_node in groupby(references.item_ids, node_of):
        lookup = Lookup("items", tuple(same_node), tenant)
        items = await collect(request, responses.find(lookup))
        referenced.update(zip(lookup.ids, items, strict=True))
    agent = " ".join(request.headers.get(name, "") for name in ("User-Agent", "Originator"))
    return await asyncio.to_thread(
        Responses, data, responses.store, agent, history, referenced, tenant
    )


@routes.get("/v1/responses/{id}")
async def show_response(request: web.Request) -> web.Response:
    """A response that any node has stored."""
    lookup = Lookup("get", (request.match_info["id"],), tenant_of(request))
    return web.json_response(text=await single_reply(request.app[RESPONSES].find(lookup)))


@routes.delete("/v1/responses/{id}")
async def delete_response(request: web.Request) -> web.Response:
    """Forget a stored response."""
    name = request.match_info["id"]
    await single_reply(request.app[RESPONSES].find(Lookup("delete", (name,), tenant_of(request))))
    return web.json_response({"id": name, "object": "response", "deleted": True})


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    """OpenAI's embeddings."""
    return await embed(request, await asyncio.to_thread(Embeddings.parse, await read_json(request)))


async def embed(
    request: web.Request, body: Embeddings, keep_seconds: float | None = None
) -> web.Response:
    """Embed the body's inputs. `keep_seconds` sets how long the model then stays loaded."""
    hold_input(request)
    model, run_job = await job_runner(request, body.model, ModelKind.EMBEDDING)
    result = await in_batches(
        body.input, lambda batch: run_job(Embed(batch, body.dimensions)), truncate=body.truncate
    )
    await keep_loaded(request, model, keep_seconds)
    return await _retrieval_response(body, model, result)


@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
async def rerank(request: web.Request) -> web.Response:
    """Rank documents by their relevance to a query, in Cohere's and Jina's format."""
    body = await asyncio.to_thread(Reranking.parse, await read_json(request))
    hold_input(request)
    model, run_job = await job_runner(request, body.model, ModelKind.RERANK)
    result = await in_batches(
        body.documents,
        lambda batch: run_job(Rerank(body.query, batch, body.instruction)),
        truncate=True,
        shared=body.query + (body.instruction or ""),
    )
    return await _retrieval_response(body, model, result)


async def _retrieval_response(
    body: Embeddings | Reranking, model: str, result: JobResult
) -> web.Response:
    return await asyncio.to_thread(lambda: web.json_response(body.answer(model, result)))
