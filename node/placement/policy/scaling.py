"""How many replicas a model should have, which may go, and where a further one may be."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from inference.core.spec import PipelineSpec
from node.cluster.messages import Condition, NodeState, PipelineStatus
from node.placement.policy.plans import CLEARLY_FASTER
from node.placement.policy.routing import step_seconds

REQUESTS_PER_REPLICA = 2  # With this many on average, requests slow each other.
CROWDED_SECONDS = 2.0  # How long that must last before a replica is added.
PRESSURE_DECAY = 0.25  # Pressure falls more slowly than it rises, so that bursts add up.
IDLE_SECONDS = 120.0  # After which an automatic replica is unloaded.


@dataclass(frozen=True)
class ReplicaUse:
    """How one ready replica is being used."""

    pipeline: str
    seconds: float  # The predicted time of a decode step for one request.
    requests: int
    idle_seconds: float


def next_pressure(pressure: float, replicas: Sequence[ReplicaUse], elapsed: float) -> float:
    """The recent seconds for which requests have slowed each other, up to CROWDED_SECONDS."""
    is_crowded = sum(each.requests for each in replicas) >= REQUESTS_PER_REPLICA * len(replicas)
    change = elapsed if is_crowded else -PRESSURE_DECAY * elapsed
    return min(max(pressure + change, 0.0), CROWDED_SECONDS)


def would_be_used(seconds: float, replicas: Iterable[ReplicaUse]) -> bool:
    """Whether routing would prefer an idle replica whose step takes `seconds`, at this load.

    One that it would not prefer would only go idle, be unloaded and be added again.
    """
    return all(seconds < step_seconds(r.seconds, max(0, r.requests - 1)) for r in replicas)


def surplus(replicas: Sequence[ReplicaUse], fixed: int | None) -> list[str]:
    """The pipelines to unload: those beyond the `fixed` number, or else those long idle.

    Of automatic replicas one always stays: the first, unless another is clearly faster.
    """
    if fixed:
        return [replica.pipeline for replica in replicas[fixed:]]
    first, fastest = replicas[0], min(replicas, key=lambda replica: replica.seconds)
    stays = fastest if fastest.seconds < CLEARLY_FASTER * first.seconds else first
    return [r.pipeline for r in replicas if r is not stays and r.idle_seconds >= IDLE_SECONDS]


def devices_of(specs: Iterable[PipelineSpec], nodes: Mapping[str, NodeState]) -> set[str]:
    return {nodes[node].device_id for spec in specs for node in spec.nodes if node in nodes}


def nodes_for_replica(
    first: PipelineSpec,
    nodes: Mapping[str, NodeState],
    placements: Collection[PipelineStatus],
    *,
    is_automatic: bool,
) -> set[str]:
    """The nodes that may hold a further replica of the model that `first` runs.

    No node holds two. An automatic one also needs a device to itself, since two copies on one GPU
    are no faster than one, and it would slow a busy model there. It never goes from GPUs to a CPU.
    """
    own = [placement.spec for placement in placements if placement.spec.model == first.model]
    taken = {node for spec in own for node in spec.nodes}
    free = [n for n in nodes.values() if n.id not in taken and n.condition is Condition.WELL]
    if not is_automatic:
        return {node.id for node in free}
    busy = devices_of([*own, *(p.spec for p in placements if p.idle_since is None)], nodes)
    needs_gpu = any(nodes[node].device.kind != "cpu" for node in first.nodes if node in nodes)
    usable = (node for node in free if node.device.kind != "cpu" or not needs_gpu)
    return {node.id for node in usable if node.device_id not in busy}
