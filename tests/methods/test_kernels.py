import numpy as np
import pytest

from relfeed_service.methods.kernels import Kernel, compute_default_width
from relfeed_service.methods.points import Points
from tests.methods import oracles
from tests.methods.problems import make_clusters, make_training_data

VECTORS = 50 * make_clusters(30)[0]
X = VECTORS.T.astype(np.float64)


def compute_kernel(vectors, **options):
    """Return the kernel, and its matrix on the items and then the queries."""
    data = make_training_data(vectors, **options)
    kernel = Kernel.from_data(data)
    points = Points.from_parts([data.dataset.project_vectors({"": vectors}), data.dataset.queries])
    return kernel, kernel.compute_matrix(points, points)


def test_kernel_width_is_in_the_units_of_the_vectors():
    kernel, K = compute_kernel(VECTORS + 7, kernel_width=2e4)
    np.testing.assert_allclose(K, oracles.compute_gaussian_kernel(X, X, 2e4), atol=1e-5)
    assert kernel.parameters == {"kernel_width": 2e4}


def test_default_width_with_a_query_is_the_mean_squared_distance_from_it():
    kernel, _ = compute_kernel(VECTORS, positive=VECTORS[:1], negative=[VECTORS[1] * 100])
    expected = oracles.compute_squared_distances(X, X)[0].mean()
    assert kernel.parameters["kernel_width"] == pytest.approx(expected, rel=1e-5)


def test_default_width_without_a_query_is_the_mean_squared_distance_between_items():
    points, identical = Points((VECTORS,)), Points((np.ones((5, 3), np.float32),))
    expected = oracles.compute_squared_distances(X, X).sum() / (30 * 29)
    assert compute_default_width(points, points[:0]) == pytest.approx(expected, rel=1e-5)
    assert (
        compute_default_width(identical, identical[:0])
        == compute_default_width(identical[:1], identical[:0])
        == 1
    )


def test_kernel_with_a_distant_query_still_distinguishes_the_items():
    _, K = compute_kernel(np.linspace(0, 1, 50)[:, None], positive=[[30.0]])
    assert (np.diff(K[-1, :-1]) > 0).all()


def test_linear_kernel_under_dot_is_the_inner_product():
    kernel, K = compute_kernel(VECTORS, metric="dot", kernel="linear")
    np.testing.assert_allclose(K * kernel.unit, X.T @ X, atol=0.1)


def test_kernel_under_dot_ignores_the_length_of_a_query():
    short, long = (compute_kernel(VECTORS, positive=[VECTORS[0] * n], metric="dot")[1] for n in (1e-3, 1e3))
    np.testing.assert_allclose(short, long, atol=1e-5)


@pytest.mark.parametrize(("spread", "precision"), [(0.4, np.float32), (0.003, np.float64)])
def test_kernel_on_tight_clusters_raises_its_precision(spread, precision):
    vectors = make_clusters(700, 8, 2, spread)[0]
    (kernel, K), sample = compute_kernel(vectors), vectors[:40].T.astype(np.float64)
    assert kernel.precision is precision
    expected = oracles.compute_gaussian_kernel(sample, sample, kernel.parameters["kernel_width"])
    np.testing.assert_allclose(K[:40, :40], expected, atol=1e-4)
