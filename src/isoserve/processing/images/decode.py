"""Decodes an image as transformers' `load_image` does, after checking its size."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from isoserve.processing.images.fetch import ImageError

MAX_PIXELS = 2**26
MAX_SIDE = 2**16
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"it has more than {MAX_PIXELS} pixels, or a side longer than {MAX_SIDE}"


def open_image(source: Any) -> Image.Image:
    """Read only the header of an image, which is given as a file's bytes, a PIL image or an array."""
    try:
        if isinstance(source, bytes):
            source = Image.open(io.BytesIO(source), formats=FORMATS)
        elif isinstance(source, np.ndarray):
            source = Image.fromarray(source)
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except Exception:
        raise ImageError(f"it is in none of the formats {', '.join(FORMATS)}") from None
    if not isinstance(source, Image.Image):
        raise ImageError("it is neither a URL nor a PIL image")
    if source.width * source.height > MAX_PIXELS or max(source.size) > MAX_SIDE:
        raise ImageError(_TOO_LARGE)
    if not min(source.size):
        raise ImageError("it has no pixels")
    return source


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode the pixels, apply any EXIF rotation, and convert the image to RGB."""
    try:
        return ImageOps.exif_transpose(image).convert("RGB")
    except Exception as error:
        # Pillow's decoders raise many kinds of error.
        raise ImageError(f"it is damaged: {str(error)[:100]!r}") from None
