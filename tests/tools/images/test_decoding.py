import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.decoding import decode_image
from tests.tools.images.samples import make_noise_image

RAMP = np.arange(256).reshape(16, 16)


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def decode_pixels(content, max_side=96):
    image = decode_image(io.BytesIO(content), max_side)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_decode_image_exif_orientation_is_applied(file_format, orientation, turns):
    upright = np.zeros((32, 64, 3), np.uint8)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode_image(Image.fromarray(np.rot90(upright, turns)), file_format, exif=exif)
    assert_allclose(decode_pixels(content), upright, atol=40)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("RGBA", "WEBP"), ("RGB", "BMP")],
)
def test_decode_image_any_mode_preserves_colours(mode, file_format):
    orange = Image.new("RGB", (16, 16), (255, 102, 0))
    assert_allclose(
        decode_pixels(encode_image(orange.convert(mode), file_format)), np.asarray(orange), atol=3
    )


@pytest.mark.parametrize(
    ("levels", "file_format"),
    [
        (RAMP.astype(np.uint8), "PNG"),
        ((RAMP * 257).astype(np.uint16), "PNG"),
        ((RAMP * 257).astype(np.uint16), "PPM"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 4095 / 255).astype(np.uint16), "TIFF"),
        ((RAMP * 10**6).astype(np.int32), "TIFF"),
        (np.where(RAMP, RAMP / 255, np.nan).astype(np.float32), "TIFF"),
    ],
)
def test_decode_image_any_grey_depth_preserves_levels(levels, file_format):
    assert_array_equal(
        decode_pixels(encode_image(Image.fromarray(levels), file_format)), np.dstack([RAMP] * 3)
    )


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB", "L"])
def test_decode_image_transparent_pixels_become_white(mode):
    colour_key = {"P": 0, "L": 0, "RGB": (0, 0, 0)}.get(mode)
    assert (
        decode_pixels(encode_image(Image.new(mode, (200, 200)), "PNG", transparency=colour_key)) == 255
    ).all()


@pytest.mark.parametrize(
    ("size", "shape"), [((1200, 800), (64, 96)), ((20, 10), (10, 20)), ((1, 5000), (96, 1))]
)
def test_decode_image_any_size_is_downscaled_but_never_upscaled(size, shape):
    assert decode_pixels(encode_image(Image.new("RGB", size), "JPEG")).shape[:2] == shape


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_decode_image_corrupt_exif_returns_pixels(file_format):
    assert decode_pixels(
        encode_image(make_noise_image(0), file_format, exif=b"Exif\0\0not what it should be")
    ).shape == (16, 24, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 60_000])
def test_decode_image_oversized_header_raises_image_error(side):
    with pytest.raises(ImageError, match="larger than 120 megapixels"):
        decode_pixels(b"P5 %d %d 255 " % (side, side))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not an image"),
        (encode_image(make_noise_image(0), "EPS"), "not an image"),  # Pillow would pass it to Ghostscript
        (encode_image(make_noise_image(0, (99, 99)), "JPEG")[:2000], "corrupt"),
    ],
    ids=["empty", "postscript", "truncated"],
)
def test_decode_image_invalid_file_raises_with_reason(content, reason):
    with pytest.raises(ImageError, match=reason):
        decode_pixels(content)


@given(st.sampled_from(["JPEG", "PNG", "GIF", "WEBP"]), st.integers(0, 300), st.binary(max_size=4))
def test_decode_image_random_corruption_returns_image_or_image_error(file_format, offset, random_bytes):
    content = encode_image(make_noise_image(0), file_format)
    with suppress(ImageError):
        assert max(decode_pixels(content[:offset] + random_bytes + content[offset + 2 :]).shape) <= 96
