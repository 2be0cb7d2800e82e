"""What each node has of each model, as lists show it, from the inventories that nodes announce."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from node.cluster.inventory import Inventory, ModelCopy, Place, preferred
from node.cluster.messages import NodeState

CopyState = Literal["none", "partial", "downloading", "failed", "whole"]


@dataclass(frozen=True)
class CopyStatus:
    """One model's files on one node, over all of its copies there. Its fields are JSON's."""

    state: CopyState = "none"
    place: Place | None = None  # Of the copy that the node would use.
    size: int = 0  # The bytes of that copy once it is whole.
    disk: int = 0  # The bytes of all copies now.
    removable: int = 0  # The part of `disk` that is in the store.
    error: str | None = None  # Why the last download failed.


class NodeDisks:
    """The model files of some nodes, as JSON. Each entry has its node's id and name."""

    def __init__(self, nodes: Iterable[NodeState]) -> None:
        self._nodes = sorted(nodes, key=lambda node: (node.name, node.id))
        self._statuses = {node.id: copy_statuses(node.inventory) for node in self._nodes}
        self.models = {model for statuses in self._statuses.values() for model in statuses}

    def copies(self, model: str) -> list[dict[str, Any]]:
        """What each node has of `model`, even if that is nothing."""
        return [
            _entry(node, **vars(self._statuses[node.id].get(model, CopyStatus())))
            for node in self._nodes
        ]

    def stores(self) -> list[dict[str, Any]]:
        """The bytes that each node has downloaded."""
        return [
            _entry(node, disk=sum(each.removable for each in self._statuses[node.id].values()))
            for node in self._nodes
        ]

    def skipped(self) -> list[dict[str, Any]]:
        return [_entry(n, **vars(each)) for n in self._nodes for each in n.inventory.skipped]


def _entry(node: NodeState, **fields: Any) -> dict[str, Any]:
    return {"node": node.id, "name": node.name, **fields}


def copy_statuses(inventory: Inventory) -> dict[str, CopyStatus]:
    """The status of each model of which the node has files, a download or a failed download."""
    copies = defaultdict[str, list[ModelCopy]](list)
    for copy in inventory.copies:
        copies[copy.model].append(copy)
    downloading = {transfer.model for transfer in inventory.transfers}
    return {
        model: _status(copies[model], model in downloading, inventory.failures.get(model))
        for model in {*copies, *downloading, *inventory.failures}
    }


def _status(copies: Sequence[ModelCopy], is_downloading: bool, error: str | None) -> CopyStatus:
    best, shares = preferred(copies), {copy.share for copy in copies}
    state: CopyState = "partial" if "part" in shares else "none"
    if is_downloading:
        state = "downloading"
    elif best and best.share == "whole":
        state = "whole"
    elif error:
        state = "failed"
    return CopyStatus(
        state,
        best.place if best else None,
        best.size if best else 0,
        sum(copy.disk for copy in copies),
        sum(copy.disk for copy in copies if copy.place == "store"),
        error if state == "failed" else None,
    )
