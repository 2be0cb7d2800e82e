"""A prefix's tokens as bytes, and the names of its blocks."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from inference.images import PlacedImage
from inference.operations import Block

WIDTH = 8  # Bytes to a token.


def key_of(
    tokens: Sequence[int], images: Sequence[PlacedImage] = (), *, sees_later_images: bool = False
) -> bytes:
    """An image's tokens are replaced by a negative number that names its content."""
    key = np.array(tokens, "<i8")
    for image in images:
        key[image.start : image.stop] = -1 - int(image.digest[:15], 16)
    if sees_later_images and images:
        everything = " ".join(f"{image.start} {image.digest}" for image in images)
        key[0] = -1 - int(_digest(everything, key[0].tobytes())[:15], 16)
    return key.tobytes()


def shared_length(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // WIDTH
    differs = np.frombuffer(one, "<i8", count) != np.frombuffer(other, "<i8", count)
    return int(differs.argmax()) if differs.any() else count


class Chain:
    """Cuts keys into trunks of `size` tokens and a shorter tip, named by all that precedes them."""

    def __init__(self, salt: str, size: int) -> None:
        self.root, self.size = _digest(salt, b""), size

    def trunks(self, key: bytes) -> list[Block]:
        trunks: list[Block] = []
        for stop in range(self.size, len(key) // WIDTH + 1, self.size):
            name = _digest(self._last(trunks), key[(stop - self.size) * WIDTH : stop * WIDTH])
            trunks.append(Block(name, stop - self.size, stop, is_tip=False))
        return trunks

    def tip(self, key: bytes, trunks: Sequence[Block], stop: int) -> Block:
        """Its name shows its parent and end, so that a list of names is an index."""
        before = trunks[: stop // self.size]
        parent, start = self._last(before), len(before) * self.size
        name = f"{parent}-{stop}-{_digest(parent, key[start * WIDTH : stop * WIDTH])}"
        return Block(name, start, stop, is_tip=True)

    def among(self, key: bytes, names: set[str], *, trims: bool) -> Iterator[list[Block]]:
        """The prefixes of `key` that the blocks called `names` make, longest first."""
        trunks = self.trunks(key)
        if trims:
            trunks = trunks[: next((i for i, t in enumerate(trunks) if t.id not in names), None)]
        parents, reach = {self.root, *(trunk.id for trunk in trunks)}, len(key) // WIDTH
        parts = (name.split("-") for name in names)
        stops = {int(p[1]) for p in parts if len(p) == 3 and p[0] in parents and p[1].isdecimal()}
        for stop in sorted((stop for stop in stops if stop <= reach), reverse=True):
            tip = self.tip(key, trunks, stop)
            if tip.id in names and (not trims or tip.start == len(trunks) * self.size):
                yield [*trunks[: stop // self.size], tip]
        if trims and trunks:
            yield trunks

    def _last(self, trunks: Sequence[Block]) -> str:
        return trunks[-1].id if trunks else self.root


def _digest(parent: str, tokens: bytes) -> str:
    return hashlib.blake2b(parent.encode() + tokens, digest_size=16).hexdigest()
