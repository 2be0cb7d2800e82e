"""Moves idle models to nodes that have joined, where that is clearly faster."""

from inference.tasks import within
from node.cluster.messages import Phase
from node.cluster.placer import Placer
from node.cluster.view import ClusterView

SETTLE_SECONDS = 30.0  # A node that comes and goes never gets a model.
LOOK_SECONDS = 5.0


async def rebalance(view: ClusterView, placer: Placer) -> None:
    """Each pipeline is weighed once for each join."""
    known, due = set(view.nodes), set[str]()

    def members_differ() -> bool:
        return view.nodes.keys() != known

    while True:
        joined = False
        while await within(SETTLE_SECONDS if joined else LOOK_SECONDS, view.until(members_differ)):
            joined, known = joined or bool(view.nodes.keys() - known), set(view.nodes)
        placements = {placement.spec.id: placement for placement in view.placements()}
        due = set(placements) if joined else due & placements.keys()
        for placement in [placements[pipeline] for pipeline in sorted(due)]:
            if placement.phase is Phase.READY and placement.idle_since is not None:
                due.discard(placement.spec.id)
                if placer.is_own(placement.spec.model):
                    await placer.move_if_faster(placement.spec)
