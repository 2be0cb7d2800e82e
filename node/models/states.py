"""What a node has of each model, as users are told, from the inventory that it announces."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from node.cluster.inventory import Inventory, ModelCopy, Place, preferred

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
