"""Remembers what is slow to work out."""

from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from node.cluster.lifetime import SingleFlight

T = TypeVar("T")


class Memo(Generic[T]):
    """One value for each of the keys last used, made again when its version changes."""

    def __init__(self, keys: int) -> None:
        self._keys = keys
        self._kept: dict[Hashable, tuple[str, T]] = {}  # Least recently used first.
        self._making = SingleFlight[T]()

    def last(self, key: Hashable) -> T | None:
        return self._kept[key][1] if key in self._kept else None

    async def get(
        self, key: Hashable, version: str, make: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        kept = self._kept.get(key)
        if not kept or kept[0] != version:
            kept = version, await self._making.run((key, version), make)
        self._kept.pop(key, None)
        self._kept[key] = kept
        for stale in list(self._kept)[: -self._keys]:
            del self._kept[stale]
        return kept[1]
