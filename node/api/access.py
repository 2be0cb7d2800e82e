"""Access control: the Host, Origin and API key of a request are checked before its body is read."""

import hmac
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from inference.core.failures import Failure, FailureKind
from node.api.common.caller import API_KEYS, CALLER, Caller, require_admin
from node.api.common.client import is_local, is_loopback
from node.base.named_keys import is_named_key
from node.cluster.api_keys import ApiKeys

# The routes that a plain key may call, by method. Any that is not listed needs an admin key.
PLAIN_ROUTES = {
    "GET": {
        *("/v1/models", "/v1/models/{model}", "/v1/responses/{id}", "/openapi.json"),
        *("/api/tags", "/api/ps", "/api/version"),
        # These show a plain key only its own requests and usage.
        *("/v1/cluster", "/v1/cluster/events", "/v1/cluster/requests"),
    },
    "POST": {
        *("/v1/chat/completions", "/v1/completions", "/v1/responses"),
        *("/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"),
        *("/v1/embeddings", "/v1/rerank", "/v2/rerank"),
        *("/v1/audio/transcriptions", "/v1/audio/translations"),
        *("/v1/audio/speech", "/v1/audio/process", "/v1/audio/dialogue"),
        *("/api/chat", "/api/generate", "/api/embed", "/api/embeddings", "/api/show"),
    },
    "DELETE": {"/v1/responses/{id}"},
}


def is_public(path: str) -> bool:
    """Whether `path` needs no API key.

    The viewer's files hold no data, and its page must load before it can ask for the key.
    """
    return path in ("/", "/health") or path.startswith("/viewer/")


@dataclass(frozen=True)
class Access:
    """The rules for who may call the API. Values that change while the node runs are callables."""

    api_key: Callable[[], str]  # The API key is derived from the cluster key, unless given.
    loopback_needs_key: bool
    names: Callable[[], Collection[str]]  # This node's host names and --allow-host, lower case.
    addresses: Callable[[], Collection[str]]  # This node's IP addresses.
    origins: Collection[str] = ()  # From --allow-origin, in lower case.

    def check_host(self, host: str) -> None:
        """Refuse a foreign Host: DNS rebinding reaches this node under an attacker's name."""
        if not self._is_ours(_host_and_port(f"//{host}")[0]):
            message = f"The Host {host[:100]!r} is not this node's. Allow it with --allow-host."
            raise Failure(FailureKind.HOST_NOT_ALLOWED, message)

    def check_origin(self, origin: str, host: str) -> None:
        """Refuse a web page's request, unless this node served the page or allows its origin."""
        (name, port), own_port = _host_and_port(origin), _host_and_port(f"//{host}")[1]
        if origin.lower() not in self.origins and not (self._is_ours(name) and port == own_port):
            message = f"The Origin {origin[:100]!r} is foreign. Allow it with --allow-origin."
            raise Failure(FailureKind.ORIGIN_NOT_ALLOWED, message)

    async def identify(self, offered: Collection[str], named: ApiKeys, *, is_local: bool) -> Caller:
        """Whose key is among those `offered`. Refuse a client that needs one and has none.

        A local client may send any placeholder. But a named key gives it only that key's rights,
        and a revoked one gives it none.
        """
        expected = self.api_key().encode()
        others = [
            k for k in offered if not hmac.compare_digest(k.encode(errors="replace"), expected)
        ]
        for secret in filter(is_named_key, others):
            if key := await named.find(secret):
                return Caller(key.name, key.id, key.admin)
        if len(others) < len(offered):
            return Caller()
        if any(map(is_named_key, others)):
            raise Failure(FailureKind.INVALID_API_KEY, "This key is unknown, or has been revoked.")
        if is_local and not self.loopback_needs_key:
            return Caller()
        source = "--api-key set" if self.loopback_needs_key else "`node key --api` prints"
        message = (
            f"Send the key that {source}, or one from `node key add`, as "
            "`Authorization: Bearer KEY`."
        )
        raise Failure(FailureKind.INVALID_API_KEY, message)

    def _is_ours(self, name: str) -> bool:
        return name in self.names() or is_loopback(name) or name in self.addresses()


ACCESS = web.AppKey("access", Access)


@web.middleware
async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Middleware that applies `Access` to every request, and answers CORS preflights."""
    access, headers = request.app[ACCESS], request.headers
    access.check_host(request.host)
    if "Origin" in headers:
        access.check_origin(headers["Origin"], request.host)
        if request.method == "OPTIONS":  # A preflight never carries the key.
            return _preflight(request)
    if not is_public(request.path):
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("X-Api-Key")]
        request[CALLER] = await access.identify(
            [key for key in offered if key], request.app[API_KEYS], is_local=is_local(request)
        )
        if resource := request.match_info.route.resource:  # Otherwise it is a 404 or a 405.
            method = "GET" if request.method == "HEAD" else request.method
            if resource.canonical not in PLAIN_ROUTES.get(method, ()):
                require_admin(request, f"{method} {resource.canonical}")
    return await handler(request)


async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
    origin = request.headers.get("Origin", "")
    if origin.lower() in request.app[ACCESS].origins:
        response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})


def _preflight(request: web.Request) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, PATCH, DELETE",
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
    }
    return web.Response(status=204, headers=headers)


def _host_and_port(url: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(url)
        return (parts.hostname or "").rstrip("."), parts.port
    except ValueError:
        return "", None
