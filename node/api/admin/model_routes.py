"""The handlers that manage a model: find, plan, load and unload it, and pull or remove it."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict
from typing import Annotated

from aiohttp import web
from pydantic import Field, StringConstraints

from inference.core.failures import Failure, FailureKind
from inference.core.spec import Mode
from node.api.admin.cluster import describe_placement
from node.api.common.body import Body, Json
from node.api.common.client import is_local
from node.api.common.http import SERVICES, read_json
from node.api.common.streaming import stream
from node.api.ollama.body import CopyBody, ModelBody
from node.api.openai.completion_base import error_body
from node.cluster.messages import Phase, PipelineStatus
from node.models.states import NodeDisks
from node.placement.hub_search import MAX_RESULTS, SearchResults
from node.placement.policy.report import as_json
from node.serving.services import Services
from node.settings.names import Names, match_ignoring_case, without_latest
from node.settings.schema import ReplicaCount

routes = web.RouteTableDef()

READ_ONLY_PLACES = {"model-dir": "a --model-dir", "cache": "the Hugging Face cache"}


class StoredModelBody(Body):
    """The model to stop downloading, or to remove."""

    model: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class PullBody(StoredModelBody):
    """The model to pull. With `update`, every node moves to its repo's newest commit."""

    update: bool = False


class SearchBody(Body):
    """Words of a repo's id. With `stream`, each event has the results with the fits so far."""

    query: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    limit: int = Field(10, ge=1, le=MAX_RESULTS)
    stream: bool = False


class PlanBody(Body):
    """The model to plan for."""

    model: str = Field(min_length=1)


class LoadBody(Body):
    """The model to load, and how. `ttl` is the idle seconds after which it is unloaded."""

    model: str = Field(min_length=1)
    min_nodes: int | None = Field(None, ge=1, lt=2**31)
    pin: bool | None = None
    ttl: float | None = Field(None, ge=0)
    mode: Mode | None = None
    replicas: ReplicaCount | None = None
    offload: bool | None = None


class UnloadBody(Body):
    """The model to unload. With `force`, requests in flight are not waited for."""

    model: str = Field(min_length=1)
    force: bool = False


class _SearchStream:
    """The StreamWriter of a search's server-sent events."""

    stream_type = "text/event-stream"

    def opening(self) -> str:
        return ""

    def frames(self, event: SearchResults) -> str:
        end = "data: [DONE]\n\n" if event.is_complete else ""
        return f"data: {json.dumps(asdict(event))}\n\n{end}"

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure_frames(self, failure: Failure) -> str:
        return f"data: {json.dumps(error_body(failure))}\n\n"

    def streams_failure(self, failure: Failure) -> bool:
        return False


async def _resolve(services: Services, name: str) -> str:
    """The id that `name` stands for, even if its folder was added to some node a moment ago."""
    await services.registry.look_for(services.resolver.resolve(name))
    return services.resolver.resolve(name)


@routes.post("/v1/models/search")
async def search(request: web.Request) -> web.StreamResponse:
    """Search Hugging Face for models that can be loaded, and say whether each fits this cluster."""
    body, services = SearchBody.parse(await read_json(request)), request.app[SERVICES]
    states = services.search.run(body.query, body.limit, by_owner=is_local(request))
    if body.stream:
        return await stream(request, _SearchStream(), states)
    async with aclosing(states):
        return web.json_response(asdict([state async for state in states][-1]))


@routes.post("/v1/cluster/plan")
async def plan(request: web.Request) -> web.Response:
    """Whether a model fits, its cuts, longest context and rough speed. No weight is fetched."""
    body, services = PlanBody.parse(await read_json(request)), request.app[SERVICES]
    model = await services.resolver.loaded_as(await _resolve(services, body.model))
    registry = services.registry
    report = await services.listing.plan(model)
    is_here = any(copy.share == "whole" for _, copy in registry.copies(model))
    download = 0 if is_here else (await registry.summary(model)).size
    return web.json_response(as_json(model, download, report))


@routes.post("/v1/cluster/load")
async def load(request: web.Request) -> web.Response:
    """Load a model, and answer with its first replica's placement."""
    body, services = LoadBody.parse(await read_json(request)), request.app[SERVICES]
    model = await services.resolver.checked_base(await _resolve(services, body.model))
    view = services.view
    if body.pin is False:
        await _pin(services, model, False)
    async with _offload_setting(services, model, body.offload):
        spec = await services.placer.pipeline(
            model, body.min_nodes, body.mode, is_explicit_load=True
        )
    if body.pin:
        await _pin(services, model, True)
    if body.replicas:
        await services.placer.set_replicas(model, body.replicas)
    await services.autoscaler.scale_now(model)
    if body.ttl is not None:
        await services.placer.set_idle_ttl(model, body.ttl)
    await view.membership.refresh()
    placement = view.serving(model) or PipelineStatus(spec, Phase.DRAINING)
    return web.json_response(describe_placement(placement, view))


@routes.post("/v1/cluster/unload")
async def unload(request: web.Request) -> web.Response:
    """Unload a model, and unpin it."""
    body, services = UnloadBody.parse(await read_json(request)), request.app[SERVICES]
    model = await services.resolver.loaded_as(body.model)
    was_pinned = services.pool.is_pinned(model)
    await _pin(services, model, False)  # A pinned model would be loaded again at once.
    was_loaded = await services.placer.unload(model, force=body.force)
    if not (was_loaded or was_pinned) and model not in services.registry.ids():
        raise services.registry.not_found(model)
    before = {"was_loaded": was_loaded, "was_pinned": was_pinned}
    return web.json_response({"model": model, "state": "unloaded", **before})


@asynccontextmanager
async def _offload_setting(
    services: Services, model: str, offload: bool | None
) -> AsyncIterator[None]:
    """Store the setting, so that the model also moves with it. A failed load leaves it off."""
    if offload is None or offload == services.pool.may_offload(model):
        yield
        return
    await services.settings.set(model, offload=offload or None)
    try:
        yield
    except Failure:
        if offload:
            await services.settings.set(model, offload=None)
        raise


async def _pin(services: Services, model: str, pin: bool) -> None:
    if services.pool.is_pinned(model) != pin:
        await services.settings.set(model, pin=pin or None)


@routes.post("/v1/models/pull")
async def pull(request: web.Request) -> web.Response:
    """Download a whole copy of a model to this node, or move the cluster to its newest commit."""
    body, services = PullBody.parse(await read_json(request)), request.app[SERVICES]
    model = await _resolve(services, body.model)
    result = await services.drafts.pull(model, by_owner=is_local(request), update=body.update)
    size = (await services.registry.summary(model)).size
    commits = {"previous": result.previous, "commit": result.commit} if body.update else {}
    return web.json_response({"model": model, "size": size, "fetched": result.fetched, **commits})


@routes.post("/v1/models/cancel")
async def cancel_download(request: web.Request) -> web.Response:
    """Stop every node's download of a model, and keep what has arrived."""
    body, services = StoredModelBody.parse(await read_json(request)), request.app[SERVICES]
    model, view = services.resolver.resolve(body.model), services.view
    await view.membership.refresh()
    disks = NodeDisks(view.nodes.values())
    is_downloading = any(copy["state"] == "downloading" for copy in disks.copies(model))
    if is_downloading and (first := view.serving(model)) and first.phase is Phase.LOADING:
        await _pin(services, model, False)  # A pinned model would be downloaded again at once.
    nodes = await services.registry.cancel_downloads(model)
    if not nodes and model not in disks.models:
        raise services.registry.not_found(model)
    return web.json_response({"model": model, "nodes": sorted(map(view.name_of, nodes))})


@routes.post("/v1/models/remove")
async def remove(request: web.Request) -> web.Response:
    """Unload a model, and delete it from every node's store."""
    body, services = StoredModelBody.parse(await read_json(request)), request.app[SERVICES]
    return web.json_response(await _remove(services, services.resolver.resolve(body.model)))


@routes.delete("/api/delete")
async def delete(request: web.Request) -> web.Response:
    """Ollama's delete: of an alias, such as /api/copy makes, or a model, if no alias needs it."""
    body, services = ModelBody.parse(await read_json(request)), request.app[SERVICES]
    # Not resolved, since a name such as `gpt-4` would delete the default model.
    name = without_latest(body.model or "")
    names = Names([*services.registry.ids()], services.settings.all.aliases)
    alias = names.alias_named(name)
    name = alias or match_ignoring_case(name, names.ids) or name
    if dependents := names.dependents(name):
        message = f"model: {dependents[0]!r} is an alias of {name!r}. Delete that first."
        raise Failure(FailureKind.INVALID, message, "model")
    if alias:
        await services.settings.patch({"aliases": {alias: None}})
    else:
        await _remove(services, name)
    return web.Response()


@routes.post("/api/copy")
async def copy_model(request: web.Request) -> web.Response:
    """Ollama's copy. The new name is an alias, so no file is copied."""
    body, services = CopyBody.parse(await read_json(request)), request.app[SERVICES]
    model, ids = await _resolve(services, body.source), services.registry.ids()
    if model not in ids:
        raise services.registry.not_found(model)
    alias = without_latest(body.destination)
    if not alias or "*" in alias or match_ignoring_case(alias, ids):
        message = "destination: must be a new name, without a `*`."
        raise Failure(FailureKind.INVALID, message, "destination")
    alias = Names([*ids], services.settings.all.aliases).alias_named(alias) or alias
    await services.settings.patch({"aliases": {alias: services.resolver.find(body.source).name}})
    return web.Response()


async def _remove(services: Services, model: str) -> Json:
    registry = services.registry
    await registry.rescan()
    await services.view.membership.refresh()
    if model not in NodeDisks(services.view.nodes.values()).models:
        raise registry.not_found(model)
    copies = registry.copies(model)
    kept = [
        f"{node.name!r} has it in {READ_ONLY_PLACES[copy.place]}, from which ringlet never deletes."
        for node, copy in copies
        if copy.place in READ_ONLY_PLACES
    ]
    if kept and len(kept) == len(copies):
        message = f"{model!r} is in no node's store. {kept[0]}"
        raise Failure(FailureKind.NOT_IN_STORE, message, "model")
    with suppress(Failure):  # A pin would download it again. But a full disk must not stop this.
        await _pin(services, model, False)
    await services.placer.unload(model)
    return {"model": model, "freed": await registry.remove(model), "kept": kept}
