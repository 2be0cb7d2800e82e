"""Images as a journal holds them."""

from collections.abc import Iterable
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
    return image.stop if (image := _cut_by(images, end)) else end


def chunk_start(images: Iterable[PlacedImage], start: int) -> int:
    return image.start if (image := _cut_by(images, start)) else start


def _cut_by(images: Iterable[PlacedImage], position: int) -> PlacedImage | None:
    uncut = (image for image in images if image.stop - image.start <= LONGEST_UNCUT)
    return next((image for image in uncut if image.start < position < image.stop), None)
