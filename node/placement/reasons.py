"""Explains placements to users: why a model runs where it does, and its loads as events."""

import time
from collections.abc import Iterable
from dataclasses import replace

from inference.core.failures import Failure, FailureKind
from inference.core.spec import PipelineSpec
from node.cluster.events import EventKind, displaced_by, listed
from node.cluster.view import ClusterView


def with_circumstances(
    view: ClusterView, spec: PipelineSpec, evicting: Iterable[str]
) -> PipelineSpec:
    """A new `spec` with the facts that its reason rests on, for `current_reason` to check."""
    had_room = tuple(sorted(_nodes_with_room(view, spec, evicting)))
    return replace(spec, workers=tuple(view.workers()), had_room=had_room)


def _nodes_with_room(
    view: ClusterView, spec: PipelineSpec, evicting: Iterable[str] = ()
) -> set[str]:
    """The workers that could hold all of the model beside the others, except those `evicting`."""
    size, leaving, nodes = sum(stage.lease for stage in spec.stages), set(evicting), view.nodes

    def room(node: str) -> int:
        others = (x for x in nodes[node].leases if x.model != spec.model and not x.is_retained)
        return nodes[node].budget - sum(x.size for x in others if x.pipeline not in leaving)

    return {node for node in view.workers() if room(node) >= size}


def wanted_nodes(view: ClusterView, spec: PipelineSpec) -> int:
    """How many nodes it is asked to run on, as far as the cluster has them."""
    asked = spec.min_nodes or max(node.min_nodes for node in view.nodes.values())
    return 1 if spec.why_whole else min(asked, len(view.workers()))


def current_reason(view: ClusterView, spec: PipelineSpec) -> str:
    """The planner's reason while the cluster is as it found it, and otherwise what has changed."""

    def names(nodes: Iterable[str]) -> str:
        return listed(sorted(map(view.name_of, nodes)))

    workers, roomy = set(view.workers()), _nodes_with_room(view, spec)
    if newcomers := workers.difference(spec.workers):
        change = f"before {names(newcomers)} joined"
    elif roomier := roomy.difference(spec.had_room):
        change = f"when {names(roomier)} had less room"
    elif not workers.issuperset(spec.workers) or not roomy.issuperset(spec.had_room):
        change = "when other nodes had more room"
    else:
        return spec.why
    ring = " → ".join(map(view.name_of, spec.nodes))
    shape = "Divided among" if spec.group else "Split over" if spec.stages[1:] else "Whole on"
    reason = f"{shape} {ring}, as placed {change}."
    if newcomers and not spec.group and len(spec.stages) < (wanted := wanted_nodes(view, spec)):
        return f"{reason} It is to run on {wanted} nodes, and moves when idle if they have room."
    return reason


def record_load(view: ClusterView, spec: PipelineSpec, moved: str = "") -> None:
    """Add a pipeline that has become ready to the history. `moved` is why it replaces another."""
    present = {node.name for node in view.nodes.values() if node.takes_work}
    if not moved and (away := displaced_by(view.events, spec.model, present, time.time())):
        moved = f"since {listed(away)} left"
    names = [view.name_of(node) for node in spec.nodes]
    if moved:
        kind, message = EventKind.MOVED, f"{spec.model} moved to {listed(names)}, {moved}."
    else:
        kind, message = EventKind.LOADED, f"{spec.model} was loaded. {spec.why}"
    view.record(kind, spec.model, message, names)


def record_failed_load(view: ClusterView, model: str, failure: Failure) -> None:
    """Add a load's failure to the history, unless it is tried again or a prompt caused it."""
    is_told_elsewhere = failure.kind in (FailureKind.NODE_MISSING, FailureKind.MODEL_UNLOADED)
    if not (failure.kind.is_retryable or is_told_elsewhere or failure.param == "prompt"):
        view.record(EventKind.FAILED, model, f"{model} failed to load. {failure}")
