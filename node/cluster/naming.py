"""From the name that a client gives to a model's id."""

from inference.failure import Failure, Kind
from node.cluster.view import ClusterView


class Naming:
    def __init__(self, view: ClusterView) -> None:
        self._view = view

    def resolve(self, model: str | None) -> str:
        """The id to use for the one that a client gave, if it gave any."""
        if model and model.strip():
            return model.strip()
        defaults = [node.default_model for node in self._view.nodes.values() if node.default_model]
        loaded = sorted({placement.spec.model for placement in self._view.placements()})
        if defaults or len(loaded) == 1:
            return (defaults or loaded)[0]
        message = "model: name one (see /v1/models), or start the node with --model."
        raise Failure(Kind.INVALID, message, "model")
