"""The cluster's state as JSON, for /v1/cluster and the viewer."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise

from inference.core.spec import PipelineSpec
from node.api.common.body import Json
from node.api.common.caller import Caller
from node.api.common.progress import progress_json
from node.cluster.api_keys import ApiKeys
from node.cluster.messages import NodeState, Phase, PipelineStatus
from node.cluster.requests import KeyUsage, RequestStatus, summed
from node.cluster.view import ClusterView
from node.placement.listing import progress_of
from node.placement.reasons import current_reason

# A placement's counts since it was loaded. Less a key's own usage, they are that of the others.
_TOTALS = ("tokens", "prompt_tokens", "cached_tokens", "drafted_tokens", "accepted_tokens")


def describe_cluster(view: ClusterView) -> Json:
    """All that is in this node's view, and the peers that it rejected."""
    nodes = view.nodes
    queue = [load for node in nodes.values() for load in node.queued_loads]
    return {
        "self": view.own.id,
        "nodes": [_describe_node(nodes[node]) for node in sorted(nodes)],
        "links": [
            {"from": node, "to": other, "rtt_ms": rtt}
            for node in sorted(nodes)
            for other, rtt in sorted(nodes[node].rtt_ms.items())
            if other in nodes
        ],
        "placements": [describe_placement(placement, view) for placement in view.placements()],
        "queue": [load.model for load in sorted(queue, key=lambda load: (load.ticket, load.model))],
        "left_out": [vars(rejected_peer) for rejected_peer in view.membership.rejected_peers],
        "departed": [
            {"id": left.subject, "name": name, "time": left.time, "message": left.message}
            for left in view.departures()
            for name in left.nodes
        ],
        "events": [{"time": e.time, "kind": e.kind, "message": e.message} for e in view.events],
        "requests": describe_requests({n: nodes[n].requests.shown for n in nodes}, view),
        "active_requests": sum(node.requests.active for node in nodes.values()),
    }


def cluster_as_seen_by(caller: Caller, view: ClusterView, keys: ApiKeys) -> Json:
    """`describe_cluster`, with usage by key. A plain key is told of no other client or address."""
    summaries = {node.id: node.requests for node in view.nodes.values()}
    usages = [usage for summary in summaries.values() for usage in summary.usage.items()]
    described = describe_cluster(view)
    if not caller.is_admin:
        usages = [(tenant, usage) for tenant, usage in usages if tenant == caller.tenant]
        own = visible_to(caller, {node: summary.shown for node, summary in summaries.items()})
        described["requests"], described["left_out"] = describe_requests(own, view), []
        described["active_requests"] = sum(usage.active for _, usage in usages)
        for placement in described["placements"]:
            for total in _TOTALS:
                del placement["activity"][total]
    return described | {
        "caller": {"key": caller.name, "admin": caller.is_admin},
        "usage": [{"key": name, **vars(usage)} for name, usage in by_name(usages, keys).items()],
    }


def by_name(usages: Iterable[tuple[str, KeyUsage]], keys: ApiKeys) -> dict[str, KeyUsage]:
    """Tenants' usage, summed and sorted by their keys' names."""
    return dict(sorted(summed((keys.name_of(tenant), usage) for tenant, usage in usages).items()))


def visible_to(
    caller: Caller, by_node: Mapping[str, Iterable[RequestStatus]]
) -> dict[str, list[RequestStatus]]:
    return {
        node: [each for each in requests if caller.is_admin or each.tenant == caller.tenant]
        for node, requests in by_node.items()
    }


def describe_requests(
    by_node: Mapping[str, Iterable[RequestStatus]], view: ClusterView
) -> list[Json]:
    """The requests under way, oldest first, and then those that ended, newest first."""
    every = [describe_request(r, view.name_of(node)) for node, own in by_node.items() for r in own]
    return sorted(
        every, key=lambda r: (r["ended"], r["started"] * (-1 if r["ended"] else 1), r["id"])
    )


def describe_request(request: RequestStatus, node_name: str) -> Json:
    described = vars(request) | {"node": node_name, "ended": request.state.has_ended}
    del described["progress"], described["tenant"]
    return described | {
        "seconds": vars(request.seconds),
        "prompt_progress": request.progress and progress_json(request.progress),
    }


def _describe_node(node: NodeState) -> Json:
    weights = min(node.used, sum(lease.weights for lease in node.leases))
    leased = {"used": node.used, "weights": weights, "caches": node.used - weights}
    leased["prefixes"] = sum(lease.prefixes for lease in node.leases)
    return {
        "id": node.id,
        "name": node.name,
        "condition": node.condition,
        "device": {"kind": node.device.kind, "name": node.device.name},
        "memory": {"budget": node.budget, **leased, **vars(node.memory)},
        "sequences": node.sequences,
        "allows_tensor": node.allows_tensor,
        "settings_problem": node.settings_problem,
        "transfers": [vars(transfer) for transfer in node.inventory.transfers],
        "models_version": node.inventory.version,
    }


def describe_placement(placement: PipelineStatus, view: ClusterView) -> Json:
    """One placement. Its stages' layer ranges are half open."""
    spec, nodes = placement.spec, view.nodes
    described = {
        "id": spec.id,
        "model": spec.model,
        "replica": spec.replica,
        "state": placement.phase,
        "mode": spec.mode,
        "pinned": placement.pinned,
        "ttl": None if placement.ttl == math.inf else placement.ttl,
        "stages": _describe_stages(spec),
        "why": current_reason(view, spec),
        "kv_bits": spec.kv_bits,
        "adapters": list(placement.adapters),
        **_describe_draft(placement),
        "activity": _describe_activity(placement, nodes),
    }
    if placement.prefill:
        described["prefill_stages"] = _describe_stages(placement.prefill)
    if spec.offloads:
        described["offload"] = _describe_offload(spec, nodes.values())
    if spec.group:
        described["backend"] = spec.group.backend
    if placement.phase is Phase.LOADING:
        described["progress"] = vars(progress_of(placement, nodes.values()))
    return described | ({"why_whole": spec.why_whole} if spec.why_whole else {})


def _describe_draft(placement: PipelineStatus) -> Json:
    """The drafter in use, and why. It may not be the one that was planned."""
    config, stats = placement.spec.speculation, placement.stats
    if config.lookup and not stats.can_speculate:
        return {"draft": "off", "draft_why": "This architecture cannot verify draft tokens."}
    if stats.drafter_failure:
        return {"draft": "lookup", "draft_why": stats.drafter_failure}
    return {"draft": config.name, "draft_why": config.why}


def _describe_stages(spec: PipelineSpec) -> list[Json]:
    return [{"node": stage.node, "layers": [stage.start, stage.stop]} for stage in spec.stages]


def _describe_offload(spec: PipelineSpec, nodes: Iterable[NodeState]) -> Json:
    """The experts' pools of all stages together. The counts are since the load."""
    leases = (lease for node in nodes for lease in node.leases if lease.pipeline == spec.id)
    uses = [lease.experts for lease in leases if lease.experts]
    hits, misses = sum(use.hits for use in uses), sum(use.misses for use in uses)
    experts = sum(footprint.experts for footprint in spec.footprints)
    return {
        "resident_share": round(sum(use.resident for use in uses) / experts, 4),
        "hit_rate": round(hits / (hits + misses), 4) if hits + misses else None,
        "hits": hits,
        "misses": misses,
        "bytes_read": sum(use.bytes_read for use in uses),
    }


def _describe_activity(placement: PipelineStatus, nodes: dict[str, NodeState]) -> Json:
    """A pipeline's counters, and each stage's share of a step.

    Only the whole ring's network time is measured. It is split among the hops in proportion to
    their round trips.
    """
    stats, ring = placement.stats, placement.spec.nodes
    hops = [
        nodes[node].rtt_ms.get(following, 1.0) if node in nodes else 1.0
        for node, following in pairwise([*ring, ring[0]])
    ]
    return {
        "tokens": stats.tokens,
        "tokens_per_second": round(stats.tokens_per_second, 1),
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "drafted_tokens": stats.drafted_tokens,
        "accepted_tokens": stats.accepted_tokens,
        "running": stats.running,
        "waiting": stats.waiting,
        "stages": [
            {
                "compute_ms": round(timing.compute * 1000, 2),
                "wait_ms": round(timing.wait * 1000, 2),
                "network_ms": round(stats.network * 1000 * hop / (sum(hops) or 1), 2),
            }
            for timing, hop in zip(stats.stages, hops, strict=False)
        ],
    }
