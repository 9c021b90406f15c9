"""A small labeled data set, and helpers that write and load it."""

import numpy as np

from relfeed_service.tools.evaluate.loaders import load_dataset
from relfeed_service.tools.evaluate.loaders.load_options import LoadOptions

FEATURES = np.random.default_rng(0).normal(scale=3, size=(24, 3)).round(4)
CODES = np.arange(24) % 3
NAMES = np.array(["cat", "sea lion", "café"])[CODES]
IDS = np.arange(24) * 7 + 1001


def format_rows(rows, delimiter=",", line_ending="\n"):
    return "".join(delimiter.join(map(str, row)) + line_ending for row in rows)


def write_file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_file(path, content, **options):
    return load_dataset(str(write_file(path, content)), LoadOptions(**options))


def assert_sample_loaded(dataset):
    np.testing.assert_array_equal(dataset.features, FEATURES)
    np.testing.assert_array_equal(dataset.relevance.codes, CODES)


def quote_cells(rows):
    return [[f'"{cell}"' for cell in row] for row in rows]
