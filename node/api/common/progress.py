"""An HTTP request's entry in the cluster's list of requests, and its progress in a stream."""

import json
import re
from contextlib import ExitStack

from aiohttp import web
from aiohttp.typedefs import Handler

from node.api.common.body import Json
from node.api.common.caller import CALLER, tenant_of
from node.api.common.exchange import Exchange
from node.cluster.requests import PromptProgress, RequestStatus

PROGRESS_SECONDS = 0.5  # Between the keep-alives of a client that asks for progress.

# What is entered here ends with the handler, and sees any error that it raises.
HANDLER_SCOPE = web.RequestKey("handler_scope", ExitStack)


@web.middleware
async def handler_scope(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that provides HANDLER_SCOPE."""
    with ExitStack() as request[HANDLER_SCOPE]:
        return await handler(request)


def client_of(request: web.Request) -> str:
    """The client's named key, its address, and the program that its User-Agent names first."""
    program = re.match(r"[\w.-]{0,32}", request.headers.get("User-Agent", ""), re.ASCII)
    name = program[0].replace("Mozilla", "browser") if program else ""
    key = f"{request[CALLER].name} at " if tenant_of(request) else ""
    return f"{key}{request.remote or ''} {name}".strip()


def progress_json(progress: PromptProgress) -> Json:
    """llama.cpp's `prompt_progress`, with the time left added."""
    return {
        "total": progress.total,
        "cache": progress.cached,
        "processed": progress.processed,
        "time_ms": round(1000 * progress.seconds),
        "seconds_left": progress.seconds_left,
    }


def status_fields(status: RequestStatus | None) -> Json:
    """What a stream says of a request while it has no token to send."""
    if not status:
        return {}
    fields: Json = {"request": {"id": status.id, "state": status.state, "detail": status.detail}}
    return fields | ({"prompt_progress": progress_json(status.progress)} if status.progress else {})


def progress_comment(exchange: Exchange) -> str:
    """A prompt's progress as a comment of server-sent events, which their parsers skip."""
    has_comments = exchange.stream_type == "text/event-stream" and not exchange.wants_progress
    if not (has_comments and (status := exchange.status()) and status.progress):
        return ""
    return f": prompt_progress {json.dumps(progress_json(status.progress))}\n\n"
