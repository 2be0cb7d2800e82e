"""The OpenAPI document, generated from the router and from the `Body` classes.

API users read the docstrings of handlers and bodies there, as summaries and descriptions.
"""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic.json_schema import models_json_schema

from node.api.anthropic import body as anthropic
from node.api.common.body import Body, Json
from node.api.ollama import body as ollama
from node.api.openai.audio import Dialogue, Processing, Transcription
from node.api.openai.chat import ChatBody
from node.api.openai.completions import TextBody
from node.api.openai.responses_body import ResponseBody

routes = web.RouteTableDef()

# The routes whose body is parsed by an `Exchange`, where `_body_of` cannot see it.
_GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": TextBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": anthropic.MessagesBody,
    "/v1/messages/count_tokens": anthropic.MessagesBody,
    "/api/chat": ollama.OllamaChatBody,
    "/api/generate": ollama.GenerateBody,
}


@routes.get("/openapi.json")
async def openapi(request: web.Request) -> web.Response:
    """This OpenAPI document."""
    return web.json_response(await asyncio.to_thread(_describe, request.app.router.routes()))


def _describe(served: Iterable[web.AbstractRoute]) -> Json:
    handlers = {
        (route.resource.canonical, route.method.lower()): route.handler
        for route in served
        if route.resource and route.method not in ("HEAD", "*")
    }
    bodies = {key: _GENERATING.get(key[0]) or _body_of(each) for key, each in handlers.items()}
    references, schemas = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(bodies.values()) if body],
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Json] = {}
    for (path, method), handler in handlers.items():
        body = bodies[path, method]
        content = _content(body, references[body, "validation"]) if body else None
        paths.setdefault(path, {})[method] = _operation(path, handler, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ringlet", "version": version("ringlet")},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _body_of(handler: Callable[..., Any]) -> type[Body] | None:
    """The `Body` class that a handler's code refers to, so that a new route needs no entry here."""
    variables = inspect.getclosurevars(handler)
    named = [*variables.nonlocals.values(), *variables.globals.values()]
    return next((each for each in named if isinstance(each, type) and issubclass(each, Body)), None)


def _content(body: type[Body], schema: Json) -> Json:
    """An operation's request content: JSON, or for audio uploads a form with a file."""
    if body not in (Transcription, Processing, Dialogue):
        return {"application/json": {"schema": schema}}
    file = {"properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
    return {"multipart/form-data": {"schema": schema | file}}


def _operation(path: str, handler: Callable[..., Any], content: Json | None) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    operation: Json = {
        "summary": inspect.getdoc(handler) or handler.__name__.replace("_", " ").capitalize(),
        "parameters": parameters,
        "responses": {
            "200": {"description": "The answer, or its stream."},
            "default": {"description": "An error, as JSON in the dialect's shape."},
        },
    }
    if content:
        operation["requestBody"] = {"required": True, "content": content}
    return operation
