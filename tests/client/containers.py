"""Data and helpers for the tests of input containers."""

import numpy as np
import pytest

from tests.session_helpers import make_clustered_vectors

VECTORS = np.round(4 * make_clustered_vectors(40))  # small integers, which every dtype holds exactly
IDS = [100 + 3 * row for row in range(len(VECTORS))]


class ArrowOnly:
    def __init__(self, data):
        self.data = data

    def __arrow_c_stream__(self, requested_schema=None):
        return self.data.__arrow_c_stream__(requested_schema)


def parametrize_values(name, values_by_label):
    return pytest.mark.parametrize(name, values_by_label.values(), ids=values_by_label)
