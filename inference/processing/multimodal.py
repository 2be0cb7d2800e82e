"""A prompt's images, video and audio at the ingress: expands each file to placeholder tokens."""

import hashlib
import io
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from cachetools import LRUCache, TTLCache
from pi_heif import register_heif_opener
from PIL import Image, ImageOps

from inference.core.failures import Failure, FailureKind
from inference.core.request import MediaFile, Modality, PlacedMedia, Tokens

MAX_FILES: dict[Modality, int] = {"image": 256, "video": 16, "audio": 64}  # In one chat.
PLACEHOLDER_CACHE_SIZE = 1024  # Files.
REFUSAL_SECONDS = 60  # For this long, a file that was refused is not decoded again.

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "HEIF")
MAX_PIXELS = 64_000_000  # A 48-megapixel photo fits.

# A processor's arrays for one video can take over a gigabyte, so all of a node's models take turns.
_video_lock = threading.Lock()

register_heif_opener()


@dataclass(frozen=True)
class Mark:
    """The type of content part that stands for a file, and the text that the template writes."""

    part_type: Modality  # "image" for a video too, if the model takes its frames as images.
    text: str


@dataclass(frozen=True)
class Placeholder:
    """The text and tokens that a model's processor puts in the prompt for one file."""

    text: str
    token_ids: Tokens  # From its first special token to its last, which no neighbour merges with.
    cuts: tuple[int, ...] = ()  # As in PlacedMedia.


@dataclass
class MultiModalProcessor:
    """Tokenizes one model's prompts with media. Each file is processed once, for all turns.

    Tenants share no result, since a quick answer would show that another had sent the file.
    """

    template: str | None  # The chat template of the model's processor.
    needs_parts: bool  # Whether the template takes a message's content only as a list of parts.
    marks: Mapping[Modality, Mark]  # For each modality that the model takes.
    make_placeholder: Callable[[MediaFile], Placeholder]  # Runs the processor.
    vocabulary: int  # The number of token ids.
    filler_token: int  # Replaces tokens past the vocabulary, until the head restores them.
    _placeholders: LRUCache[str, Placeholder] = field(  # By the file's digest.
        default_factory=lambda: LRUCache(PLACEHOLDER_CACHE_SIZE)
    )
    _refusals: TTLCache[str, tuple[FailureKind, str]] = field(
        default_factory=lambda: TTLCache(PLACEHOLDER_CACHE_SIZE, REFUSAL_SECONDS)
    )
    _cache_lock: threading.Lock = field(default_factory=threading.Lock)
    # Keeps at most one decoded file in memory. A chat whose files are cached does not wait for it.
    _decoding_lock: threading.Lock = field(default_factory=threading.Lock)

    def unreadable(self, files: Sequence[MediaFile], tenant: str = "") -> set[MediaFile]:
        """Those of `files` that cannot be decoded, or that the model's processor rejects."""
        for modality, count in Counter(file.modality for file in files).items():
            if modality in self.marks and count > MAX_FILES[modality]:
                message = f"A chat may have {MAX_FILES[modality]} {modality} files."
                raise Failure(FailureKind.TOO_LARGE, message, "messages")
        failed = {file for file in files if file.modality not in self.marks}
        for file in dict.fromkeys(file for file in files if file not in failed):
            try:
                self._placeholder(_digest(file, tenant), file)
            except Failure:
                failed.add(file)
        return failed

    def encode(
        self,
        text: str,
        files: Sequence[MediaFile],
        encode: Callable[[str], Tokens],
        tenant: str = "",
    ) -> tuple[Tokens, tuple[PlacedMedia, ...]]:
        """The tokens of `text` with each mark expanded, and where each file lies in them."""
        any_mark = "|".join(re.escape(mark.text) for mark in self.marks.values())
        first, *rest = re.split(f"({any_mark})", text)
        found, pieces = rest[::2], rest[1::2]
        if found != [self.marks[file.modality].text for file in files]:
            message = (
                f"The prompt's {len(found)} places for media do not match its {len(files)} files. "
                "Either its text contains the model's mark for one, or this model takes none from "
                "that role or in that order."
            )
            raise Failure(FailureKind.INVALID, message, "messages")
        digests = [_digest(file, tenant) for file in files]
        placeholders = list(map(self._placeholder, digests, files))
        expanded = first + "".join(
            p.text + piece for p, piece in zip(placeholders, pieces, strict=True)
        )
        tokens, stop, placed = encode(expanded), 0, []
        for file, digest, placeholder in zip(files, digests, placeholders, strict=True):
            start = _find(tokens, placeholder.token_ids, stop)
            stop = start + len(placeholder.token_ids)
            placed.append(PlacedMedia(file, digest, start, stop, placeholder.cuts))
        return tuple(t if t < self.vocabulary else self.filler_token for t in tokens), tuple(placed)

    def _placeholder(self, digest: str, file: MediaFile) -> Placeholder:
        if cached := self._cached(digest):
            return cached
        with _video_lock if file.modality == "video" else nullcontext(), self._decoding_lock:
            if cached := self._cached(digest):
                return cached
            try:
                placeholder = self.make_placeholder(file)
            except Failure as refusal:
                with self._cache_lock:
                    self._refusals[digest] = refusal.kind, refusal.message
                raise
            with self._cache_lock:
                self._placeholders[digest] = placeholder
            return placeholder

    def _cached(self, digest: str) -> Placeholder | None:
        with self._cache_lock:
            if refusal := self._refusals.get(digest):
                raise Failure(*refusal, "messages")
            return self._placeholders.get(digest)


def check_modalities(processor: MultiModalProcessor | None, files: Sequence[MediaFile]) -> None:
    """Raises a Failure if the model with this `processor`, or with none, cannot take `files`."""
    plurals = {"image": "images", "video": "video", "audio": "audio"}
    taken = list(processor.marks) if processor else []
    if file := next((file for file in files if file.modality not in taken), None):
        listed = ", ".join(["text", *(plurals[each] for each in taken)])
        message = f"messages: this model takes no {plurals[file.modality]}. It takes: {listed}."
        raise Failure(FailureKind.INVALID, message, "messages")


def _digest(file: MediaFile, tenant: str) -> str:
    """What every cache knows a file by. It may be sent as video and as audio, so that counts.

    With no tenant, an image's is of its bytes alone, which is how the prefix cache has it on disk.
    """
    digest = hashlib.sha256(b"" if file.modality == "image" else file.modality.encode())
    digest.update(file.data)
    if tenant:
        digest = hashlib.sha256(f"{tenant} {digest.hexdigest()}".encode())
    return digest.hexdigest()


def _find(tokens: Tokens, token_ids: Tokens, start: int) -> int:
    """The first index from `start` on at which `token_ids` occur in `tokens`."""
    start = tokens.index(token_ids[0], start)
    while tokens[start : start + len(token_ids)] != token_ids:
        start = tokens.index(token_ids[0], start + 1)
    return start


def decode_image(data: bytes) -> Image.Image:
    """Upright RGB pixels, of an animation's first frame. Transparency becomes white."""
    try:
        # Opening reads only the header, so the size is known before any pixel is decoded.
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Converting would clip 16-bit grey, not scale it.
            image = image.point(lambda level: level / 257)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError as error:
        message = f"An image may have {MAX_PIXELS // 10**6} megapixels at most. Scale it down."
        raise Failure(FailureKind.TOO_LARGE, message, "messages") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        message = "An image is damaged, or is not PNG, JPEG, WebP, GIF or HEIC."
        raise Failure(FailureKind.INVALID_IMAGE, message, "messages") from error
