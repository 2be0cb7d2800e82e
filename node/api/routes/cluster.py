"""Routes about the cluster."""

from typing import Literal

from aiohttp import web
from pydantic import Field

from node.api.http import SERVICES, read_json
from node.cluster.messages import NodeState, Phase, Placement
from node.cluster.view import ClusterView
from node.dialects.base import Body, Json

routes = web.RouteTableDef()


class UnloadBody(Body):
    model: str = Field(min_length=1)


class LoadBody(UnloadBody):
    min_nodes: int | None = Field(None, ge=1, lt=2**31)
    mode: Literal["pipeline"] = "pipeline"


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


@routes.get("/v1/cluster")
async def show_cluster(request: web.Request) -> web.Response:
    return web.json_response(describe_cluster(request.app[SERVICES].view))


@routes.post("/v1/cluster/load")
async def load(request: web.Request) -> web.Response:
    body, services = LoadBody.parse(await read_json(request)), request.app[SERVICES]
    model = services.naming.resolve(body.model)
    await services.library.text(model)
    spec = await services.placer.pipeline(model, body.min_nodes)
    return web.json_response(_placement(Placement(spec, Phase.READY)))


@routes.post("/v1/cluster/unload")
async def unload(request: web.Request) -> web.Response:
    body, services = UnloadBody.parse(await read_json(request)), request.app[SERVICES]
    model = services.naming.resolve(body.model)
    was_loaded = await services.placer.unload(model)
    if not was_loaded and model not in services.library.ids():
        raise services.library.not_found(model)
    return web.json_response({"model": model, "state": "unloaded", "was_loaded": was_loaded})


def describe_cluster(view: ClusterView) -> Json:
    nodes = view.nodes
    return {
        "self": view.own.id,
        "nodes": [_node(nodes[node]) for node in sorted(nodes)],
        "links": [
            {"from": node, "to": other, "rtt_ms": rtt}
            for node in sorted(nodes)
            for other, rtt in sorted(nodes[node].rtt_ms.items())
            if other in nodes
        ],
        "placements": [_placement(placement) for placement in view.placements()],
    }


def _node(node: NodeState) -> Json:
    return {
        "id": node.id,
        "name": node.name,
        "device": {"kind": node.device.kind, "name": node.device.name},
        "memory": {"budget": node.budget, "used": node.used, **vars(node.memory)},
        "sequences": node.sequences,
    }


def _placement(placement: Placement) -> Json:
    spec = placement.spec
    return {
        "id": spec.id,
        "model": spec.model,
        "state": placement.phase,
        "mode": "pipeline",
        "pinned": False,
        "stages": [{"node": s.node, "layers": [s.start, s.stop]} for s in spec.stages],
    } | ({"why_whole": spec.why_whole} if spec.why_whole else {})
