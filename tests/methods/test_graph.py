import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import cdist

from relfeed_service.methods.graph import build_laplacian, compute_squared_distances, find_nearest_neighbors
from tests.methods import oracles

POINTS = arrays(
    np.float32, st.tuples(st.integers(1, 12) | st.just(300), st.just(2)), elements=st.integers(-3, 3)
)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(POINTS, st.integers(1, 14))
def test_nearest_neighbors_are_a_stable_sort_without_the_point_itself(points, count):
    distances = compute_squared_distances(points, points)
    np.testing.assert_array_equal(distances, cdist(points, points, "sqeuclidean"))
    rows = find_nearest_neighbors(distances, count)
    for point, row in enumerate(distances):
        expected = [other for other in np.argsort(row, kind="stable") if other != point][:count]
        assert rows[point].tolist() == expected


def test_squared_distances_despite_rounding_are_not_negative():
    points = np.random.default_rng(0).normal(1000, 1e-3, (50, 8)).astype(np.float32)
    assert compute_squared_distances(points, points).min() >= 0


@pytest.mark.parametrize(("size", "neighbor_count"), [(1, 5), (4, 5), (40, 1), (40, 5)])
def test_laplacian_matches_equation_13(size, neighbor_count):
    X = np.random.default_rng(size).normal(size=(3, size))
    L = build_laplacian(oracles.compute_squared_distances(X, X), neighbor_count)
    assert (L.toarray() == oracles.build_laplacian(X, neighbor_count)).all()
