"""The colour, shape and texture descriptors of the two papers. docs/explore.md defines each one.

Each takes a batch of images of one size, and returns a row for each image.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

FloatArray = NDArray[np.floating]

cv2.setNumThreads(0)  # images are small, and the callers run in parallel


class ImageBatch:
    """Images of one size, in the colour spaces that the descriptors share. Levels run from 0 to 255."""

    def __init__(self, images: Sequence[Image.Image]) -> None:
        width, height = images[0].size
        rgb = np.frombuffer(b"".join(image.tobytes() for image in images), np.uint8).reshape(1, -1, 3)
        self.hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL).reshape(-1, height, width, 3)
        self.grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).reshape(-1, height, width)

    @staticmethod
    def get_max_size(width: int, height: int) -> int:
        """Return how many images fit in both the CPU cache and OpenCV's 128 channels."""
        return max(1, min(32, 8192 // (width * height)))


def compute_joint_histogram(batch: ImageBatch) -> FloatArray:
    """64 values: the fraction of pixels in each of 4 x 4 x 4 cells of hue, saturation and value."""
    return _normalize_counts(
        [cv2.calcHist([hsv], [0, 1, 2], None, [4, 4, 4], [0, 256] * 3) for hsv in batch.hsv]
    )


def compute_channel_histograms(batch: ImageBatch) -> FloatArray:
    """30 values: the fraction of pixels in 10 bins of hue, of saturation and of value."""
    counts = [[cv2.calcHist([hsv], [plane], None, [10], [0, 256]) for plane in range(3)] for hsv in batch.hsv]
    return 3 * _normalize_counts(counts)


def compute_edge_directions(batch: ImageBatch) -> FloatArray:
    """15 values: the fraction of Canny edge pixels by gradient direction, in bins around 0, 24, ... 336°."""
    gradients = [cv2.spatialGradient(grey, borderType=cv2.BORDER_REPLICATE) for grey in batch.grey]
    edges = np.flatnonzero(np.array([cv2.Canny(*pair, 100, 200, L2gradient=True) for pair in gradients]) > 0)
    dx, dy = (np.take(component, edges) for component in zip(*gradients, strict=True))
    bins = np.rint(np.arctan2(dy, dx) * (15 / (2 * np.pi))).astype(int) % 15
    cells = edges // batch.grey[0].size * 15 + bins
    return _normalize_counts(np.bincount(cells, minlength=15 * len(gradients)).reshape(-1, 15))


def _make_fourier_templates() -> FloatArray:
    """The real Fourier basis over a pixel's ring of 8 neighbours: cosines 0 to 4, then sines 1 to 3."""
    angles = np.outer(range(5), range(8)) * np.pi / 4
    templates = np.zeros((8, 3, 3), np.float32)
    rows, columns = (1, 0, 0, 0, 1, 2, 2, 2), (2, 2, 1, 0, 0, 0, 1, 2)  # anticlockwise from the right
    templates[:, rows, columns] = np.vstack([np.cos(angles), np.sin(angles[1:4])]).round(7) / 8
    return templates


_TEMPLATES = _make_fourier_templates()


def compute_colour_texture_moments(batch: ImageBatch) -> FloatArray:
    """64 values: for 8 templates and 4 colour planes, the mean and deviation of the absolute response."""
    hue, saturation, value = np.moveaxis(batch.hsv, 3, 0).astype(np.float32, order="C")
    chroma, angle = saturation * value / 255**2, hue * (2 * np.pi / 256)
    colours = np.stack([chroma * np.cos(angle), chroma * np.sin(angle), chroma, value / 255], axis=1)
    planes = _to_channels(colours)
    moments = [
        _compute_moments(np.abs(cv2.filter2D(planes, -1, template)), len(hue)) for template in _TEMPLATES
    ]
    return np.hstack(moments)


def _make_gabor_pairs() -> FloatArray:
    """Even and odd filters with a wavelength of 4 pixels, for waves that run at 0, 45, 90 and 135°."""
    y, x = np.mgrid[-3:4, -3:4]
    window = np.exp(-(x**2 + y**2) / (2 * 1.6**2))
    window /= window.sum()
    angles = np.radians([0, 45, 90, 135])[:, None, None]
    waves = np.exp(2j * np.pi / 4 * (x * np.cos(angles) + y * np.sin(angles)))
    waves -= (waves * window).sum(axis=(1, 2), keepdims=True)  # so that a constant image has no response
    return np.array((np.stack([waves.real, waves.imag], axis=1) * window).round(12), np.float32)


_GABOR_PAIRS = _make_gabor_pairs()


def compute_gabor_texture(batch: ImageBatch) -> FloatArray:
    """16 values: at 2 scales and 4 orientations, the mean and deviation of the Gabor magnitude."""
    full_scale = _to_channels(batch.grey.astype(np.float32) / np.float32(255))
    magnitudes = (
        cv2.magnitude(cv2.filter2D(level, -1, even), cv2.filter2D(level, -1, odd))
        for level in (full_scale, cv2.pyrDown(full_scale))
        for even, odd in _GABOR_PAIRS
    )
    return np.hstack([_compute_moments(magnitude, len(batch.grey)) for magnitude in magnitudes])


def _to_channels(planes: FloatArray) -> FloatArray:
    """Return `planes` as the channels of one image, which OpenCV filters faster than separate images."""
    height, width = planes.shape[-2:]
    channels: Any = cv2.transpose(planes.reshape(-1, height * width))
    return np.reshape(channels, (height, width, -1))


def _compute_moments(response: Any, image_count: int) -> FloatArray:
    return np.hstack(cv2.meanStdDev(response)).reshape(image_count, -1)


def _normalize_counts(counts: Any) -> FloatArray:
    rows = np.reshape(counts, (len(counts), -1))
    return np.asarray(rows / np.maximum(rows.sum(axis=1, keepdims=True), 1))
