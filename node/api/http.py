"""What every route needs: the node's services, a JSON body, and errors in the right shape."""

import asyncio
import json
import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.failure import Failure, Kind, as_failure
from node.cluster.services import Services
from node.dialects.base import STATUS, Json
from node.dialects.openai.common import error_body

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
SERVICES = web.AppKey("services", Services)


async def read_json(request: web.Request) -> Json:
    """Whatever the content type says, since curl's default is a form."""
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    return await asyncio.to_thread(_parse, await request.read())


def _parse(body: bytes) -> Json:
    try:
        data = json.loads(body)
        # Half a surrogate pair, left by a client that cut a string, is no text to a tokenizer.
        whole = json.dumps(data, ensure_ascii=False).encode("utf-16", "surrogatepass")
        data = json.loads(whole.decode("utf-16", "replace"))
    except (ValueError, RecursionError) as error:
        raise Failure(Kind.INVALID, f"The body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise Failure(Kind.INVALID, "The body must be a JSON object.")
    return data


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        failure = _too_large()
    except web.HTTPNotFound:
        failure = Failure(Kind.NOT_FOUND, f"There is no route {request.path[:200]!r}.")
    except web.HTTPMethodNotAllowed as error:
        allowed = " or ".join(sorted(error.allowed_methods))
        failure = Failure(Kind.WRONG_METHOD, f"This route takes {allowed}.")
    except Exception as error:
        if not isinstance(error, Failure):
            log.exception("%s %r failed", request.method, request.path)
        failure = as_failure(error)
    headers = {"WWW-Authenticate": "Bearer"} if failure.kind is Kind.UNAUTHORIZED else {}
    return web.json_response(error_body(failure), status=STATUS[failure.kind], headers=headers)


def _too_large() -> Failure:
    return Failure(Kind.TOO_LARGE, f"The body may be {MAX_BODY_BYTES // 2**20} MiB at most.")
