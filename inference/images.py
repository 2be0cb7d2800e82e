"""Images as a journal holds them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# Some models' image tokens attend to each other, so must share a step. Theirs are all shorter.
LONGEST_UNCUT = 2048


@dataclass(frozen=True)
class PlacedImage:
    """An image's file, and the prompt's tokens [start, stop) that stand for it."""

    data: bytes
    digest: str
    start: int
    stop: int


def chunk_end(images: Iterable[PlacedImage], end: int) -> int:
    """`end`, or the end of the image that it would cut."""
    uncut = (image for image in images if image.stop - image.start <= LONGEST_UNCUT)
    return next((image.stop for image in uncut if image.start < end < image.stop), end)


def prefix_key(tokens: Sequence[int], images: Iterable[PlacedImage]) -> tuple[int, ...]:
    """`tokens`, with each image's replaced by a negative number that names its content."""
    key = list(tokens)
    for image in images:
        span = slice(image.start, image.stop)
        key[span] = [-1 - int(image.digest[:15], 16)] * len(key[span])
    return tuple(key)
