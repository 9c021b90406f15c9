import numpy as np
import pytest

from relfeed_service.methods.rankers.minimax import SHRINKAGE
from tests.methods import oracles
from tests.methods.problems import fit_ranker, make_clusters

VECTORS, CLASSES, _ = make_clusters(60, 4, 2, spread=0.6)
LABELS = dict(enumerate((CLASSES[:24] == 0) * 1.0))


def compute_cone_scores(features, beta0):
    """The linear machine on explicit features of the candidates, by its cone program."""
    x, y = (features[:24][CLASSES[:24] == target_class] for target_class in (0, 1))
    d, Sx, Sy = x.mean(axis=0) - y.mean(axis=0), np.cov(x.T, bias=True), np.cov(y.T, bias=True)
    ridge = SHRINKAGE * features[:24].var(axis=0).mean() * np.eye(len(d))
    a, alpha = oracles.solve_cone_program(d, Sx + ridge, Sy + ridge, beta0)
    beta = alpha if beta0 is None else beta0
    return (features - y.mean(axis=0)) @ a - np.sqrt(beta / (1 - beta) * a @ (Sy + ridge) @ a), alpha, beta


@pytest.mark.parametrize("beta0", [None, 0.3, 0.7])
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_minimax_matches_the_cone_program_on_explicit_features(kernel, beta0):
    features = VECTORS.astype(np.float64)
    if kernel == "gaussian":
        K = oracles.compute_gaussian_kernel(features.T, features[:24].T, 3.0)
        features = K @ np.linalg.inv(oracles.compute_square_root(K[:24]))
    result = fit_ranker(
        "mpm" if beta0 is None else "bmpm", VECTORS, LABELS, kernel=kernel, kernel_width=3.0, beta0=beta0
    )
    scores, alpha, beta = compute_cone_scores(features, beta0)
    np.testing.assert_allclose(result.scores, scores, atol=2e-3)
    assert (result.worst_case.relevant, result.worst_case.irrelevant) == pytest.approx(
        (alpha, beta), abs=1e-3
    )
    assert (result.boundary, result.fallback_reason) == (0, "")


def test_bmpm_with_a_lower_beta0_favors_the_relevant_class():
    low, high = (fit_ranker("bmpm", VECTORS, LABELS, beta0=beta0) for beta0 in (0.2, 0.8))
    assert low.worst_case.relevant > high.worst_case.relevant
    assert (low.scores > 0).sum() > (high.scores > 0).sum()


def test_bmpm_with_unreachable_beta0_reports_the_beta_reached():
    result = fit_ranker("bmpm", VECTORS, LABELS, kernel="linear", beta0=0.9999)
    assert "beta0 = 0.9999" in result.fallback_reason
    assert result.worst_case.relevant == 0 < result.worst_case.irrelevant < 0.9999
    assert result.scores[CLASSES == 0].mean() > result.scores[CLASSES == 1].mean()


def test_bmpm_with_one_relevant_label_among_many_ranks_it_first():
    vectors = np.random.default_rng(0).normal(size=(700, 30))
    result = fit_ranker("bmpm", vectors, {row: float(row == 333) for row in range(650)})
    assert result.scores.argmax() == 333
