"""The feature extractor interface, and its implementation by the papers' descriptors."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import batched
from typing import Protocol

import numpy as np
from PIL import Image

from relfeed_service.tools.images import ImageError, descriptors
from relfeed_service.tools.images.descriptors import FloatArray, ImageBatch

_DEFAULT_MODEL = "facebook/dinov2-small"
_DEFAULT_INPUT_SIDE = 112  # a quarter of the work of the model's own 224, and nearly as precise

_CLAPRID = (descriptors.compute_joint_histogram, descriptors.compute_colour_texture_moments)
_BMPM = (
    descriptors.compute_channel_histograms,
    descriptors.compute_edge_directions,
    descriptors.compute_gabor_texture,
)
_DESCRIPTOR_SETS = {
    "descriptors": ("colour, edge and texture descriptors", _CLAPRID + _BMPM),
    "claprid": ("the CLapRID paper's colour and texture descriptors", _CLAPRID),
    "bmpm": ("the BMPM paper's colour, edge and texture descriptors", _BMPM),
}


class FeatureExtractor(Protocol):
    description: str  # shown to the user
    cache_key: str  # differs whenever the vectors would
    max_side: int  # images are downscaled to fit a square of this many pixels
    metric: str
    needs_standardization: bool  # the features have different units
    releases_gil: bool  # if false, parallel extraction needs processes

    def extract_features(self, images: Sequence[Image.Image]) -> FloatArray:
        """Return one float32 row for each image."""


class DescriptorExtractor:
    max_side, metric, needs_standardization, releases_gil = 96, "euclidean", True, False

    def __init__(self, descriptor_set: str = "descriptors") -> None:
        self.cache_key = descriptor_set
        self.description, self._descriptors = _DESCRIPTOR_SETS[descriptor_set]

    def extract_features(self, images: Sequence[Image.Image]) -> FloatArray:
        indices_by_size = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_size[image.size].append(index)
        rows: dict[int, FloatArray] = {}
        for size, indices in indices_by_size.items():
            for batch_indices in batched(indices, ImageBatch.get_max_size(*size), strict=False):
                batch = ImageBatch([images[index] for index in batch_indices])
                features = np.hstack([descriptor(batch) for descriptor in self._descriptors])
                rows.update(zip(batch_indices, features, strict=True))
        return np.array([rows[index] for index in range(len(images))], np.float32)


def has_models_extra() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def create_extractor(descriptor_set: str | None = None, model_name: str | None = None) -> FeatureExtractor:
    """With neither argument, use the default model if the `models` extra is installed, else descriptors."""
    if descriptor_set or not (model_name or has_models_extra()):
        return DescriptorExtractor(descriptor_set or "descriptors")
    if not has_models_extra():
        raise ImageError('--model requires relfeed[models]: in a clone, pip install ".[models]"')

    from relfeed_service.tools.images.models import ModelExtractor  # slow to import

    return ModelExtractor(model_name) if model_name else ModelExtractor(_DEFAULT_MODEL, _DEFAULT_INPUT_SIDE)
