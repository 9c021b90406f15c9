"""The images that the page searches: a directory, or the handwritten digits."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from relfeed import Id
from relfeed_service.domain.limits import Limits
from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.decoding import decode_image
from relfeed_service.tools.images.descriptors import FloatArray
from relfeed_service.tools.images.embedding import DirectoryEmbedding
from relfeed_service.tools.images.extractors import DescriptorExtractor, has_models_extra
from relfeed_service.tools.images.file_listing import escape_invalid_utf8


class Gallery(ABC):
    """An image's name is its item id. Requests refer to an image by its index, and never by a path."""

    title: str
    feature_description: str
    metric: str
    model_hint: str | None = None  # how to switch to a model, if that would find more

    def __init__(self, source: str, names: list[str], vectors: FloatArray) -> None:
        """`source` identifies the gallery across runs."""
        self.source, self.names, self.vectors = source, names, vectors
        self.indices: dict[Id, int] = {name: index for index, name in enumerate(names)}
        self._missing_names: frozenset[Id] = frozenset()

    @abstractmethod
    def load_image(self, index: int, max_side: int) -> Image.Image: ...

    @abstractmethod
    def embed_upload(self, file: Path | IO[bytes]) -> FloatArray: ...

    @abstractmethod
    def is_available(self, name: Id) -> bool: ...

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256("\0".join(self.names).encode())
        digest.update(np.ascontiguousarray(self.vectors).data)
        return digest.hexdigest()[:32]

    def fetch_available[T](
        self, fetch: Callable[[frozenset[Id]], T], get_names: Callable[[T], Iterable[Id]]
    ) -> T:
        """Return `fetch(missing_names)`, repeated after a full scan if its result names a missing image."""
        missing_names = frozenset(name for name in self._missing_names if not self.is_available(name))
        result = fetch(missing_names)
        if not all(map(self.is_available, get_names(result))):
            missing_names = frozenset(name for name in self.names if not self.is_available(name))
            result = fetch(missing_names)
        self._missing_names = missing_names
        return result


class DirectoryGallery(Gallery):
    def __init__(self, embedding: DirectoryEmbedding) -> None:
        rows = {escape_invalid_utf8(name): row for row, name in enumerate(embedding.names)}
        rows = {name: row for name, row in rows.items() if len(name.encode()) <= Limits.max_id_bytes}
        directory = embedding.directory.resolve()
        super().__init__(str(directory), list(rows), embedding.vectors[list(rows.values())])
        self._embedding = embedding
        self._paths = [directory / embedding.names[row] for row in rows.values()]
        self._corrupt_indices: set[int] = set()
        self.title = escape_invalid_utf8(directory.name)
        self.feature_description, self.metric = embedding.extractor.description, embedding.extractor.metric
        if isinstance(embedding.extractor, DescriptorExtractor):
            self.model_hint = (
                "Start relfeed explore again without --features."
                if has_models_extra()
                else 'In a clone, run pip install ".[models]", and start relfeed explore again.'
            )

    def load_image(self, index: int, max_side: int) -> Image.Image:
        try:
            return decode_image(self._paths[index], max_side)
        except ImageError:
            if self.is_available(self.names[index]):
                self._corrupt_indices.add(index)
            raise

    def embed_upload(self, file: Path | IO[bytes]) -> FloatArray:
        return self._embedding.embed_image(decode_image(file, self._embedding.extractor.max_side))

    def is_available(self, name: Id) -> bool:
        index = self.indices.get(name)
        return (
            index is not None
            and index not in self._corrupt_indices
            and os.access(self._paths[index], os.R_OK)
        )


class DigitGallery(Gallery):
    """The UCI handwritten digits (Alpaydin and Kaynak): 8 x 8 pixels, with values from 0 to 16."""

    title, feature_description, metric = "Handwritten digits", "raw pixels", "euclidean"

    def __init__(self) -> None:
        from sklearn.datasets import load_digits  # slow to import

        digits = load_digits()
        names = [f"digit-{digit}/{index:04}" for index, digit in enumerate(digits.target)]
        super().__init__("digits", names, digits.data)

    def load_image(self, index: int, max_side: int) -> Image.Image:
        pixels = (255 - self.vectors[index].reshape(8, 8) * (255 / 16)).astype(np.uint8)
        padded = ImageOps.expand(Image.fromarray(pixels), 2, "white")
        return padded.resize((192, 192), Image.Resampling.BICUBIC)

    def embed_upload(self, file: Path | IO[bytes]) -> FloatArray:
        """Centre the digit and scale it to the full height, as in the data set."""
        digit = ImageOps.invert(ImageOps.autocontrast(decode_image(file, 128).convert("L")))
        digit = digit.crop(digit.point(lambda level: level > 127).getbbox())
        width = max(1, min(24, 32 * digit.width // digit.height))
        square = ImageOps.pad(digit.resize((width, 32)), (32, 32))
        pixels: FloatArray = np.array(ImageOps.autocontrast(square.reduce(4))) * (16 / 255)
        return pixels.ravel()

    def is_available(self, name: Id) -> bool:
        return name in self.indices
