"""A place to which one sequence's cache can be taken back."""

import copy

from inference.backend.slots import Slots, parts, plain_places


class Checkpoint:
    """Plain KV is trimmed. The rest is copied, which costs memory only once it changes."""

    def __init__(self, slots: Slots, length: int) -> None:
        self.length, plain = length, plain_places(slots, length)
        others = {place: vars(part) for place, part in parts(slots).items() if place not in plain}
        self._others = copy.deepcopy(others)

    def restore(self, slots: Slots, length: int) -> None:
        """`length` may be past the checkpoint's own only if all that the cache holds is plain."""
        for place, part in parts(slots).items():
            if place in self._others:
                vars(part).clear()
                vars(part).update(copy.deepcopy(self._others[place]))
            else:
                part.trim(part.offset - length)
