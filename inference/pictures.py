"""From an image file, as users save it, to upright RGB pixels."""

import io

from pi_heif import register_heif_opener
from PIL import Image, ImageOps

from inference.failure import Failure, Kind

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "HEIF")
MAX_PIXELS = 64_000_000  # A 48-megapixel photo fits.

register_heif_opener()


def decode_picture(data: bytes) -> Image.Image:
    """Of an animation, the first frame. What is transparent becomes white."""
    try:
        picture: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)  # Only its header.
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # Converting would clip 16-bit grey, not scale it.
            picture = picture.point(lambda level: level / 257)
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")
    except Image.DecompressionBombError as error:
        message = f"An image may have {MAX_PIXELS // 10**6} megapixels at most. Scale it down."
        raise Failure(Kind.TOO_LARGE, message, "messages") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        message = "An image is damaged, or is not PNG, JPEG, WebP, GIF or HEIC."
        raise Failure(Kind.INVALID, message, "messages", "invalid_image") from error
