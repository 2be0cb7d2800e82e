"""Keeps pinned models loaded, and loads --model once."""

import logging

from inference.failure import Failure
from inference.tasks import race
from node.cluster.messages import Phase
from node.cluster.naming import Naming
from node.cluster.placer import Placer
from node.cluster.settings import Settings
from node.cluster.view import ClusterView

log = logging.getLogger(__name__)


async def preload(view: ClusterView, settings: Settings, naming: Naming, placer: Placer) -> None:
    """What cannot be loaded is tried again when members, their models or the pins change."""

    def situation() -> object:
        models = {node.id: node.inventory.models for node in view.nodes.values()}
        placed = {p.spec.model for p in view.placements() if p.phase is Phase.READY}
        return models, [(model, model in placed) for model in settings.pinned()]

    async def load(name: str) -> bool:
        try:
            await placer.pipeline(naming.resolve(name))
        except Failure as failure:
            log.warning("%r is not loaded yet: %s", name, failure)
            return False
        return True

    at_start = view.own.default_model
    await view.until(lambda: len(view.nodes) >= view.own.min_nodes)
    while True:
        before = situation()
        if at_start and await load(at_start):
            at_start = None
        for model in settings.pinned():
            await load(model)
        while situation() == before:
            await race(view.changed(), settings.changed())
