"""Decodes an image file to upright 8-bit RGB."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from relfeed_service.tools.images import ImageError

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "AVIF")
_SIZE_ERROR = f"larger than {MAX_PIXELS // 10**6} megapixels"

warnings.filterwarnings("ignore", module=r"PIL\.")  # malformed metadata, and sizes that are checked here


def decode_image(source: Path | IO[bytes], max_side: int) -> Image.Image:
    """Return the image upright, in 8-bit RGB on white, downscaled to at most `max_side` pixels a side."""
    try:
        with Image.open(source, formats=_FORMATS) as original:
            if original.width * original.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A JPEG can be decoded at as little as an eighth of its size.
            original.draft(None, _get_scaled_size(original, max_side))
            original.load()
            with suppress(Exception):  # corrupt EXIF data leaves the pixels usable
                ImageOps.exif_transpose(original, in_place=True)
            image = _convert_to_8_bit(original)
            if max(image.size) > max_side:
                image = image.resize(
                    _get_scaled_size(image, max_side), Image.Resampling.BILINEAR, reducing_gap=2
                )
            return _composite_on_white(image)
    except Image.DecompressionBombError:
        raise ImageError(_SIZE_ERROR) from None
    except UnidentifiedImageError:
        raise ImageError(f"not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except Exception as error:  # decoders raise many exception types for a corrupt file
        raise ImageError(getattr(error, "strerror", None) or f"corrupt: {error}") from None


def _get_scaled_size(image: Image.Image, max_side: int) -> tuple[int, int]:
    scale = max_side / max(image.size)
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        grey = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
        peak = float(grey.max())
        white_level = next(level for level in (1, 255, 4095, 65535, peak) if peak <= level)
        grey *= 255 / white_level
        return Image.fromarray(grey.clip(0, out=grey).round(out=grey).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _composite_on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
