import numpy as np
import pytest
from scipy import sparse

from relfeed_service.methods.labels import Labels
from relfeed_service.methods.linear import ridge
from tests.methods.problems import make_clusters, run_with_expired_deadline

NOISES = 0.5, 4.0


def make_regression(count, convert):
    """Return the centered matrix, the examples, their kernel matrix, their noises and their targets."""
    vectors, classes, _ = make_clusters(count, 20, spread=1.0)
    vectors = np.maximum(vectors, 0)
    center, weights = vectors.mean(axis=0), np.linspace(0.2, 1, count)
    examples = Labels(np.arange(count), 1.0 * (classes == 0), weights)
    K = (vectors - center).astype(float) @ (vectors - center).T / 10
    noises = np.where(classes == 0, *NOISES) / weights
    return (
        ridge.CenteredMatrix(convert(vectors), center, 10),
        examples,
        K,
        noises,
        examples.grades - ridge.BASE_RATE,
    )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(("count", "tolerance"), [(1, 1e-4), (40, 1e-4), (400, 0.05)])
def test_ridge_matches_the_dense_solution_and_refitting_without_an_example(convert, count, tolerance):
    matrix, examples, K, noises, targets = make_regression(count, convert)
    dual, direction, held_out = ridge.solve_ridge(matrix, examples, NOISES, np.zeros(count))
    np.testing.assert_allclose(K @ dual, K @ np.linalg.solve(K + np.diag(noises), targets), atol=2e-3)
    np.testing.assert_allclose(matrix.compute_predictions(direction), K @ dual, atol=1e-4)
    for index in range(0, count, 37):
        others = np.delete(np.arange(count), index)
        system = K[np.ix_(others, others)] + np.diag(noises[others])
        assert held_out[index] == pytest.approx(
            K[index, others] @ np.linalg.solve(system, targets[others]), abs=tolerance
        )


def test_ridge_from_any_initial_solution_agrees_within_its_tolerance():
    matrix, examples, *_ = make_regression(400, np.asarray)
    initial_duals = np.zeros(400), np.random.default_rng(0).normal(size=400)
    cold, warm = (ridge.solve_ridge(matrix, examples, NOISES, initial).held_out for initial in initial_duals)
    np.testing.assert_allclose(warm, cold, atol=10 * ridge.TOLERANCE)


def test_iterative_ridge_after_the_deadline_raises_timeout_error():
    matrix, examples, *_ = make_regression(400, np.asarray)
    with pytest.raises(TimeoutError):
        run_with_expired_deadline(lambda: ridge.solve_ridge(matrix, examples, NOISES, np.zeros(400)))
