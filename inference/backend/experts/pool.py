"""The experts that a stage holds in memory, and computing with them in place of whole stacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from inference.backend.base.arrays import as_numpy
from inference.backend.experts.discovery import ExpertBlock, StackSubstitute
from inference.backend.experts.reader import ExpertReader, ReadExpert, Weights
from inference.backend.experts.slots import SlotTable, SlotWeights, batch_size
from inference.core.spec import ExpertUse
from inference.core.time_sharing import yield_turn

FEW_ROUTES = 64  # With fewer than this, a block does not sort its inputs by expert.


class BlockSlots:
    """One block's resident experts. It replaces the stacks of `module`, and computes for them."""

    def __init__(
        self, block: ExpertBlock, module: Any, reader: ExpertReader, on_routed: Callable[[], None]
    ) -> None:
        self.block, self.table, self._reader = block, SlotTable(), reader
        self._on_routed = on_routed
        self.hits = self.misses = 0
        self._weights = SlotWeights(block)
        self._stacks = {name: module[name] for name in block.stacks}
        self._blanks = {(stack, name): module[stack][name] for stack, name in block.weights}
        self._small: Weights = {}  # Such as biases. They are whole, and indexed by expert.
        self._routed: mx.array | None = None  # The indices that the slots were last filled for.
        for name, stack in self._stacks.items():
            module[name] = StackSubstitute(stack, partial(self._compute, name))
            for key, weight in stack.parameters().items():
                if (name, key) not in block.weights and weight.shape[:1] == (block.count,):
                    self._small[name, key] = weight

    def resize(self, capacity: int) -> None:
        if capacity == self.table.capacity:
            return
        self._routed = None
        try:
            self._weights.resize(capacity, kept=self.table.resize(capacity))
        except RuntimeError:  # Out of memory, with some of the weights in the new order.
            self.table, self._weights = SlotTable(), SlotWeights(self.block)
            raise

    def _compute(self, name: str, x: mx.array, indices: mx.array) -> mx.array:
        """What the stack `name` would return. `x` is `[..., rows, inputs]`."""
        experts = as_numpy(indices)  # Which runs the model up to its router.
        if indices is not self._routed:  # The stacks of a block are called with the same array.
            self._on_routed()
            yield_turn()
            self._fill_slots(experts)
            self._routed = indices
        slot_of, in_slots = np.full(self.block.count, -1), np.zeros(self.table.capacity, np.uint32)
        for expert, slot in self.table.slots.items():
            slot_of[expert], in_slots[slot] = slot, expert
        slots = slot_of[experts]
        resident = {key: weight for key, weight in self._weights.arrays.items() if key[0] == name}
        if slots.size >= FEW_ROUTES or (slots < 0).any():
            return self._compute_in_parts(name, x, experts, slots, resident, in_slots)
        result = self._apply(name, resident, in_slots, x, slots, is_sorted=False)
        self._weights.note_result(result)
        return result

    def _fill_slots(self, experts: np.ndarray) -> None:
        needed, uses = np.unique(experts, return_counts=True)
        by_use = needed[uses.argsort(kind="stable")].tolist()
        hits = sum(expert in self.table.slots for expert in by_use)
        self.hits, self.misses = self.hits + hits, self.misses + len(by_use) - hits
        self._weights.finish_results()
        if not (emptied := self.table.make_room(by_use)):
            return
        mx.synchronize()
        with closing(self._reader.read(self.block, emptied, self.block.weights)) as loaded:
            for (expert, slot), read in zip(emptied.items(), loaded, strict=True):
                self._weights.write(slot, read)
                self.table.slots[expert] = slot

    def _compute_in_parts(
        self,
        name: str,
        x: mx.array,
        experts: np.ndarray,
        slots: np.ndarray,
        resident: Weights,
        in_slots: np.ndarray,
    ) -> mx.array:
        """Computes with the resident experts, and then with the others as they pass through memory.

        A *route* is one pair of an input and an expert.
        """
        shape = np.broadcast_shapes(x.shape[:-2], experts.shape)
        inputs = x.reshape(-1, *x.shape[-2:])
        input_of, experts, slots = (
            np.broadcast_to(each, shape).ravel()
            for each in (np.arange(len(inputs)).reshape(x.shape[:-2]), experts, slots)
        )
        result: mx.array | None = None

        def add(weights: Weights, held: np.ndarray, places: np.ndarray) -> None:
            """Computes the routes that have a place among `weights`, which hold experts `held`."""
            nonlocal result
            routes = np.flatnonzero(places >= 0)
            routes = routes[places[routes].argsort(kind="stable")]
            own = inputs[mx.array(input_of[routes])]
            part = self._apply(name, weights, held, own, places[routes], is_sorted=True)
            if result is None:
                result = mx.zeros((len(places), *part.shape[1:]), part.dtype)
            mx.eval(result)  # So that the device is never more than one batch behind.
            result[mx.array(routes)] = part
            mx.async_eval(result)

        if (slots >= 0).any():
            add(resident, in_slots, slots)
        missing = np.unique(experts[slots < 0])
        size = batch_size(self.block)
        keys = [key for key in self.block.weights if key[0] == name]
        with closing(self._reader.read(self.block, missing.tolist(), keys)) as loaded:
            for first in range(0, len(missing), size):
                batch, place_of = missing[first : first + size], np.full(self.block.count, -1)
                place_of[batch] = range(len(batch))
                add(_stacked(islice(loaded, len(batch))), batch, place_of[experts])
        assert result is not None
        return result.reshape(*shape, *result.shape[1:])

    def _apply(
        self,
        name: str,
        weights: Weights,
        held: np.ndarray,
        x: mx.array,
        places: np.ndarray,
        *,
        is_sorted: bool,
    ) -> mx.array:
        """Calls the model's own stack as if it had only the experts `held`, in `weights`."""
        stack = self._stacks[name]
        small = {key: w[mx.array(held)] for key, w in self._small.items() if key[0] == name}
        dict.update(stack, {key[1]: weight for key, weight in (weights | small).items()})
        result: mx.array = stack(x, mx.array(places.astype(np.uint32)), sorted_indices=is_sorted)
        dict.update(stack, {key[1]: self._blanks[key] for key in weights})
        return result


def _stacked(experts: Iterable[ReadExpert]) -> Weights:
    every = [expert.weights() for expert in experts]
    return {key: mx.concatenate([weights[key] for weights in every]) for key in every[0]}


class ExpertPool:
    """A stage's resident experts. It begins with no room: `resize` gives it some.

    It implements `inference.backend.loader.resident.OffloadedExperts`.
    """

    def __init__(
        self,
        blocks: Sequence[ExpertBlock],
        modules: Mapping[str, Any],
        reader: ExpertReader,
        on_routed: Callable[[], None],
    ) -> None:
        """Takes over `reader`, and `blocks` in the model whose `modules`, by path, are given.

        The weights that the blocks name must be placeholders, and all others loaded.
        `on_routed` is called whenever a forward has been evaluated up to a router.
        """
        self._reader = reader
        self._blocks = [
            BlockSlots(block, modules[block.path], self._reader, on_routed) for block in blocks
        ]

    def use(self) -> ExpertUse:
        blocks = self._blocks
        return ExpertUse(
            sum(each.table.capacity * each.block.expert_bytes for each in blocks),
            sum(each.hits for each in blocks),
            sum(each.misses for each in blocks),
            self._reader.bytes_read,
        )

    def resize(self, size: int) -> None:
        """Gives every block the same share of its experts, and what is left over to the first."""
        blocks = [each.block for each in self._blocks]
        total = sum(block.count * block.expert_bytes for block in blocks)
        capacities = [block.count * min(size, total) // total for block in blocks]
        left = size - sum(n * b.expert_bytes for n, b in zip(capacities, blocks, strict=True))
        for each, capacity in zip(self._blocks, capacities, strict=True):
            gets_more = capacity < each.block.count and left >= each.block.expert_bytes
            left -= gets_more * each.block.expert_bytes
            each.resize(capacity + gets_more)
            yield_turn()

    def close(self) -> None:
        self._reader.close()
        for each in self._blocks:
            each.resize(0)
