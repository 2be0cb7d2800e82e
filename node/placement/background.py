"""Placement that no request asks for: preloading models, and moving them when nodes join."""

import logging

from inference.core.concurrency import race, within
from inference.core.failures import as_failure
from node.cluster.messages import Phase
from node.cluster.view import ClusterView
from node.models.resolver import ModelResolver
from node.placement.placer import Placer
from node.settings.sync import Settings

log = logging.getLogger(__name__)

SETTLE_SECONDS = 30.0  # Members must be stable this long, so a flapping node gets no model.
POLL_SECONDS = 5.0


async def preload(
    view: ClusterView, settings: Settings, resolver: ModelResolver, placer: Placer
) -> None:
    """Load --model once, and keep pinned models loaded with their current files.

    A load that fails is tried again when the members, their models or the pins change.
    """

    def snapshot() -> object:
        models = {node.id: node.inventory.models for node in view.nodes.values()}
        ready = (p.spec for p in view.placements() if p.phase is Phase.READY)
        placed = {spec.model for spec in ready if not placer.is_outdated(spec)}
        return models, [(model, model in placed) for model in settings.pinned()]

    async def load(name: str) -> bool:
        try:
            await placer.pipeline(await resolver.checked_base(name))
        except Exception as error:  # noqa: BLE001 (no model's files may end the node)
            log.warning("%r is not loaded yet: %s", name, as_failure(error))
            return False
        return True

    startup_model = view.own.default_model
    await view.until(lambda: len(view.nodes) >= view.own.min_nodes)
    while True:
        before = snapshot()
        if startup_model and await load(startup_model):
            startup_model = None
        for model in settings.pinned():
            await load(model)
        while snapshot() == before:
            await race(view.changed(), settings.changed())


async def rebalance(view: ClusterView, placer: Placer) -> None:
    """After a node joins, move each pipeline if that is clearly faster, or --min-nodes asks.

    A pipeline is reviewed once for each join, when it is next idle.
    """
    known, to_review = set(view.nodes), set[str]()

    def members_differ() -> bool:
        return view.nodes.keys() != known

    while True:
        joined = False
        while await within(SETTLE_SECONDS if joined else POLL_SECONDS, view.until(members_differ)):
            joined, known = joined or bool(view.nodes.keys() - known), set(view.nodes)
        placements = {placement.spec.id: placement for placement in view.placements()}
        to_review = set(placements) if joined else to_review & placements.keys()
        for placement in [placements[pipeline] for pipeline in sorted(to_review)]:
            if placement.phase is Phase.READY and placement.idle_since is not None:
                to_review.discard(placement.spec.id)
                if placer.is_placer_of(placement.spec.model):
                    await placer.move_if_better(placement.spec)
