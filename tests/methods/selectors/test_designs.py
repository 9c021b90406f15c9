import numpy as np
import pytest

from relfeed_service.methods.selectors import designs
from tests.methods import oracles
from tests.methods.problems import fit_model, get_ranking, make_clusters, select_questions

LABELS = {0: 1.0, 1: 0.0, 2: 0.0}
CONSTANTS = {"neighbours": 3, "alpha": 0.05, "beta": 0.5, "kernel_width": 6.0}
VECTORS, CLASSES, CENTERS = make_clusters()


def run_selector(selector, vectors, labels=(), count=5, test_rows=None, **options):
    return select_questions(
        fit_model(vectors, labels, method=(selector, "laprls"), **options), count, test_rows
    )


def make_literal_problem(selector, kernel):
    """A small problem, its feature columns, and the paper's penalty with the labeled points added."""
    vectors = make_clusters(17, 5, seed=3, spread=0.8)[0]
    X = (vectors - vectors.mean(axis=0, dtype=np.float64)).T
    alpha = CONSTANTS["alpha"] if selector in ("claprid", "lod") else 0
    penalty = oracles.compute_linear_penalty(X, 3, alpha, 0.5)
    if kernel == "gaussian":
        K = oracles.compute_gaussian_kernel(X, X, 6.0)
        X, penalty = K, oracles.compute_kernel_penalty(X, K, 3, alpha, 0.5)
    return vectors, X, penalty + X[:, :3] @ X[:, :3].T


@pytest.mark.parametrize("selector", ["claprid", "covted"])
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
@pytest.mark.parametrize("test_rows", [None, np.array([1, 4, 5, 9, 12])], ids=["on X", "on V"])
def test_convex_design_weights_solve_programs_21_and_28(selector, kernel, test_rows):
    vectors, X, penalty = make_literal_problem(selector, kernel)
    V = X[:, 3:] if test_rows is None else X[:, test_rows]
    expected, _ = oracles.solve_semidefinite_design(X[:, 3:], V, penalty, 0.3)
    for solver in ("newton", "sdp"):
        selection = run_selector(
            selector, vectors, LABELS, 14, test_rows, kernel=kernel, gamma=0.3, solver=solver, **CONSTANTS
        )
        np.testing.assert_allclose(selection.design.weights, expected[selection.rows - 3], atol=3e-3)
        assert selection.design.support == np.count_nonzero(selection.design.weights) > 0
        assert selection.design.gap <= (1e-6 if solver == "newton" else 1e-4)


@pytest.mark.parametrize("selector", ["lod", "ted"])
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_sequential_design_minimizes_problem_18_one_item_at_a_time(selector, kernel):
    vectors, X, penalty = make_literal_problem(selector, kernel)
    selection = run_selector(selector, vectors, LABELS, kernel=kernel, **CONSTANTS)
    weights = np.zeros(17)
    for row in selection.rows:
        options = [i for i in range(3, 17) if not weights[i]]
        assert row == min(
            options, key=lambda i: oracles.compute_variance(X, X[:, 3:], penalty, weights + np.eye(17)[i])
        )
        weights[row] = 1


@pytest.mark.parametrize("gamma", [None, 1e9])
def test_sdp_agrees_with_newton_at_the_papers_constants(gamma):
    constants = {"alpha": 1e-3, "beta": 1e-6, "gamma": gamma, "shortlist": 20}
    newton, sdp = (
        run_selector("claprid", VECTORS, solver=solver, **constants) for solver in ("newton", "sdp")
    )
    assert sorted(sdp.rows) == sorted(newton.rows)
    np.testing.assert_allclose(
        sdp.design.weights, newton.design.weights, atol=0.01 * newton.design.weights.max()
    )


@pytest.mark.parametrize("count", [1, 5, 40])
def test_gamma_decreases_until_the_support_holds_the_batch(count):
    selection = run_selector("claprid", VECTORS, LABELS, count)
    assert selection.design.support >= count
    assert selection.design.gap <= 1e-6
    assert selection.fallback_reason == ""


def test_gamma_at_the_maximum_support_stops_decreasing(monkeypatch):
    monkeypatch.setattr(designs, "MAX_REQUIRED_SUPPORT", 10)
    selection = run_selector("claprid", VECTORS, LABELS, 150)
    assert 10 <= selection.design.support < len(selection.rows) == 150
    assert "greedy" in selection.fallback_reason


def test_convex_design_with_a_small_support_is_filled_and_reported():
    selection = run_selector("claprid", VECTORS, LABELS, gamma=1e30)
    assert selection.design.support == 0
    assert "greedy" in selection.fallback_reason


every_design = pytest.mark.parametrize("selector", ["claprid", "covted", "lod", "ted"])


@every_design
def test_design_selects_inside_the_shortlist(selector):
    model = fit_model(VECTORS, LABELS, method=(selector, "laprls"), shortlist=12)
    assert set(select_questions(model).rows) <= set(get_ranking(model, 12).rows)


@every_design
def test_design_with_test_rows_selects_near_them(selector):
    selection = run_selector(selector, VECTORS, LABELS, 3, np.flatnonzero(CLASSES == 2), shortlist=160)
    assert (CLASSES[selection.rows] == 2).all()


@every_design
def test_design_selects_away_from_earlier_labels(selector):
    selection = run_selector(selector, VECTORS, dict.fromkeys(range(0, 60, 4), 1.0), 3, shortlist=160)
    assert sorted(CLASSES[selection.rows]) == [1, 2, 3]


@every_design
def test_design_without_a_query_covers_every_cluster(selector):
    order = np.argsort(CLASSES, kind="stable")
    assert sorted(CLASSES[order][run_selector(selector, VECTORS[order], count=4).rows]) == [
        0,
        1,
        2,
        3,
    ]
