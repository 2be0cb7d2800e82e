"""One stage's loaded adapters, and how a forward comes to use one."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from inference.backend.adapters.binding import Swap, bind
from inference.backend.adapters.formats import read_adapter
from inference.backend.base.arrays import Arrays
from inference.backend.base.folders import as_load_failure
from inference.backend.compat.model_conventions import forget_derived_weights
from inference.core.adapters import AdapterNeeds
from inference.core.request import EngineRequest
from inference.core.step import Row
from inference.core.time_sharing import yield_turn

# An empty side input names a step's adapter. So the name travels with the hidden state, and a graph
# that was prebuilt for one adapter has a layout that suits no other.
_INPUT_PREFIX = "adapter:"


def is_adapter_input(name: str) -> bool:
    return name.startswith(_INPUT_PREFIX)


@contextmanager
def applied(swaps: Sequence[Swap]) -> Iterator[None]:
    """Puts an adapter's modules into the model. A graph built meanwhile keeps them."""
    for swap in swaps:
        swap.parent[swap.key] = swap.adapted
    try:
        yield
    finally:
        for swap in swaps:
            swap.parent[swap.key] = swap.original


class AdapterPool:
    """The parts of adapters that apply to one stage's weights, by key.

    It implements `inference.core.adapters.AdapterHolder`, which documents the loading methods.
    """

    def __init__(self, model: Any, weights: Collection[str] | None) -> None:
        """`weights` has the paths of those that the stage holds. None means all."""
        self._model, self._weights = model, weights
        self._loaded: dict[str, list[Swap]] = {}
        self._keys: dict[int, str] = {}  # On the head: by sequence, if it has an adapter.

    def needs(self, folder: Path) -> AdapterNeeds:
        with as_load_failure("The adapter"):
            swaps = self._own_swaps(folder)
        size = sum(array.nbytes for swap in swaps for array in swap.held)
        return AdapterNeeds(size, tuple(name for swap in swaps for name in swap.tensors))

    def load(self, key: str, folder: Path) -> None:
        with as_load_failure("The adapter"):
            swaps = self._own_swaps(folder)
            for swap in swaps:  # One by one, since DoRA's gain is made from a whole dense weight.
                mx.eval(swap.held)
                yield_turn()
        self._loaded[key] = swaps
        mx.clear_cache()

    def unload(self, key: str) -> None:
        self._loaded.pop(key, None)
        forget_derived_weights(self._model)
        mx.clear_cache()

    def admit(self, sequence: int, request: EngineRequest) -> None:
        """On the head: notes a sequence's adapter before its first step."""
        if request.adapter:
            self._keys[sequence] = request.adapter.key

    def free(self, sequence: int) -> None:
        self._keys.pop(sequence, None)

    def side_inputs(self, rows: Sequence[Row]) -> Arrays:
        """On the head: the side input that names the adapter of a step, if it has one."""
        key, *others = {self._keys.get(row.sequence) for row in rows}
        if others:
            raise ValueError("the rows of one step have different adapters")
        return {_INPUT_PREFIX + key: mx.zeros(0)} if key else {}

    def applied(self, side_inputs: Collection[str]) -> AbstractContextManager[None]:
        """Applies the adapter that the names of a step's side inputs ask for, if any."""
        if not (name := next(filter(is_adapter_input, side_inputs), None)):
            return applied(())
        if (swaps := self._loaded.get(name.removeprefix(_INPUT_PREFIX))) is None:
            raise ValueError("its adapter is not loaded")
        return applied(swaps)

    def _own_swaps(self, folder: Path) -> list[Swap]:
        swaps = bind(self._model, read_adapter(folder))
        if self._weights is None:
            return swaps
        # By identity, since a shared module's weights have several paths.
        weights = dict(tree_flatten(self._model.parameters()))
        held = {id(weights[path]) for path in self._weights if path in weights}
        # Experts that stay on disk have no weights, and are offloaded only by their own stage.
        return [s for s in swaps if held & set(map(id, s.base_weights)) or not s.base_weights]
