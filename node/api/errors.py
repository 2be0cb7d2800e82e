"""Every error as JSON, in the shape that the client's dialect expects."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.core.failures import Failure, FailureKind, as_failure
from node.api.anthropic import messages as anthropic
from node.api.common.body import Json
from node.api.common.pacing import TooManyRequests
from node.api.common.uploads import UploadStalled, body_too_large
from node.api.ollama import generation as ollama
from node.api.openai import completion_base as openai

log = logging.getLogger(__name__)

RETRY_SECONDS = 2


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that answers an exception with its status. Unexpected ones are logged, as 500s."""
    try:
        return await handler(request)
    except UploadStalled as stalled:  # No kind of Failure has this status.
        response = web.json_response(_error_body(request, stalled), status=408)
        response.force_close()
        return response
    except TooManyRequests as refusal:
        response = _error_response(request, refusal)
        response.force_close()
        return response
    except web.HTTPRequestEntityTooLarge:
        failure = body_too_large()
    except web.HTTPNotFound:
        failure = Failure(FailureKind.NOT_FOUND, f"There is no route {request.path[:200]!r}.")
    except web.HTTPMethodNotAllowed as error:
        allowed = " or ".join(sorted(error.allowed_methods))
        failure = Failure(FailureKind.WRONG_METHOD, f"This route takes {allowed}.")
    except Exception as error:
        if not isinstance(error, Failure):
            log.exception("%s %r failed", request.method, request.path)
        failure = as_failure(error)
    return _error_response(request, failure)


def _error_response(request: web.Request, failure: Failure) -> web.Response:
    headers = {"WWW-Authenticate": "Bearer"} if failure.kind is FailureKind.INVALID_API_KEY else {}
    if failure.kind.status == 429:
        headers["Retry-After"] = str(RETRY_SECONDS)
    body = _error_body(request, failure)
    return web.json_response(body, status=failure.kind.status, headers=headers)


def _error_body(request: web.Request, failure: Failure) -> Json:
    """The error in the dialect that the path or headers suggest, or else in OpenAI's."""
    if request.path.startswith("/api/"):
        return ollama.error_body(failure)
    if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return anthropic.error_body(failure)
    return openai.error_body(failure)
