import numpy as np
import pytest

from relfeed_service.methods.rankers.least_squares import BASE_RATE
from tests.methods import oracles
from tests.methods.problems import fit_ranker, make_clusters

LABELS = {0: 1.0, 1: 0.0, 2: 0.3, 4: 1.0, 7: 0.0}
Y = np.array(list(LABELS.values())) - BASE_RATE
CONSTANTS = pytest.mark.parametrize(("alpha", "beta"), [(0.05, 0.5), (0, 2.0), (1e-3, 1e-6)])


def make_centered_vectors(seed):
    vectors = 3 * make_clusters(40, seed=seed)[0]
    return vectors, (vectors - vectors.mean(axis=0, dtype=np.float64)).T


@CONSTANTS
@pytest.mark.parametrize("seed", range(3))
def test_least_squares_with_a_linear_kernel_matches_equation_14(seed, alpha, beta):
    vectors, X = make_centered_vectors(seed)
    result = fit_ranker(
        "laprls" if alpha else "ridge", vectors, LABELS, kernel="linear", alpha=alpha, beta=beta
    )
    expected = oracles.solve_regression(X, list(LABELS), Y, oracles.compute_linear_penalty(X, 5, alpha, beta))
    np.testing.assert_allclose(result.scores - BASE_RATE, expected, atol=2e-4)


@CONSTANTS
@pytest.mark.parametrize("seed", range(3))
def test_least_squares_with_a_gaussian_kernel_matches_equation_24(seed, alpha, beta):
    vectors, X = make_centered_vectors(seed)
    result = fit_ranker(
        "laprls" if alpha else "ridge", vectors, LABELS, kernel_width=80, neighbours=3, alpha=alpha, beta=beta
    )
    K = oracles.compute_gaussian_kernel(X, X, 80)
    expected = oracles.solve_regression(
        K, list(LABELS), Y, oracles.compute_kernel_penalty(X, K, 3, alpha, beta)
    )
    np.testing.assert_allclose(result.scores - BASE_RATE, expected, atol=1e-5)


def test_laprls_follows_a_manifold_that_ridge_regression_cuts_across():
    angles = np.linspace(0, np.pi, 100)
    moon = np.column_stack([np.cos(angles), np.sin(angles)])
    vectors, labels = np.vstack([moon, [1, 0.4] - moon]), {0: 1.0, 100: 0.0}
    scores, ridge_scores = (
        fit_ranker(name, vectors, labels, alpha=10, kernel_width=0.3).scores for name in ("laprls", "ridge")
    )
    assert scores[:100].min() > scores[100:].max()
    assert ridge_scores[:100].min() < ridge_scores[100:].max()


def test_laprls_after_irrelevant_labels_keeps_distant_items_low():
    vectors, classes, centers = make_clusters(spread=0.2)
    scores = fit_ranker("laprls", vectors, {0: 0.0, 4: 0.0}, centers[:1]).scores
    assert classes[scores.argmax()] == 0
