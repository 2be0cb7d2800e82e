"""Routes about models that need no weights."""

import asyncio

from aiohttp import web
from pydantic import AliasChoices, Field, StrictInt

from inference.failure import Failure, Kind
from node.api.http import SERVICES, read_json
from node.dialects.base import Body, Json
from node.dialects.openai.chat import ChatMessage, chat_of

routes = web.RouteTableDef()


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content", "text"))
    messages: list[ChatMessage] | None = Field(None, min_length=1)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[StrictInt]


def _described(model: str) -> Json:
    return {"id": model, "object": "model", "created": 0, "owned_by": "ringlet"}


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    library = request.app[SERVICES].library
    await library.rescan()
    return web.json_response({"object": "list", "data": list(map(_described, library.ids()))})


@routes.get("/v1/models/{model:.+}")
async def show_model(request: web.Request) -> web.Response:
    library, model = request.app[SERVICES].library, request.match_info["model"]
    await library.rescan()
    if model not in library.ids():
        raise library.not_found(model)
    return web.json_response(_described(model))


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    body, library = TokenizeBody.parse(await read_json(request)), request.app[SERVICES].library
    if (body.prompt is None) == (body.messages is None):
        raise Failure(Kind.INVALID, "prompt: give either it or messages.", "prompt")
    text = await library.text(request.app[SERVICES].naming.resolve(body.model))
    if body.messages:
        tokens = await asyncio.to_thread(text.encode, chat_of(body.messages))
    else:
        tokens = await asyncio.to_thread(
            text.tokenizer.encode, body.prompt or "", add_special_tokens=body.add_special_tokens
        )
    return web.json_response(
        {"tokens": tokens, "count": len(tokens), "max_model_len": text.card.context}
    )


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    body, library = DetokenizeBody.parse(await read_json(request)), request.app[SERVICES].library
    text = await library.text(request.app[SERVICES].naming.resolve(body.model))
    text.check_ids(body.tokens, "tokens")
    decoded = await asyncio.to_thread(text.tokenizer.decode, body.tokens)
    # vLLM's clients read the first, llama.cpp's the second.
    return web.json_response({"prompt": decoded, "content": decoded})
