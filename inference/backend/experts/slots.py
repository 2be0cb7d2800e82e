"""One block's slots: which expert is in each, and the arrays that hold them.

Each block has its own. One LRU for all layers would, as the layers take turns, evict each expert
just before it is needed again.
"""

from collections import OrderedDict
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from inference.backend.base.arrays import as_numpy
from inference.backend.base.device import device_kind
from inference.backend.experts.discovery import ExpertBlock, WeightKey
from inference.backend.experts.reader import ReadExpert, Weights

# The experts on their way to the device at once: an eighth of a block's, or at most so many.
MOST_IN_BATCH, BATCH_SHARE = 16, 1 / 8
_UNSIGNED = {dtype.size: dtype for dtype in (mx.uint8, mx.uint16, mx.uint32, mx.uint64)}


def batch_size(block: ExpertBlock) -> int:
    return min(max(1, int(block.count * BATCH_SHARE)), MOST_IN_BATCH)


class SlotTable:
    """Which expert is in which slot of a block, least recently used first."""

    def __init__(self) -> None:
        self.slots = OrderedDict[int, int]()
        self.capacity = 0

    def make_room(self, needed: Sequence[int]) -> dict[int, int]:
        """Marks a step's experts as used, and empties a slot for each missing one while any can be.

        `needed` has the most used last. The caller adds an expert to `slots` once it is loaded.
        """
        for expert in needed:
            if expert in self.slots:
                self.slots.move_to_end(expert)
        if not (missing := [expert for expert in needed if expert not in self.slots]):
            return {}
        free = sorted(set(range(self.capacity)).difference(self.slots.values()))
        unneeded = len(self.slots) - (len(needed) - len(missing))
        for _ in range(min(unneeded, len(missing) - len(free))):
            free.append(self.slots.popitem(last=False)[1])
        return dict(zip(missing[max(0, len(missing) - len(free)) :], free, strict=False))

    def resize(self, capacity: int) -> list[int]:
        """Keeps the most recent experts, in the first slots. Returns their former slots."""
        kept = list(self.slots.items())[max(0, len(self.slots) - capacity) :]
        self.slots = OrderedDict((expert, slot) for slot, (expert, _) in enumerate(kept))
        self.capacity = capacity
        return [slot for _, slot in kept]


class SlotWeights:
    """A block's weights, indexed by slot.

    Where the device shares the host's memory, an expert is written straight into them, through
    NumPy. Otherwise MLX copies it, twice more.
    """

    def __init__(self, block: ExpertBlock) -> None:
        self.arrays: Weights = {}
        self._block, self._views = block, dict[WeightKey, np.ndarray]()
        selections = block.select(0, block.weights).values()
        self._is_direct = device_kind() != "cuda" and all(each.can_copy for each in selections)
        self._lazy_results: list[mx.array] = []
        self._queued = 0  # Experts that MLX has yet to copy.

    def resize(self, capacity: int, kept: list[int]) -> None:
        """Moves the slots `kept` to the front. One weight at a time, which takes little memory."""
        self._views, self._lazy_results = {}, []
        for key, weight in self._block.weights.items():
            if kept:  # The slots beyond those kept get any values.
                sources = mx.array(kept + kept[:1] * (capacity - len(kept)))
                self.arrays[key] = self.arrays[key][sources]
            else:
                self.arrays[key] = mx.zeros((capacity, *weight.shape[1:]), weight.dtype)
            mx.eval(self.arrays[key])
            mx.synchronize()  # The old array is freed only some time after the result.
            if self._is_direct and capacity:
                self._views[key] = as_numpy(self.arrays[key].view(_UNSIGNED[weight.dtype.size]))

    def note_result(self, result: mx.array) -> None:
        """Notes a lazy array that is computed from the slots as they are."""
        self._lazy_results.append(result)

    def finish_results(self) -> None:
        """Computes those arrays, which a write would change. A router has mostly done so."""
        results, self._lazy_results = self._lazy_results, []
        mx.eval(results)

    def write(self, slot: int, expert: ReadExpert) -> None:
        """Fills a slot. The device must be idle, and `finish_results` must have been called."""
        if self._is_direct:
            for key, selection in expert.selections.items():
                selection.copy_into(self._views[key][slot : slot + 1], expert.data)
            return
        self._queued += 1
        for key, weight in expert.weights().items():
            self.arrays[key][slot : slot + 1] = weight
        if self._queued >= batch_size(self._block):
            # Not async_eval: MLX updates an array in place only if no queued work refers to it.
            mx.eval(self.arrays)
            mx.synchronize()
            self._queued = 0
