"""How far a load has come."""

from collections.abc import Collection
from dataclasses import dataclass

from node.cluster.messages import NodeState, Placement


@dataclass(frozen=True)
class LoadProgress:
    fraction: float
    seconds_left: float | None


def progress_of(placement: Placement, nodes: Collection[NodeState]) -> LoadProgress:
    """By bytes: those to fetch, then those to read into memory."""
    spec = placement.spec
    leases = [lease for node in nodes for lease in node.leases if lease.pipeline == spec.id]
    transfers = [t for node in nodes for t in node.inventory.transfers if t.model == spec.model]
    if total := sum(transfer.total for transfer in transfers):
        fetched = sum(transfer.done for transfer in transfers) / total
        known = [t.seconds_left for t in transfers if t.seconds_left is not None]
        return LoadProgress(round(fetched, 3), max(known, default=None))
    read = min(1, sum(x.loaded for x in leases) / max(1, sum(f.weights for f in spec.footprints)))
    left = round(placement.loading_seconds * (1 - read) / read, 1) if 0 < read < 1 else None
    return LoadProgress(round(read, 3), left)
