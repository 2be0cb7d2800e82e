"""Weights that stay in memory between shards. Importing this module imports no MLX."""

from collections.abc import Collection
from typing import Any, Protocol

from inference.core.spec import ExpertUse


class OffloadedExperts(Protocol):
    """The pool of a stage that leaves experts on disk. Only `use` works off the MLX thread."""

    def use(self) -> ExpertUse: ...

    def resize(self, size: int) -> None:
        """Holds at most `size` bytes of experts from now on."""

    def close(self) -> None: ...


class ResidentWeights:
    """A shard's evaluated weights by path, which the model's next shard need not read again.

    Only `size` may be used off the MLX thread.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, Any] = {}
        self.size = 0  # Bytes.
        self.experts: OffloadedExperts | None = None  # Unlike the rest, no later shard reuses them.

    def keep_only(self, names: Collection[str]) -> list[tuple[str, Any]]:
        """Drops every weight but `names`, and returns those that remain."""
        experts, self.experts = self.experts, None
        if experts:
            experts.close()
        self._arrays = {name: array for name, array in self._arrays.items() if name in names}
        self.size = sum(array.nbytes for array in self._arrays.values())
        return list(self._arrays.items())

    def add(self, name: str, array: Any) -> None:
        if name not in self._arrays:
            self._arrays[name] = array
            self.size += array.nbytes

    def borrow(self, lender: "ResidentWeights") -> None:
        """Refers to the arrays of `lender` too, without copying them."""
        for name, array in lender._arrays.items():
            self.add(name, array)

    def close(self) -> None:
        self.keep_only(())
