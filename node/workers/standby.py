"""Readies a node that holds no stage to replace one that is lost."""

import asyncio

from inference.backend.gateway import Backend
from node.cluster.messages import Phase
from node.cluster.view import ClusterView


async def stand_by(view: ClusterView, backend: Backend) -> None:
    """Import the model libraries once any node serves a model, and not during a failover.

    The imports hold up the MLX thread, so they wait until this node has no stage. Never returns.
    """

    def is_spare() -> bool:
        return not view.own.leases and any(p.phase is Phase.READY for p in view.placements())

    await view.until(is_spare)
    await backend.import_loader()
    await asyncio.Future()
