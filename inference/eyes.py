"""Puts images into a prompt, at the ingress. Each is processed once, however many turns follow."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from inference.failure import Failure, Kind
from inference.images import PlacedImage
from inference.request import Tokens

MAX_IMAGES = 256
SPELLINGS_KEPT = 1024


@dataclass(frozen=True)
class Spelling:
    """What a model's processor writes for one image."""

    text: str
    core: Tokens  # From its first special token to its last: these merge with no neighbour.


@dataclass
class Eyes:
    template: str | None  # The processor's chat template.
    needs_parts: bool  # Whether it takes a message's content only as a list.
    mark: str  # What it writes for an image.
    spell: Callable[[bytes], Spelling]
    vocabulary: int
    filler: int  # For image tokens that lie past the vocabulary. The head restores them.
    _spellings: dict[str, Spelling] = field(default_factory=dict)  # Least recently used first.
    _lock: threading.Lock = field(default_factory=threading.Lock)  # One decoded image at a time.

    def unreadable(self, images: Sequence[bytes]) -> set[bytes]:
        if len(images) > MAX_IMAGES:
            raise Failure(Kind.TOO_LARGE, f"A chat may have {MAX_IMAGES} images.", "messages")
        refused = set()
        for data in dict.fromkeys(images):
            try:
                self._spelling(hashlib.sha256(data).hexdigest(), data)
            except Failure:
                refused.add(data)
        return refused

    def encode(
        self, text: str, images: Sequence[bytes], encode: Callable[[str], Tokens]
    ) -> tuple[Tokens, tuple[PlacedImage, ...]]:
        first, *pieces = text.split(self.mark)
        if len(pieces) != len(images):
            message = (
                f"The prompt has {len(pieces)} image places for {len(images)} images. Either its "
                f"text contains {self.mark!r}, or this model takes no images from that role."
            )
            raise Failure(Kind.INVALID, message, "messages")
        digests = [hashlib.sha256(data).hexdigest() for data in images]
        spellings = list(map(self._spelling, digests, images))
        whole = first + "".join(s.text + piece for s, piece in zip(spellings, pieces, strict=True))
        tokens, stop, placed = encode(whole), 0, []
        for data, digest, spelling in zip(images, digests, spellings, strict=True):
            start = _find(tokens, spelling.core, stop)
            stop = start + len(spelling.core)
            placed.append(PlacedImage(data, digest, start, stop))
        return tuple(t if t < self.vocabulary else self.filler for t in tokens), tuple(placed)

    def _spelling(self, digest: str, data: bytes) -> Spelling:
        with self._lock:
            known = self._spellings.pop(digest, None)
            self._spellings[digest] = known or self.spell(data)
            if len(self._spellings) > SPELLINGS_KEPT:
                del self._spellings[next(iter(self._spellings))]
            return self._spellings[digest]


def _find(tokens: Tokens, core: Tokens, start: int) -> int:
    start = tokens.index(core[0], start)
    while tokens[start : start + len(core)] != core:
        start = tokens.index(core[0], start + 1)
    return start
