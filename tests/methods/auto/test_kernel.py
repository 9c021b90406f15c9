"""The kernel is a correlation matrix on any input, and its fast paths match dense algebra."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from relfeed_service.methods.auto.geometry import WHITENING_RIDGE, Geometry, fit_whitening, project_queries
from relfeed_service.methods.auto.kernel import Kernel, KernelWeights
from relfeed_service.methods.graph import NeighborGraph, compute_squared_distances, find_nearest_neighbors
from tests.methods.problems import make_clusters

VECTORS, CLASSES, _ = make_clusters(400)
POINTS = {
    "clusters": VECTORS,
    "one point": VECTORS[:1],
    "two points": VECTORS[:2],
    "one dimension": VECTORS[:, :1],
    "wide": make_clusters(30, 200)[0],
    "copies": np.repeat(VECTORS[:3], 40, axis=0),
    "identical": np.ones((50, 4), np.float32),
    "outlier": np.vstack([VECTORS[:99], 1e4 * VECTORS[:1]]),
}


def build_kernel(points):
    return Kernel(Geometry(points, len(points)), KernelWeights(0.3, 0.6, 0.1), 10)


@pytest.mark.parametrize("points", POINTS.values(), ids=POINTS)
def test_kernel_on_any_points_is_a_correlation_matrix(points):
    matrix = build_kernel(points).compute_matrix()
    assert matrix.dtype == np.float32
    assert (matrix == matrix.T).all()
    assert (matrix.diagonal() == 1).all()
    assert np.linalg.eigvalsh(matrix.astype(float)).min() > -1e-3


def test_kernel_on_clusters_is_higher_within_a_class():
    matrix, is_same_class = build_kernel(VECTORS).compute_matrix(), CLASSES[:, None] == CLASSES
    assert roc_auc_score(is_same_class.ravel(), matrix.ravel()) > 0.99


@pytest.mark.parametrize("name", ["clusters", "wide"])
def test_kernel_rows_of_members_approximate_the_matrix(name):
    kernel = build_kernel(POINTS[name])
    assert np.abs(kernel.compute_rows(POINTS[name]) - kernel.compute_matrix()).mean() < 0.02


@pytest.mark.parametrize("name", ["clusters", "wide"])
def test_geometry_distances_equal_those_of_the_same_points_as_new_ones(name):
    geometry = Geometry(POINTS[name], len(POINTS[name]))
    assert geometry.compare_points(POINTS[name])[1] == pytest.approx(geometry.distances, abs=1e-3)


@pytest.mark.parametrize("name", ["clusters", "wide"])
def test_whitening_equals_the_dense_inverse(name):
    points, weights = POINTS[name], np.array([3.0, 2, 1])
    distances, adjacency = compute_squared_distances(points, points), np.zeros((len(points), len(points)))
    np.put_along_axis(adjacency, find_nearest_neighbors(distances, 3), weights, axis=1)
    adjacency += adjacency.T
    scatter = points.T @ (np.diag(adjacency.sum(axis=1)) - adjacency) @ points
    ridge = WHITENING_RIDGE * scatter.trace() / min(points.shape)
    rows = np.random.default_rng(0).standard_normal((5, points.shape[1]), np.float32)
    whiten_rows = fit_whitening(points, points @ points.T, NeighborGraph(distances, weights))
    expected = rows @ np.linalg.inv(np.eye(len(scatter)) + scatter / ridge)
    assert whiten_rows(rows) == pytest.approx(expected, abs=1e-3)


def test_project_queries_moves_only_a_query_off_the_manifold():
    items = np.pad(VECTORS, [(0, 0), (0, 1)])
    points = np.vstack([items, items[0], np.r_[VECTORS[0], 50]]).astype(np.float32)
    projected = project_queries(points, -compute_squared_distances(points[-2:], items))
    assert (projected[:-1] == points[:-1]).all()
    assert np.linalg.norm(projected[-1] - items[0]) < 2
