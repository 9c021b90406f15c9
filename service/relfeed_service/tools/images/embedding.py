"""Computes the vector of every image in a directory, in parallel."""

import signal
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, cpu_count, delayed
from PIL import Image
from tqdm import tqdm

from relfeed_service.tools.images import ImageError
from relfeed_service.tools.images.cache import open_cache
from relfeed_service.tools.images.decoding import decode_image
from relfeed_service.tools.images.descriptors import FloatArray
from relfeed_service.tools.images.extractors import FeatureExtractor
from relfeed_service.tools.images.file_listing import has_image_suffix, list_files

type _BatchResult = tuple[dict[str, FloatArray], dict[str, str]]  # by file name: vectors, error messages
type _BatchFunction = Callable[[list[str]], _BatchResult]

_MIN_FILES_FOR_PROCESSES = 32  # fewer take less time than starting a process
_MIN_DEVIATION = 1e-6  # a smaller standard deviation is rounding error

warnings.filterwarnings("ignore", ".*adjusting the input task iterator")  # joblib's warning after Ctrl-C


@dataclass
class DirectoryEmbedding:
    """`vectors` has a row for each of `names`, standardized if the extractor requires it."""

    directory: Path
    extractor: FeatureExtractor
    names: list[str]
    vectors: FloatArray
    cached_count: int
    skip_reasons: dict[str, str]  # by file name
    ignored_count: int  # files that are not images and have no image suffix

    def __post_init__(self) -> None:
        self._mean: FloatArray | float = 0.0
        self._scale: FloatArray | float = 1.0
        if self.extractor.needs_standardization and self.names:
            self._mean = self.vectors.mean(axis=0, dtype=np.float64).astype(np.float32)
            deviation = (self.vectors - self._mean).std(axis=0)
            self._scale = 1 / np.where(deviation > _MIN_DEVIATION, deviation, np.inf)
            self.vectors = (self.vectors - self._mean) * self._scale

    def embed_image(self, image: Image.Image) -> FloatArray:
        """Return the vector of an image from outside the directory, on the scale of `vectors`."""
        vector: FloatArray = (self.extractor.extract_features([image])[0] - self._mean) * self._scale
        return vector


def embed_directory(
    directory: Path, extractor: FeatureExtractor, job_count: int | None = None
) -> DirectoryEmbedding:
    """Embed the files that are not cached yet. Each batch is cached at once, so a run can be resumed."""
    signatures, listing_errors = list_files(directory)
    decoding_errors: dict[str, str] = {}
    map_batches = _map_in_threads if extractor.releases_gil else _map_in_processes
    with open_cache(directory, extractor.cache_key, signatures) as cache:
        cached_count = len(cache.vectors)
        uncached_names = [name for name in signatures if name not in cache.vectors]
        embed_batch = partial(_embed_batch, directory, extractor)
        with tqdm(
            total=len(signatures), initial=cached_count, unit=" files", disable=None, leave=False
        ) as bar:
            for vectors, errors in map_batches(embed_batch, uncached_names, job_count or cpu_count()):
                cache.add_vectors(vectors)
                decoding_errors |= errors
                bar.update(len(vectors) + len(errors))
    names = sorted(cache.vectors)
    image_errors = {name: error for name, error in decoding_errors.items() if has_image_suffix(name)}
    return DirectoryEmbedding(
        directory,
        extractor,
        names,
        np.array([cache.vectors[name] for name in names], np.float32),
        cached_count,
        skip_reasons=listing_errors | image_errors,
        ignored_count=len(decoding_errors) - len(image_errors),
    )


def _embed_batch(directory: Path, extractor: FeatureExtractor, names: list[str]) -> _BatchResult:
    images, errors = {}, {}
    for name in names:
        try:
            images[name] = decode_image(directory / name, extractor.max_side)
        except ImageError as error:
            errors[name] = str(error)
    vectors = extractor.extract_features(list(images.values())) if images else ()
    return dict(zip(images, vectors, strict=True)), errors


def _map_in_threads(function: _BatchFunction, names: list[str], job_count: int) -> Iterator[_BatchResult]:
    with ThreadPoolExecutor(job_count) as executor:
        yield from executor.map(function, _split_into_batches(names, job_count, max_batch_size=4))


def _map_in_processes(function: _BatchFunction, names: list[str], job_count: int) -> Iterator[_BatchResult]:
    if len(names) < _MIN_FILES_FOR_PROCESSES:
        job_count = 1
    parallel = Parallel(job_count, return_as="generator_unordered", batch_size=1)
    # The workers inherit SIG_IGN, so only this process handles Ctrl-C.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        results = parallel(map(delayed(function), _split_into_batches(names, job_count, max_batch_size=256)))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    try:
        yield from results
    except BrokenExecutor:
        raise ImageError(
            "a worker process was killed, possibly out of memory. Resume with --jobs 1"
        ) from None


def _split_into_batches(names: list[str], job_count: int, max_batch_size: int) -> list[list[str]]:
    batch_size = min(len(names) // (16 * job_count) + 1, max_batch_size)
    return [names[start : start + batch_size] for start in range(0, len(names), batch_size)]
