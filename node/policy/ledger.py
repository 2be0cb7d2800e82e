"""One node's account of its memory."""

from collections.abc import Collection


class Ledger:
    """A lease may be granted on memory that others, about to be evicted for it, still hold.

    So a placer can have every node's word before it evicts anything.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.sizes: dict[str, int] = {}  # By pipeline.
        self._heirs: dict[str, str] = {}

    @property
    def used(self) -> int:
        return _used(self.sizes, self._heirs)

    def grant(self, pipeline: str, size: int, replacing: Collection[str] = ()) -> bool:
        """Make or resize a lease. Until they are released, `replacing` keep their memory."""
        heirs = {old: heir for old, heir in self._heirs.items() if heir != pipeline}
        for old in self.sizes.keys() & replacing:
            if old != pipeline and old not in heirs.values() and pipeline not in heirs:
                heirs.setdefault(old, pipeline)
        sizes = self.sizes | {pipeline: size}
        if _used(sizes, heirs) > self.budget:
            return False
        self.sizes, self._heirs = sizes, heirs
        return True

    def release(self, pipeline: str) -> None:
        del self.sizes[pipeline]
        self._heirs = {
            old: heir for old, heir in self._heirs.items() if pipeline not in (old, heir)
        }


def _used(sizes: dict[str, int], heirs: dict[str, str]) -> int:
    return sum(
        max(size, sum(sizes[old] for old, heir in heirs.items() if heir == pipeline))
        for pipeline, size in sizes.items()
        if pipeline not in heirs
    )
