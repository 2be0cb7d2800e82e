"""Whose key a request came with, and the limits on a plain key within the routes open to it."""

from dataclasses import dataclass

from aiohttp import web

from inference.core.failures import Failure, FailureKind
from node.base.named_keys import DEFAULT_NAME
from node.cluster.api_keys import ApiKeys
from node.serving.services import Services


@dataclass(frozen=True)
class Caller:
    """The holder of a key. By default that is the cluster's own API key, or a local client."""

    name: str = DEFAULT_NAME
    tenant: str = ""  # The id of a named key.
    is_admin: bool = True


API_KEYS = web.AppKey("api_keys", ApiKeys)
CALLER = web.RequestKey("caller", Caller)  # Set once the key has been checked.


def tenant_of(request: web.Request) -> str:
    return request[CALLER].tenant if CALLER in request else ""


def check_not_revoked(request: web.Request) -> None:
    """Refuse a request whose key was revoked while it waited for its turn, or sent its body."""
    if (tenant := tenant_of(request)) and request.app[API_KEYS].is_revoked(tenant):
        raise Failure(FailureKind.INVALID_API_KEY, "This key has been revoked.")


def require_admin(request: web.Request, action: str) -> None:
    """Raise a 403 for a plain key. `action` completes "It may not"."""
    if not (caller := request[CALLER]).is_admin:
        message = (
            f"The key {caller.name!r} may only generate and list. It may not {action}. "
            "That needs a key from `node key add NAME --admin`."
        )
        raise Failure(FailureKind.FORBIDDEN, message)


def check_is_downloaded(request: web.Request, services: Services, model: str) -> None:
    """Refuse a plain key a model that the cluster lacks, since any use would download it."""
    registry, view = services.registry, services.view
    is_chosen = any(node.default_model == model for node in view.nodes.values())
    if model in registry.ids() or view.placements(model) or is_chosen:
        return
    if not registry.sources(model):
        raise registry.not_found(model)
    require_admin(request, f"download {model[:200]!r}, which is not in /v1/models")
